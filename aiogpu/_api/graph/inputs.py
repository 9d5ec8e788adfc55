"""The arrays and numbers that a function finds, and which of them a capture lets change.

At first a capture uses every array where it is, and every number as it is, which is the fastest to
replay. One that has been seen to change gets a stand-in, which each replay fills.
"""

import enum
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from aiogpu._api.graph.notes import Notes
from aiogpu._api.graph.tables import KINDS, Table, Visit
from aiogpu._compiler.watching import same
from aiogpu._errors import Unreplayable
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.script import Script
from aiogpu._runtime.traced import TRACEABLE, trace

Key = tuple[str, int]
"""Where a value is found: its subject, and how many others had that subject before."""
Memory = tuple["ref[Block]", int]

ALIASES = "which of its objects are the same"

_HOST_BYTES = 1 << 20  # that are worth comparing at each call
_SHORT = 8  # items of a list, for each of which there can be a capture
_REMEMBERED = 1 << 16  # places
_ROTATIONS = 4  # captures that are spent on arrays that only change places


def memory_of(block: Block, address: int) -> Memory:
    hash(weak := ref(block))  # or it could not be hashed once the block is freed
    return weak, address


class StandIns(enum.Flag):
    NUMBERS = enum.auto()
    ARRAYS = enum.auto()


class History:
    """What a function's earlier captures have found."""

    def __init__(self) -> None:
        self.numbers: dict[object, Any] = {}
        self.arrays: dict[Key, Memory] = {}
        self.changing: set[Key] = set()
        self.captures = 0

    def settle(self, key: Key, memory: Memory) -> None:
        """Have the next capture use this array where it is."""
        self.changing.discard(key)
        self.arrays[key] = memory

    def trim(self) -> None:
        if len(self.numbers) + len(self.arrays) > _REMEMBERED:
            self.numbers, self.arrays, self.changing = {}, {}, set()


class Input(NamedTuple):
    """A device array."""

    key: Key
    source: str
    layout: tuple[Any, ...]
    address: int
    block: Block
    stand_in: Any  # or None, if it is used where it is
    stand_in_block: Block | None


class Inputs:
    def __init__(
        self,
        backend: Backend,
        recording: Recording,
        script: Script,
        history: History,
        allowed: StandIns,
    ) -> None:
        self.ndarray = backend.xp.ndarray
        self.describe: Callable[[Any], tuple[list[Any], list[Any], list[Any]]] = backend.describe
        self.arrays: list[Input] = []
        self.tables: list[Table] = []
        self.notes = Notes()
        self.used = StandIns(0)
        self._allowed = allowed
        self._no_tables: set[type] = set()
        self._recording = recording
        self._script = script
        self._history = history
        self._given: list[Any] = []  # for each of `arrays`
        history.trim()
        # Buffers that are swapped at each step need a capture for each order, and no copies.
        self._rotating = set(history.arrays.values()) if history.captures < _ROTATIONS else set()
        self._subjects: Counter[str] = Counter()
        self._hosts: list[tuple[Any, Any, str]] = []
        self._environment: dict[str, str] | None = None

    def number(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        history, key = self._history, self._key(subject)
        typed = key, type(value)  # a sum that starts as 0 has not changed by becoming 0.0
        last, history.numbers[typed] = history.numbers.get(typed, value), value
        if not same(last, value):
            history.changing.add(key)
        if replaceable and StandIns.NUMBERS in self._allowed and key in history.changing:
            self.used |= StandIns.NUMBERS
            return trace(value, self._script, source, subject, hash(key))
        self._script.require_value(source, value, subject)
        return value

    def table(self, value: Any, source: str, subject: str, visit: Visit) -> Table | None:
        """A stand-in for a container, a host array or a string, if that may spare captures."""
        history, key = self._history, self._key(subject)
        summary = _summary(value)
        if history.numbers.setdefault(key, summary) != summary:
            history.changing.add(key)
        history.numbers[key] = summary
        # One that stays the same may still be indexed with a number that does not.
        is_numeric = type(value) is np.ndarray or _is_a_list_of_numbers(value)
        is_large = type(value) is np.ndarray and value.nbytes > _HOST_BYTES
        is_wanted = key in history.changing or (is_numeric and history.changing) or is_large
        is_wanted = is_wanted and type(value) not in self._no_tables
        if (
            not is_wanted
            or StandIns.NUMBERS not in self._allowed
            or hash(key) in self._script.frozen
        ):
            return None
        self.used |= StandIns.NUMBERS
        self.tables.append(Table(value, self._script, source, subject, hash(key), visit))
        return self.tables[-1]

    def forbid_tables(self, kinds: tuple[type, ...] = KINDS) -> None:
        """The next attempt gets the real thing for each that has been made."""
        self._no_tables.update(kinds)
        self._script.frozen.update(
            table._origin for table in self.tables if table.__class__ in kinds
        )

    def forbid(self, kind: StandIns, reason: str) -> None:
        """The function could tell these stand-ins from the real thing."""
        self._allowed &= ~kind
        if kind in self.used:
            raise Unreplayable(reason)

    def array(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        (layout,), (address,), (block,) = self.describe((value,))
        history, key, memory = self._history, self._key(subject), memory_of(block, address)
        if history.arrays.get(key, memory) != memory and memory not in self._rotating:
            history.changing.add(key)
        history.arrays[key] = memory
        stand_in = its_block = None
        replaceable &= StandIns.ARRAYS in self._allowed and type(value) is self.ndarray
        replaceable &= block.watcher is None or value.nbytes == block.size
        if replaceable and key in history.changing:
            stand_in = self._recording.stand_in(len(self.arrays), value)
        if stand_in is not None:
            self.used |= StandIns.ARRAYS
            (its_block,) = self.describe((stand_in,))[2]
        self.notes.find(block, its_block)
        self.arrays.append(Input(key, source, layout, address, block, stand_in, its_block))
        self._given.append(value if stand_in is None else stand_in)
        return self._given[-1]

    def host_array(self, value: Any, source: str, subject: str) -> None:
        if value.nbytes > _HOST_BYTES or value.dtype.hasobject:
            raise Unreplayable(f"it reads the host array {subject}, which is too slow to compare")
        read, contents = map(self._script.constant, (_contents, _contents(value)))
        self._script.require(f"{read}({source}) == {contents}", subject)
        self._hosts.append((value, value.copy(), subject))

    def environment(self) -> None:
        if self._environment is None:
            self._environment = dict(os.environ)
            encoded = vars(os.environ)["_data"]  # to decode it all would take longer than a replay
            now, before = map(self._script.constant, (encoded, dict(encoded)))
            self._script.require(f"{now} == {before}", "os.environ")

    def check_unchanged(self) -> None:
        """Refuse the changes that only the host could make again."""
        if self._environment not in (None, os.environ):
            raise Unreplayable("it changes os.environ")
        for array, before, subject in self._hosts:
            if (array.shape, array.tobytes()) != (before.shape, before.tobytes()):
                raise Unreplayable(f"it changes the host array {subject}")
        for given, layout in zip(self.arrays, self.describe(self._given)[0], strict=True):
            if layout != given.layout:
                raise Unreplayable(f"it assigns to the shape of {given.key[0]}")

    def restore(self) -> None:
        self.notes.restore()
        if self._environment is not None:
            for name in os.environ.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment.items() - os.environ.items())
        for array, before, _ in reversed(self._hosts):
            if array.shape != before.shape:
                array.resize(before.shape)
            if array.flags.writeable and array.tobytes() != before.tobytes():
                np.copyto(array, before)
        for given, array in zip(self.arrays, self._given, strict=True):
            if array.shape != given.layout[1]:
                array.shape = given.layout[1]

    def _key(self, subject: str) -> Key:
        self._subjects[subject] += 1
        return subject, self._subjects[subject]


def _summary(value: Any) -> object:
    if type(value) is np.ndarray:
        return value.nbytes <= _HOST_BYTES and hash(value.tobytes())
    if type(value) is str:
        return hash(value)
    return hash(tuple(value)) if _is_a_list_of_numbers(value) else len(value)


def _is_a_list_of_numbers(value: Any) -> bool:
    return type(value) is list and len(value) > _SHORT and TRACEABLE.issuperset(map(type, value))


def _contents(host: Any) -> tuple[Any, ...]:
    return host.dtype, host.shape, host.strides, host.tobytes()
