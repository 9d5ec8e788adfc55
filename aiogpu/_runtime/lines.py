"""Functions that work along whole lines of an array, which a step must not split among ranks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._runtime import reductions
from aiogpu._runtime.observers import KERNEL_OBSERVER

SCANS = "cumprod cumsum nancumprod nancumsum"
SORTS = "argsort sort"
FFTS = "fft fft2 fftn ifft ifft2 ifftn irfft irfft2 irfftn rfft rfft2 rfftn"
REAL_TRANSFORMS = "dct dctn dst dstn idct idctn idst idstn"
NAMES = frozenset(f"{SCANS} {SORTS} {FFTS} {REAL_TRANSFORMS} gradient".split())


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[[], Any]) -> Any:
    """Make a call, unless its step refuses it. Elsewhere, its result counts as a reduction."""
    if not (len(args) and reductions.ndim_of(args[0])):
        return make()
    step: Any = KERNEL_OBSERVER.get()
    if step is not None and step.is_first:
        step.working_along(name, args[0], _axes(name, args, kwargs), name == "gradient")
    result = make()
    # Integers may be places in a list of particles, which each rank orders as it likes.
    if name != "gradient" and reductions.ndim_of(result) and result.dtype.kind in "fc":
        reductions.listener(args[0], _axes(name, args, kwargs), result)
    return result


def _axes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[int]:
    ndim, is_a_transform = args[0].ndim, name in f"{FFTS} {REAL_TRANSFORMS}".split()
    position = 1 if not is_a_transform else 2 if "fft" in name else 3
    given = () if name == "gradient" else args[position:]
    default = -1 if name in SORTS.split() or (is_a_transform and name[-1] == "t") else None
    axes = given[0] if given else kwargs.get("axis", kwargs.get("axes", default))
    if axes is None and is_a_transform:
        sizes = args[position - 1] if len(args) >= position else kwargs.get("s")
        count = 2 if name[-1] == "2" else ndim if sizes is None else np.size(sizes)
        axes = range(-count, 0)
    elif axes is None:  # the others then flatten their array
        axes = range(ndim if name == "gradient" or ndim == 1 else 0)
    return {axis % ndim for axis in np.ravel(axes).tolist()}
