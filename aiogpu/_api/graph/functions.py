"""Finds what the user's functions carry with them: closures and default arguments."""

import types
from typing import Any

from aiogpu._api.graph.holders import Class, Slot
from aiogpu._api.graph.kinds import VALUES, codes_of
from aiogpu._api.graph.names import Chain, Names
from aiogpu._api.graph.objects import Objects
from aiogpu._api.graph.walk import Walk
from aiogpu._compiler.codes import nested_codes
from aiogpu._runtime.traced import TRACEABLE

_CONTENTS = vars(types.CellType)["cell_contents"]
_DEFAULTS = [vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")]


class Functions:
    def __init__(self, walk: Walk, objects: Objects) -> None:
        self._walk = walk
        self._objects = objects
        self._closures: dict[int, Names] = {}  # for each code object that may run, by id
        self._entering: types.CodeType | None = None

    def add(self, function: types.FunctionType, source: str, subject: str) -> None:
        script, code = self._walk.script, function.__code__
        constants = script.constant(code), script.constant(function.__globals__)
        script.require(
            "{0}.__code__ is {1} and {0}.__globals__ is {2}".format(source, *constants), subject
        )

        def use(name: str, chain: Chain) -> None:
            if name in code.co_freevars:
                n = code.co_freevars.index(name)
                cell = (function.__closure__ or ())[n]
                read = script.assign(f"{source}.__closure__[{n}]", name)
                if id(cell) in self._walk.holders:
                    script.require(f"{read} is {self._walk.holders[id(cell)].source}", name)
                else:
                    self._walk.holders[id(cell)] = Slot(cell, script, read, name, _CONTENTS)
                    self._walk.distinct[types.CellType].append(read)
                self._walk.use(self._walk.holders[id(cell)], _CONTENTS, chain)

        def call(name: str, chain: Chain) -> None:
            if not name:
                self._bound_defaults(function, source, subject)

        for inner in nested_codes(code):
            self._closures.setdefault(id(inner), Names()).add(use)
        if code is not self._entering and _has_inputs(function, self._walk.inputs.ndarray):
            self._replaceable_defaults(function, source, subject)
        else:
            self._closures[id(code)].add(call)
        self._objects.add(function, source, subject)

    def use_cell(self, code: types.CodeType, name: str, chain: Chain) -> None:
        self._closures[id(code)].use(name, chain)

    def enter(self, code: types.CodeType) -> bool:
        """Code is about to run. False if no name leads to it, so its closure is unknown."""
        self._entering = code
        for holder in list(self._walk.holders.values()):
            if type(holder) is Class:  # Python calls special methods without naming them
                for name, member in holder.before.items():
                    if any(found is code for found in codes_of(member)):
                        self._walk.use(holder, name, ())
        self._entering = None
        if id(code) in self._closures:
            self.use_cell(code, "", ())
        return id(code) in self._closures

    def _replaceable_defaults(self, function: Any, source: str, subject: str) -> None:
        """Before it is called, stand-ins can take their place, as in `lambda x, k=k: k * x`."""
        walk = self._walk
        for member in _DEFAULTS:
            slot = Slot(function, walk.script, source, f"{subject}.{member.__name__}", member)
            walk.use(walk.holders.setdefault((id(function), member), slot), member, ())

    def _bound_defaults(self, function: Any, source: str, subject: str) -> None:
        """Python has bound them by the time that a call is seen, so it is late for stand-ins."""
        walk = self._walk
        if any(values := _defaults_of(function)):
            read, subject = walk.script.constant(_defaults_of), f"{subject}.__defaults__"
            walk.visit(values, walk.script.assign(f"{read}({source})", subject), subject)


def _defaults_of(function: Any) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]:
    return function.__defaults__ or (), (*(function.__kwdefaults__ or {}).items(),)


def _has_inputs(function: Any, ndarray: type) -> bool:
    """Whether some of its defaults are numbers or arrays, and the rest are as simple to check."""
    positional, named = _defaults_of(function)
    kinds = {*map(type, positional), *(type(value) for _, value in named)}
    return kinds <= {*VALUES, ndarray} and not kinds.isdisjoint({*TRACEABLE, ndarray})
