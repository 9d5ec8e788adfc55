"""The states of code that runs outside tasks."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from aiogpu._errors import AiogpuError
from aiogpu._runtime.blocks import Segment, Use
from aiogpu._runtime.current import current
from aiogpu._runtime.placement import this_thread
from aiogpu._runtime.pool import Pools
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Stream


class ThreadState(State):
    """A thread's own, with its own streams. It follows the thread's device."""

    __slots__ = ()

    def __init__(self, pools: Pools) -> None:
        super().__init__(pools)
        self.closes_each_operation = True  # it has no steps
        self.user_streams = self.backend.user_streams()

    def locate(self) -> None:
        if self.several_devices:
            self._follow_device()

    def _enter_device(self) -> None:
        if self.backend.current_device() != self.place.device:
            self.stream = None  # it is not entered, so `locate` must not leave it
            self.acquire(self.frontier())

    def _leave_device(self) -> None:
        pass


class CallState(ThreadState):
    """Runs one call in a worker thread, on the stream of the task that asked for it."""

    __slots__ = ("owner", "_lease_held")

    def __init__(self, owner: State) -> None:
        # The owner's pools belong to its loop's thread.
        State.__init__(self, Pools(owner.runtime, owner.place))
        self.closes_each_operation = True
        self.owner, self.lent, self.failures = owner, owner.lent, owner.failures
        self._lease_held = owner.pin(self)
        self.user_streams = (owner.claim(),)

    @contextmanager
    def running(self) -> Iterator[Stream]:
        """On the worker thread. Afterwards the owner's stream is behind all of the call's work."""
        device = self.backend.current_device()
        this_thread.leave()
        self.backend.set_device(self.place.device)
        current.state = self
        try:
            yield self.expose(())
        finally:
            self.enter()
            self.move(self.pools.place)
            self._set_user_streams(self.user_streams[-1:])
            self.expose(())
            self.leave()
            current.state = None
            self.backend.set_device(device)
            self._lease_held.unpin(self)
            self.runtime.restock(self.pools.streams())


class Untracked(State):
    """For aiogpu's own threads, whose work was ordered when it was handed to them."""

    __slots__ = ()

    def __init__(self) -> None:
        self.stream = self.segment = self.capture = None
        self.depth = 0
        self.closes_each_operation = self.lent = False

    def prepare(self) -> Any:
        return Segment(None, None)  # type: ignore[arg-type]

    def begin(self, uses: Sequence[Use]) -> Any:
        pass

    def end(self) -> None:
        pass

    def read_back(self, uses: Sequence[Use], read: Callable[[], Any]) -> Any:
        return read()

    expose = begin

    def enter(self) -> None:
        raise AiogpuError(
            "this launch runs in one of aiogpu's threads, where it cannot queue a kernel: "
            "give its function to aiogpu.to_thread()"
        )


def stop_tracking() -> None:
    """Call this first in a thread of aiogpu's own."""
    current.state = Untracked()


class _Keeper:
    """Ends a thread's state when Python drops the thread's locals."""

    def __init__(self, state: ThreadState) -> None:
        self.state, self.pid = state, os.getpid()

    def __del__(self) -> None:
        state = self.state
        if not _exiting and self.pid == os.getpid():
            state.close(exposure=True)
            if state.stream is not None:
                state.stream.entered.pop(state, None)  # the thread is gone, and cannot leave it
            state.runtime.restock(state.pools.streams())
            state.failures.close()


_own = threading.local()
_exiting = False


def thread_state(runtime: Runtime) -> ThreadState:
    state = existing_thread_state(runtime)
    if state is None:
        state = ThreadState(Pools(runtime))
        _own.keeper = _Keeper(state)
    return state


def existing_thread_state(runtime: Runtime | None) -> ThreadState | None:
    keeper: _Keeper | None = _own.__dict__.get("keeper")
    return keeper.state if keeper is not None and keeper.state.runtime is runtime else None


def forget_thread_state() -> None:
    """For a forked child. The parent waits for that work, and reports its failures."""
    _own.__dict__.clear()


@atexit.register
def _report_at_exit() -> None:
    global _exiting
    _exiting = True
    if keeper := _own.__dict__.get("keeper"):
        if (state := keeper.state).failures.launched and state.last is not None:
            state.last.block()
        state.failures.close()
