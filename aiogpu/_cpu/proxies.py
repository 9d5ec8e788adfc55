"""Stand-ins for NumPy's and SciPy's modules, functions and objects, which use device arrays."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from aiogpu._cpu import adapters, jobs
from aiogpu._cpu.calls import Call, Wrapper
from aiogpu._cpu.conversions import SHORTCUTS, Conversion
from aiogpu._cpu.elementwise import Ufunc
from aiogpu._cpu.memory import Block
from aiogpu._cpu.names import SHARED, words
from aiogpu._cpu.operations import Operation
from aiogpu._cpu.refusals import check_name
from aiogpu._cpu.traits import Traits
from aiogpu._runtime.current import current

_GENERATORS = (np.random.Generator, np.random.RandomState)
_SPECIAL = "add contains exit getitem iter len mul neg pow radd rmul rsub str sub truediv"
_INDEX_TRICKS = tuple({type(trick) for trick in (np.c_, np.r_, np.mgrid, np.ogrid)})
_MAKE_ARRAYS = (*_GENERATORS, *_INDEX_TRICKS, np.poly1d, np.vectorize, np.lib.npyio.NpzFile)
_CUDAS_OWN = words("ElementwiseKernel RawKernel RawModule ReductionKernel cuda fuse")
_TRAITS: dict[tuple[type, str], Traits] = {}  # of methods, since a signature is slow to read


class Module(Wrapper):
    """A module. Its attributes are made when they are first asked for."""

    def __init__(self, module: ModuleType) -> None:
        self.__wrapped__, self.__doc__ = module, module.__doc__

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":  # while being copied
            raise AttributeError(name)
        if name in _CUDAS_OWN:
            raise AttributeError(
                f"xp.{name} needs a GPU, and this is the CPU backend. @aiogpu.kernel runs on both"
            )
        value = getattr(self.__wrapped__, name)
        if name.startswith("_"):
            return value
        check_name(self.__wrapped__.__name__, name)
        if isinstance(value, ModuleType):
            value = Module(value)
        elif isinstance(value, type):
            value = Class(value) if _makes_arrays(value) else value
        elif _makes_arrays(type(value)):
            value = Object(value)
        elif callable(value):
            value = function_for(value, self.__wrapped__.__name__)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        names = set(dir(self.__wrapped__))
        names &= SHARED.get(self.__wrapped__.__name__, names)
        return sorted({*names, *vars(self), *dir(type(self))})

    def __repr__(self) -> str:
        return f"<aiogpu's {self.__wrapped__.__name__} for device arrays on the CPU>"


class Function(Wrapper):
    """A function or a method, with its docstring and its signature."""

    def __init__(self, function: Callable[..., Any], operation: Operation) -> None:
        self.__wrapped__, self.__doc__ = function, function.__doc__
        self.__name__ = operation.traits.name
        self.start = operation.start

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.start(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        if callable(value) and not name.startswith("_") and not isinstance(value, type):
            value = Function(value, Operation(value, Traits(value, "numpy")))  # as `add.reduce`
            setattr(self, name, value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return function_for, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<aiogpu's {self.__name__} for device arrays on the CPU>"


class Method(Function):
    """One of a device array's."""

    def __get__(self, array: object, owner: type | None = None) -> Any:
        return self if array is None else MethodType(self, array)


class Class(Function):
    """A class whose objects take or make arrays."""

    def __init__(self, kind: type) -> None:
        super().__init__(kind, Operation(kind, Traits(kind, "object")))

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(getattr(value, "__wrapped__", value), self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)


class Object(Wrapper):
    """An object such as a random generator or a distribution. Its methods run in order."""

    _block: Block

    def __init__(self, target: Any, block: Block | None = None) -> None:
        block = block or Block(np.empty(0), 0)
        vars(self).update(__wrapped__=target, __doc__=target.__doc__, _block=block)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            if name == "__wrapped__":
                raise AttributeError(name)
            return getattr(self.__wrapped__, name)
        check_name(type(self.__wrapped__).__name__, name)
        if callable(getattr(type(self.__wrapped__), name, None)):
            return vars(self).setdefault(name, self._method(name))
        value = self._in_turn(lambda: getattr(self.__wrapped__, name))
        if isinstance(value, np.random.BitGenerator):
            return Object(value, self._block)
        call = Call((), {}, False)
        call.copies = True
        return call.wrap(value)

    def __setattr__(self, name: str, value: Any) -> None:
        self._method("__setattr__")(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method("__call__")(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return Object, (self._in_turn(lambda: copy.deepcopy(self.__wrapped__)),)

    def __repr__(self) -> str:
        return f"<aiogpu's {self.__wrapped__!r} for device arrays on the CPU>"

    def __enter__(self) -> Object:
        return self

    def __bool__(self) -> bool:
        return True

    def _in_turn(self, work: Callable[[], Any]) -> Any:
        return jobs.wait_for(current.state or current.find(), [(self._block, None, True)], work)

    def _method(self, name: str) -> Function:
        target = self.__wrapped__
        method = getattr(target, name)
        if type(target) in _GENERATORS and name != "bytes" and not name.startswith("_"):
            traits, stand_in = _draw(type(target).__name__, name)
            draw, use = adapters.drawing(method), (self._block, None, True)
            return Function(method, Operation(draw, traits, use, stand_in))
        if (known := _TRAITS.get((type(target), name))) is None:
            known = _TRAITS[type(target), name] = Traits(method, "object")
            known.runs_users_code = isinstance(target, np.vectorize)
        is_random = isinstance(target, (*_GENERATORS, np.random.BitGenerator))
        use = self._block, None, is_random or name.startswith(("set", "__set"))
        return Function(method, Operation(method, known, use))


def _forward(name: str) -> Callable[..., Any]:
    def special(self: Object, *args: Any) -> Any:
        if not hasattr(self.__wrapped__, name):
            raise TypeError(f"a {type(self.__wrapped__).__name__} has no {name}")
        return self._method(name)(*args)

    return special


for _name in _SPECIAL.split():
    setattr(Object, f"__{_name}__", _forward(f"__{_name}__"))


@functools.cache
def operation_for(function: Any, module: str = "") -> Operation:
    if isinstance(function, np.ufunc):
        return Ufunc(function)
    if function in SHORTCUTS:
        return Conversion(function, SHORTCUTS[function])
    module = module or getattr(function, "__module__", None) or "numpy"
    return Operation(adapters.adapted(function), Traits(function, module))


def function_for(function: Callable[..., Any], module: str = "") -> Function:
    return Function(function, operation_for(function, module))


@functools.cache
def _draw(kind: str, name: str) -> tuple[Traits, Callable[..., Any]]:
    """Trials draw from a generator of their own."""
    method = getattr(getattr(np.random, kind)(np.random.MT19937(0)), name)
    return Traits(method, "numpy.random", draws=True), adapters.drawing(method)


def _makes_arrays(kind: type) -> bool:
    if issubclass(kind, _MAKE_ARRAYS):
        return True
    is_setting = issubclass(kind, BaseException) or hasattr(kind, "__enter__")
    is_function = kind.__name__ in ("ufunc", "fortran", "_Function")
    return kind.__module__.startswith("scipy.") and not is_setting and not is_function


def _around(value: Any, block: Block | None) -> Any:
    """An object that is made from a random generator may share its state, and so has its block."""
    return Object(value, block) if _makes_arrays(type(value)) else value


Wrapper._around = staticmethod(_around)  # type: ignore[method-assign]
