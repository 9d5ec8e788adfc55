"""Captures a tree of tasks as one CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from cupy.cuda.runtime import CUDARuntimeError

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.arrays import block_of, data_of
from aiogpu._cuda.graphs import copies
from aiogpu._cuda.graphs.streams import Captured, CaptureStream
from aiogpu._cuda.streams import CudaStream
from aiogpu._patches import Function
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.layouts import is_broadcast
from aiogpu._runtime.places import Place
from aiogpu._runtime.recording import Recording

_launch_graph = cupy.cuda.Graph.launch  # from before it is hooked
_under_way: dict[CudaRecording, int] = {}  # and the thread of each
_FINISHED = Captured()  # for streams that the tracker still names, and that must not keep a graph
_FINISHED.open.clear()


def between_captures(call: Function) -> Function:
    """For a call that may wait for the whole device, which CUDA forbids during any capture."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for recording, thread in list(_under_way.items()):
                if thread == threading.get_ident():
                    stack.enter_context(recording.interruption())
            return call(*args, **kwargs)

    return wrapper


class CudaRecording(Recording, Captured):
    def __init__(self, context: Context, place: Place) -> None:
        Captured.__init__(self)
        self.context = context
        self._stand_ins: list[Any] = []
        self._contiguous: list[tuple[int, int, int]] = []  # argument, stand-in's address, bytes
        self._strided: list[int] = []
        self._slots: list[Any] = []
        self._outputs: list[Any] = []
        self._copy_kernel = copies.function()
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
        if pointer := _flat_address(array) and data_of(stand_in).ptr:
            self._contiguous.append((n, pointer, array.nbytes))
        else:
            self._strided.append(n)
        return stand_in

    def slot(self, dtype: Any) -> Any:
        # Not from a block that an earlier temporary had, since a replay fills it at the start.
        for stream in self._streams:
            stream.spare.clear()
        self._slots.append(cupy.empty((), dtype))
        return self._slots[-1]

    def keep(self, block: Block) -> None:
        if getattr(block, "reclaimer", None) is not self.reclaimer:
            self.kept.append(block)

    def owns(self, array: Any) -> bool:
        block = block_of(array)
        theirs = (block_of(stand_in) for stand_in in self._stand_ins if stand_in.size)
        return getattr(block, "reclaimer", None) is self.reclaimer or block in theirs

    def finish(self, outputs: list[Any]) -> None:
        try:
            self._graph = self._end()
        finally:
            self._forget_streams()
        self._outputs = [
            (a, a.shape, a.dtype, _order(a), _flat_address(a), a.nbytes) for a in outputs
        ]
        self._slots = [(data_of(slot).ptr, slot.dtype) for slot in self._slots]
        self.exclusive = bool(self.logs)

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
        while self.outside:
            stream.wait(self.outside.pop())
        inward: list[int] = []
        outward: list[int] = []
        for (pointer, dtype), number in zip(self._slots, numbers, strict=True):
            for n, word in enumerate(np.array([number], dtype).view(np.uint64).tolist()):
                inward += (pointer + 8 * n, word, 0)
        for n, pointer, nbytes in self._contiguous:
            theirs = data_of(arrays[n]).ptr
            inward += (pointer, theirs, nbytes)
            outward += (theirs, pointer, nbytes)
        for n in self._strided:
            cupy.copyto(self._stand_ins[n], arrays[n])
        copies.move(stream, self._copy_kernel, inward)

        _launch_graph(self._graph, stream.handle)

        results = outcome.value = []
        for array, shape, dtype, order, pointer, nbytes in self._outputs:
            results.append(result := cupy.ndarray(shape, dtype, None, None, order))
            if pointer:
                outward += (data_of(result).ptr, pointer, nbytes)
            else:
                cupy.copyto(result, array)
        for n in self._strided:
            if not is_broadcast(arrays[n]):
                cupy.copyto(arrays[n], self._stand_ins[n])
        copies.move(stream, self._copy_kernel, outward)
        if self.logs:
            stream.then(lambda: self._read_logs(outcome))
        stream.hold(self)

    def _read_logs(self, outcome: Outcome) -> None:
        for log, read in self.logs:
            words = log.copy()
            log.fill(0)
            try:
                read(words)
            except Exception as error:
                outcome.fail(error)

    def _make_stream(self, place: Place) -> CaptureStream:
        self._streams.append(stream := CaptureStream(self.context, self, place))
        self.context.by_ptr[stream.ptr] = stream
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
        self.reclaimer.active = None
        while self._streams:
            stream = self._streams.pop()
            del self.context.by_ptr[stream.ptr]
            stream.recording = _FINISHED
            stream.spare.clear()


def _flat_address(array: Any) -> int:
    """Where its elements are, if they are one run of bytes. Otherwise 0."""
    return data_of(array).ptr if array.size and array.flags.forc else 0


def _order(array: Any) -> str:
    return "F" if array.flags.fnc else "C"
