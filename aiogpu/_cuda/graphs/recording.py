"""Captures a tree of tasks as one CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
import struct
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda.runtime import CUDARuntimeError, graphLaunch

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.arrays import block_of, data_of
from aiogpu._cuda.graphs import blas, copies, indexing, memory, numbers, transfers
from aiogpu._cuda.graphs.streams import Captured, CaptureStream, outside_any_task
from aiogpu._cuda.streams import CudaStream
from aiogpu._errors import Unreplayable
from aiogpu._patches import Function, Patches
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.places import Place
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.spoilage import check_later
from aiogpu._runtime.streams import Event
from aiogpu._runtime.traced import Traced

_under_way: dict[CudaRecording, int] = {}  # and the thread of each
_waiting_calls: list[int] = []  # the thread of each call that may be waiting for the whole device
_changed = threading.Condition()  # of those two
_FINISHED = Captured()  # for streams that the tracker still names, and that must not keep a graph
_FINISHED.open.clear()
_HELD = 256 << 10  # bytes of results that are kept for the next replay to free, at no cost
_SPARSE = 1 << 20  # bytes between its elements, past which a stand-in is too wasteful


def between_captures(call: Function) -> Function:
    """For a call that may wait for the whole device, which CUDA forbids during any capture."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for recording, thread in list(_under_way.items()):
                if thread == threading.get_ident():
                    stack.enter_context(recording.interruption())
            stack.enter_context(_no_capture())
            return call(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _no_capture() -> Iterator[None]:
    """Waits for other threads' captures, which are brief, and keeps new ones from beginning."""
    with _changed:
        _changed.wait_for(lambda: not _under_way)
        _waiting_calls.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _waiting_calls.remove(threading.get_ident())
            _changed.notify_all()


class CudaRecording(Recording, Captured):
    view = staticmethod(memory.view)

    def __init__(self, context: Context, place: Place) -> None:
        Recording.__init__(self)
        Captured.__init__(self)
        self.context = context
        self._place = place
        self._streams: list[CaptureStream] = []
        self._stand_ins: dict[int, Any] = {}
        self._slots: dict[object, Any] = {}
        self._slot_blocks: set[Block] = set()
        self._filled: Sequence[bytes] = []  # what the slots hold
        self._copy_kernel = copies.function()
        self._spared = context.reclaimer.held()  # so that no finalizer runs during the capture

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        patches = Patches()
        try:
            self._origin = self._make_stream(self._place)
            self._begin()
            blas.install(patches, between_captures)
            numbers.install(patches, self)
            indexing.install(patches, self)
            transfers.install(patches, self.context)
            yield
            self._graph = self._end()
        except BaseException:
            with contextlib.suppress(CUDARuntimeError):  # if the capture was spoilt
                self._end()
            raise
        finally:
            patches.undo()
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
            for stream in self._streams:  # what ran in between is real, and a library may keep it
                stream.handle.synchronize()
            self.open = [True]
            self._begin()

    def new_stream(self, place: Place) -> CaptureStream:
        if place.device != self._place.device:
            raise Unreplayable("it uses a second device")
        stream = self._make_stream(place)
        stream.wait(self._start)
        return stream

    def stand_in(self, position: int, array: Any) -> Any:
        span = memory.span_of(array)
        if data_of(array).device_id != self._place.device:
            return None
        if not array.size or span.nbytes > 4 * array.nbytes + _SPARSE:
            return None
        layout = array.dtype, array.shape, array.strides
        self._stand_ins[position] = memory.view(self._reserve(span.nbytes), -span.start, *layout)
        return self._stand_ins[position]

    def slot(self, dtype: Any, number: Traced) -> Any:
        dtype = np.dtype(dtype)
        key = number.source, dtype
        if key not in self._slots:
            self._slots[key] = memory.view(self._reserve(16), 0, dtype, (), ())
            self._slot_blocks.add(block_of(self._slots[key]))
            self.numbers.append((number, dtype))
        return self._slots[key]

    def owns(self, block: Block) -> bool:
        return getattr(block, "reclaimer", None) is self.reclaimer or block in self._slot_blocks

    def can_fail(self) -> bool:
        return bool(self.logs)

    def finish(self, outputs: list[Any], read: Collection[int], written: Collection[int]) -> None:
        self._inward: list[tuple[int, int, int, int]] = []  # input, stand-in's address, its span
        self._outward: list[tuple[int, int, int, int]] = []
        self._strided: list[tuple[int, Any, bool]] = []  # input, stand-in, whether it is written
        for n in read:
            if memory.is_dense(stand_in := self._stand_ins[n]):
                self._inward.append((n, data_of(stand_in).ptr, *memory.span_of(stand_in)))
                self._outward += self._inward[-1:] if n in written else ()
            else:
                self._strided.append((n, memory.without_repeats(stand_in), n in written))
        self._slot_addresses = [data_of(slot).ptr for slot in self._slots.values()]
        self.kept += (self._stand_ins[n] for n in read)
        self._stand_ins, self._spared = {}, []

        blocks: dict[object, list[int]] = {}
        for n, array in enumerate(outputs):
            blocks.setdefault(block_of(array) if array.size else n, []).append(n)
        self._results = [memory.Results(ns, [outputs[n] for n in ns]) for ns in blocks.values()]
        self._output_count = len(outputs)
        self._holds_results = sum(group.nbytes for group in self._results) <= _HELD

    def start(
        self,
        stream: CudaStream,
        arrays: Sequence[Any],
        addresses: Sequence[int],
        numbers: Sequence[bytes],
    ) -> None:
        moves: list[int] = []
        if numbers != self._filled:
            for address, number in zip(self._slot_addresses, numbers, strict=True):
                low, high = struct.unpack("QQ", number.ljust(16, b"\0"))
                moves += (address, low, 0, address + 8, high, 0)[: 3 if len(number) <= 8 else 6]
        for n, address, start, nbytes in self._inward:
            moves += (address + start, addresses[n] + start, nbytes)
        for n, stand_in, _ in self._strided:
            cupy.copyto(stand_in, memory.without_repeats(arrays[n]))
        if moves:
            copies.move(stream, self._copy_kernel, moves)
            self._filled = numbers
        graphLaunch(self._graph.graphExec, stream.ptr)

    def collect(
        self, stream: CudaStream, outcome: Outcome, arrays: Sequence[Any], addresses: Sequence[int]
    ) -> None:
        # While the device works, the last results are freed and the new ones allocated.
        moves: list[int] = []
        results = [None] * self._output_count
        latest: list[Any] = []
        self._latest_results = latest
        for group in self._results:
            made = cupy.ndarray(group.shape, group.dtype)
            if group.nbytes:
                moves += ((data := data_of(made)).ptr, group.address, group.nbytes)
                if self._holds_results:
                    latest.append(data)
            if group.is_plain:
                results[group.positions[0]] = made
            else:
                for n, layout in zip(group.positions, group.views, strict=True):
                    results[n] = memory.view(made, *layout)
        for n, address, start, nbytes in self._outward:
            moves += (addresses[n] + start, address + start, nbytes)
        for n, stand_in, written in self._strided:
            if written:
                cupy.copyto(memory.without_repeats(arrays[n]), stand_in)
        if moves:
            copies.move(stream, self._copy_kernel, moves)
        if self.logs:
            self._pass_logs_on(stream, outcome)
        outcome.value = results

    def release(self, latest: Event) -> None:
        # Memory waits for the device by itself, but plans and pinned logs would not.
        if latest.pending():
            self.context.reclaimer.hold(latest, (self._graph, self.kept))

    def _pass_logs_on(self, stream: CudaStream, outcome: Outcome) -> None:
        """Each replay gets a copy of its kernels' logs, so the next need not wait for the host."""
        pinned = cupy.cuda.alloc_pinned_memory(nbytes := sum(log.nbytes for log, _ in self.logs))
        words = np.frombuffer(pinned, np.int64, nbytes // 8)
        ends = np.cumsum([log.size for log, _ in self.logs])
        logs = list(zip(self.logs, np.split(words, ends[:-1]), strict=True))
        copying: list[int] = []
        clearing: list[int] = []
        for (log, _), copy in logs:
            copying += (copy.ctypes.data, log.ctypes.data, log.nbytes)
            clearing += (log.ctypes.data, 0, log.nbytes)
        copies.move(stream, self._copy_kernel, copying)
        copies.move(stream, self._copy_kernel, clearing)

        def read_logs() -> None:
            for (_, read), copy in logs:
                read(copy)

        check_later(outcome, stream, read_logs)

    def _reserve(self, nbytes: int) -> Any:
        """Memory that no temporary of the graph has had, since a replay fills it at the start."""
        with outside_any_task():
            return cupy.ndarray((nbytes,), np.uint8)

    def _make_stream(self, place: Place) -> CaptureStream:
        self._streams.append(stream := CaptureStream(self.context, self, place))
        self.context.by_ptr[stream.ptr] = stream
        return stream

    def _begin(self) -> None:
        with _changed:
            _changed.wait_for(lambda: not _waiting_calls)
            self._origin.handle.begin_capture()
            _under_way[self] = threading.get_ident()
        self._start = self._origin.record()
        for stream in self._streams[1:]:
            stream.wait(self._start)

    def _end(self) -> Any:
        if self not in _under_way:
            return None
        try:
            for stream in self._streams[1:]:
                self._origin.wait(stream.record())
        finally:
            self.open.clear()
            with _changed:
                del _under_way[self]
                _changed.notify_all()
                graph = self._origin.handle.end_capture()
        return graph

    def _forget_streams(self) -> None:
        self.reclaimer.active = None
        self.reclaimer.dropped.clear()
        while self._streams:
            stream = self._streams.pop()
            del self.context.by_ptr[stream.ptr]
            stream.recording = _FINISHED
            stream.spare.clear()
