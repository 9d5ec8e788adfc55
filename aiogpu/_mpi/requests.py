"""MPI's requests, as events that the loop's poller watches."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import Generator
from typing import Any

from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.poller import Call
from aiogpu._asyncio.waiter import Waiter
from aiogpu._errors import AiogpuError
from aiogpu._mpi.world import MPI
from aiogpu._runtime.streams import Event, poll

_unfinished: set[Request] = set()  # MPI has their buffers, whatever became of their tasks


class _Own:
    """Stands in for a stream: requests finish in any order, so each has its own."""

    reached = 0
    captured = False


class Request(Event):
    """Awaiting one never blocks the loop. Cancelling that wait leaves the request running."""

    def __init__(self, request: Any, buffer: Any, *, receives: bool = False) -> None:
        self.stream = _Own()  # type: ignore[assignment]
        self.seq = 1
        self.buffer = buffer
        self.status = MPI.Status()
        self._request = request
        self._receives = receives
        self._error: Exception | None = None
        _unfinished.add(self)

    def __await__(self) -> Generator[Any, None, None]:
        if self.pending():
            state = current_state()
            try:
                yield Waiter(state, self)
            except asyncio.CancelledError:
                Call(state.driver.poller, self, bool)  # MPI makes progress only when asked
                raise
        if self._error is not None:
            raise self._error
        if self._receives and not self.status.Is_cancelled() and self.status.source >= 0:
            self._check_size(self.status.Get_count(MPI.BYTE))

    def pending(self) -> bool:
        if self in _unfinished:
            try:
                if not self._request.Test(self.status):
                    return True
            except MPI.Exception as error:
                truncated = error.Get_error_class() == MPI.ERR_TRUNCATE
                self._error = self._mismatch("more") if truncated else AiogpuError(f"MPI: {error}")
            _unfinished.discard(self)
            self.stream.reached = self.seq
        return False

    def spin_until_done(self) -> bool:
        return not self.pending()

    def block(self) -> None:
        poll(self.pending)

    def withdraw(self) -> None:
        """Take a receive back, unless its message has begun to arrive."""
        if self._receives and self.pending():
            self._request.Cancel()

    def _check_size(self, nbytes: int) -> None:
        if nbytes != self.buffer.nbytes:
            raise self._mismatch(nbytes)

    def _mismatch(self, arrived: object) -> ValueError:
        return ValueError(
            f"a receive expected {self.buffer.nbytes} bytes, and {arrived} arrived: "
            "the arrays on both ranks need the same size and dtype"
        )


def send(comm: Any, buffer: Any, dest: int, tag: int) -> Request:
    return Request(comm.Isend([buffer, MPI.BYTE], dest, tag), buffer)


def receive(comm: Any, buffer: Any, source: int, tag: int) -> Request:
    return Request(comm.Irecv([buffer, MPI.BYTE], source, tag), buffer, receives=True)


@atexit.register
def _withdraw_receives() -> None:
    for request in list(_unfinished):
        request.withdraw()
        request.pending()
