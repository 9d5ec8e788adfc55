"""Finds what a call will return by trying it on small arrays, so that it can be queued.

Every large number of the call, be it an array's extent or an argument, is replaced by a small one
of the same parity and rank among them. Trials with a few such choices show the result's structure,
dtypes and order, and how its extents follow from those numbers. They raise the call's own
argument errors too.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiogpu._compiler.ir import HostArray

_KEPT = 8  # numbers up to this are left alone: they may be axes, or the extents of a kernel
_HUGE = 1 << 40  # and from this on they are values, which may decide a dtype
_LONGER = 64  # for a second try, with arrays of ones, as filters of signals need
_MOST_NUMBERS = 6  # each costs a trial
_MOST_ELEMENTS = 1 << 18  # of one trial's arrays


class Sketch(NamedTuple):
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...]  # from the outermost in memory
    dense: bool = True
    written: bool = False
    guessed: bool = False

    def make(self, shape: Sequence[int], allocate: Callable[..., HostArray]) -> HostArray:
        array = allocate([shape[axis] for axis in self.axes], self.dtype)
        if self.axes == tuple(range(len(shape))):
            return array
        return array.transpose(np.argsort(self.axes))


class Argument(NamedTuple):
    """A result that is one of the call's arrays, as `out` is."""

    position: int


class Forecast(NamedTuple):
    leaves: tuple[Sketch | Argument | None, ...]
    pack: Callable[[list[Any]], Any]
    """Makes the result from a value for each leaf."""


VIEW = Forecast((), tuple)
"""The result is a view of an argument."""


class _Unforeseeable(Exception):
    pass


def sketch(array: HostArray, written: bool = False, guessed: bool = False) -> Sketch:
    shape, flags = array.shape, array.flags
    axes = tuple(range(len(shape)))
    if not flags.c_contiguous:
        strides = array.strides
        axes = tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))
    if guessed:  # any extent may turn out large, and so has to vary between the trials
        shape = tuple(max(extent, _KEPT + 1) for extent in shape)
    return Sketch(shape, array.dtype, axes, flags.forc, written, guessed)


def leaves_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


@functools.lru_cache(1024)
def forecast(function: Callable[..., Any], call: Any, exact: bool, checks: bool) -> Forecast | None:
    """None if only the call itself can tell. `call` is from `Call.frozen`.

    With `exact`, the result's layout does not depend on the arrays' values. With `checks`,
    nor does an error.
    """
    values = list(_flatten(call))
    sketches = [value for value in values if type(value) is Sketch]
    exact = exact and not any(s.guessed for s in sketches)
    numbers = {abs(n) for n in values if type(n) is int}.union(*(s.shape for s in sketches))
    large = sorted(n for n in numbers if _KEPT < n < _HUGE)
    with _quietly():
        for least in (_KEPT, _LONGER):
            try:
                return _extrapolate(function, call, large, sketches, exact, least)
            except _Unforeseeable:
                if least == _KEPT:
                    return None
            except Exception:
                continue
        try:
            # This raises at once if the arguments are wrong, and the message has their sizes.
            return _read(*_try(function, call, None)) if exact and checks else None
        except np.linalg.LinAlgError as error:
            if "square" in str(error) or "dimension" in str(error):
                raise
        except (_Unforeseeable, ArithmeticError):
            pass
    return None


def _extrapolate(
    function: Callable[..., Any],
    call: Any,
    large: list[int],
    sketches: list[Sketch],
    exact: bool,
    least: int,
) -> Forecast:
    def small(*widened: int) -> dict[int, int]:
        """A number for each large one. Each mention of a rank widens the gap below it by two."""
        mentions = Counter(widened)
        steps = (2 - gap % 2 + 2 * mentions[rank] for rank, gap in enumerate(gaps))
        return dict(zip(large, (least + n for n in itertools.accumulate(steps)), strict=True))

    gaps = [high - low for low, high in itertools.pairwise([_KEPT, *large])]
    widenings = [(gap - 1) // 2 for gap in gaps]  # that would give the real numbers
    widenings[:1] = [n - (least - _KEPT) // 2 for n in widenings[:1]]
    ranks = range(len(large))
    singly = [small(rank) for rank in ranks] if len(large) <= _MOST_NUMBERS else []
    choices = [small(), *singly, *([small(*ranks, *ranks)] if large else [])]
    sizes = [[math.prod(c.get(n, n) for n in s.shape) for c in choices] for s in sketches]
    if sum(size[-1] for size in sizes) > _MOST_ELEMENTS:
        raise _Unforeseeable
    ones = least > _KEPT
    first, *others = trials = [_read(*_try(function, call, choice, ones)) for choice in choices]
    if first is VIEW:
        return VIEW
    if any(_structure(other) != _structure(first) for other in others):
        raise _Unforeseeable

    def extent(seen: list[int]) -> tuple[int, bool]:
        """The real extent, from those of the trials, and whether it is sure."""
        if len(set(seen)) == 1:
            return seen[0], True
        if seen in sizes:
            return math.prod(sketches[sizes.index(seen)].shape), True
        slopes = [n - seen[0] for n in seen[1 : len(singly) + 1]]
        real = seen[0] + sum(s * n for s, n in zip(slopes, widenings, strict=False))
        return max(real, 0), bool(singly) and seen[0] + 2 * sum(slopes) == seen[-1] and seen[0] > 0

    leaves = list(first.leaves)
    for position, leaf in enumerate(leaves):
        if type(leaf) is Sketch:
            shapes = [trial.leaves[position].shape for trial in trials]  # type: ignore[union-attr]
            extents = [extent(list(seen)) for seen in zip(*shapes, strict=True)]
            sure = exact and all(sure for _, sure in extents)
            leaves[position] = leaf._replace(shape=tuple(n for n, _ in extents), guessed=not sure)
    return Forecast(tuple(leaves), first.pack)


def _structure(trial: Forecast) -> list[object]:
    return [len(leaf.shape) if type(leaf) is Sketch else leaf for leaf in trial.leaves]


def _try(
    function: Callable[..., Any], call: Any, small: dict[int, int] | None, ones: bool = True
) -> tuple[Any, list[HostArray]]:
    """Without `small`, the arrays have their real extents."""
    arrays: list[HostArray] = []

    def thaw(frozen: Any) -> Any:
        kind, value = frozen
        if kind is Sketch:
            arrays.append(_stand_in(value, small, ones))
            return arrays[-1]
        if kind is dict:
            return {name: thaw(item) for name, item in value}
        if kind in (tuple, list):
            return kind(map(thaw, value))
        if kind is slice:
            return slice(*map(thaw, value))
        if small and kind is int and abs(value) in small:
            return small[value] if value > 0 else -small[-value]
        return value

    args, kwargs = thaw(call)
    return function(*args, **kwargs), arrays


def _flatten(frozen: Any) -> Iterator[Any]:
    kind, value = frozen
    if kind in (tuple, list, slice, dict):
        for item in value:
            yield from _flatten(item[1] if kind is dict else item)
    else:
        yield value


def _stand_in(like: Sketch, small: dict[int, int] | None, ones: bool) -> HostArray:
    """Its values suit most functions: rising fractions, valid indices, and regular matrices."""
    shape = [small.get(n, n) for n in like.shape] if small else list(like.shape)
    fill = np.array(like.dtype.kind in "bfc").astype(like.dtype)
    if small is None and not like.written:
        return np.broadcast_to(fill, shape)
    if like.dense:
        array = like.make(shape, np.empty)
    else:
        inner = like.axes[-1]
        array = like.make([n * (1 + (axis == inner)) for axis, n in enumerate(shape)], np.empty)
        array = array[(slice(None),) * inner + (slice(None, None, 2),)]
    if like.dtype.kind in "fc" and not ones:
        array[...] = np.arange(1, array.size + 1).reshape(shape) / (array.size + 1)
    else:
        array[...] = fill
    if not ones and len(shape) > 1 and shape[-1] == shape[-2] > 1:
        np.einsum("...ii->...i", array)[...] = shape[-1] if like.dtype.kind in "fc" else 1
    array.flags.writeable = like.written  # so a write that the tables lack is not queued unseen
    return array


def _read(result: Any, arrays: list[HostArray]) -> Forecast:
    leaves: list[Sketch | Argument | None] = []
    for leaf in leaves_of(result):
        given = [n for n, array in enumerate(arrays) if array is leaf and array.flags.writeable]
        if given or leaf is None:
            leaves.append(Argument(given[0]) if given else None)
        elif type(leaf) is not np.ndarray and not isinstance(leaf, np.generic):
            raise _Unforeseeable
        elif any(np.may_share_memory(leaf, array) for array in arrays if not array.flags.writeable):
            return VIEW
        else:
            leaves.append(sketch(np.asarray(leaf)))
    kind = type(result)
    if kind in (tuple, list):
        return Forecast(tuple(leaves), kind)
    if not isinstance(result, tuple | list):
        return Forecast(tuple(leaves), _only)
    if hasattr(result, "_make") and not getattr(result, "__dict__", None):
        return Forecast(tuple(leaves), kind._make)
    raise _Unforeseeable


def _only(leaves: list[Any]) -> Any:
    return leaves[0]


class _OnThisThread:
    """Stands for a filter's pattern. `catch_warnings` would change every thread's filters."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _OnThisThread(), Warning, None, 0))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset them
            filters.remove(entry)
