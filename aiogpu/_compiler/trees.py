"""Takes a launch's arguments apart into their arrays and numbers, and the tree that holds those.

Launches whose trees are equal share a program, whatever their numbers are.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np

from aiogpu._compiler.frontend.outside import defaults_of, is_library
from aiogpu._compiler.ir import NUMBERS

Tree: TypeAlias = tuple[Any, ...] | None
"""None is an array or a number. Any other node starts with a word for its form."""

_CONSTANTS = (type(None), str, type, enum.Enum, np.dtype, np.ufunc, BuiltinFunctionType)


class Identity:
    """Stands for an object in a key, whether or not that can be hashed."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.value is self.value


class Flattener:
    def __init__(self, leaf_types: tuple[type, ...]) -> None:
        self._leaf_types = (*leaf_types, *NUMBERS)
        self._leaves: set[type] = set()  # those that we have met
        self.foreign: set[type] = set()  # the leaves that are other libraries' arrays
        self._forms = functools.lru_cache(256)(self._form)

    def flatten(
        self, values: Iterable[Any], leaves: list[Any], within: tuple[Any, ...] = ()
    ) -> tuple[Tree, ...]:
        """Adds to `leaves`. `within` has the functions whose closures we are in."""
        nodes: list[Tree] = []
        for value in values:
            kind: Any = type(value)
            if kind in self._leaves:
                leaves.append(value)
                nodes.append(None)
            elif kind is tuple:
                nodes.append(("tuple", self.flatten(value, leaves, within)))
            else:
                nodes.append(self._forms(kind)(value, leaves, within))
        return tuple(nodes)

    def _form(self, kind: type) -> Callable[[Any, list[Any], tuple[Any, ...]], Tree]:
        if issubclass(kind, _CONSTANTS):
            return lambda value, *_: ("constant", kind, value)
        is_ours = issubclass(kind, self._leaf_types)
        if not is_ours and hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray):
            self.foreign.add(kind)
        if is_ours or kind in self.foreign:
            self._leaves.add(kind)
            return lambda value, leaves, _: leaves.append(value)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return lambda value, *rest: ("struct", kind, kind._fields, self.flatten(value, *rest))
        if dataclasses.is_dataclass(kind):
            return functools.partial(self._dataclass, [f.name for f in dataclasses.fields(kind)])
        if kind is FunctionType:
            return self._function
        if kind in (MethodType, functools.partial):
            return self._partial
        return self._other

    def _dataclass(self, names: list[str], value: Any, leaves: list[Any], within: Any) -> Tree:
        fields = {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
        return "struct", type(value), tuple(fields), self.flatten(fields.values(), leaves, within)

    def _function(self, function: FunctionType, leaves: list[Any], within: Any) -> Tree:
        """By its code, so that a closure or a lambda can be made anew for each launch."""
        if is_library(function.__module__) or function in within:
            return "object", Identity(function)
        code, defaults = function.__code__, defaults_of(function)
        held = [*(cell.cell_contents for cell in function.__closure__ or ()), *defaults.values()]
        inner = self.flatten(held, leaves, (*within, function))
        return "function", code, Identity(function.__globals__), tuple(defaults), inner

    def _partial(self, value: Any, leaves: list[Any], within: Any) -> Tree:
        if type(value) is MethodType:
            parts, keywords = [value.__func__, value.__self__], {}
        else:
            parts, keywords = [value.func, *value.args], value.keywords
        inner = self.flatten([*parts, *keywords.values()], leaves, (*within, None))
        return "partial", tuple(keywords), inner

    def _other(self, value: Any, leaves: list[Any], within: Any) -> Tree:
        """What a function refers to is read as a kernel's own constants are."""
        return (
            ("object", Identity(value)) if within or callable(value) else ("unusable", type(value))
        )
