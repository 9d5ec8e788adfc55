"""Holds a capture to the very objects whose addresses it learns, from `id`, `hash` or `repr`.

Any other object is checked only by its contents.
"""

import types
from typing import Any, NoReturn

from aiogpu._api.graph import libraries
from aiogpu._api.graph.names import Names
from aiogpu._errors import Unreplayable
from aiogpu._patches import Patches
from aiogpu._runtime.script import Script

OF_A_NEW_OBJECT = "it takes the id of an object that it has made"


class Addresses:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._found: dict[int, tuple[Any, str, str]] = {}  # by the id of what the function is given
        self._uses = Names()
        self._patches = Patches()

    def add(self, value: Any, given: Any, source: str, subject: str) -> None:
        self._found[id(given)] = value, source, subject

        def use(name: str, _: object) -> None:
            if name == "any" or type(value) in (object, types.FunctionType):
                self.hashed(given)
            else:
                self._watch_repr(value if isinstance(value, type) else type(value))

        self._uses.add(use)

    def may_format(self) -> None:
        self._uses.use("repr", ())

    def may_take_any(self) -> None:
        self._uses.use("any", ())

    def require(self, given: Any) -> int | None:
        """The `id` of what this is or stands for, or None if it was not there before."""
        if id(given) not in self._found:
            return None
        value, source, subject = self._found[id(given)]
        self._script.require(f"id({source}) == {id(value)}", f"the address of {subject}")
        return id(value)

    def hashed(self, given: Any) -> None:
        kind: Any = type(given)
        if kind.__hash__ is object.__hash__:
            self.require(given)
        elif kind is types.MethodType:
            self.require(given.__self__)
            self.hashed(given.__func__)
        elif kind.__hash__ in (tuple.__hash__, frozenset.__hash__):
            for item in given:
                self.hashed(item)

    def close(self) -> None:
        self._patches.undo()
        vars(self).clear()

    def _watch_repr(self, kind: type) -> None:
        for base in filter(libraries.is_python_class, reversed(kind.__mro__)):
            if base.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
                self._patches.set(base, "__repr__", WatchedRepr(self, base))


class WatchedRepr:
    """The `__repr__` of a class that has none."""

    def __init__(self, addresses: Addresses, owner: Any) -> None:
        self._addresses, self._owner = addresses, owner

    def __get__(self, instance: Any, kind: Any) -> Any:
        found = super(self._owner, kind if instance is None else instance).__repr__
        if instance is not None and self._addresses._script.is_being_written():
            is_default = type(found) is types.MethodWrapperType
            if is_default and self._addresses.require(instance) is None:
                return NewId(instance).__repr__  # Python would ignore an error from here
        return found


class NewId:
    """The `id` of an object that the function has made. It can only be compared, or be a key."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int) and other == id(self._value):  # it is not new, as `x.base` is not
            raise Unreplayable(OF_A_NEW_OBJECT)
        return type(other) is NewId and other._value is self._value

    def __repr__(self) -> NoReturn:
        raise Unreplayable(OF_A_NEW_OBJECT)
