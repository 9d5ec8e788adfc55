"""Finds what a function can reach, and writes the checks that a later call would find the same.

Only names are known, not whose they are. So an attribute's name counts for every object that has
been found so far, and what it leads to is found in turn. Objects are checked by their contents and
not by identity, so one capture serves every instance of a class, and keeps none alive.
"""

from __future__ import annotations

import enum
import functools
import os
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from aiogpu._api.graph import libraries
from aiogpu._api.graph.caches import asking
from aiogpu._api.graph.functions import Functions
from aiogpu._api.graph.holders import Dict, Items
from aiogpu._api.graph.inputs import ALIASES, Inputs
from aiogpu._api.graph.kinds import PARTS, VALUES, is_constant
from aiogpu._api.graph.modules import Modules
from aiogpu._api.graph.objects import Objects
from aiogpu._api.graph.tables import KINDS
from aiogpu._api.graph.walk import Walk
from aiogpu._errors import Unreplayable
from aiogpu._runtime.script import Script
from aiogpu._runtime.traced import TRACEABLE

_MOST_LINES = 50_000


class Reads(Walk):
    """Tells the kinds of value apart, and hands each to what knows it."""

    def __init__(self, script: Script, inputs: Inputs) -> None:
        super().__init__(script, inputs)
        self.objects = Objects(self)
        self.functions = Functions(self, self.objects)
        self.modules = Modules(self, self.objects)
        self.finalized: set[str] = set()  # the names under which it finds classes with a `__del__`

    def arguments(self, values: Sequence[Any], source: str, subjects: Sequence[str]) -> list[Any]:
        """What the function is to be given."""
        return self.unpack(values, source, subjects, True)

    def tell_apart(self, value: Any, source: str, subject: str) -> None:
        """Check only which of the objects that were found this is, if any."""
        if id(value) in self.sources:
            self.script.require(f"{source} is {self.sources[id(value)]}", subject)
        elif not (is_constant(value) or type(value) in PARTS or isinstance(value, tuple)):
            self.note(value, value, source, subject)
            self.distinct[type(value)].append(source)

    def finish(self) -> None:
        """The function has returned."""
        # Where it may have assigned what was there already, a replay needs that to be there too.
        checked: set[tuple[int, Any]] = set()
        while unchecked := [
            (holder, key)
            for holder in self.holders.values()
            for key in holder.stored - holder.given.keys()
            if key in holder.before and (id(holder), key) not in checked
        ]:
            for holder, key in unchecked:
                checked.add((id(holder), key))
                self._read(holder, key, False)
        for holder in self.holders.values():
            if holder.missed and not holder.whole:
                self.script.require(holder.missing(), holder.subject or "a global")

    def require_distinct(self) -> None:
        for sources in self.distinct.values():
            if len(sources) > 1:
                ids = ", ".join(f"id({source})" for source in sources)
                self.script.require(f"len({{{ids}}}) == {len(sources)}", ALIASES)

    def close(self) -> None:
        """Its callbacks refer back to it, which would leave what it has found to the collector."""
        self.addresses.close()
        for part in (self.objects, self.functions, self.modules, self):
            vars(part).clear()

    def identify(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        script, kind = self.script, type(value)
        if len(script.lines) > _MOST_LINES:
            raise Unreplayable("it reaches more Python objects than are worth checking")
        if kind in TRACEABLE:
            return self.inputs.number(value, source, subject, replaceable)
        if kind is str and "%" in value:
            self.addresses.may_format()
            self.objects.look_into_namespaces()
        if replaceable and (stand_in := self._stand_in(value, source, subject)) is not None:
            return stand_in
        if kind in VALUES or issubclass(kind, np.dtype):
            script.require_value(source, value, subject)
        elif id(value) in self._given:
            script.require(f"{source} is {self.sources[id(value)]}", subject)
            if (given := self._given[id(value)][1]) is not value and not replaceable:
                raise Unreplayable(f"nothing can stand in for {subject}")
            return given
        elif is_constant(value):
            script.require_identity(source, value, subject)
            self.note(value, value, source, subject)
            self._constant(value, source, subject)
        else:
            script.require(f"type({source}) is {script.constant(kind)}", subject)
            return self._object(value, source, subject, replaceable)
        return value

    def open(self, value: Any, chain: tuple[str, ...]) -> None:
        if libraries.is_library_module(value):
            self.modules.open(value, chain)
        elif (holder := self.holders.get(id(value))) is not None and not holder.whole:
            if type(holder) is Dict:
                self.open_dict(holder)
            elif type(holder) is Items and (chain != ("append",) or type(value) is not list):
                holder.whole = True
                items, subjects = (
                    [*holder.before.values()],
                    [*map(holder.subject_of, holder.before)],
                )
                given = self.unpack(
                    items, holder.listing(), subjects, holder.takes_stand_ins, holder.variables
                )
                for n, item in enumerate(given):
                    self.give(holder, n, item)

    def _stand_in(self, value: Any, source: str, subject: str) -> Any:
        """For the kinds of value that are checked only as far as they are used, or else None."""
        kind = type(value)
        given: Any = None
        if id(value) in self._given:
            return None
        if kind is functools._lru_cache_wrapper:
            given = asking(value, source, subject, self.script, self.sources, self.visit)
        elif kind in KINDS:
            given = self.inputs.table(value, source, subject, self.visit)
        if given is not None:
            self.script.require(f"type({source}) is {self.script.constant(kind)}", subject)
            self.sources[id(given)] = source
            if kind is not str:  # equal strings may be one object or two
                self.note(value, given, source, subject)
                self.distinct[kind].append(source)
        return given

    def _constant(self, value: Any, source: str, subject: str) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            if not libraries.is_library_module(value):
                names = self.dict_of(vars(value), None, value.__name__)
                self.attributes.add(functools.partial(self.use, names))
        elif issubclass(kind, type) and not libraries.is_library(value.__module__):
            if not (libraries.is_transparent(value) or issubclass(value, BaseException)):
                raise Unreplayable(f"it uses {subject}, a class whose state cannot be checked")
            self.objects.add_class(value)
            if hasattr(value, "__del__"):
                self.finalized.add(subject.rpartition(".")[2])
        elif issubclass(kind, enum.Enum):
            self.objects.add(value, source, subject)
            self.attributes.use("_value_", ())
        elif kind is ContextVar:
            self.objects.forbid(("set", "reset"), subject)
            read = f"{self.script.constant(_value_of)}({source})"
            self.visit(_value_of(value), self.script.assign(read, subject), subject)
        else:
            self.modules.add(value, source, subject)

    def _object(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        script, kind = self.script, type(value)
        if kind is functools.partial and replaceable:
            return self._partial(value, source, subject)
        if kind in PARTS or kind is types.BuiltinMethodType:
            self._parts(value, source, subject)
            return value
        if issubclass(kind, tuple | frozenset) and libraries.is_transparent(kind):
            self.objects.add(value, source, subject)
            return self._tuple(value, source, subject, replaceable)
        is_array = issubclass(kind, self.inputs.ndarray)
        given = self.inputs.array(value, source, subject, replaceable) if is_array else value
        self.note(value, given, source, subject)
        if not is_array:  # those are told apart where their addresses are checked
            self.distinct[value.__code__ if kind is types.FunctionType else kind].append(source)
        if kind is np.ndarray:
            self.inputs.host_array(value, source, subject)
            self.objects.forbid(("dump",), subject)
        elif value is os.environ:
            script.require(f"{source} is {script.constant(value)}", subject)
            self.inputs.environment()
        elif kind is weakref.ref:
            self.visit(value(), script.assign(f"{source}()", subject), subject)
        elif kind is types.FunctionType:
            self.functions.add(value, source, subject)
        elif is_array or libraries.is_transparent(kind):
            self.objects.add(value, source, subject)
            if issubclass(kind, dict | types.MappingProxyType):
                self.dict_of(value, source, subject)
            elif issubclass(kind, list | deque | set):
                self.holders[id(value)] = Items(value, script, source, subject)
            for name in ("default_factory", "maxlen"):
                if issubclass(kind, defaultdict | deque) and hasattr(value, name):
                    read = script.assign(f"{source}.{name}", subject)
                    self.visit(getattr(value, name), read, subject)
        else:
            self.objects.add_opaque(value, source, subject)
        return given

    def _partial(self, value: Any, source: str, subject: str) -> Any:
        """Its positional arguments cannot be assigned to, so their stand-ins need a new one."""
        _, args, _ = (
            self.visit(
                getattr(value, name),
                self.script.assign(f"{source}.{name}", subject),
                subject,
                replaceable=name == "args",
            )
            for name in PARTS[functools.partial]
        )
        given = value
        if args is not value.args:
            state = value.func, args, value.keywords, vars(value)
            (given := functools.partial(value.func)).__setstate__(state)  # type: ignore[attr-defined]
        self.note(value, given, source, subject)
        self.distinct[functools.partial].append(source)
        return given

    def _parts(self, value: Any, source: str, subject: str) -> None:
        kind = type(value)
        for name in PARTS.get(kind, ("__self__", "__name__")):
            self.visit(
                getattr(value, name), self.script.assign(f"{source}.{name}", subject), subject
            )
        if kind is types.BuiltinMethodType:
            self.attributes.use(value.__name__, ())
        elif kind is functools.cached_property:
            self.attributes.use(value.attrname, None)
        self.addresses.add(value, value, source, subject)  # which keeps its id from being reused
        self.sources[id(value)] = source

    def _tuple(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        base: Any = tuple if isinstance(value, tuple) else frozenset
        items = [*base.__iter__(value)]
        if type(value) is not base:
            source = f"(*{self.script.constant(base.__iter__)}({source}),)"
        subjects = [f"{subject}[{n}]" for n in range(len(items))]
        replaceable = replaceable and base is tuple and not getattr(value, "__dict__", None)
        given = self.unpack(items, source, subjects, replaceable)
        if all(new is old for new, old in zip(given, items, strict=True)):
            return value
        return tuple.__new__(type(value), given)


def _value_of(variable: ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()
