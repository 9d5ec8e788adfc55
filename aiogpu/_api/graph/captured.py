"""A finished capture: whether it holds for a call, and its replay."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from aiogpu._api.graph.inputs import ALIASES, Inputs, Key, Memory, memory_of
from aiogpu._api.launch import Launch
from aiogpu._runtime import hazards, watchers
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block, Use, any_overlap
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import uses_of, whole
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.script import Script
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event

_REGIONS = 16  # of one block. A replay that uses more counts as using all of it
_shape = attrgetter("shape")
_new = tuple.__new__
LAYOUT = "the shape, strides or dtype of "
HALOS = "which halos are out of date"


class Match(NamedTuple):
    """What a capture needs of one call."""

    arrays: Sequence[Any]
    numbers: list[bytes]
    finish: Callable[[list[Any]], Any]  # redoes the writes, and returns the result
    addresses: list[int]
    blocks: list[Any]
    uses: list[Use]


class Captured:
    _latest: Event | None = None

    def __init__(
        self,
        capture: Capture,
        device: int,
        script: Script,
        found: Inputs,
        outputs: list[Any],
        finish: list[str],
    ) -> None:
        assert capture.recording
        self.backend: Backend = capture.backend
        self.device = device
        self.replays = 0
        inputs, self._notes = found.arrays, found.notes
        self.used_at = 0
        self._recording = recording = capture.recording
        self._layouts = [given.layout for given in inputs]
        self._keys = [given.key for given in inputs]
        # For each array that it copies and each address: the block there, and how often it came.
        self._seen: dict[tuple[int, int], tuple[ref[Block], int]] = {}
        self._last: list[Any] = []  # where the latest call's arrays are, while they all live

        touched = dict(capture.touched)
        self._footprints = []
        self._copied: list[int] = []
        self._fixed: list[tuple[int, int]] = []  # inputs that it uses where they were
        self._regions: list[tuple[int, Region | None, bool]] = []  # in the blocks of those
        self.blocks: list[ref[Block]] = []
        """It is of no more use once one of these is freed."""
        for n, given in enumerate(inputs):
            if given.stand_in is None:
                self._fixed += [(n, given.address)] if all(given.layout[1]) else []
                self.blocks.append(ref(given.block))
                self._regions += [(n, *use) for use in _fewest(touched.pop(given.block, set()))]
                continue
            assert given.stand_in_block
            if uses := touched.pop(given.stand_in_block, None):
                self._footprints.append(whole(n, given.layout, any(write for _, write in uses)))
                self._copied.append(n)
        self.copies = bool(self._copied)
        self._own = Block()  # for the graph's own memory
        self._others: list[Use] = [(self._own, None, True)]  # and what is left: libraries' arrays
        for block, uses in touched.items():
            self._others += [(block, *use) for use in _fewest(uses)]
        recording.finish(outputs, self._copied, {f.position for f in self._footprints if f.write})

        numbers = [
            script.assign(f"{script.constant(_packer(dtype))}({number.source})", number.subject)
            for number, dtype in recording.numbers
        ]
        recording.numbers.clear()
        for line in ("def finish(new):", *(f"    {line}" for line in finish)):
            script.add(line, "its result")
        arrays = "".join(f"{given.source}, " for given in inputs)
        script.add(f"return ({arrays}), [{', '.join(numbers)}], finish", "its result")
        self._check, self._subjects = script.compile(), script.subjects

    def __del__(self) -> None:
        if self._latest is not None:
            self._recording.release(self._latest)

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | str:
        """If the capture does not hold for this call, the name of something that differs."""
        checked = self._check(args, kwargs)
        if type(checked) is int:
            return self._subjects[checked]
        arrays, numbers, finish = checked
        # Of an array's layout, only its shape can be assigned to.
        key, last = [*map(id, arrays), *map(_shape, arrays)], self._last[:]
        if last and last[0] == key:
            if watchers.exist and not self._notes.hold(last[1][1]):
                return HALOS
            return _new(Match, (arrays, numbers, finish, *last[1]))
        # Buffers that are swapped have a capture for each order, and the others must fail quickly.
        for n, address in self._fixed if last else ():
            if key[n] != last[0][n]:
                (layout,), (its_address,), _ = self.backend.describe((arrays[n],))
                if layout == self._layouts[n] and its_address != address:
                    return self._keys[n][0]
                break
        if len(set(key[: len(arrays)])) < len(arrays):
            return ALIASES
        layouts, addresses, blocks = self.backend.describe(arrays)
        if layouts != self._layouts:
            n = next(n for n, layout in enumerate(layouts) if layout != self._layouts[n])
            return f"{LAYOUT}{self._keys[n][0]}"
        for n, address in self._fixed:
            if addresses[n] != address:
                return self._keys[n][0]
        if watchers.exist and not self._notes.hold(blocks):
            return HALOS
        uses = [(blocks[n], region, write) for n, region, write in self._regions]
        uses += self._others
        if self._footprints:
            copied = uses_of(self._footprints, addresses, blocks)
            if _conflict(copied, uses):
                return "how its arrays overlap"
            uses += copied
        else:
            forget = functools.partial(_clear, self._last)
            self._last[:] = key, (addresses, blocks, uses), [ref(array, forget) for array in arrays]
        return Match(arrays, numbers, finish, addresses, blocks, uses)

    def repeated(self, match: Match, times: int) -> list[tuple[Key, Memory]]:
        """The arrays that it copies, and that it has been given this often before."""
        seen, found, blocks, addresses = self._seen, [], match.blocks, match.addresses
        if len(seen) > 8 * len(self._copied):
            seen.clear()
        for n in self._copied:
            entry = seen.get(place := (n, addresses[n]))
            count = entry[1] + 1 if entry and entry[0]() is blocks[n] else 1
            seen[place] = ref(blocks[n]), count
            if count > times:
                found.append((self._keys[n], memory_of(blocks[n], addresses[n])))
        return found

    def replay(self, state: State, name: str, match: Match) -> tuple[Launch[Any], Any]:
        """Queue it, and redo the function's writes. Returns the launch and the result."""
        queued: Launch[Any] = Launch(name, state)
        launch = state.launch_told if watchers.exist else state.launch
        launch(queued, "launch", self._queue, match)
        self._latest = queued.event
        self.replays += 1
        new, queued.value = queued.value, None
        if watchers.exist:
            self._notes.redo(match.blocks, new, self.backend)
        return queued, match.finish(new)

    def _queue(self, state: State, outcome: Outcome, match: Match) -> None:
        recording, stream = self._recording, outcome.segment.stream
        arrays, numbers, _, addresses, _, uses = match
        # In a loop nothing is in the way, so an idle device can begin while the tracker takes note.
        with hazards.lock:
            if is_early := not self.copies and hazards.only_follow(self._own.writer, stream, uses):
                recording.start(stream, arrays, addresses, numbers)
                state.begin(uses)
        if not is_early:
            stream = state.begin(uses)
        try:
            if not is_early:
                recording.start(stream, arrays, addresses, numbers)
            recording.collect(stream, outcome, arrays, addresses)
        finally:
            state.end()


def _clear(last: list[Any], dead: object) -> None:
    last.clear()


def _packer(dtype: np.dtype[Any]) -> Callable[[Any], bytes]:
    """It raises for a number that does not fit, and then the capture does not hold."""
    if dtype.char in "dlq":
        return struct.Struct("d" if dtype.char == "d" else "q").pack
    return lambda number: np.array(number, dtype).tobytes()


def _fewest(uses: set[tuple[Region | None, bool]]) -> list[tuple[Region | None, bool]]:
    if (None, True) in uses or len(uses) > _REGIONS:
        return [(None, any(write for _, write in uses))]
    return [(region, write) for region, write in uses if write or (region, True) not in uses]


def _conflict(copied: list[Use], others: list[Use]) -> bool:
    """Whether a copy would hide that something is written under another name."""
    blocks = {block for block, _, _ in copied}
    shared = [use for use in others if use[0] in blocks]
    if not shared and len(blocks) == len(copied):
        return False
    written = {block for block, _, write in (*copied, *shared) if write}
    return any_overlap([use for use in (*copied, *shared) if use[0] in written])
