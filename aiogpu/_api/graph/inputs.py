"""The arrays and numbers that a function finds, and which of them a capture lets change.

At first a capture uses every array where it is, and every number as it is, which is the fastest to
replay. One that has been seen to change gets a stand-in, which each replay fills.
"""

from collections import Counter
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from aiogpu._errors import Unreplayable
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.script import Script, same
from aiogpu._runtime.traced import Traced

Key = tuple[str, int]
"""Where a value is found: its subject, and how many others had that subject before."""
Memory = tuple["ref[Block]", int]

_HOST_BYTES = 1 << 20  # that are worth comparing at each call
_REMEMBERED = 1 << 16  # places
_ROTATIONS = 4  # captures that are spent on arrays that only change places


def memory_of(block: Block, address: int) -> Memory:
    hash(weak := ref(block))  # or it could not be hashed once the block is freed
    return weak, address


class History:
    """What a function's earlier captures have found."""

    def __init__(self) -> None:
        self.numbers: dict[Key, Any] = {}
        self.arrays: dict[Key, Memory] = {}
        self.changing: set[Key] = set()
        self.captures = 0

    def settle(self, key: Key, memory: Memory) -> None:
        """Have the next capture use this array where it is."""
        self.changing.discard(key)
        self.arrays[key] = memory


class Input(NamedTuple):
    """A device array."""

    key: Key
    source: str
    layout: tuple[Any, ...]
    address: int
    block: Block
    stand_in: Any  # or None, if it is used where it is


class Inputs:
    def __init__(
        self, backend: Backend, recording: Recording, script: Script, history: History
    ) -> None:
        self.ndarray = backend.xp.ndarray
        self.arrays: list[Input] = []
        self.traces = self.stands_in = True  # whether it may
        self.traced = False
        self._backend = backend
        self._recording = recording
        self._script = script
        self._history = history
        if len(history.numbers) + len(history.arrays) > _REMEMBERED:
            history.__init__()  # type: ignore[misc]
        # Buffers that are swapped at each step need a capture for each order, and no copies.
        self._rotating = set(history.arrays.values()) if history.captures < _ROTATIONS else set()
        self._subjects: Counter[str] = Counter()
        self._hosts: list[tuple[Any, Any, str]] = []

    def number(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        history, key = self._history, self._key(subject)
        last, history.numbers[key] = history.numbers.get(key, value), value
        if type(last) is type(value) and not same(last, value):
            history.changing.add(key)
        if replaceable and self.traces and key in history.changing:
            self.traced = True
            return Traced(value, self._script, source, subject)
        self._script.require_value(source, value, subject)
        return value

    def stop_tracing(self) -> None:
        """The function could tell a traced number from a real one."""
        self.traces = False
        if self.traced:
            raise Unreplayable("it looks at the types of numbers")

    def array(self, value: Any, source: str, subject: str, replaceable: bool) -> Any:
        (layout,), (address,), (block,) = self._backend.describe((value,))
        history, key, memory = self._history, self._key(subject), memory_of(block, address)
        if history.arrays.get(key, memory) != memory and memory not in self._rotating:
            history.changing.add(key)
        history.arrays[key] = memory
        stand_in = None
        if (
            replaceable
            and self.stands_in
            and key in history.changing
            and type(value) is self.ndarray
        ):
            stand_in = self._recording.stand_in(len(self.arrays), value)
        self.arrays.append(Input(key, source, layout, address, block, stand_in))
        return value if stand_in is None else stand_in

    def host_array(self, value: Any, source: str, subject: str) -> None:
        if value.nbytes > _HOST_BYTES or value.dtype.hasobject:
            raise Unreplayable(f"it reads the host array {subject}, which is too slow to compare")
        read, contents = map(self._script.constant, (_contents, _contents(value)))
        self._script.require(f"{read}({source}) == {contents}", subject)
        self._hosts.append((value, value.copy(), subject))

    def restore_host_arrays(self) -> list[str]:
        """Returns the subjects of those that had been changed."""
        changed = [host for host in self._hosts if host[0].tobytes() != host[1].tobytes()]
        for array, before, _ in reversed(changed):
            if array.flags.writeable:
                np.copyto(array, before)
        return [subject for _, _, subject in changed]

    def _key(self, subject: str) -> Key:
        self._subjects[subject] += 1
        return subject, self._subjects[subject]


def _contents(host: Any) -> tuple[Any, ...]:
    return host.dtype, host.shape, host.strides, host.tobytes()
