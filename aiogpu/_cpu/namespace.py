"""`xp` on the CPU: NumPy's functions, taking and returning device arrays."""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np

from aiogpu._cpu.arrays import apply, ndarray

_FROM_HOST = {"array", "asanyarray", "asarray", "from_dlpack", "frombuffer", "save", "savez"}
_MAKES_ARRAYS = (np.random.Generator, np.random.RandomState, np.vectorize)
_INDEX_TRICKS = (np.c_, np.r_, np.mgrid, np.ogrid)


class Proxy:
    """Stands for a NumPy module, function or object."""

    def __init__(self, target: Any, takes_host: bool = False) -> None:
        self.__wrapped__ = target
        self._takes_host = takes_host

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # while being copied
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        if name.startswith("_"):
            return value
        if (
            isinstance(value, ModuleType)
            or any(value is special for special in (*_MAKES_ARRAYS, *_INDEX_TRICKS))
            or (callable(value) and not isinstance(value, type))
        ):
            value = Proxy(value, self._takes_host or name in _FROM_HOST or name == "testing")
            setattr(self, name, value)
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = apply(self.__wrapped__, args, kwargs, takes_host=self._takes_host)
        return Proxy(result) if isinstance(result, _MAKES_ARRAYS) else result

    def __getitem__(self, key: Any) -> Any:
        return apply(self.__wrapped__.__getitem__, (key,), {})

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return f"<aiogpu.xp for {self.__wrapped__!r}>"


class Namespace(Proxy):
    ndarray = ndarray

    def __init__(self) -> None:
        super().__init__(np)

    @functools.cached_property
    def fft(self) -> Proxy:
        """SciPy's transforms. NumPy's hold the GIL for an array of few rows, and stop the loop."""
        import scipy.fft

        module = Proxy(np.fft)
        for name in np.fft.__all__:
            if not name.endswith(("freq", "shift")):
                transform = _either(getattr(np.fft, name), getattr(scipy.fft, name))
                setattr(module, name, Proxy(transform))
        return module

    @staticmethod
    def asnumpy(array: Any) -> Any:
        """Copy to the host, blocking until the array is ready."""
        return array.get() if isinstance(array, ndarray) else np.asarray(array)

    def asarray(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(array, ndarray) and not args and not kwargs:
            return array
        if not isinstance(array, ndarray | list | tuple):
            array = np.asarray(array)  # so that memory shared with it is seen, and copied
        return apply(np.asarray, (array, *args), kwargs, takes_host=True)


def _either(numpys: Any, scipys: Any) -> Any:
    @functools.wraps(numpys)
    def transform(a: Any, *args: Any, **kwargs: Any) -> Any:
        has_out = "out" in kwargs or len(args) > 3  # which only NumPy's take
        return (numpys if has_out else scipys)(a, *args, **kwargs)

    return transform


@functools.cache
def scipy_module(name: str) -> Proxy:
    return Proxy(importlib.import_module(f"scipy.{name}"))
