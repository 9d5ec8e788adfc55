"""Finds the attributes of instances and classes, as the function comes to name them."""

import enum
import functools
import types
from collections.abc import Collection
from typing import Any

from aiogpu._api.graph import libraries
from aiogpu._api.graph.holders import Class, Holder, Slot
from aiogpu._api.graph.names import Chain, Names
from aiogpu._api.graph.tables import OPERATORS
from aiogpu._api.graph.walk import Walk
from aiogpu._errors import Unreplayable

# Special methods whose absence a function can depend on, without an error.
_OPTIONAL = "bool contains eq get getattr getattribute hash iter len missing ne set setattr"
_SPECIAL = {f"__{name}__" for name in _OPTIONAL.split()} | {*OPERATORS}
# An object with one of these special methods can be used without naming an attribute.
_UNNAMED = """
    call iter next getattr getitem len bool contains enter aenter await aiter index float add
"""
# NumPy and CuPy read these from any object, as in `np.shape(mesh)`, where no line names them.
_PROBED = {"dtype", "imag", "ndim", "real", "shape", "size", "__cuda_array_interface__"}


class Objects:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._reflection = Names()  # its one name is used once any attribute may be
        self._namespaces = Names()  # the same, for namespaces

    def reflect(self) -> None:
        """The function may use attributes that it does not name."""
        self._reflection.use("", ())

    def look_into_namespaces(self) -> None:
        """The function may compare or print one, which reads all of its attributes."""
        self._namespaces.use("", ())

    def add_class(self, kind: type) -> None:
        for base in (*kind.__mro__, *type(kind).__mro__):
            if id(base) not in self._walk.holders and libraries.is_python_class(base):
                source = self._walk.script.constant(base)
                holder = self._walk.holders[id(base)] = Class(
                    base, self._walk.script, source, base.__name__
                )
                self._walk.attributes.add(functools.partial(self._walk.use, holder))
                holder.missed |= _SPECIAL - holder.before.keys()
                for name in _PROBED.intersection(holder.before):
                    self._walk.use(holder, name, ())
                self._reflection.add(functools.partial(self._all_of_class, holder))
                for member in base if isinstance(base, enum.EnumType) else ():  # type: ignore[var-annotated]
                    self._walk.visit(member, self._walk.script.constant(member), str(member))

    def add(self, value: Any, source: str, subject: str) -> None:
        self.add_class(kind := type(value))
        if kind.__dictoffset__:
            read, names = f"{source}.__dict__", vars(value)
            if kind is not types.FunctionType:  # whose attributes are seldom used
                read = self._walk.script.assign(read, subject)
            if id(names) in self._walk.sources:
                self._walk.script.require(f"{read} is {self._walk.sources[id(names)]}", subject)
            holder = self._walk.dict_of(names, read, subject)
            self._walk.attributes.add(functools.partial(self._walk.use, holder))
            for name in _PROBED.intersection(names):
                self._walk.use(holder, name, ())
            if not isinstance(value, enum.Enum | types.FunctionType):
                self._reflection.add(lambda *_: self._walk.open_dict(holder))
            if libraries.has_base(kind, libraries.NAMESPACES):
                self._namespaces.add(lambda *_: self._walk.open_dict(holder))
            elif libraries.has_base(kind, libraries.WRAPPERS):
                self._walk.open_dict(holder)
        for base in filter(libraries.is_python_class, kind.__mro__):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    slot = Slot(value, self._walk.script, source, f"{subject}.{name}", member)
                    self._slot(
                        self._walk.holders.setdefault((id(value), member), slot), member, name
                    )

    def add_opaque(self, value: Any, source: str, subject: str) -> None:
        """One whose state is not all in its attributes. The function may only pass it around."""
        walk, kind = self._walk, type(value)
        reason = f"{subject} is of the class {kind.__name__}, whose state cannot be checked"
        if kind.__hash__ is None or any(hasattr(value, f"__{n}__") for n in _UNNAMED.split()):
            raise Unreplayable(reason)
        walk.script.require_identity(source, value, subject)  # it may be compared or printed
        inherited = {n for n in dir(object) if getattr(kind, n) is getattr(object, n)}
        self.forbid({*dir(value)} - inherited, subject)
        if type(names := getattr(value, "__dict__", None)) is dict:  # it may gain attributes
            holder = walk.dict_of(names, f"{source}.__dict__", subject)
            walk.attributes.add(functools.partial(walk.use, holder))

    def forbid(self, names: Collection[str], subject: str) -> None:
        def use(name: str, chain: Chain) -> None:
            if name in names and name not in ("__class__", "__name__"):
                # In `self.log.debug`, the first name is the object's own.
                name = chain[0] if chain and subject.endswith(f".{name}") else name
                raise Unreplayable(f"it uses {subject}.{name}, which a replay could not do again")

        self._walk.attributes.add(use)

    def _all_of_class(self, holder: Holder, *_: object) -> None:
        for name in holder.before:
            if not name.startswith("_"):
                self._walk.attributes.use(name, ())

    def _slot(self, slot: Holder, key: Any, name: str) -> None:
        if name in _PROBED:
            self._walk.use(slot, key, ())
        self._walk.attributes.add(
            lambda used, chain: self._walk.use(slot, key, chain) if used == name else None
        )
        self._reflection.add(lambda *_: self._walk.use(slot, key, ()))
        self._reflection.add(lambda *_: self._walk.use(slot, key, None))
