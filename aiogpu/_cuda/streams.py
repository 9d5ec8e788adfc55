"""CUDA streams and events, through CuPy's bindings of the runtime."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import cupy
from cupy import RawKernel
from cupy.cuda.runtime import (
    CUDARuntimeError,
    eventCreateWithFlags,
    eventDisableTiming,
    eventQuery,
    eventRecord,
    streamIsCapturing,
    streamQuery,
    streamWaitEvent,
)

from aiogpu._cuda import pytorch, spin
from aiogpu._cuda.host_work import (
    Errand,
    Errands,
    Progress,
    last_chore,
    settle,
    unfinished,
    union,
)
from aiogpu._runtime.backend import Event, HostArray, Outcome, Place, Stream, poll

if TYPE_CHECKING:
    from aiogpu._cuda.backend import CudaBackend

NOT_READY = 600  # cudaErrorNotReady. Any other status but 0 is a fault, which `Event.done` hides
PRIORITIES = {"normal": 0, "high": -100}  # CUDA clamps a priority to the device's range
_ARGUMENT_BYTES = 4096
_SPIN = 20e-6  # seconds: about what a trip through the loop would cost a short kernel

# CuPy's own, from before `hooks` replaces them. `use()` would not do: any `with stream:` forgets
# it on exit, and `ndarray.get` has one inside.
push_stream = cupy.cuda.stream._BaseStream.__enter__
pop_stream = cupy.cuda.stream._BaseStream.__exit__
push_device = cupy.cuda.Device.__enter__
pop_device = cupy.cuda.Device.__exit__


class CudaEvent(Event):
    """A CUDA event, and the errands that the stream had been given by then."""

    __slots__ = ("ptr", "errands")

    stream: CudaStream
    ptr: int
    errands: Progress

    def __del__(self) -> None:
        if self.ptr:
            self.stream.spare_events.append(self.ptr)

    def pending(self) -> bool:
        stream = self.stream
        if self.seq <= stream.reached:
            return False
        status = eventQuery(self.ptr)
        if status:
            return status == NOT_READY or stream.backend.fail(status)
        if self.errands and unfinished(self.errands):
            return True
        if self.seq > stream.reached:
            stream.reached = self.seq
        return False

    def linger(self) -> bool:
        if self.seq > self.stream.reached:
            ptr = self.ptr
            deadline = perf_counter() + _SPIN
            while status := eventQuery(ptr):
                if status != NOT_READY or perf_counter() > deadline:
                    return False
            if self.errands:
                return not self.pending()
            if self.seq > self.stream.reached:
                self.stream.reached = self.seq
        return True

    def notify(self, callback: Callable[[], object]) -> bool:
        if self.errands and (chore := last_chore(self.errands)):
            chore.then(callback)
        return False  # the device has its part too

    def needs_the_gil(self) -> bool:
        return bool(self.errands and last_chore(self.errands))

    def block(self) -> None:
        poll(self.pending)  # eventSynchronize would spin a core and ignore Ctrl-C


class CudaStream(Stream):
    handle: Any
    recording: Any  # if it is captured

    def __init__(self, backend: CudaBackend, place: Place, handle: Any) -> None:
        super().__init__(place)
        self.backend = backend
        self.handle = handle
        self.ptr: int = handle.ptr
        self.device = cupy.cuda.Device(place.device)
        self.must_set_device = backend.device_count > 1
        self.spare_events = backend.spare_events[place.device]
        self.reclaimer = backend.reclaimer
        self.left: float = -1  # when a step last left it, on the reclaimer's clock
        self.swept: float = -1  # that value, when the stream was last found idle
        self.spare: dict[object, list[Any]] = {}  # dropped blocks that only this stream may take
        self.spare_bytes = 0
        self._arguments: tuple[Any, int] | None = None
        self.own_errands: Errands | None = None
        self.errands: Progress = {}  # its own, and those of the streams that it waits for
        self.recent: deque[tuple[int, str]] = deque(maxlen=16)  # launches, to name after a fault

    def enter(self) -> None:
        if self.must_set_device:
            push_device(self.device)
        push_stream(self.handle)
        reclaimer = self.reclaimer
        if reclaimer.dropped_bytes >= reclaimer.sweep_at and self.left != reclaimer.left:
            reclaimer.tidy(None, None, 0)  # or the blocks would wait for this step's work too
        reclaimer.running.append(self)

    def leave(self) -> None:
        reclaimer = self.reclaimer
        self.left = reclaimer.left = reclaimer.now = reclaimer.now + 1
        reclaimer.running.remove(self)
        if self.spare_bytes > reclaimer.SPARE_BETWEEN_STEPS:
            reclaimer.flush(self)
        pop_stream(self.handle)
        if self.must_set_device:
            pop_device(self.device)

    def busy(self) -> bool:
        status = streamQuery(self.ptr)
        if status:
            return status == NOT_READY or self.backend.fail(status)
        return unfinished(self.errands) if self.errands else False

    def record(self, outcome: Outcome | None = None) -> CudaEvent:
        event = CudaEvent()
        event.stream = self
        event.ptr = 0
        event.errands = self.errands
        # Numbered first: if two threads record at once, the higher number still covers the lower.
        event.seq = self.seq = self.seq + 1
        try:
            spare = self.spare_events
            event.ptr = spare.pop() if spare else self._new_event()
            eventRecord(event.ptr, self.ptr)
        except CUDARuntimeError as error:
            self.backend.fail(error.status)
        if outcome is not None:
            outcome.event = event
            self.recent.append((event.seq, outcome.name))
        return event

    def wait(self, event: Any) -> None:
        if event.errands:
            self.errands = union(self.errands, event.errands)
        try:
            if event.ptr:
                streamWaitEvent(self.ptr, event.ptr)
        except CUDARuntimeError as error:
            self.backend.fail(error.status)

    def call(
        self,
        outcome: Outcome,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        if self.errands or ("torch" in sys.modules and pytorch.may_use(fn)):
            fn, args, kwargs = self.call_now, (fn, args, kwargs), {}
        elif type(fn) is RawKernel and not kwargs:
            fn, args = self.backend.launch_raw, (fn, *args)
        outcome.compute(fn, args, kwargs)
        self.record(outcome)

    def call_now(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # The function may reach an upload's target through an alias that no guard covers.
        for event in settle(self.errands):
            self.wait(event)
        self.errands = union(self.errands, {})
        if pytorch.may_use(fn):
            return pytorch.call(self, fn, args, kwargs)
        return fn(*args, **kwargs)

    def upload(self, outcome: Outcome, host: HostArray, out: Any) -> None:
        self._transfer(self.backend.transfers.upload, outcome, host, out)

    def download(self, outcome: Outcome, array: Any, out: HostArray | None) -> None:
        self._transfer(self.backend.transfers.download, outcome, array, out)

    def copy(self, outcome: Outcome, array: Any, out: Any) -> None:
        self._transfer(self.backend.transfers.copy, outcome, array, out)

    def occupy(
        self, outcome: Outcome, seconds: float, expired: Callable[[], None] | None
    ) -> Callable[[], None]:
        release = spin.occupy(self, seconds, expired)
        self.record(outcome)
        return release

    def add_errand(self, errand: Errand, *, writes_device: bool = False) -> None:
        """Make later events of this stream wait for work that the host has yet to do."""
        self.own_errands = self.own_errands or Errands()
        count = self.own_errands.add(errand, writes_device)
        self.errands = union(self.errands, {self.own_errands: count})

    def hold(self, *objects: object) -> None:
        """Keep `objects` alive until the work queued so far is finished."""
        self.reclaimer.hold(self.record(), objects)

    def arguments(self) -> tuple[Any, int]:
        """A buffer for a kernel's one parameter, from byte 8 on, and what cuLaunchKernel takes."""
        if self._arguments is None:
            buffer = (ctypes.c_size_t * (1 + _ARGUMENT_BYTES // 8))()
            buffer[0] = ctypes.addressof(buffer) + 8
            self._arguments = buffer, ctypes.addressof(buffer)
        return self._arguments

    def alias(self) -> CudaStream:
        """The same CUDA stream, with events that know nothing of this one's errands."""
        return CudaStream(self.backend, self.place, self.handle)

    def _transfer(self, queue: Callable[..., object], outcome: Outcome, *args: Any) -> None:
        keep = None
        try:
            keep = queue(self, outcome, *args)
        except (MemoryError, CUDARuntimeError) as error:
            outcome.fail(error)
        event = self.record(outcome)
        if keep is not None:
            self.reclaimer.hold(event, keep)

    def _new_event(self) -> int:
        push_device(self.device)
        try:
            ptr: int = eventCreateWithFlags(eventDisableTiming)
        finally:
            pop_device(self.device)
        return ptr


class Guest(CudaStream):
    """A stream of the user's, for as long as they have it entered."""

    last: CudaEvent | None = None  # set once they have left it, and may have destroyed it

    def depart(self) -> None:
        # Recorded on an alias, so that no cycle keeps the user's stream alive.
        self.last = Guest(self.backend, self.place, self.handle).record()

    def capturing(self) -> bool:
        """Any query or wait would spoil the graph that the user is capturing."""
        try:
            return bool(self.ptr and streamIsCapturing(self.ptr))
        except CUDARuntimeError:
            return True

    def busy(self) -> bool:
        if self.last:
            return self.last.pending()
        return not self.capturing() and super().busy()

    def record(self, outcome: Outcome | None = None) -> CudaEvent:
        if self.last:
            return self.last
        if not self.capturing():
            return super().record(outcome)
        reached = CudaEvent()
        reached.stream, reached.seq, reached.ptr, reached.errands = self, 0, 0, {}
        if outcome is not None:
            outcome.event = reached
        return reached

    def wait(self, event: Any) -> None:
        if not self.capturing():
            super().wait(event)
