"""`xp` on the CPU: NumPy's functions, taking and returning device arrays."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import numpy as np

from aiogpu._cpu import methods, pool
from aiogpu._cpu.arrays import check_dtype, ndarray, view_of, within
from aiogpu._cpu.jobs import BRIEF
from aiogpu._cpu.memory import block_at
from aiogpu._cpu.proxies import Module, Object, function_for


class broadcast:
    """What broadcasting makes of some arrays: their `shape`, `size`, `nd` and `values`."""

    def __init__(self, *arrays: Any) -> None:
        self.shape = np.broadcast_shapes(*map(np.shape, arrays))
        self.size, self.nd = math.prod(self.shape), len(self.shape)
        self.values = tuple(np.broadcast_to(a, self.shape) if np.ndim(a) else a for a in arrays)


class Namespace(Module):
    broadcast = broadcast
    ndarray = ndarray
    flatiter = methods.flatiter

    def __init__(self) -> None:
        super().__init__(np)

    @functools.cached_property
    def fft(self) -> Module:
        """SciPy's transforms. NumPy's hold the GIL for an array of few rows, and stop the loop."""
        import scipy.fft

        module = Module(np.fft)
        for name in np.fft.__all__:
            if not name.endswith(("freq", "shift")):
                transform = _either(getattr(np.fft, name), getattr(scipy.fft, name))
                setattr(module, name, function_for(transform, "numpy.fft"))
        return module

    @functools.cached_property
    def random(self) -> Module:
        """Its functions share a generator, as CuPy's do. Host code would race for NumPy's own."""
        module, generator = Module(np.random), Object(np.random.RandomState())
        aliases = {"ranf": "random_sample", "sample": "random_sample"}
        for name in np.random.__all__:
            if hasattr(np.random.RandomState, method := aliases.get(name, name)):
                setattr(module, name, getattr(generator, method))
        module.get_random_state = lambda: generator  # type: ignore[attr-defined]
        return module

    @staticmethod
    def asnumpy(a: Any, stream: None = None, order: Any = "C", out: Any = None) -> Any:
        """Copy to the host, blocking until the array is ready."""
        return a.get(stream, order, out) if type(a) is ndarray else np.asarray(a, order=order)

    def get_array_module(self, *args: Any) -> Any:
        """`xp` if any of the arguments is a device array, and otherwise NumPy."""
        return self if any(type(arg) is ndarray for arg in args) else np

    def from_dlpack(self, x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
        """An array over another library's memory. NumPy's arrays are the host's, and are copied."""
        if copy or isinstance(x, np.ndarray):
            return self.array(x if type(x) is ndarray else np.from_dlpack(x))
        if type(x) is ndarray:
            return view_of(x, x._data)
        data = np.from_dlpack(x)
        check_dtype(data.dtype)
        return within(block_at(data.ctypes.data), data)


def _either(numpys: Any, scipys: Any) -> Any:
    keeps_layout = numpys.__name__.removeprefix("i").startswith("fft")

    @functools.wraps(numpys)
    def transform(a: Any, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or len(args) > 3:  # which only NumPy's take
            return numpys(a, *args, **kwargs)
        if keeps_layout and type(a) is np.ndarray and a.dtype.kind == "c" and a.size > BRIEF:
            # A copy into a buffer that has been used before costs less than fresh pages do.
            return scipys(pool.copy(a, a.dtype), *args, **kwargs, overwrite_x=True)
        return scipys(a, *args, **kwargs)

    return transform


@functools.cache
def scipy_module(name: str) -> Module:
    return Module(importlib.import_module(f"scipy.{name}"))
