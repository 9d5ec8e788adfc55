"""Streams whose work goes into a graph.

Nothing runs on them, so there is nothing to ask the device: they are always busy, and every
hand-off between them becomes an edge.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda.runtime import streamWaitEvent

from aiogpu._cuda.cupy import guards
from aiogpu._cuda.streams import PRIORITIES, CudaEvent, CudaStream
from aiogpu._runtime.backend import Outcome, Place

if TYPE_CHECKING:
    from aiogpu._cuda.graphs.recording import CudaRecording


class CapturedEvent(CudaEvent):
    """Its `ptr` is 0, so that a stream outside the capture cannot be drawn into it."""

    __slots__ = ("inner", "open")

    inner: CudaEvent
    open: list[bool]

    def pending(self) -> bool:
        return bool(self.open)

    def linger(self) -> bool:
        return not self.open


class CaptureStream(CudaStream):
    captured = True

    def __init__(self, recording: CudaRecording, place: Place) -> None:
        # Non-blocking, or any use of the default stream by another task would spoil the capture.
        handle = cupy.cuda.Stream(non_blocking=True, priority=PRIORITIES[place.priority])
        super().__init__(recording.backend, place, handle)
        self.recording = recording
        self.reclaimer = recording.reclaimer
        self.reclaimer.sweep_at = math.inf

    def enter(self) -> None:
        super().enter()
        guards.guard_all()  # so that the recording hears of each older array that it uses

    def busy(self) -> bool:
        return bool(self.recording.open)

    def record(self, outcome: Outcome | None = None) -> CudaEvent:
        event = CapturedEvent()
        event.ptr, event.errands, event.stream, event.open = 0, {}, self, self.recording.open
        event.inner = super().record() if event.open else event
        event.seq = self.seq
        if outcome is not None:
            outcome.event = event
        return event

    def wait(self, event: Any) -> None:
        if not event.stream.captured:
            self.recording.outside.append(event)
        elif event.open is self.recording.open and event.open:
            streamWaitEvent(self.ptr, event.inner.ptr)

    def hold(self, *objects: object) -> None:
        self.recording.kept += objects
