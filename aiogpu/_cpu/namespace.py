"""`xp` on the CPU: NumPy's functions, taking and returning device arrays."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import numpy as np

from aiogpu._cpu import adapters, methods
from aiogpu._cpu.arrays import check_dtype, ndarray, view_of, within
from aiogpu._cpu.memory import block_at
from aiogpu._cpu.names import SHARED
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
        import scipy.fft

        module = Module(np.fft)
        for name in np.fft.__all__:
            if not name.endswith(("freq", "shift")):
                transform = adapters.transforming(getattr(np.fft, name), getattr(scipy.fft, name))
                setattr(module, name, function_for(transform, "numpy.fft"))
        return module

    @functools.cached_property
    def random(self) -> Module:
        """Its functions share a generator, as CuPy's do. Host code would race for NumPy's own."""
        module, generator = Module(np.random), Object(np.random.RandomState())
        aliases = dict.fromkeys(("random", "ranf", "sample"), "random_sample")
        for name in SHARED["numpy.random"]:
            if hasattr(np.random.RandomState, method := aliases.get(name, name)):
                setattr(module, name, generator._method(method))
        module.get_random_state = lambda: generator  # type: ignore[attr-defined]
        return module

    @staticmethod
    def asnumpy(
        a: Any, stream: None = None, order: Any = "C", out: Any = None, *, blocking: bool = True
    ) -> Any:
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


@functools.cache
def scipy_module(name: str) -> Module:
    return Module(importlib.import_module(f"scipy.{name}"))
