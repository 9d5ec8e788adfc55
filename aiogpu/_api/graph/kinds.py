"""The kinds of value that are checked as a whole: by equality, by their parts, or by identity."""

import datetime
import enum
import fractions
import functools
import types
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from aiogpu._api.graph import libraries
from aiogpu._runtime.traced import TRACEABLE

VALUES = TRACEABLE | {bool, bytes, str, range, type(None), type(...), type(NotImplemented)}
VALUES |= {np.bool_, np.str_, np.longdouble, fractions.Fraction, datetime.timedelta}
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


def is_constant(value: Any) -> bool:
    """Whether it is checked by identity."""
    kind = type(value)
    if issubclass(kind, type | types.ModuleType | enum.Enum | ContextVar):
        return True
    if kind is types.FunctionType:
        return libraries.is_library(value.__globals__.get("__name__"))
    if kind is types.BuiltinFunctionType:
        return isinstance(value.__self__, types.ModuleType | None)
    if libraries.is_function(value):
        return True
    return libraries.is_library(kind.__module__) and libraries.is_pure(value)


def codes_of(member: Any) -> Iterator[types.CodeType]:
    if type(member) is types.FunctionType:
        yield member.__code__
        yield from codes_of(vars(member).get("__wrapped__"))
    for name in PARTS.get(type(member), ()):
        yield from codes_of(getattr(member, name))
