"""What all of the CUDA backend's streams share."""

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import cupy
from cupy.cuda import runtime

from aiogpu._cuda import faults
from aiogpu._cuda.host_work import ThreadWork
from aiogpu._cuda.memory.reclaim import Reclaimer
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.streams import Stream


class Touched(WeakKeyDictionary[Block, set[tuple[Region | None, bool]]]):
    """What a graph of the user's uses. Like the graph, it keeps no array alive."""


class Context:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.by_ptr: dict[int, Stream] = {}  # our own streams
        self.spare_events: dict[int, list[int]] = defaultdict(list)  # by device
        self.reclaimer = Reclaimer()
        self.unqueued: set[ThreadWork] = set()  # device work that threads have yet to queue
        self.user_captures: dict[int, Touched] = {}  # that are under way, by their first stream
        self._homes: dict[int, Any] = {}

    def home(self, device: int) -> Any:
        """The stream under which the current device's memory is allocated. It does no work."""
        if device not in self._homes:
            self._homes.setdefault(device, StandIn(new_handle(non_blocking=True)))
        return self._homes[device]

    def set_device(self, device: int) -> None:
        try:
            runtime.setDevice(device)
        except runtime.CUDARuntimeError as error:
            self.fail(error.status)

    def fail(self, status: int) -> bool:
        """Note a call's error. Returns whether it may pass, so that asking again makes sense."""
        if status in faults.PASSING:
            return True
        if self.backend.fault is None:
            self.backend.fault = faults.describe(status, self.reclaimer.streams())
            faults.exit_quietly()
        return False


class StandIn(cupy.cuda.Stream):  # type: ignore[misc]
    """What CuPy's compiled code has as its current stream. Reading this `ptr` lends nothing."""

    __module__ = cupy.cuda.Stream.__module__  # by which nvmath knows whose stream it is
    ptr = 0  # hides the hook
    original: Any = None

    def __init__(self, original: Any) -> None:
        self.ptr, self.device_id, self.original = original.ptr, original.device_id, original

    def __del__(self) -> None:
        pass


StandIn.__name__ = "Stream"  # the default stream is one too, and prints this


def original_of(handle: Any) -> Any:
    return (handle.original or handle) if type(handle) is StandIn else handle


def new_handle(**options: Any) -> Any:
    """A `cupy.cuda.Stream` on the current device, or `MemoryError`."""
    handle = cupy.cuda.Stream.__new__(cupy.cuda.Stream)
    handle.ptr, handle._foreign_stream_ref = 0, None  # its destructor needs these, if it fails
    try:
        handle.__init__(**options)
    except runtime.CUDARuntimeError as error:
        if error.status == faults.OUT_OF_MEMORY:
            raise MemoryError("the device has no memory left for a stream") from None
        raise
    return handle
