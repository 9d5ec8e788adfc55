"""The places where Python keeps values: dicts, lists, sets, classes, slots and cells.

Each holder remembers what it had before the capture. It can be put back, and it writes the lines
that read and change the holder that a later call finds in its place.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict, deque
from operator import is_
from types import MappingProxyType
from typing import Any

from aiogpu._api.graph.addresses import WatchedRepr
from aiogpu._runtime.script import Script

ABSENT: Any = object()


class Holder:
    """Named entries, of which a function uses some. `whole` says that it may use any."""

    whole = False
    takes_stand_ins = True

    def __init__(self, target: Any, script: Script, source: str, subject: str) -> None:
        self.target = target
        self.script = script
        self.source = source
        self.subject = subject
        self.before = self.entries()
        self.given: dict[Any, Any] = {}  # what the function finds under each key that it has read
        self.variables: dict[Any, str] = {}  # in which the script keeps what a call finds there
        self.missed: set[Any] = set()  # the keys that it has looked for in vain
        self.stored: set[Any] = set()  # those that it may have assigned to

    def entries(self) -> dict[Any, Any]:
        raise NotImplementedError

    def getting(self, key: Any) -> str:
        """The source of an expression for one entry."""
        return f"{self.source}[{self.script.constant(key)}]"

    def missing(self) -> str:
        """That of a test that the missed keys are still absent."""
        return f"{self.source}.keys().isdisjoint({self.script.constant(frozenset(self.missed))})"

    def subject_of(self, key: Any) -> str:
        return f"{self.subject}.{key}".lstrip(".")

    @staticmethod
    def put(target: Any, key: Any, value: Any) -> None:
        """With `ABSENT`, delete."""
        raise NotImplementedError

    def changes(self) -> dict[Any, Any]:
        """The entries that differ from what the function was given."""
        now, given = self.entries(), self.before | self.given
        changed = {key: new for key, new in now.items() if new is not given.get(key, ABSENT)}
        return changed | {key: ABSENT for key in given if key not in now}

    def is_the_functions(self, key: Any) -> bool:
        """Whether it can have changed this entry. Compiled code may run on in another thread."""
        return self.whole or key in self.stored

    def restore(self) -> None:
        changes = self.changes()
        for key in {**self.given, **changes}:
            old = self.before.get(key, ABSENT)
            if self.is_the_functions(key) if key in changes else self.given[key] is not old:
                self.put(self.target, key, old)


class Dict(Holder):
    """Also a module's globals, and an object's attributes."""

    def __init__(self, target: Any, script: Script, source: str, subject: str) -> None:
        self._base = _base_of(type(target))
        self.takes_stand_ins = self._base is not MappingProxyType
        self.key_sources: dict[Any, str] = {}  # of keys that are objects
        super().__init__(target, script, source, subject)

    def entries(self) -> dict[Any, Any]:
        return dict(self._base.items(self.target))

    def listing(self) -> str:
        """The source of an expression for the tuple of its keys."""
        if type(self.target) is dict:
            return f"(*{self.source},)"
        return f"(*{self.script.constant(self._base.keys)}({self.source}),)"

    def getting(self, key: Any) -> str:
        source = self.key_sources.get(key) or self.script.constant(key)
        if type(self.target) is dict:
            return f"{self.source}[{source}]"
        return f"{self.script.constant(self._base.__getitem__)}({self.source}, {source})"

    def subject_of(self, key: Any) -> str:
        if not self.whole:
            return super().subject_of(key)
        return f"{self.subject}[{repr(key) if type(key) in (str, int) else '...'}]"

    @staticmethod
    def put(target: Any, key: Any, value: Any) -> None:
        base = dict if type(target) is dict else _base_of(type(target))
        if value is ABSENT:
            base.__delitem__(target, key)
        else:
            base.__setitem__(target, key, value)

    @staticmethod
    def refill(target: Any, items: Any) -> None:
        _base_of(type(target)).clear(target)
        for key, value in items:
            Dict.put(target, key, value)

    def is_reordered(self) -> bool:
        """Whether assigning to each changed entry would leave its keys in another order."""
        now = self.entries()
        kept = [key for key in self.before if key in now]
        return self.whole and kept != list(now)[: len(kept)]

    def restore(self) -> None:
        if self.whole and self.takes_stand_ins and list(self.entries()) != list(self.before):
            self.refill(self.target, self.before.items())
        else:
            super().restore()


class Class(Holder):
    def entries(self) -> dict[Any, Any]:
        entries = dict(vars(self.target))
        entries.pop("__slotnames__", None)  # a cache of `copy`'s
        if type(entries.get("__repr__")) is WatchedRepr:
            del entries["__repr__"]
        return entries

    def getting(self, key: Any) -> str:
        return f"{self.script.constant(vars(self.target))}[{key!r}]"

    def missing(self) -> str:
        keys, missed = vars(self.target).keys(), frozenset(self.missed)
        return f"{self.script.constant(keys)}.isdisjoint({self.script.constant(missed)})"

    @staticmethod
    def put(target: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(target, key)
        else:
            type.__setattr__(target, key, value)


class Slot(Holder):
    """One of an object's `__slots__`, or a cell's contents. Its one key is the descriptor."""

    def __init__(self, target: Any, script: Script, source: str, subject: str, key: Any) -> None:
        self.key = key
        super().__init__(target, script, source, subject)

    def entries(self) -> dict[Any, Any]:
        value = _in_slot(self.target, self.key)
        return {} if value is ABSENT else {self.key: value}

    def getting(self, key: Any) -> str:
        if key.__name__ == "cell_contents":
            return f"{self.source}.cell_contents"
        return f"{self.script.constant(key.__get__)}({self.source})"

    def missing(self) -> str:
        read, key, absent = map(self.script.constant, (_in_slot, self.key, ABSENT))
        return f"{read}({self.source}, {key}) is {absent}"

    def subject_of(self, key: Any) -> str:
        return self.subject

    @staticmethod
    def put(target: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            key.__delete__(target)
        else:
            key.__set__(target, value)


class Items(Holder):
    """A list, a deque or a set. Unless it is `whole`, the function only appends to it."""

    def __init__(self, target: Any, script: Script, source: str, subject: str) -> None:
        self.base = _base_of(type(target))
        self.takes_stand_ins = self.base is not set
        super().__init__(target, script, source, subject)

    def entries(self) -> dict[Any, Any]:
        return dict(enumerate(self.base.__iter__(self.target)))

    def getting(self, key: Any) -> str:
        return f"{self.script.constant(self.base.__getitem__)}({self.source}, {key})"

    def listing(self) -> str:
        if type(self.target) is self.base:
            return f"(*{self.source},)"
        return f"(*{self.script.constant(self.base.__iter__)}({self.source}),)"

    def subject_of(self, key: Any) -> str:
        return f"{self.subject}[{key}]"

    @staticmethod
    def put(target: Any, key: Any, value: Any) -> None:
        _base_of(type(target)).__setitem__(target, key, value)

    @staticmethod
    def refill(target: Any, items: Any) -> None:
        base = _base_of(type(target))
        base.clear(target)
        (base.update if base is set else base.extend)(target, items)

    def difference(self) -> tuple[list[Any], list[Any]]:
        """The items that have left it at the front, and those that have joined it at the end."""
        old, new = [*(self.before | self.given).values()], [*self.entries().values()]
        if self.base is set:
            ids = {*map(id, old)} & {*map(id, new)}
            return [x for x in old if id(x) not in ids], [x for x in new if id(x) not in ids]
        left = max(len(old) - len(new), 0)
        while not all(map(is_, map(old.__getitem__, range(left, len(old))), new)):
            left += 1
        joined = new[len(old) - left :]
        is_full = self.base is deque and len(new) == self.target.maxlen  # it drops them by itself
        return [] if is_full else old[:left], joined

    @staticmethod
    def shift(target: Any, left: Any, joined: tuple[Any, ...]) -> None:
        """Make that difference, and keep what another thread may have added since the check.

        `left` is a set's items, or else how many there are.
        """
        base = _base_of(type(target))
        if base is set:
            set.difference_update(target, left)
        elif base is list:
            list.__delitem__(target, slice(left))
        else:
            for _ in range(left):
                deque.popleft(target)
        (base.update if base is set else base.extend)(target, joined)

    def is_the_functions(self, key: Any) -> bool:
        return True

    def restore(self) -> None:
        now = self.entries()
        if len(now) != len(self.before) or any(now[n] is not self.before[n] for n in now):
            self.refill(self.target, self.before.values())


CONTAINERS = (OrderedDict, defaultdict, dict, MappingProxyType, list, deque, set, tuple, frozenset)


def _base_of(kind: type) -> Any:
    """Its built-in class, whose methods run none of the user's code."""
    return next(base for base in kind.__mro__ if base in CONTAINERS)


def _in_slot(target: object, descriptor: Any) -> Any:
    with contextlib.suppress(AttributeError, ValueError):
        return descriptor.__get__(target)
    return ABSENT
