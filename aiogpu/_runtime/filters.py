"""How far SciPy's filters reach, which a grid has to compare with its halos."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._runtime import watchers
from aiogpu._runtime.blocks import Reach
from aiogpu._runtime.current import current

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
NAMES = frozenset(f"{LINEAR_AND_RANK} {MORPHOLOGY} {SIGNAL} savgol_filter".split())

_WINDOWS = ("weights", "footprint", "structure", "structure1", "structure2", "domain", "in2", "v")
_SIZES = ("size", "filter_size", "kernel_size", "mysize", "window_length")


def heir(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[Any], Any] | None:
    """Tell a grid that a field is being filtered, and give a function for the result."""
    backend = (current.state or current.find()).backend
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
        array = bound.arguments[next(iter(bound.signature.parameters))]
        watcher = backend.has_a_shape(array) and watchers.among(backend.describe((array,))[2])
        reach = reach_of(function.__name__, bound) if watcher else None
    except (TypeError, ValueError, IndexError):  # SciPy has the last word on those
        return None
    return watcher.filtering(array, reach) if watcher and reach else None


def reach_of(name: str, call: inspect.BoundArguments) -> Reach:
    call.apply_defaults()
    given, ndim = call.arguments | call.arguments.get("kwargs", {}), call.args[0].ndim
    axes = given.get("axes" if name in ("prewitt", "sobel") or "axis" not in given else "axis")
    axes = np.arange(ndim) if axes is None else np.atleast_1d(axes)
    windows = [np.shape(given[key]) for key in _WINDOWS if given.get(key) is not None]
    sizes = windows or [given[key] for key in _SIZES if given.get(key) is not None] or [3]
    radii = np.max(np.broadcast_arrays(*sizes), 0) // 2
    if "sigma" in given:
        radii = np.floor(given.get("truncate", 4.0) * np.asarray(given["sigma"]) + 0.5)
        chosen = np.array(given.get("radius"), float)  # None becomes NaN
        radii = np.where(np.isnan(chosen), radii, chosen)
    if "in2" in given and given.get("axes") is not None:
        radii = radii[axes]
    origins = [given.get(key) or 0 for key in ("origin", "origin1", "origin2")]
    passes = given.get("iterations", 1) * (1 + (name in _TWO_PASSES.split()))
    reach = np.zeros(ndim)
    reach[axes] = radii + np.max(np.abs(np.broadcast_arrays(*origins)), 0)
    passes = math.inf if passes < 1 or name in _UNBOUNDED.split() else passes
    return tuple(cells and cells * passes for cells in reach.tolist())
