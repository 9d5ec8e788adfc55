"""Finds what a function can reach, and writes the checks that a later call would find the same.

Only names are known, not whose they are. So an attribute's name counts for every object that has
been found so far, and what it leads to is found in turn. Objects are checked by their contents and
not by identity, so one capture serves every instance of a class, and keeps none alive.
"""

from __future__ import annotations

import enum
import functools
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from aiogpu._api.graph import libraries
from aiogpu._api.graph.caches import asking
from aiogpu._api.graph.holders import ABSENT, Class, Dict, Holder, Items, Slot
from aiogpu._api.graph.inputs import ALIASES, Inputs, StandIns
from aiogpu._api.graph.kinds import PARTS, VALUES, codes_of, is_constant, nested_codes
from aiogpu._api.graph.names import Chain, Names
from aiogpu._errors import Unreplayable
from aiogpu._runtime.script import Script
from aiogpu._runtime.traced import TRACEABLE

_FEW = 64  # values in one container. More are compared at once, and cannot be traced
_MOST_LINES = 50_000
# Special methods whose absence a function can depend on, without an error.
_SPECIAL = {"__bool__", "__eq__", "__getattr__", "__getattribute__", "__len__", "__setattr__"}
_CONTENTS = vars(types.CellType)["cell_contents"]
# An object with one of these special methods can be used without naming an attribute.
_UNNAMED = "call iter next getitem len bool contains enter aenter await aiter index float add"


class Reads:
    """A value comes with its `source` in the script, and its `subject` as the user would say it."""

    def __init__(self, script: Script, inputs: Inputs) -> None:
        self.script = script
        self.inputs = inputs
        self.attributes = Names()
        self.holders: dict[object, Holder] = {}
        self.sources: dict[int, str] = {}  # of the objects that were there before, by id
        self._given: dict[int, tuple[Any, Any]] = {}  # each object, and what stands in for it
        self._distinct: dict[object, list[str]] = defaultdict(list)  # those that could be one
        self._closures: dict[int, Names] = {}  # for each code object that may run, by id
        self._opened: set[int] = set()
        self._reflection = Names()  # its one name is used once any attribute may be
        self._namespaces = Names()  # the same, for namespaces

    def arguments(self, values: Sequence[Any], source: str, subjects: Sequence[str]) -> list[Any]:
        """What the function is to be given."""
        return self._unpack(values, source, subjects, True)

    def visit(self, value: Any, source: str, subject: str, replaceable: bool = False) -> Any:
        """Check a value that the function may do anything with. Returns what stands in for it."""
        given = self._identify(value, source, subject, replaceable)
        self._open(value, ())
        return given

    def use_global(self, names: dict[str, Any], name: str, chain: Chain) -> None:
        self._use(self._dict(names, None, ""), name, chain)

    def use_cell(self, code: types.CodeType, name: str, chain: Chain) -> None:
        self._closures[id(code)].use(name, chain)

    def enter(self, code: types.CodeType) -> bool:
        """Code is about to run. False if no name leads to it, so its closure is unknown."""
        for holder in list(self.holders.values()):
            if type(holder) is Class:  # Python calls special methods without naming them
                for name, member in holder.before.items():
                    if any(found is code for found in codes_of(member)):
                        self._use(holder, name, ())
        if id(code) in self._closures:
            self.use_cell(code, "", ())
        return id(code) in self._closures

    def reflect(self) -> None:
        """The function may use attributes that it does not name."""
        self._reflection.use("", ())

    def look_into_namespaces(self) -> None:
        """The function may compare or print one, which reads all of its attributes."""
        self._namespaces.use("", ())

    def library_object(self, value: Any, source: str, subject: str) -> None:
        """A function, a class or a constant, which is taken to stay what it is."""
        if libraries.full_name(value) in libraries.REFLECTIVE:
            self.reflect()
        elif value is type:
            self.inputs.forbid(StandIns.NUMBERS, "it looks at the types of numbers")
        elif not libraries.is_pure(value):
            raise Unreplayable(f"it uses {subject}, which a replay could not do again")
        elif getattr(value, "__name__", "") == "get_array_module":
            self._open(np, ())
        if name := libraries.where_it_wraps(value):
            inner = self.script.assign(f"{source}.{name}", subject)
            self.visit(getattr(value, name), inner, subject)

    def tell_apart(self, value: Any, source: str, subject: str) -> None:
        """Check only which of the objects that were found this is, if any."""
        if id(value) in self.sources:
            self.script.require(f"{source} is {self.sources[id(value)]}", subject)
        elif not (is_constant(value) or type(value) in PARTS or isinstance(value, tuple)):
            self._note(value, value, source)
            self._distinct[type(value)].append(source)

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
        for sources in self._distinct.values():
            if len(sources) > 1:
                ids = ", ".join(f"id({source})" for source in sources)
                self.script.require(f"len({{{ids}}}) == {len(sources)}", ALIASES)

    def close(self) -> None:
        """Its callbacks refer back to it, which would leave what it has found to the collector."""
        vars(self).clear()

    def _use(self, holder: Holder, key: Any, chain: Chain) -> None:
        if chain is None:
            holder.stored.add(key)
            if not (type(holder) is Class and hasattr(type(holder.before.get(key)), "__set__")):
                return
        self._read(holder, key, holder.takes_stand_ins)
        if key in holder.given:
            self._open(holder.before[key], chain or ())

    def _read(self, holder: Holder, key: Any, replaceable: bool) -> None:
        old = holder.before.get(key, ABSENT)
        if key in holder.given:
            return
        if key in holder.stored and holder.entries().get(key, ABSENT) is not old:
            return  # it has been overwritten, so what it was does not matter
        if old is ABSENT:
            holder.missed.add(key)
            return
        holder.given[key] = old
        source = self.script.assign(holder.getting(key), subject := holder.subject_of(key))
        self._give(holder, key, self._identify(old, source, subject, replaceable))

    def _give(self, holder: Holder, key: Any, given: Any) -> None:
        holder.given[key] = given
        if given is not holder.before[key]:
            holder.put(holder.target, key, given)

    def _identify(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        script, kind = self.script, type(value)
        if len(script.lines) > _MOST_LINES:
            raise Unreplayable("it reaches more Python objects than are worth checking")
        if kind in TRACEABLE:
            return self.inputs.number(value, source, subject, replaceable)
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
            self._note(value, value, source)
            self._constant(value, source, subject)
        else:
            script.require(f"type({source}) is {script.constant(kind)}", subject)
            return self._object(value, source, subject, replaceable)
        return value

    def _stand_in(self, value: Any, source: str, subject: str) -> Any:
        """For the kinds of value that are checked only as far as they are used, or else None."""
        kind = type(value)
        given: Any = None
        if id(value) in self._given:
            return None
        if kind is functools._lru_cache_wrapper:
            given = asking(value, source, subject, self.script, self.sources, self.visit)
        elif kind in (list, np.ndarray, str):
            given = self.inputs.table(value, source, subject)
        if given is not None:
            self.script.require(f"type({source}) is {self.script.constant(kind)}", subject)
            self.sources[id(given)] = source
            if kind is not str:  # equal strings may be one object or two
                self._note(value, given, source)
                self._distinct[kind].append(source)
        return given

    def _note(self, value: Any, given: Any, source: str) -> None:
        self._given[id(value)] = value, given
        self.sources[id(value)] = self.sources[id(given)] = source

    def _constant(self, value: Any, source: str, subject: str) -> None:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            if not libraries.is_library_module(value):
                names = self._dict(vars(value), None, value.__name__)
                self.attributes.add(functools.partial(self._use, names))
        elif issubclass(kind, type) and not libraries.is_library(value.__module__):
            if not (libraries.is_transparent(value) or issubclass(value, BaseException)):
                raise Unreplayable(f"it uses {subject}, a class whose state cannot be checked")
            self._class(value)
        elif issubclass(kind, enum.Enum):
            self._attributes_of(value, source, subject)
            self.attributes.use("_value_", ())
        elif kind is ContextVar:
            self.attributes.add(_refusing(("set", "reset"), subject))
            read = f"{self.script.constant(_value_of)}({source})"
            self.visit(_value_of(value), self.script.assign(read, subject), subject)
        else:
            self.library_object(value, source, subject)

    def _object(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        script, kind = self.script, type(value)
        if kind in PARTS or kind is types.BuiltinMethodType:
            self._parts(value, source, subject)
            return value
        if issubclass(kind, tuple | frozenset) and libraries.is_transparent(kind):
            self._attributes_of(value, source, subject)
            return self._tuple(value, source, subject, replaceable)
        is_array = issubclass(kind, self.inputs.ndarray)
        given = self.inputs.array(value, source, subject, replaceable) if is_array else value
        self._note(value, given, source)
        if not is_array:  # those are told apart where their addresses are checked
            self._distinct[value.__code__ if kind is types.FunctionType else kind].append(source)
        if kind is np.ndarray:
            self.inputs.host_array(value, source, subject)
        elif kind is weakref.ref:
            self.visit(value(), script.assign(f"{source}()", subject), subject)
        elif kind is types.FunctionType:
            self._function(value, source, subject)
        elif is_array or libraries.is_transparent(kind):
            self._attributes_of(value, source, subject)
            if issubclass(kind, dict | types.MappingProxyType):
                self._dict(value, source, subject)
            elif issubclass(kind, list | deque | set):
                self.holders[id(value)] = Items(value, script, source, subject)
            for name in ("default_factory", "maxlen"):
                if issubclass(kind, defaultdict | deque) and hasattr(value, name):
                    read = script.assign(f"{source}.{name}", subject)
                    self.visit(getattr(value, name), read, subject)
        elif kind.__hash__ is None or any(hasattr(value, f"__{n}__") for n in _UNNAMED.split()):
            raise Unreplayable(f"it uses {subject}, a {kind.__name__} that cannot be checked")
        else:
            script.require_identity(source, value, subject)  # it may be compared or printed
            self.attributes.add(_refusing(dir(value), subject))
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
        self._given[-id(value)] = value, value  # keeps its id from being used again
        self.sources[id(value)] = source

    def _tuple(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        base: Any = tuple if isinstance(value, tuple) else frozenset
        items = [*base.__iter__(value)]
        if type(value) is not base:
            source = f"(*{self.script.constant(base.__iter__)}({source}),)"
        subjects = [f"{subject}[{n}]" for n in range(len(items))]
        replaceable = replaceable and base is tuple and not getattr(value, "__dict__", None)
        given = self._unpack(items, source, subjects, replaceable)
        if all(new is old for new, old in zip(given, items, strict=True)):
            return value
        return tuple.__new__(type(value), given)

    def _unpack(
        self, items: Sequence[Any], source: str, subjects: Sequence[str], replaceable: bool
    ) -> list[Any]:
        script, subject = self.script, subjects[0].rpartition("[")[0] if subjects else ""
        if len(items) > _FEW and VALUES.issuperset(map(type, items)):
            script.require_value(script.assign(f"(*{source},)", subject), tuple(items), subject)
            return list(items)
        names = [f"v{len(script.lines)}_{n}" for n in range(len(items))]
        script.add(f"[{', '.join(names)}] = {source}", subject or "the number of items")
        return [
            self.visit(item, name, its_subject, replaceable)
            for item, name, its_subject in zip(items, names, subjects, strict=True)
        ]

    def _open(self, value: Any, chain: tuple[str, ...]) -> None:
        """Look inside a container or a library's module, as far as the chain of attributes asks."""
        if libraries.is_library_module(value):
            if chain:
                self._library_attribute(value, chain[0], chain[1:])
            elif id(value) not in self._opened:
                self._opened.add(id(value))
                self.attributes.add(functools.partial(self._in_module, value, set(dir(value))))
        elif (holder := self.holders.get(id(value))) is not None and not holder.whole:
            if type(holder) is Dict:
                self._open_dict(holder)
            elif type(holder) is Items and (chain != ("append",) or type(value) is not list):
                holder.whole = True
                items, subjects = (
                    [*holder.before.values()],
                    [*map(holder.subject_of, holder.before)],
                )
                given = self._unpack(items, holder.listing(), subjects, holder.takes_stand_ins)
                for n, item in enumerate(given):
                    self._give(holder, n, item)

    def _open_dict(self, holder: Dict) -> None:
        if holder.whole:
            return
        holder.whole, keys, script = True, tuple(holder.before), self.script
        if all(type(key) is str for key in keys):
            script.require(f"{holder.listing()} == {script.constant(keys)}", holder.subject)
        else:
            self._unpack(keys, holder.listing(), [f"{holder.subject}[...]"] * len(keys), False)
            holder.key_sources = {
                key: self.sources[id(key)] for key in keys if id(key) in self.sources
            }
        for key in keys:
            self._use(holder, key, ())

    def _in_module(self, module: Any, names: set[str], name: str, chain: Chain) -> None:
        if name in names:
            self._library_attribute(module, name, chain or ())

    def _library_attribute(self, module: Any, name: str, chain: tuple[str, ...]) -> None:
        value, subject = getattr(module, name, None), f"{module.__name__}.{name}"
        if libraries.is_library_module(value):
            self._open(value, chain)
            return
        if is_constant(value) and libraries.is_pure(value):
            self.library_object(value, self.script.constant(value), subject)
        elif value is not None:
            read = self.script.assign(f"{self.script.constant(module)}.{name}", subject)
            self.visit(value, read, subject)
        for n, attribute in enumerate(chain):
            self.attributes.use(attribute, chain[n + 1 :])

    def _dict(self, target: Any, source: str | None, subject: str) -> Dict:
        """Without a source it is a module's, and so the same at every call."""
        if id(target) not in self.holders:
            source = source or self.script.constant(target)
            self.holders[id(target)] = Dict(target, self.script, source, subject)
            self._note(target, target, source)
        holder: Dict = self.holders[id(target)]  # type: ignore[assignment]
        return holder

    def _class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            if id(base) not in self.holders and libraries.is_python_class(base):
                source = self.script.constant(base)
                holder = self.holders[id(base)] = Class(base, self.script, source, base.__name__)
                self.attributes.add(functools.partial(self._use, holder))
                holder.missed |= _SPECIAL - holder.before.keys()
                self._reflection.add(functools.partial(self._all_of_class, holder))
                for member in base if isinstance(base, enum.EnumType) else ():  # type: ignore[var-annotated]
                    self.visit(member, self.script.constant(member), str(member))

    def _all_of_class(self, holder: Holder, *_: object) -> None:
        for name in holder.before:
            if not name.startswith("_"):
                self.attributes.use(name, ())

    def _attributes_of(self, value: Any, source: str, subject: str) -> None:
        self._class(kind := type(value))
        if kind.__dictoffset__:
            read, names = f"{source}.__dict__", vars(value)
            if kind is not types.FunctionType:  # whose attributes are seldom used
                read = self.script.assign(read, subject)
            if id(names) in self.sources:
                self.script.require(f"{read} is {self.sources[id(names)]}", subject)
            holder = self._dict(names, read, subject)
            self.attributes.add(functools.partial(self._use, holder))
            if not isinstance(value, enum.Enum | types.FunctionType):
                self._reflection.add(lambda *_: self._open_dict(holder))
            if libraries.has_base(kind, libraries.NAMESPACES):
                self._namespaces.add(lambda *_: self._open_dict(holder))
            elif libraries.has_base(kind, libraries.WRAPPERS):
                self._open_dict(holder)
        for base in filter(libraries.is_python_class, kind.__mro__):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    slot = Slot(value, self.script, source, f"{subject}.{name}", member)
                    self._slot(self.holders.setdefault((id(value), member), slot), member, name)

    def _slot(self, slot: Holder, key: Any, name: str) -> None:
        self.attributes.add(
            lambda used, chain: self._use(slot, key, chain) if used == name else None
        )
        self._reflection.add(lambda *_: self._use(slot, key, ()))
        self._reflection.add(lambda *_: self._use(slot, key, None))

    def _function(self, function: types.FunctionType, source: str, subject: str) -> None:
        script, code = self.script, function.__code__
        constants = script.constant(code), script.constant(function.__globals__)
        script.require(
            "{0}.__code__ is {1} and {0}.__globals__ is {2}".format(source, *constants), subject
        )

        def use(name: str, chain: Chain) -> None:
            if name in code.co_freevars:
                n = code.co_freevars.index(name)
                cell = (function.__closure__ or ())[n]
                read = script.assign(f"{source}.__closure__[{n}]", name)
                if id(cell) in self.holders:
                    script.require(f"{read} is {self.holders[id(cell)].source}", name)
                else:
                    self.holders[id(cell)] = Slot(cell, script, read, name, _CONTENTS)
                    self._distinct[types.CellType].append(read)
                self._use(self.holders[id(cell)], _CONTENTS, chain)

        def call(name: str, chain: Chain) -> None:
            for defaults in ("__defaults__", "__kwdefaults__") if not name else ():
                if value := getattr(function, defaults):
                    self.visit(value, script.assign(f"{source}.{defaults}", subject), subject)

        for inner in nested_codes(code):
            self._closures.setdefault(id(inner), Names()).add(use)
        self._closures[id(code)].add(call)
        self._attributes_of(function, source, subject)


def _refusing(names: Sequence[str], subject: str) -> Callable[[str, Chain], None]:
    def use(name: str, chain: Chain) -> None:
        if name in names and name not in ("__class__", "__name__"):
            raise Unreplayable(f"it uses {subject}.{name}, which a replay could not do again")

    return use


def _value_of(variable: ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()
