"""Captures a tree of tasks as one CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np
from cupy.cuda.runtime import CUDARuntimeError

from aiogpu._cuda.cupy import census, guards
from aiogpu._cuda.graphs import copies as mover
from aiogpu._cuda.graphs.streams import CaptureStream
from aiogpu._cuda.host_work import Followup
from aiogpu._cuda.memory.allocator import Block
from aiogpu._cuda.memory.reclaim import Reclaimer
from aiogpu._cuda.streams import CudaStream
from aiogpu._patches import Function
from aiogpu._runtime.backend import Event, HostArray, Outcome, Place, current, is_broadcast
from aiogpu._runtime.recording import Recording

if TYPE_CHECKING:
    from aiogpu._cuda.backend import CudaBackend

_launch_graph = cupy.cuda.Graph.launch  # from before it is hooked
_under_way: dict[CudaRecording, int] = {}  # and the thread of each


def between_captures(call: Function) -> Function:
    """For a call that may wait for the whole device, which CUDA forbids during any capture."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for recording, thread in list(_under_way.items()):
                if thread == threading.get_ident():
                    stack.enter_context(recording.interruption())
            return call(*args, **kwargs)

    return wrapper


class CudaRecording(Recording):
    def __init__(self, backend: CudaBackend, place: Place) -> None:
        self.backend = backend
        self.open = [True]  # emptied at the end; its events share it
        self.kept: list[object] = []  # a graph keeps nothing alive by itself
        self.outside: list[Event] = []  # what the next replay has to wait for
        self.logs: list[tuple[HostArray, Callable[[HostArray], None]]] = []  # of its kernels
        self.reclaimer = Reclaimer()  # never swept: only a step's own blocks are reused
        self._stand_ins: list[Any] = []
        self._contiguous: list[tuple[int, int, int]] = []  # argument, stand-in's address, bytes
        self._strided: list[int] = []
        self._slots: list[Any] = []
        self._outputs: list[Any] = []
        self._mover = mover.function()
        self._streams: list[CaptureStream] = []
        self._origin = self._make_stream(place)
        self._begin()

    def new_stream(self, place: Place) -> CaptureStream:
        stream = self._make_stream(place)
        stream.wait(self._start)
        return stream

    def stand_in(self, array: Any) -> Any:
        n, stand_in = len(self._stand_ins), cupy.empty(array.shape, array.dtype, _order(array))
        self._stand_ins.append(stand_in)
        if pointer := _flat_address(array) and stand_in.data.ptr:
            self._contiguous.append((n, pointer, array.nbytes))
        else:
            self._strided.append(n)
        return stand_in

    def slot(self, dtype: Any) -> Any:
        # Not from a block that an earlier temporary had, since a replay fills it at the start.
        current.state.stream.spare.clear()
        self._slots.append(cupy.empty((), dtype))
        return self._slots[-1]

    def owns(self, array: Any) -> bool:
        block = census.block_of(array)
        theirs = map(census.block_of, self._stand_ins)
        return block is not None and (block.reclaimer is self.reclaimer or block in theirs)

    def finish(self, outputs: list[Any]) -> None:
        try:
            self._graph = self._end()
        finally:
            self._forget_streams()
        self._outputs = [
            (a, a.shape, a.dtype, _order(a), _flat_address(a), a.nbytes)
            for a in map(guards.unwatched, outputs)
        ]
        self._stand_ins = [guards.unwatched(array) for array in self._stand_ins]
        self._slots = [(slot.data.ptr, slot.dtype) for slot in self._slots]
        self.exclusive = bool(self.logs)
        self.allocations = frozenset(kept.ptr for kept in self.kept if type(kept) is Block)

    def abandon(self) -> None:
        with contextlib.suppress(CUDARuntimeError):  # if the capture was spoilt
            self._end()
        self._forget_streams()

    @contextlib.contextmanager
    def interruption(self) -> Iterator[None]:
        """Afterwards the tasks go on in a capture that is thrown away."""
        self.interrupted = True
        with contextlib.suppress(CUDARuntimeError):
            self._end()
        try:
            yield
        finally:
            self.open = [True]
            self._begin()

    def replay(
        self, stream: CudaStream, outcome: Outcome, arrays: list[Any], numbers: list[Any]
    ) -> None:
        for event in self.outside:
            if event.stream is not stream:
                stream.wait(event)
        inward: list[int] = []
        outward: list[int] = []
        for (pointer, dtype), number in zip(self._slots, numbers, strict=True):
            for n, word in enumerate(np.array([number], dtype).view(np.uint64).tolist()):
                inward += (pointer + 8 * n, word, 0)
        for n, pointer, nbytes in self._contiguous:
            theirs = arrays[n].data.ptr
            inward += (pointer, theirs, nbytes)
            outward += (theirs, pointer, nbytes)
        for n in self._strided:
            cupy.copyto(self._stand_ins[n], arrays[n])
        mover.move(stream, self._mover, inward)

        _launch_graph(self._graph, stream.handle)

        results = outcome.value = []
        for array, shape, dtype, order, pointer, nbytes in self._outputs:
            results.append(result := cupy.ndarray(shape, dtype, None, None, order))
            if pointer:
                outward += (result.data.ptr, pointer, nbytes)
            else:
                cupy.copyto(result, array)
        for n in self._strided:
            if not is_broadcast(arrays[n]):
                cupy.copyto(arrays[n], self._stand_ins[n])
        mover.move(stream, self._mover, outward)
        if self.logs:
            stream.add_errand(Followup(stream.record(), lambda: self._read_logs(outcome)))
        self.outside = [stream.record(outcome)]  # one replay at a time can use the stand-ins
        stream.reclaimer.hold(outcome.event, self)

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

    def _begin(self) -> None:
        self._origin.handle.begin_capture()
        _under_way[self] = threading.get_ident()
        self._start = self._origin.record()
        for stream in self._streams[1:]:
            stream.wait(self._start)

    def _end(self) -> Any:
        if _under_way.pop(self, None) is None:
            return None
        try:
            for stream in self._streams[1:]:
                self._origin.wait(stream.record())
        finally:
            self.open.clear()
            graph = self._origin.handle.end_capture()
        return graph

    def _forget_streams(self) -> None:
        while self._streams:
            stream = self._streams.pop()
            del self.backend.by_ptr[stream.ptr], stream.recording


def _flat_address(array: Any) -> int:
    """Where its elements are, if they are one run of bytes. Otherwise 0."""
    return array.data.ptr if array.size and array.flags.forc else 0


def _order(array: Any) -> str:
    return "F" if array.flags.fnc else "C"
