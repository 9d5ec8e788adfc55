"""MPI's requests, as events that the loop's poller watches."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias

from aiogpu._asyncio.awaited import awaited_events
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.waiter import Waiter
from aiogpu._errors import AiogpuError
from aiogpu._mpi import standoffs
from aiogpu._mpi.datatypes import message
from aiogpu._mpi.world import MPI
from aiogpu._runtime.streams import Event

Messages: TypeAlias = list[tuple[int, list[Any]]]

_RARER = 8  # times fewer polls while the CPU computes
_unfinished: set[Request | Trade] = set()  # MPI has their buffers, whatever became of their tasks


class _Own:
    """Stands in for a stream: requests finish in any order, so each has its own."""

    reached = 0
    captured = False


class Polled(Event):
    """Work that gets on only while it is asked whether it is done.

    Awaiting it never blocks the loop. If that wait is cancelled, the loop goes on asking.
    """

    outlives_its_awaiter = True
    # The end of its awaiter's work on the CPU, whose core each poll would take for a while.
    _computing: Event | None = None

    def __init__(self) -> None:
        self.stream = _Own()  # type: ignore[assignment]
        self.seq = 1
        self.error: Exception | None = None

    def __await__(self) -> Generator[Any, None, None]:
        if self.pending():
            state = current_state()
            if state.backend.name == "cpu":
                self._computing = state.last
            try:
                yield Waiter(state, self)
            except asyncio.CancelledError:
                if self.outlives_its_awaiter:
                    self.detach()
                raise
        if self.error is not None:
            raise self.error

    def notify(self, callback: Callable[[], object]) -> bool:
        if self._computing is not None and self._computing.pending():
            self._computing.notify(callback)
        return False

    def needs_the_gil(self) -> bool:
        return self._computing is not None and self._computing.pending()

    def pause(self, waited: float) -> float:
        return super().pause(waited) * (_RARER if self.needs_the_gil() else 1)

    def detach(self) -> None:
        """Have the loop see it through, though no task waits."""
        Call(current_state().driver.poller, self, bool)

    def advance(self) -> bool:
        """Do what can be done without waiting. True if that was the last of it."""
        raise NotImplementedError

    def pending(self) -> bool:
        if self.stream.reached:
            return False
        try:
            if not self.advance():
                return True
        except Exception as error:
            self.error = error
        self.stream.reached = self.seq
        return False


class Protocol(Polled):
    """Runs a generator that yields whenever it has to wait.

    Unlike a task, it is not stopped half-way by a cancel, which would strand the other ranks.
    """

    def __init__(self, steps: Iterator[None]) -> None:
        super().__init__()
        self._steps = steps

    def advance(self) -> bool:
        return next(self._steps, True) is True


class Request(Polled):
    """One of MPI's. It keeps `buffer` alive for as long as MPI may use it."""

    def __init__(self, request: Any, buffer: Any = None) -> None:
        super().__init__()
        self.buffer = buffer
        self._request = request
        _unfinished.add(self)

    def advance(self) -> bool:
        try:
            if not self._request.Test():
                return False
        except MPI.Exception as error:
            _unfinished.discard(self)
            raise AiogpuError(f"MPI: {error}") from None
        _unfinished.discard(self)
        return True


class Trade(Polled):
    """Receives and sends whose sizes the ranks have agreed on. Each is a rank and a `message`."""

    def __init__(self, comm: Any, tag: int, receives: Messages, sends: Messages) -> None:
        super().__init__()
        self._comm, self._tag, self._buffers = comm, tag, (receives, sends)
        self._patience = standoffs.Patience()
        self._coming = [comm.Irecv(buffer, rank, tag) for rank, buffer in receives]
        self._all = self._coming + [comm.Isend(buffer, rank, tag) for rank, buffer in sends]
        _unfinished.add(self)

    def advance(self) -> bool:
        if done := MPI.Request.Testall(self._all):
            _unfinished.discard(self)
        elif self._patience.is_over():
            # The first look may find notices from before this wait.
            is_stuck = self._patience.looks > 1 and list(map(type, awaited_events())) == [Protocol]
            standoffs.check(self._comm, self._tag, is_stuck)
        return bool(done)

    def withdraw(self) -> None:
        """Take back the receives whose messages have not begun to arrive."""
        for request in filter(None, self._coming):
            request.Cancel()


def send(comm: Any, buffer: Any, dest: int, tag: int) -> Request:
    return Request(comm.Isend(message(buffer), dest, tag), buffer)


def receive(comm: Any, buffer: Any, source: int, tag: int) -> Request:
    return Request(comm.Irecv(message(buffer), source, tag), buffer)


def completion(requests: Iterable[Polled]) -> Iterator[None]:
    """What `await` is to a task, `yield from completion(...)` is to a `Protocol`."""
    for request in requests:
        while request.pending():
            yield
        if request.error is not None:
            raise request.error


@atexit.register
def _withdraw_receives() -> None:
    for request in list(_unfinished):
        if isinstance(request, Trade) and not MPI.Is_finalized():
            request.withdraw()
            request.pending()
