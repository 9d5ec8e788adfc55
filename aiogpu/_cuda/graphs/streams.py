"""Streams whose work goes into a graph.

Nothing runs on them, so there is nothing to ask the device: they are always busy, and every
hand-off between them becomes an edge.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import cupy
from cupy.cuda.runtime import streamWaitEvent

from aiogpu._compiler.ir import HostArray
from aiogpu._cuda.context import Context, new_handle
from aiogpu._cuda.cupy.states import running_stream
from aiogpu._cuda.memory.reclaim import Reclaimer
from aiogpu._cuda.streams import PRIORITIES, CudaEvent, CudaStream
from aiogpu._runtime.current import current
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Event
from aiogpu._runtime.threads import Untracked


class Captured:
    """What the streams of one capture share."""

    def __init__(self) -> None:
        self.open = [True]  # emptied at the end; its events share it
        self.kept: list[object] = []  # a graph keeps nothing alive by itself
        self.logs: list[tuple[HostArray, Callable[[HostArray], None]]] = []  # of its kernels
        self.reclaimer = Reclaimer()  # never swept: only a stream's own blocks are reused
        self.reclaimer.sweep_at = math.inf


class CapturedEvent(CudaEvent):
    """Its `ptr` is 0, so that a stream outside the capture cannot be drawn into it."""

    __slots__ = ("inner", "open")

    inner: CudaEvent
    open: list[bool]

    def pending(self) -> bool:
        return bool(self.open)

    def spin_until_done(self) -> bool:
        return not self.open


class CaptureStream(CudaStream):
    def __init__(self, context: Context, recording: Captured, place: Place) -> None:
        # Non-blocking, or any use of the default stream by another task would spoil the capture.
        handle = new_handle(non_blocking=True, priority=PRIORITIES[place.priority])
        super().__init__(context, place, handle)
        self.captured = True
        self.recording = recording
        self.reclaimer = recording.reclaimer
        self._workspace = 0

    def workspace(self, nbytes: int) -> int:
        """The address of scratch memory that no other branch of the graph uses."""
        if not self._workspace:
            self.hold(memory := cupy.cuda.alloc(nbytes))
            self._workspace = memory.ptr
        return self._workspace

    def busy(self) -> bool:
        return bool(self.recording.open)

    def record(self) -> CudaEvent:
        event = CapturedEvent()
        event.ptr, event.host_progress, event.stream, event.open = 0, {}, self, self.recording.open
        if event.open:
            event.inner = super().record()
        event.seq = self.seq
        return event

    def wait(self, event: Any) -> None:
        # An event from outside is the caller's, whose replay comes after it anyway.
        if event.stream.captured and event.open is self.recording.open and event.open:
            streamWaitEvent(self.ptr, event.inner.ptr)

    def hold(self, *objects: object) -> Event:
        self.recording.kept += objects
        return self.record()


def captured_stream() -> CaptureStream | None:
    """The running code's. Other threads meet a capture's patches too, and get None."""
    stream = running_stream()
    return stream if type(stream) is CaptureStream else None


@contextlib.contextmanager
def outside_any_task() -> Iterator[None]:
    """Memory that is allocated in this block is not the graph's own, and has no writer."""
    state, current.state = current.state, Untracked()
    try:
        yield
    finally:
        current.state = state
