"""`aiogpu.Budget`."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

from aiogpu._asyncio.abandoned import Work, listen
from aiogpu._asyncio.driver import Driver
from aiogpu._asyncio.lookup import current_state, running_driver
from aiogpu._asyncio.poller import Call
from aiogpu._errors import AiogpuError
from aiogpu._runtime.capture import refuse_in_a_graph

_FEW = 64  # pieces of work that are never worth pruning


class _Reservation:
    def __init__(self, nbytes: int, driver: Driver) -> None:
        self.nbytes = nbytes
        self.driver = driver
        self.held = False  # whether the bytes are its own now
        self.open = True  # until its block ends
        self.work: list[Work] = []  # that the block has left unfinished
        self._prune_at = _FEW

    def note(self, work: Work) -> None:
        self.work.append(work)
        if len(self.work) > self._prune_at:
            self.work = list(filter(None, map(_left_of, self.work)))
            self._prune_at = _FEW + 2 * len(self.work)

    def unfinished(self) -> Work | None:
        """Some work of the block that has yet to end."""
        while self.work:
            if left := _left_of(self.work[-1]):
                return left
            self.work.pop()
        return None


def _left_of(work: Work) -> Work | None:
    if isinstance(work, Future) and not work.done():
        return work
    event = work.result() if isinstance(work, Future) else work
    return event if event and event.pending() else None


class Budget:
    """A number of bytes that tasks take turns to use. Any loop or thread may share it.

    It counts what they say they need, and allocates nothing. ::

        budget = aiogpu.Budget(4 << 30)

        async with budget.reserve(3 * signal.nbytes), asyncio.timeout(5):
            spectrum = await aiogpu.download(xp.fft.fft(await aiogpu.upload(signal)))
    """

    __module__ = "aiogpu"

    def __init__(self, nbytes: float) -> None:
        self.nbytes = self._free = _bytes("Budget", nbytes)
        self._queue: OrderedDict[_Reservation, asyncio.Future[None]] = OrderedDict()
        self._draining: set[_Reservation] = set()  # whose blocks have ended, but not their work
        self._watcher: Driver | None = None  # whose loop watches all of those
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        free, waiting = self.available, len(self._queue)
        return f"<Budget: {free:,} of {self.nbytes:,} bytes available, {waiting} waiting>"

    @property
    def available(self) -> int:
        """The bytes that nobody has reserved. It never waits for the device."""
        with self._lock:
            for reservation in list(self._draining):
                self._settle(reservation)
            return self._free

    def reserve(self, nbytes: float) -> AbstractAsyncContextManager[None, None]:
        """Wait for `nbytes`, behind all who asked earlier, and hold them for the block.

        Leaving the block does not wait. The bytes come back once its device work is finished, also
        after an error or a timeout. Cancelling the wait gives up its place in the queue.
        """
        nbytes = _bytes("reserve", nbytes)
        if nbytes > self.nbytes:
            raise ValueError(
                f"{nbytes:,} bytes would never fit in a budget of {self.nbytes:,}: "
                "split the work, or make the budget larger"
            )
        return _Block(self, nbytes)

    async def _acquire(self, reservation: _Reservation) -> None:
        with self._lock:
            if not self._queue and reservation.nbytes <= self._free:
                self._take(reservation)
                return
            granted = self._queue[reservation] = reservation.driver.loop.create_future()
            self._serve_the_queue()
        try:
            await granted
        except BaseException:
            with self._lock:
                self._queue.pop(reservation, None)
                self._give_back(reservation)
            raise

    def _release(self, reservation: _Reservation) -> None:
        with self._lock:
            self._draining.add(reservation)
            self._watch(reservation, reservation.driver)
            if self._watcher and self._watcher is not reservation.driver:
                _soon(self._watcher, self._watch, reservation, self._watcher)

    def _watch(self, reservation: _Reservation, driver: Driver) -> None:
        work = self._settle(reservation)
        if isinstance(work, Future):
            work.add_done_callback(lambda _: _soon(driver, self._watch, reservation, driver))
        elif work is not None and not driver.loop.is_closed():
            Call(driver.poller, work, lambda: self._watch(reservation, driver))

    def _settle(self, reservation: _Reservation) -> Work | None:
        with self._lock:
            work = reservation.unfinished()
            if work is None and reservation in self._draining:
                self._draining.remove(reservation)
                self._give_back(reservation)
            return work

    def _take(self, reservation: _Reservation) -> None:
        self._free -= reservation.nbytes
        reservation.held = True

    def _give_back(self, reservation: _Reservation) -> None:
        if reservation.held:
            self._free += reservation.nbytes
            reservation.held = False
        self._serve_the_queue()

    def _serve_the_queue(self) -> None:
        while first := next(iter(self._queue), None):
            if first.nbytes > self._free and not first.driver.loop.is_closed():
                break
            if _soon(first.driver, _grant, self._queue.pop(first)):
                self._take(first)
        # Other blocks' loops may close, and the first in the queue must not wait for ever.
        if (watcher := first.driver if first else None) is not self._watcher:
            self._watcher = watcher
            if watcher is not None:
                for other in [each for each in self._draining if each.driver is not watcher]:
                    _soon(watcher, self._watch, other, watcher)


class _Block:
    """What `reserve` returns."""

    def __init__(self, budget: Budget, nbytes: int) -> None:
        self._budget, self._nbytes = budget, nbytes

    async def __aenter__(self) -> None:
        refuse_in_a_graph("a Budget")
        if hasattr(self, "_reservation"):
            raise AiogpuError("a reservation is for one block: call budget.reserve(n) for each")
        self._reservation = _Reservation(self._nbytes, running_driver())
        await self._budget._acquire(self._reservation)
        listen(self._reservation)

    async def __aexit__(self, *exc_info: object) -> None:
        reservation = self._reservation
        reservation.open = False
        try:
            # On any other loop, the collector is closing the coroutine.
            if asyncio._get_running_loop() is reservation.driver.loop:
                reservation.work += current_state().frontier()
        finally:
            self._budget._release(reservation)

    def _misused(self, *_: object) -> NoReturn:
        raise TypeError("a reservation is for a block: write `async with budget.reserve(n):`")

    __await__ = __enter__ = __exit__ = _misused


def _grant(granted: asyncio.Future[None]) -> None:
    if not granted.done():
        granted.set_result(None)


def _soon(driver: Driver, callback: Callable[..., None], *args: object) -> bool:
    """From any thread, and without passing our own work on. False if the loop has closed."""
    try:
        driver.poller.soon_threadsafe(callback, *args)
    except RuntimeError:
        return False
    return True


def _bytes(call: str, nbytes: float) -> int:
    is_whole = nbytes.is_integer() if isinstance(nbytes, float) else hasattr(nbytes, "__index__")
    if not is_whole:
        raise TypeError(f"{call}() takes a whole number of bytes, not {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"{call}() needs 0 or more bytes, not {nbytes}")
    return int(nbytes)
