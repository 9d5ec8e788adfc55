"""CUDA streams and events, through CuPy's bindings of the runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import cupy
from cupy.cuda.runtime import (
    CUDARuntimeError,
    eventCreateWithFlags,
    eventDisableTiming,
    eventQuery,
    eventRecord,
    getDevice,
    setDevice,
    streamIsCapturing,
    streamQuery,
    streamWaitEvent,
)

from aiogpu._cuda import host_work, spin
from aiogpu._cuda.capture_mode import capture_mode
from aiogpu._cuda.context import Context, StandIn
from aiogpu._cuda.host_work import Callback, HostQueue, HostWork, Progress, ThreadWork
from aiogpu._cuda.memory.reclaim import ReusingStream
from aiogpu._runtime.observers import observers
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Event, Stream, poll
from aiogpu._runtime.threads import stop_tracking

NOT_READY = 600  # cudaErrorNotReady. Any other status but 0 is a fault, which `Event.done` hides
PRIORITIES = {"normal": 0, "high": -100}  # CUDA clamps a priority to the device's range
_SPIN = 20e-6  # seconds: about what a trip through the loop would cost a short kernel

# CuPy's own, from before `hooks` replaces them. `use()` would not do: any `with stream:` forgets
# it on exit, and `ndarray.get` has one inside.
push_stream = cupy.cuda.stream._BaseStream.__enter__
pop_stream = cupy.cuda.stream._BaseStream.__exit__


class CudaEvent(Event):
    """A CUDA event, and the host work that the stream had been given by then."""

    __slots__ = ("ptr", "host_progress")

    stream: CudaStream
    ptr: int
    host_progress: Progress

    def __del__(self) -> None:
        if self.ptr:
            self.stream.spare_events.append(self.ptr)

    def pending(self) -> bool:
        stream = self.stream
        if self.seq <= stream.reached:
            return False
        if not capture_mode.relaxed:
            capture_mode.relax()
        status = eventQuery(self.ptr)
        if status:
            return status == NOT_READY or stream.context.fail(status)
        if progress := self.host_progress:
            if host_work.unfinished(progress):
                return True
            if stream.host_progress is progress:
                stream.host_progress = {}  # so that its later events have nothing to ask
        if self.seq > stream.reached:
            stream.reached = self.seq
        return False

    def spin_until_done(self) -> bool:
        if self.seq > self.stream.reached:
            if not capture_mode.relaxed:
                capture_mode.relax()
            ptr = self.ptr
            deadline = perf_counter() + _SPIN
            while status := eventQuery(ptr):
                if status != NOT_READY or perf_counter() > deadline:
                    return False
            if self.host_progress:
                return not self.pending()
            if self.seq > self.stream.reached:
                self.stream.reached = self.seq
        return True

    def notify(self, callback: Callable[[], object]) -> bool:
        if self.host_progress and (work := host_work.running(self.host_progress)):
            work.then(callback)
        return False  # the device has its part too

    def needs_the_gil(self) -> bool:
        return bool(self.host_progress and host_work.running(self.host_progress))


class Unqueued(Event):
    """The end of device work that a thread is to queue. Only the tracker holds one."""

    __slots__ = ("work", "checks")

    def __init__(self, stream: Stream, work: ThreadWork) -> None:
        self.stream, self.seq, self.work = stream, 0, work
        self.checks: Progress = {}  # host work that finds out whether it has failed

    def pending(self) -> bool:
        return not self.work.finished() or host_work.unfinished(self.checks)


class CudaStream(ReusingStream):
    handle: Any

    def __init__(self, context: Context, place: Place, handle: Any) -> None:
        super().__init__(place, context.reclaimer)
        self.context = context
        self.handle, self._stand_in = handle, StandIn(handle)
        self.ptr: int = handle.ptr
        self.spare_events = context.spare_events[place.device]
        self.host_queue: HostQueue | None = None
        self.host_progress: Progress = {}  # its own, and that of the streams that it waits for
        self._twin: CudaStream | None = None

    def enter(self, user: object = None) -> None:
        if not capture_mode.relaxed:
            capture_mode.relax()
        if user not in self.entered:
            self.entered[user] = True
            push_stream(self._stand_in)

    def leave(self, user: object = None) -> None:
        if user in self.entered:
            del self.entered[user]
            pop_stream(self.handle)

    def busy(self) -> bool:
        if not capture_mode.relaxed:
            capture_mode.relax()
        status = streamQuery(self.ptr)
        if status:
            return status == NOT_READY or self.context.fail(status)
        return host_work.unfinished(self.host_progress) if self.host_progress else False

    def record(self) -> CudaEvent:
        event = CudaEvent()
        event.stream = self
        event.ptr = 0
        event.host_progress = self.host_progress
        # Numbered first: if two threads record at once, the higher number still covers the lower.
        event.seq = self.seq = self.seq + 1
        try:
            try:
                event.ptr = self.spare_events.pop()
            except IndexError:
                event.ptr = self._new_event()
            eventRecord(event.ptr, self.ptr)
        except CUDARuntimeError as error:
            if self.context.fail(error.status):  # no event, so only waiting here keeps the order
                poll(self.busy)
                self.reached = max(self.reached, event.seq)
        return event

    def wait(self, event: Any) -> None:
        if type(event) is Unqueued:
            if event.work.running():
                observers.about_to_block()
            self.host_progress = host_work.union(self.host_progress, event.checks)
            if (event := event.work.join()) is None:
                return
        if event.host_progress:
            self.host_progress = host_work.union(self.host_progress, event.host_progress)
        try:
            if event.ptr:
                streamWaitEvent(self.ptr, event.ptr)
        except CUDARuntimeError as error:
            if self.context.fail(error.status):
                event.block()

    def then(self, callback: Callable[[], object]) -> None:
        self.add_host_work(Callback(self.record(), callback))

    def occupy(self, seconds: float, expired: Callable[[], None] | None) -> Callable[[], None]:
        return spin.occupy(self, seconds, expired)

    def add_host_work(self, work: HostWork) -> None:
        """Make later events of this stream wait for work that the host has yet to do."""
        if self.host_queue is None:
            context, device = self.context, self.place.device

            def set_up_thread() -> None:
                stop_tracking()
                capture_mode.relax()
                context.set_device(device)

            self.host_queue = HostQueue(set_up_thread)
        count = self.host_queue.add(work)
        self.host_progress = host_work.union(self.host_progress, {self.host_queue: count})

    def hold(self, *objects: object) -> Event:
        """Keep `objects` alive until the work queued so far is finished."""
        self.reclaimer.hold(event := self.record(), objects)
        return event

    def twin(self) -> CudaStream:
        """The same CUDA stream, for its own thread: the twin's events wait for no host work."""
        self._twin = self._twin or CudaStream(self.context, self.place, self.handle)
        return self._twin

    def _new_event(self) -> int:
        before = getDevice()
        setDevice(self.place.device)
        try:
            ptr: int = eventCreateWithFlags(eventDisableTiming)
        finally:
            setDevice(before)
        return ptr


class UserStream(CudaStream):
    """A stream of the user's, for as long as they have it entered."""

    last: CudaEvent | None = None  # set once they have left it, and may have destroyed it

    def depart(self) -> None:
        # Recorded on another object, so that no cycle keeps the user's stream alive.
        self.last = UserStream(self.context, self.place, self.handle).record()

    def capturing(self) -> bool:
        """Any query or wait would spoil the graph that the user is capturing."""
        try:
            return bool(self.ptr and streamIsCapturing(self.ptr))
        except CUDARuntimeError:
            return True

    def takes_into_graph(self, uses: Iterable[Any]) -> bool:
        captures = self.context.user_captures
        if not captures or not self.capturing():
            return False
        # A stream that has joined a capture through an event may be part of any.
        for touched in [captures[self.ptr]] if self.ptr in captures else list(captures.values()):
            for block, region, write in uses:
                touched.setdefault(block, set()).add((region, write))
        return True

    def busy(self) -> bool:
        if self.last:
            return self.last.pending()
        return not self.capturing() and super().busy()

    def record(self) -> CudaEvent:
        if self.last:
            return self.last
        if not self.capturing():
            return super().record()
        reached = CudaEvent()
        reached.stream, reached.seq, reached.ptr, reached.host_progress = self, 0, 0, {}
        return reached

    def wait(self, event: Any) -> None:
        if not self.capturing():
            super().wait(event)
