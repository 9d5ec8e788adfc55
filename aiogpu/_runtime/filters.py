"""How far SciPy's filters, `roll` and `pad` reach, which a grid has to compare with its halos."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._runtime import watchers
from aiogpu._runtime.blocks import Reach
from aiogpu._runtime.current import current
from aiogpu._runtime.observers import KERNEL_OBSERVER

LINEAR_AND_RANK = """
    convolve convolve1d correlate correlate1d gaussian_filter gaussian_filter1d gaussian_laplace
    gaussian_gradient_magnitude generic_filter generic_filter1d laplace maximum_filter prewitt
    maximum_filter1d median_filter minimum_filter minimum_filter1d percentile_filter rank_filter
    sobel uniform_filter uniform_filter1d
"""
_TWO_PASSES = "binary_closing binary_opening black_tophat grey_closing grey_opening white_tophat"
_UNBOUNDED = "binary_fill_holes binary_propagation"
MORPHOLOGY = f"""
    binary_dilation binary_erosion binary_hit_or_miss grey_dilation grey_erosion
    morphological_gradient morphological_laplace {_TWO_PASSES} {_UNBOUNDED}
"""
SIGNAL = """
    convolve convolve2d correlate correlate2d fftconvolve medfilt medfilt2d oaconvolve order_filter
    wiener
"""
NAMES = frozenset(f"{LINEAR_AND_RANK} {MORPHOLOGY} {SIGNAL} pad roll savgol_filter shift".split())

_WINDOWS = ("weights", "footprint", "structure", "structure1", "structure2", "domain", "in2", "v")
_SIZES = ("size", "filter_size", "kernel_size", "mysize", "window_length")
_BOTH_WAYS = ("binary_hit_or_miss", "morphological_gradient", "morphological_laplace")

listener: Callable[[str, Any, Reach], Callable[[Any], Any] | None] = lambda *_: None  # noqa: E731
"""`halo` replaces it, since this package cannot import that."""


def heir(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[Any], Any] | None:
    """Tell a grid that a field is being filtered, and give a function for the result."""
    backend, name = (current.state or current.find()).backend, function.__name__
    step: Any = KERNEL_OBSERVER.get()
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
        array = bound.arguments[next(iter(bound.signature.parameters))]
        is_a_field = backend.has_a_shape(array) and watchers.among(backend.describe((array,))[2])
        may_be_a_box = step and step.is_first and name != "pad" and hasattr(array, "ndim")
        if not (is_a_field or may_be_a_box):
            return None
        reach = reach_of(name, bound)
    except (TypeError, ValueError, IndexError):  # the function has the last word on those
        return None
    if is_a_field:
        return listener(name, array, reach)
    step.working_along(name, array, {n for n, sides in enumerate(reach) if any(sides)}, True)
    return None


def reach_of(name: str, call: inspect.BoundArguments) -> Reach:
    call.apply_defaults()
    given, ndim = call.arguments | call.arguments.get("kwargs", {}), call.args[0].ndim
    if name == "pad":
        return tuple(map(tuple, np.broadcast_to(given["pad_width"], (ndim, 2)).tolist()))
    axes = given.get("axes" if name in ("prewitt", "sobel") or "axis" not in given else "axis")
    axes = np.arange(ndim) if axes is None else np.atleast_1d(axes)
    reach = np.zeros((2, ndim))
    if "shift" not in given:
        reach[0, axes], reach[1, axes] = _of_a_window(name, given, axes)
    elif given.get("order", 0) > 1 or (name == "roll" and given["axis"] is None and ndim > 1):
        reach[:] = math.inf  # a spline's coefficients depend on all of a line
    else:
        np.add.at(reach[0], *np.broadcast_arrays(axes, given["shift"]))
        reach = np.ceil([reach[0], -reach[0]])
    return tuple(map(tuple, reach.clip(0).T.tolist()))


def _of_a_window(name: str, given: dict[str, Any], axes: Any) -> tuple[Any, Any]:
    windows = [np.shape(given[key]) for key in _WINDOWS if given.get(key) is not None]
    sizes = windows or [given[key] for key in _SIZES if given.get(key) is not None] or [3]
    size = np.max(np.broadcast_arrays(*sizes), 0)
    if "sigma" in given:
        radius = np.floor(given.get("truncate", 4.0) * np.asarray(given["sigma"]) + 0.5)
        chosen = np.array(given.get("radius"), float)  # None becomes NaN
        size = 2 * np.where(np.isnan(chosen), radius, chosen) + 1
    if "in2" in given:
        size = size[axes]
    below = size // 2 + np.asarray(given.get("origin", given.get("origin1", 0)))
    above = size - 1 - below
    if name in _TWO_PASSES.split():
        below = above = size - 1
    elif name in _BOTH_WAYS:
        below = above = np.maximum(below, above)
    elif name.endswith(("dilation", "correlate2d")) or ("weights" in given and "convolve" in name):
        below, above = above, below
    if (passes := given.get("iterations", 1)) < 1 or name in _UNBOUNDED.split():
        return np.where(below, math.inf, 0), np.where(above, math.inf, 0)
    return below * passes, above * passes
