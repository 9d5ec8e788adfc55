"""Orders calls that run in threads, where PyTorch's operations are out of our sight.

A stream's order is not enough for them: such a call has not queued its work until it returns. So
each is also a stream of its own to the tracker, with one event, over blocks that only these know.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch

from aiogpu._integrations.pytorch.memory import Tensors, dense
from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Block, Segment, Use
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.streams import Event


class Blocks(NamedTuple):
    """Stand for some memory."""

    running: Block
    """For calls that need no more of the loop, so that the loop may block until they end."""
    asked: Block
    """For calls of `to_thread`, from before they have a thread. Only such calls wait for these."""


Claim: TypeAlias = tuple[Blocks, Region | None, bool]

_storages: WeakKeyDictionary[torch.UntypedStorage, Blocks] = WeakKeyDictionary()
_everything = Blocks(Block(), Block())
_generator = Blocks(Block(), Block())  # PyTorch's default one
_objects = Block()  # Python's, by their ids
_clock = itertools.count()
_idle: list[Any] = []  # streams. A block remembers one reader for each, so they are used again


class Turn(Event):
    """One call's, from now until `done` has a result or is cancelled."""

    def __init__(self, uses: list[Use], done: Future[None], queue: object = None) -> None:
        """Calls with the same `queue` run one after another in any case."""
        self._done, self._queue = done, queue
        self._began, self._ended = next(_clock), math.inf
        self._earlier: list[Any] = []
        with hazards.lock:
            self.stream = _idle.pop() if _idle else object()  # type: ignore[assignment]
            hazards.order(Segment(self.stream, None, self), uses, self._earlier)
        done.add_done_callback(self._end)

    def pending(self) -> bool:
        return not self._done.done() or self.waiting_for() is not None

    def waiting_for(self) -> Future[None] | None:
        """The end of a call that must come first, if one is left."""
        with hazards.lock:
            while self._earlier:
                if not (done := self._earlier[-1]._done).done():
                    return done  # type: ignore[no-any-return]
                # One that was cancelled before its turn leaves us what it was waiting for.
                earlier = self._earlier.pop()._earlier
                self._earlier += earlier
        return None

    def wait(self) -> None:
        while (done := self.waiting_for()) is not None:
            done.result()

    def overlaps_others(self, tensors: list[torch.Tensor]) -> bool:
        """Whether a call that is not ordered with this one has used any of these."""
        others: list[Any] = hazards.in_the_way(running(claims_on((t, True) for t in tensors)))
        turns = (segment.event for segment in others)
        return any(turn._queue is not self._queue and turn._ended > self._began for turn in turns)

    def _end(self, _: object) -> None:
        self._ended = next(_clock)
        if not self.pending():
            _idle.append(self.stream)


def after_calls_on(tensor: torch.Tensor, action: Callable[[], object]) -> None:
    """Act once the calls that are using a tensor have ended, which may be now."""
    segments: list[Any] = hazards.in_the_way(running(claims_on([(tensor, True)])))

    def go_on(_: object = None) -> object:
        return segments.pop().event._done.add_done_callback(go_on) if segments else action()

    go_on()


def claims_on(tensors: Tensors) -> list[Claim]:
    with torch._C.DisableTorchFunction():
        found = [(part.untyped_storage(), write) for part, write in dense(tensors)]
    return [
        (_storages.get(s) or _storages.setdefault(s, Blocks(Block(), Block())), None, write)
        for s, write in found
    ]


def claim_on_everything(all_of_it: bool, write: bool) -> Claim:
    """A call whose tensors are known has a part of its own, and any other has the whole."""
    return _everything, None if all_of_it else _point(next(_clock)), write


def claim_on_the_generator(seeds: bool) -> Claim:
    """Calls that only draw may overlap, but not with one that sets the seed."""
    return _generator, None, seeds


def running(claims: list[Claim]) -> list[Use]:
    return [(blocks.running, region, write) for blocks, region, write in claims]


def asked(claims: list[Claim]) -> list[Use]:
    return [(blocks.asked, region, write) for blocks, region, write in claims]


def use_of_object(value: object, name: str | None, write: bool) -> Use:
    return _objects, _point(id(value) ^ hash(name) & 0xFFFFFFF << 32), write


def _point(address: int) -> Region:
    return address, (), (), 1
