"""Numbers that change from call to call, followed through a capture."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aiogpu._runtime.script import Script

TRACEABLE = frozenset({int, float, complex, *(np.dtype(code).type for code in "bBhHiIlLqQefdFD")})
"""Exactly these types. `True` and an `IntEnum` are told by identity, so nothing can stand in."""
_NUMBERS = TRACEABLE | {bool, np.bool_}
_KNOW_NUMBERS = (__name__, "builtins", "numpy", "fractions", "decimal", "collections", "datetime")
_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"


class Traced:
    """Stands for a number during a capture, and writes its arithmetic into the capture's script.

    The device reads it from memory, so each replay can give another. A comparison holds the
    capture to its outcome. Any other use freezes it.
    """

    __slots__ = ("value", "source", "subject", "origin", "script")

    def __init__(self, value: Any, script: Script, source: str, subject: str, origin: int) -> None:
        self.value = value
        self.source = source  # the script's variable
        self.subject = subject
        self.origin = origin  # a hash of how it was computed, which the next attempt shares
        self.script = script

    def freeze(self) -> Any:
        """The number itself.

        Compiled code that asks for it may have taken us for something else first, as CuPy takes an
        unknown index for an array. So the capture is made again, with the real number.
        """
        if self.script.is_being_written():
            self.script.frozen.add(self.origin)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance` and `match`

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):  # libraries probe for protocols
            raise AttributeError(name)
        if name in ("real", "imag"):
            return follow(_PARTS[name], self)
        return getattr(self.value if name in ("dtype", "shape", "ndim") else self.freeze(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.freeze(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        for arg in (*args, *kwargs.get("out", ())):
            if _is_on_a_device(arg):
                return arg.__array_ufunc__(ufunc, method, *args, **kwargs)
        if method != "__call__" or kwargs:
            return getattr(ufunc, method)(*map(frozen, args), **kwargs)
        return follow(ufunc, *args)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        for arg in filter(_is_on_a_device, (*args, *kwargs.values())):
            return arg.__array_function__(function, (type(arg),), args, kwargs)
        if not {Traced, np.ndarray}.issuperset(types):
            return NotImplemented
        if _NUMBERS.issuperset(map(type, kwargs.values())) and all(map(_can_be_followed, args)):
            return follow(with_options(function._implementation, kwargs), *args)
        return function._implementation(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.value), (self.freeze(),)

    def __copy__(self) -> Traced:
        return self

    def __deepcopy__(self, memo: object) -> Traced:
        return self


_PARTS = {name: operator.attrgetter(name) for name in ("real", "imag")}


def trace(value: Any, script: Script, source: str, subject: str, origin: int) -> Any:
    """What stands for the script's variable `source`: if nothing can, the number itself."""
    if type(value) not in TRACEABLE or origin in script.frozen:
        script.require_value(source, value, subject)
        return value
    script.require(f"type({source}) is {script.constant(type(value))}", subject)
    return Traced(value, script, source, subject, origin)


def is_traced(value: object) -> bool:
    """False for one that a library's cache has kept, or that another thread has picked up."""
    return type(value) is Traced and value.script.is_being_written()


def frozen(value: Any) -> Any:
    return value.freeze() if type(value) is Traced else value


class _WithOptions(NamedTuple):
    """As a partial, but equal to its like in the next attempt."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.options))


def with_options(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return _WithOptions(function, tuple(options.items())) if options else function


def follow(function: Callable[..., Any], *args: Any) -> Any:
    """Call a pure function of numbers, now and before each replay.

    It may also take tables, as `np.interp` does. All that those were made from has been checked.
    """
    args = tuple([arg if is_traced(arg) else frozen(arg) for arg in args])
    first = next(filter(is_traced, args), None)
    if first is None or not all(map(_can_be_followed, args)):
        return function(*map(frozen, args))
    values = [arg.value if type(arg) is Traced else copy.copy(arg) for arg in args]
    try:
        value = function(*values)
    except Exception:  # which the user's code may catch
        return function(*map(frozen, args))
    items = value if type(value) is tuple else (value,)
    if not all(type(item) in _NUMBERS or isinstance(item, np.dtype) for item in items):
        return function(*map(frozen, args))
    script, subject = first.script, first.subject
    sources = (
        arg.source if type(arg) is Traced else script.constant(its_value)
        for arg, its_value in zip(args, values, strict=True)
    )
    source = script.assign(f"{script.constant(function)}({', '.join(sources)})", subject)
    origin = hash((function, *[arg.origin if type(arg) is Traced else repr(arg) for arg in args]))
    if type(value) is not tuple:
        return trace(value, script, source, subject, origin)
    script.require(f"len({source}) == {len(value)}", subject)
    names = [script.assign(f"{source}[{n}]", subject) for n in range(len(value))]  # as of `divmod`
    return tuple(trace(value[n], script, names[n], subject, origin + n) for n in range(len(value)))


def _can_be_followed(value: Any) -> bool:
    if type(value) in (list, tuple):
        return _NUMBERS.issuperset(map(type, value))
    is_a_table = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return is_a_table or type(value) is Traced or type(value) in _NUMBERS


def _is_on_a_device(value: object) -> bool:
    return hasattr(type(value), "__cuda_array_interface__")


def _takes_us(other: object) -> bool:
    """Whether its own operator gets the turn, as it would if we were the number."""
    return not any(base.__module__ in _KNOW_NUMBERS for base in type(other).__mro__[:-1])


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        if others and _takes_us(others[0]):
            return NotImplemented
        return follow(function, *((*others, self) if reflected else (self, *others)))

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.freeze(), *others)


_function: Any
for _name in _BINARY.split():
    _function = {"divmod": divmod, "pow": pow}.get(_name) or getattr(operator, f"__{_name}__")
    setattr(Traced, f"__{_name}__", _operator(_function))
    setattr(Traced, f"__r{_name}__", _operator(_function, True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (bool, round, math.floor, math.ceil, math.trunc):
    setattr(Traced, f"__{_function.__name__}__", _operator(_function))
# Python insists that these give the real thing.
for _function in (int, float, complex, str, repr, format, hash, operator.index):
    setattr(Traced, f"__{_function.__name__}__", _conversion(_function))
