"""SciPy's functions over device arrays: `cupyx.scipy` on a GPU, and SciPy itself on the CPU.

Both backends offer the functions that CuPy has. ::

    from aiogpu.scipy import ndimage

    blurred = await aiogpu.launch(ndimage.gaussian_filter, image, 2.0)
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from aiogpu._startup import runtime

__all__ = ["fft", "linalg", "ndimage", "signal", "special", "stats"]
__path__: list[str] = []  # so that `import aiogpu.scipy.fft` finds the modules below


@functools.cache
def _entropy(entropy: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy's divides its arguments by their sums, in place."""

    @functools.wraps(entropy, updated=())
    def on_copies(pk: Any, qk: Any = None, *args: Any, **kwargs: Any) -> Any:
        return entropy(copy.copy(pk), copy.copy(qk), *args, **kwargs)

    return on_copies


@functools.cache
def _lfilter(lfilter: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy's takes a state of SciPy's length too, and then gives wrong values."""

    @functools.wraps(lfilter, updated=())
    def checked(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
        if not (np.ndim(b) and np.ndim(a)):
            raise TypeError("lfilter() takes arrays for `b` and `a`: write xp.ones(1) for 1")
        if zi is not None and np.shape(zi)[axis] != (length := len(b) + len(a) - 2):
            raise ValueError(
                f"`zi` needs {length} values along the axis, not {np.shape(zi)[axis]}: as in CuPy, "
                "it holds the last len(b) - 1 inputs, and then the last len(a) - 1 outputs"
            )
        return lfilter(b, a, x, axis, zi)

    return checked


@functools.cache
def _sosfilt(sosfilt: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy's gives back the state of several channels with its axes mixed up."""

    @functools.wraps(sosfilt, updated=())
    def by_sections(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
        if zi is None:
            return sosfilt(sos, x, axis)
        states = []
        for section, state in zip(sos, zi, strict=True):
            x, state = signal.lfilter(section[:3], section[3:], x, axis, state)
            states.append(state)
        return x, np.stack(states)

    return by_sections


@functools.cache
def _clipping(interpolate: Callable[..., Any]) -> Callable[..., Any]:
    """Where a spline overshoots an integer type, CuPy's result wraps and SciPy's is clipped."""
    signature = inspect.signature(interpolate)

    @functools.wraps(interpolate)
    def clipped(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        dtype = given["input"].dtype
        if dtype.kind not in "iu" or given.get("output") is not None or given.get("order", 3) < 2:
            return interpolate(*args, **kwargs)
        limits, result = np.iinfo(dtype), interpolate(**given | {"output": float})
        return np.rint(result, out=result).clip(limits.min, limits.max, result).astype(dtype)

    return clipped


_MENDED = {"entropy": _entropy, "lfilter": _lfilter, "sosfilt": _sosfilt}
_INTERPOLATIONS = ("affine_transform", "map_coordinates", "rotate", "shift", "zoom")


class _Submodule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._target(), name)
        if name in _INTERPOLATIONS and runtime().backend.name == "cuda":
            return _clipping(value)
        return _MENDED[name](value) if name in _MENDED else value

    def __dir__(self) -> list[str]:
        return dir(self._target())

    def _target(self) -> Any:
        return runtime().backend.scipy(self.__name__.rpartition(".")[2])


def _submodule(name: str) -> Any:
    return sys.modules.setdefault(f"{__name__}.{name}", _Submodule(f"{__name__}.{name}"))


fft, linalg, ndimage, signal, special, stats = map(_submodule, __all__)
