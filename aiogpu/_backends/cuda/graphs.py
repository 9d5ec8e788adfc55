"""Captures a tree of tasks as one CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cupy.cuda.runtime import CUDARuntimeError

from aiogpu._backends.cuda import guards, mover
from aiogpu._backends.cuda.capturing import CaptureStream
from aiogpu._backends.cuda.errands import Followup
from aiogpu._backends.cuda.reclaim import Reclaimer
from aiogpu._backends.cuda.streams import CudaStream
from aiogpu._backends.protocol import Event, HostArray, Outcome, Place, here, is_broadcast
from aiogpu._backends.recording import Recording

if TYPE_CHECKING:
    from aiogpu._backends.cuda.backend import CudaBackend

_launch_graph = cupy.cuda.Graph.launch  # from before it is hooked


class CudaRecording(Recording):
    def __init__(self, backend: CudaBackend, place: Place) -> None:
        self.backend = backend
        self.open = [True]  # emptied at the end; its events share it
        self.kept: list[object] = []  # a graph keeps nothing alive by itself
        self.outside: list[Event] = []  # what the next replay has to wait for
        self.logs: list[tuple[HostArray, Callable[[HostArray], None]]] = []  # of its kernels
        self.reclaimer = Reclaimer()  # never swept: only a step's own blocks are reused
        self._stand_ins: list[Any] = []
        self._slots: list[Any] = []
        self._outputs: list[Any] = []
        self._mover = mover.function()
        self._streams: list[CaptureStream] = []
        self._origin = self._make_stream(place)
        self._origin.handle.begin_capture()
        self._start = self._origin.record()

    def new_stream(self, place: Place) -> CaptureStream:
        stream = self._make_stream(place)
        stream.wait(self._start)
        return stream

    def stand_in(self, array: Any) -> Any:
        self._stand_ins.append(cupy.empty(array.shape, array.dtype, _order(array)))
        return self._stand_ins[-1]

    def slot(self, dtype: Any) -> Any:
        # Not from a block that an earlier temporary had, since a replay fills it at the start.
        here.lane.stream.spare.clear()
        self._slots.append(cupy.empty((), dtype))
        return self._slots[-1]

    def owns(self, array: Any) -> bool:
        block = guards.block_of(array)
        theirs = map(guards.block_of, self._stand_ins)
        return block is not None and (block.reclaimer is self.reclaimer or block in theirs)

    def finish(self, outputs: list[Any]) -> None:
        self._graph = self._end()
        self._outputs = [guards.unwatched(array) for array in outputs]
        self._stand_ins = [guards.unwatched(array) for array in self._stand_ins]
        self._slots = [(slot.data.ptr, slot.dtype) for slot in self._slots]
        self.exclusive = bool(self.logs)

    def abandon(self) -> None:
        with contextlib.suppress(CUDARuntimeError):  # if the capture was spoilt
            self._end()

    def replay(
        self, stream: CudaStream, outcome: Outcome, arrays: list[Any], numbers: list[Any]
    ) -> None:
        for event in self.outside:
            if event.stream is not stream:
                stream.wait(event)
        inward: list[int] = []
        for (pointer, dtype), number in zip(self._slots, numbers, strict=True):
            for n, word in enumerate(np.array([number], dtype).view(np.uint64).tolist()):
                inward += (pointer + 8 * n, word, 0)
        self._copy(stream, self._stand_ins, arrays, inward)
        _launch_graph(self._graph, stream.handle)

        results = outcome.value = [cupy.empty(a.shape, a.dtype, _order(a)) for a in self._outputs]
        self._copy(stream, results + arrays, self._outputs + self._stand_ins, [], back=True)
        if self.logs:
            stream.add_errand(Followup(stream.record(), lambda: self._read_logs(outcome)))
        self.outside = [stream.record(outcome)]  # one replay at a time can use the stand-ins
        stream.reclaimer.hold(outcome.event, self)

    def _copy(
        self,
        stream: CudaStream,
        targets: list[Any],
        sources: list[Any],
        words: list[int],
        back: bool = False,
    ) -> None:
        for target, source in zip(targets, sources, strict=True):
            if not (nbytes := source.nbytes):
                continue
            if target.strides == source.strides:  # one of the two is always contiguous
                words += (target.data.ptr, source.data.ptr, nbytes)
            elif not (back and is_broadcast(target)):
                cupy.copyto(target, source)
        mover.move(stream, self._mover, words)

    def _read_logs(self, outcome: Outcome) -> None:
        for log, read in self.logs:
            words = log.copy()
            log.fill(0)
            try:
                read(words)
            except Exception as error:
                outcome.fail(error)

    def _make_stream(self, place: Place) -> CaptureStream:
        self._streams.append(stream := CaptureStream(self, place))
        self.backend.by_ptr[stream.ptr] = stream
        return stream

    def _end(self) -> Any:
        streams, self._streams = self._streams, []
        try:
            try:
                for stream in streams[1:]:
                    self._origin.wait(stream.record())
            finally:
                graph = self._origin.handle.end_capture()
        finally:
            self.open.clear()
            for stream in streams:
                del self.backend.by_ptr[stream.ptr], stream.recording
        return graph


def _order(array: Any) -> str:
    return "F" if array.flags.fnc else "C"
