"""`xp` on the CPU: NumPy's functions, taking and returning device arrays."""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np

from aiogpu._backends.cpu.arrays import apply, ndarray
from aiogpu._errors import AiogpuError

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


@functools.cache
def scipy_module(name: str) -> Proxy:
    try:
        return Proxy(importlib.import_module(f"scipy.{name}"))
    except ModuleNotFoundError as error:
        raise AiogpuError("aiogpu.scipy needs SciPy on the CPU: pip install scipy") from error
