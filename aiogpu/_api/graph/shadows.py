"""Takes the place of a few globals, for the length of one line.

`type(dt)` would give a traced number away, `math.sin(t)` would hold a capture to one `t`, and
`getattr` uses a name that no line shows. None of them can be overloaded.
"""

import builtins
import cmath
import functools
import math
from collections.abc import Callable
from types import FrameType
from typing import Any

from aiogpu._api.graph import libraries
from aiogpu._api.graph.addresses import OF_A_NEW_OBJECT, NewId
from aiogpu._api.graph.holders import ABSENT
from aiogpu._api.graph.inputs import StandIns
from aiogpu._api.graph.lines import Line, Load
from aiogpu._api.graph.names import Chain
from aiogpu._api.graph.reads import Reads
from aiogpu._api.graph.tables import Table, as_a_number
from aiogpu._errors import Unreplayable
from aiogpu._runtime.traced import TRACEABLE, Traced, follow, with_options

_ACCESSORS: dict[str, tuple[Chain, ...]] = {
    "getattr": ((),),
    "hasattr": ((),),
    "setattr": (None,),
    "delattr": ((), None),
}
_OF_NUMBERS = {
    id(function)
    for function in (*vars(math).values(), *vars(cmath).values(), *TRACEABLE, min, max)
    if callable(function)
}


class Shadows:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._cast: list[tuple[dict[str, Any], str, Any, Any]] = []

    def of(self, frame: FrameType, line: Line) -> dict[str, Any]:
        """What is to take the place of each global that the line only calls."""
        loads: dict[str, list[Load]] = {}
        for load in line.loads:
            if load.scope == "global" and ("global", load.name) not in line.stores:
                loads.setdefault(load.name, []).append(load)
        shadows = {}
        for name, uses in loads.items():
            value = frame.f_globals.get(name, frame.f_builtins.get(name))
            if all(use.called and not use.attributes for use in uses):
                shadows[name] = self._function(value)
            elif libraries.is_library_module(value) and all(use.attributes for use in uses):
                shadows[name] = _module(value, uses)
        return {name: shadow for name, shadow in shadows.items() if shadow is not None}

    def cast(self, names: dict[str, Any], shadows: dict[str, Any]) -> None:
        for name, shadow in shadows.items():
            is_needed = name in _ACCESSORS or shadow in (_type, _isinstance, self._id, self._hash)
            if is_needed or StandIns.NUMBERS in self._reads.inputs.used:
                self._cast.append((names, name, names.get(name, ABSENT), shadow))
                names[name] = shadow

    def lift(self) -> None:
        while self._cast:
            names, name, before, shadow = self._cast.pop()
            if names.get(name) is shadow:
                if before is ABSENT:
                    del names[name]
                else:
                    names[name] = before

    def _function(self, value: Any) -> Any:
        if value is type:
            return _type
        if value is isinstance:
            return _isinstance
        if value is id:
            return self._id
        if value is hash:
            return self._hash
        for name, chains in _ACCESSORS.items():
            if value is getattr(builtins, name):
                return functools.partial(self._access, value, chains)
        return _following(value)

    def _id(self, value: Any) -> object:
        if not self._reads.script.is_being_written():
            return id(value)
        if (address := self._reads.addresses.require(value)) is not None:
            return address
        kind = type(value)
        if kind is self._reads.inputs.ndarray or (
            libraries.is_python_class(kind) and not issubclass(kind, tuple | frozenset)
        ):
            return NewId(value)
        raise Unreplayable(OF_A_NEW_OBJECT)

    def _hash(self, value: Any) -> int:
        if self._reads.script.is_being_written():
            self._reads.addresses.hashed(value)
        return hash(value)

    def _access(self, function: Any, chains: tuple[Chain, ...], *args: Any) -> Any:
        if self._reads.script.is_being_written():
            for chain in chains:
                self._reads.attributes.use(args[1], chain)
        if type(args[0]) in (Table, Traced) and not hasattr(real := _real(args[0]), args[1]):
            return function(real, *args[1:])  # a stand-in has the special methods of many types
        return function(*args)


class _Module:
    """A module, some of whose functions follow traced numbers."""

    def __init__(self, module: Any, functions: dict[str, Any]) -> None:
        vars(self).update(functions, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _module(module: Any, uses: list[Load]) -> _Module | None:
    names = {use.attributes[0] for use in uses}
    names -= {use.attributes[0] for use in uses if not use.called or use.attributes[1:]}
    functions = {name: _following(vars(module).get(name)) for name in names}
    functions = {name: function for name, function in functions.items() if function}
    return _Module(module, functions) if functions else None


def _following(function: Any) -> Callable[..., Any] | None:
    def call(*args: Any, **kwargs: Any) -> Any:
        numbers = tuple(map(as_a_number, args)) if function in (float, int) else args
        if not TRACEABLE.issuperset(map(type, kwargs.values())) or not all(
            type(arg) is Traced or type(arg) in TRACEABLE for arg in numbers
        ):
            return function(*args, **kwargs)
        return follow(with_options(function, kwargs), *numbers)

    return call if id(function) in _OF_NUMBERS else None


def _real(value: Any) -> Any:
    """For questions about its type, which is checked."""
    if type(value) is Table:
        return value._value
    return value.value if type(value) is Traced else value


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(_real(value), kinds)


def _type(*args: Any, **kwargs: Any) -> Any:
    return (
        args[0].__class__
        if len(args) == 1 and type(args[0]) in (Table, Traced)
        else type(*args, **kwargs)
    )
