"""A field is a plain array. This reads from its shape what it is."""

import math
from typing import Any, NamedTuple

import numpy as np

import aiogpu
from aiogpu.halo._partition import Part, Stagger, as_box

_COMPONENT_AXES = 3


class Kind(NamedTuple):
    """What is the same for a field on every rank."""

    dtype: np.dtype[Any]
    stagger: Stagger
    components: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} with stagger={self.stagger} and components={self.components}"


def stagger_of(part: Part, shape: tuple[int, ...], cells: tuple[int, ...]) -> Stagger | None:
    """None unless `shape` begins with `cells`, give or take the extra points."""
    stagger = tuple(size - n for size, n in zip(shape, cells, strict=False))
    fits = (0 <= extra <= (not a.periodic) for extra, a in zip(stagger, part.axes, strict=False))
    return stagger if 0 <= len(shape) - len(cells) <= _COMPONENT_AXES and all(fits) else None


def kind_of(part: Part, field: Any) -> Kind:
    hint = "make fields with grid.zeros() or grid.scatter()"
    if not isinstance(field, aiogpu.xp.ndarray):
        raise TypeError(f"a field is a device array, not a {type(field).__name__}: {hint}")
    cells = part.shape(part.centred)
    if (stagger := stagger_of(part, field.shape, cells)) is None:
        raise ValueError(
            f"a field on rank {part.rank} needs {_shapes(part, cells)}, not {field.shape}: {hint}"
        )
    return Kind(field.dtype, stagger, field.shape[len(cells) :])


def kind_of_whole(part: Part, whole: np.ndarray[Any, Any], needs: str) -> Kind:
    """The kind of field that a host array of the whole grid makes."""
    cells, dtype = part.whole_shape(part.centred), whole.dtype.newbyteorder("=")
    stagger = stagger_of(part, whole.shape, cells)
    if dtype.kind not in "biufcV" or dtype.char in "gG" or dtype.hasobject:
        raise ValueError(f"{needs} numbers of up to 64 bits a part, not {dtype}: use astype()")
    if stagger is None or not whole.size:
        raise ValueError(
            f"{needs} numbers of {_shapes(part, cells)}, not {dtype} of shape {whole.shape}"
        )
    return Kind(dtype, stagger, whole.shape[len(cells) :])


def zeros(part: Part, kind: Kind) -> Any:
    """Each component is contiguous, so that neighbouring items read neighbouring addresses."""
    count = len(kind.components)
    if count > _COMPONENT_AXES or min(kind.components, default=1) < 1:
        raise ValueError(f"components takes 1 to 3 sizes of 1 or more, not {kind.components}")
    field = aiogpu.xp.zeros((*kind.components, *part.shape(kind.stagger)), kind.dtype)
    return field.transpose(*range(count, field.ndim), *range(count)) if count else field


def interior(part: Part, field: Any) -> Any:
    stagger = kind_of(part, field).stagger
    return field[as_box(part.owned(stagger))]


def without_halos(part: Part, array: Any) -> Any:
    """The owned points of an array that holds the cells, or their faces. None for any other."""
    if not isinstance(array, aiogpu.xp.ndarray):
        return None
    if (stagger := stagger_of(part, array.shape, tuple(map(len, part.cells)))) is None:
        return None
    # The face above the last cell is the next rank's, unless it is on the wall.
    return array[tuple(slice(len(points)) for points in part.owned(stagger))]


def plain(array: Any) -> Any:
    """A view that any kernel can copy: records become an axis of integers."""
    if array.dtype.kind != "V":
        return array
    return array[..., None].view(_word(array.dtype))


def plain_kind(kind: Kind) -> Kind:
    """That of such a view."""
    if kind.dtype.kind != "V":
        return kind
    word = _word(kind.dtype)
    return Kind(word, kind.stagger, (*kind.components, kind.dtype.itemsize // word.itemsize))


def _word(record: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{math.gcd(record.itemsize, 8)}")


def _shapes(part: Part, cells: tuple[int, ...]) -> str:
    staggered = (
        "" if all(axis.periodic for axis in part.axes) else "1 more along a staggered axis, "
    )
    return f"shape {cells} ({staggered}then any axes of components)"
