"""Numbers that change from call to call, followed through a capture."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._runtime.script import Script

TRACEABLE = frozenset({int, float, complex, *(np.dtype(code).type for code in "bBhHiIlLqQefdFD")})
"""Exactly these types. `True` and an `IntEnum` are told by identity, so nothing can stand in."""
_NUMBERS = TRACEABLE | {bool, np.bool_}
_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor"


class Traced:
    """Stands for a number during a capture, and writes its arithmetic into the capture's script.

    The device reads it from memory, so each replay can give another. A comparison holds the
    capture to its outcome, and any other use to the number itself.
    """

    __slots__ = ("value", "source", "subject", "_script")

    def __init__(self, value: Any, script: Script, source: str, subject: str) -> None:
        self.value = value
        self.source = source  # the script's variable
        self.subject = subject
        self._script = script
        script.require(f"type({source}) is {script.constant(type(value))}", subject)

    def freeze(self) -> Any:
        """The number itself. The capture then holds for that value only."""
        if self._script.thread == threading.get_ident():
            self._script.require_value(self.source, self.value, self.subject)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance` and `match`

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):  # libraries probe for protocols
            raise AttributeError(name)
        if name in ("real", "imag"):
            return follow(operator.attrgetter(name), self)
        return getattr(self.value if name in ("dtype", "shape", "ndim") else self.freeze(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.freeze(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        for arg in (*args, *kwargs.get("out", ())):
            if hasattr(type(arg), "__cuda_array_interface__"):
                return arg.__array_ufunc__(ufunc, method, *args, **kwargs)
        if method != "__call__" or kwargs:
            return getattr(ufunc, method)(*map(frozen, args), **kwargs)
        return follow(ufunc, *args)

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.value), (self.freeze(),)

    def __copy__(self) -> Traced:
        return self

    def __deepcopy__(self, memo: object) -> Traced:
        return self


def frozen(value: Any) -> Any:
    return value.freeze() if type(value) is Traced else value


def follow(function: Callable[..., Any], *args: Any) -> Any:
    """Call a pure function of numbers, now and before each replay."""
    traced = next((arg for arg in args if type(arg) is Traced), None)
    if traced is None or not all(type(arg) is Traced or type(arg) in _NUMBERS for arg in args):
        return function(*map(frozen, args))
    script, values = traced._script, [arg.value if type(arg) is Traced else arg for arg in args]
    if script.thread != threading.get_ident():
        return function(*values)
    try:
        value = function(*values)
    except Exception:  # which the user's code may catch
        return function(*map(frozen, args))
    sources = (arg.source if type(arg) is Traced else script.constant(arg) for arg in args)
    source = script.assign(f"{script.constant(function)}({', '.join(sources)})", traced.subject)
    if type(value) in TRACEABLE:
        return Traced(value, script, source, traced.subject)
    script.require_value(source, value, traced.subject)
    return value


def _operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        if others and hasattr(type(others[0]), "__cuda_array_interface__"):
            return NotImplemented  # the array's own operator takes us as we are
        return follow(function, *((*others, self) if reflected else (self, *others)))

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.freeze(), *others)


_function: Any
for _name in _BINARY.split():
    _function = {"divmod": divmod, "pow": pow}.get(_name) or getattr(operator, f"__{_name}__")
    setattr(Traced, f"__{_name}__", _operator(_function, False))
    setattr(Traced, f"__r{_name}__", _operator(_function, True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _operator(getattr(operator, _name), False))
for _function in (bool, round, math.floor, math.ceil, math.trunc):
    setattr(Traced, f"__{_function.__name__}__", _operator(_function, False))
# Python insists that these give the real thing.
for _function in (int, float, complex, str, repr, format, hash, operator.index):
    setattr(Traced, f"__{_function.__name__}__", _conversion(_function))
