"""Brings each collective call together with its twins on the other ranks.

MPI pairs collective calls by their order, and tasks reach theirs in a different order on each
rank. So the ranks first agree on which call comes next. That takes one small allreduce if their
oldest calls are alike, and otherwise they show each other all that they have waiting.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

import aiogpu
from aiogpu._errors import AiogpuError
from aiogpu._mpi import twins
from aiogpu._mpi.farewells import Lookout, exited
from aiogpu._mpi.matching import Key, Note, Offer, matches
from aiogpu._mpi.requests import Polled, Protocol, Request, completion
from aiogpu._mpi.standoffs import Patience, Standoff
from aiogpu._mpi.sweeps import refuse_if_unordered
from aiogpu._mpi.world import MPI, communicator
from aiogpu._runtime.capture import refuse_in_a_graph

Start: TypeAlias = Callable[[list[Any]], Sequence[Polled]]

_PAUSE = 2e-3  # seconds before a rank with nothing new to offer asks again

teams: weakref.WeakSet[Team] = weakref.WeakSet()


class Meeting(Polled):
    """One collective call. It has its place in line from when it is made, awaited or not.

    Once every rank has made the call, and its launches in `after` are done, `start` is given each
    rank's `detail`, and begins MPI's own calls on `team.comm`. If any rank has a `problem`, all
    raise instead.
    """

    number: int
    """The same on every rank, and another for each meeting of the team."""
    details: list[Any]

    def __init__(
        self,
        team: Team,
        name: str,
        detail: Any = None,
        *,
        after: Sequence[aiogpu.Launch[Any]] = (),
        start: Start | None = None,
        problem: Exception | None = None,
        continues: Meeting | None = None,
    ) -> None:
        refuse_in_a_graph("MPI")
        if continues is None:
            refuse_if_unordered(name)
        super().__init__()
        self._team, self._name, self._detail = team, name, detail
        self._after, self._start, self._problem = after, start, problem
        self._requests: Polled | None = None  # once it has begun
        self._key: Key = continues.number if continues else team.current_path()
        self._lookout, self._patience = team.lookout(name), Patience()
        team.queues.setdefault(self._key, deque()).append(self)

    @property
    def tag(self) -> int:
        """For messages on `team.comm` that only those who met here expect."""
        return int(self.number % MPI.COMM_WORLD.Get_attr(MPI.TAG_UB))

    def advance(self) -> bool:
        if self._requests is None and self.error is None:
            self._team.advance(self._key)
            if self._lookout and self._requests is None:
                self._lookout.check()
            if self._requests is None and self._patience.is_over() and self._team.is_open():
                self._team.standoff.tell(self, self._name)
        if self._requests is None or self._requests.pending():
            return self.error is not None
        self.error = self._requests.error
        return True

    def note(self) -> Note | None:
        """None until its launches are done."""
        if not all(launch.done() for launch in self._after):
            return None
        for launch in self._after:
            if isinstance(error := launch.exception(), Exception):
                self._problem = self._problem or error
        problem = None if self._problem is None else _portable(self._problem)
        return Note(self._name, self._detail, problem)

    def begin(self, number: int, notes: list[Note]) -> None:
        self.number, self.details = number, [note.detail for note in notes]
        try:
            self._check(notes)
            self._requests = Protocol(completion(self._start(self.details) if self._start else ()))
        except Exception as error:
            self.error = error
        self._start = None  # it refers back to us, and holds buffers

    def _check(self, notes: list[Note]) -> None:
        if self._problem is not None:
            raise self._problem
        for rank, note in enumerate(notes):
            if note.problem:
                kind, text = note.problem
                raise kind(f"on rank {rank}: {text}")
            if note.name != self._name:
                raise AiogpuError(
                    f"rank {self._team.rank} calls {self._name} where rank {rank} calls "
                    f"{note.name}: a task makes the same collective calls on every rank"
                )


class Team:
    """The ranks of one of the user's communicators, and their waiting calls."""

    def __init__(self, comm: Any) -> None:
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.queues: dict[Key, deque[Meeting]] = {}
        self.exited = False
        self._ready: dict[Key, Note] = {}  # of the first meetings of some queues
        self._round: Polled | None = None
        self._idle_until = 0.0
        self.comm: Any = None  # a duplicate, so that our messages cannot meet the user's
        self._ranks = comm if self.size > 1 and comm != MPI.COMM_WORLD else None
        if comm:
            self.comm, request = comm.Idup()
            self._round = self._opening = Request(request)
            teams.add(self)
            weakref.finalize(self, self.comm.free).atexit = False
        self.standoff = Standoff(self.comm, self.queues)

    def advance(self, *keys: Key) -> None:
        """Offer the first meetings of these queues if they are ready, and get on with agreeing."""
        for key in keys:
            if key not in self._ready and (note := self.queues[key][0].note()):
                self._ready[key], self._idle_until = note, 0.0
        for _ in range(2):
            if self._round is None:
                if not (self._ready or self.exited) or perf_counter() < self._idle_until:
                    return
                self._round = Protocol(self._agree())
            if self._round.pending():
                return
            finished, self._round = self._round, None
            if finished.error is not None:
                raise finished.error

    def current_path(self) -> twins.Path:
        if self.size > 1:
            return twins.current_path()
        return (("", id(asyncio._get_running_loop() and asyncio.current_task())),)

    def lookout(self, call: str) -> Lookout | None:
        """None for the world, in whose meetings a rank that has exited answers by itself."""
        return Lookout(self._ranks, range(self.size), call) if self._ranks else None

    def is_open(self) -> bool:
        """Whether `comm` can be used, which is when every rank has made this team."""
        return self.comm is not None and not self._opening.pending()

    def wait_until_open(self) -> None:
        self._opening.block()

    def has_mail(self) -> bool:
        """Whether a message waits for which no receive has begun."""
        return self.is_open() and bool(self.comm.Iprobe())

    def _agree(self) -> Iterator[None]:
        oldest = next(iter(self._ready.items()), None)
        if self.size == 1 or (yield from self._is_alike(oldest)):
            if oldest is None:
                self.exited = False  # every rank has, so there is nobody left to answer
            else:
                self._begin(oldest[0], [oldest[1]] * self.size)
            return
        ours = Offer(dict(self._ready), list(self.queues), twins.living_paths(), self.exited)
        offers: list[Offer] = yield from self._everybodys(ours)
        found = matches(offers)
        for keys in found:
            notes = [offer.ready[key] for offer, key in zip(offers, keys, strict=True)]
            self._begin(keys[self.rank], notes)
        if not found and (gone := [rank for rank, offer in enumerate(offers) if offer.exited]):
            for key, note in ours.ready.items():
                self._take(key).error = exited(gone[0], self.rank, note.name)
        elif not found and len(self._ready) == len(ours.ready):
            self._idle_until = perf_counter() + _PAUSE

    def _begin(self, key: Key, notes: list[Note]) -> None:
        self.standoff.met += 1
        self._take(key).begin(self.standoff.met, notes)

    def _take(self, key: Key) -> Meeting:
        del self._ready[key]
        meeting = self.queues[key].popleft()
        if not self.queues[key]:
            del self.queues[key]
        elif note := self.queues[key][0].note():
            self._ready[key] = note
        return meeting

    def _is_alike(self, value: object) -> Generator[None, None, bool]:
        digest = int.from_bytes(hashlib.blake2b(pickle.dumps(value), digest_size=7).digest())
        ends = np.array([digest, -digest], np.int64)
        yield from completion([Request(self.comm.Iallreduce(MPI.IN_PLACE, ends, MPI.MAX), ends)])
        return bool(ends[0] == -ends[1])

    def _everybodys(self, value: object) -> Generator[None, None, list[Any]]:
        data, sizes = pickle.dumps(value), np.empty(self.size, np.int64)
        size = np.array([len(data)], np.int64)
        yield from completion([Request(self.comm.Iallgather(size, sizes), (size, sizes))])
        joined = np.empty(sizes.sum(), np.uint8)
        request = self.comm.Iallgatherv(data, [joined, sizes.tolist()])
        yield from completion([Request(request, (data, joined))])
        return [pickle.loads(part.data) for part in np.split(joined, sizes.cumsum()[:-1])]


def _before_it_is_freed(comm: Any, key: int, team: Team) -> None:
    # Open MPI crashes if a communicator is freed while it is being duplicated. MPICH puts the
    # freeing off, and then calls this from inside the test of that very request.
    if MPI.get_vendor()[0] == "Open MPI":
        team.wait_until_open()


_KEYVAL = MPI and MPI.Comm.Create_keyval(delete_fn=_before_it_is_freed)


def team_of(comm: Any) -> Team:
    comm = communicator(comm)
    if comm is None:
        return _without_mpi()
    if (team := comm.Get_attr(_KEYVAL)) is None:
        comm.Set_attr(_KEYVAL, team := Team(comm))
    return team  # type: ignore[no-any-return]


@functools.cache
def _without_mpi() -> Team:
    return Team(None)


def _portable(error: Exception) -> tuple[type[Exception], str]:
    """The nearest class that another rank is sure to have, and the message."""
    known = (c for c in type(error).__mro__ if c.__module__.split(".")[0] in ("builtins", "aiogpu"))
    kind: Any = next(known)
    return ValueError if issubclass(kind, UnicodeError) else kind, str(error)
