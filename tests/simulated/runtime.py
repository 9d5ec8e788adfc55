"""Stands in for `cupy.cuda`: the runtime, streams, devices and memory.

It has only what the backend and the tests use, so that any other name is an error.
"""

import ctypes
import functools
import itertools
import threading
import weakref
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.simulated.device import NOT_READY, Allocation, Machine, Queue
from tests.simulated.graphs import Capture

gpu = Machine()
eventDefault, eventDisableTiming = 0, 2
memcpyDefault = 4


def reset(**options):
    global gpu, _local, _allocator, default_pool
    gpu = Machine(**options)
    _local = threading.local()
    default_pool = MemoryPool()
    _allocator = default_pool.malloc
    return gpu


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        names = {700: "cudaErrorIllegalAddress", 900: "cudaErrorStreamCaptureUnsupported"}
        super().__init__(names.get(status, f"status {status}"))
        self.status = status


def check():
    if gpu.status:
        raise CUDARuntimeError(gpu.status)


def getDeviceCount():
    return gpu.devices


def getDevice():
    return gpu.device


def setDevice(device):
    if not 0 <= device < gpu.devices:
        raise CUDARuntimeError(101)
    gpu.local.device = device


class _Point(NamedTuple):
    device: int
    timed: bool
    after: tuple = ()
    recorded: float = 0
    capture: Capture | None = None


_events = itertools.count(1)  # a trace may destroy its events after the next machine has started


def eventCreateWithFlags(flags):
    check()
    ptr = next(_events)
    gpu.events[ptr] = _Point(gpu.device, not flags & eventDisableTiming)
    return ptr


def eventDestroy(event):
    check()
    gpu.events.pop(event, None)


def eventElapsedTime(start, end):
    if status := eventQuery(start) or eventQuery(end):
        raise CUDARuntimeError(status)
    first, last = points = gpu.events[start], gpu.events[end]
    if not (first.timed and last.timed) or first.device != last.device:
        raise CUDARuntimeError(400)
    first, last = (max([point.recorded, *(op.end for op in point.after)]) for point in points)
    return (last - first) * 1e3


def RangePush(message):
    gpu.ranges.append(message.encode().decode())


def RangePop():
    gpu.ranges.append(None)


def _task_stream(ptr, call):
    stream = gpu.stream(ptr)
    if not ptr and not gpu.status:
        gpu.violations.append(f"{call} on the default stream is a barrier across all tasks")
    return stream


def _outside_captures(stream):
    if stream.capture:
        raise CUDARuntimeError(900)
    return stream


def eventRecord(event, stream):
    check()
    queue = _task_stream(stream, "eventRecord")
    device, timed, *_ = gpu.events[event]
    if device != queue.device:
        raise CUDARuntimeError(400)
    gpu.events[event] = _Point(device, timed, gpu.frontier(queue), gpu.now(), queue.capture)


def eventQuery(event):
    if not gpu.status and gpu.events[event].capture:
        gpu.violations.append("eventQuery spoils a capture")
        return 0
    return gpu.status or gpu.query(gpu.events[event].after)


def streamQuery(stream):
    return gpu.query(_outside_captures(_task_stream(stream, "streamQuery")).tail)


def streamWaitEvent(stream, event, flags=0):
    check()
    queue, point = _task_stream(stream, "streamWaitEvent"), gpu.events[event]
    with gpu.lock:
        if point.capture and not queue.capture:
            point.capture.join(queue)
        if queue.capture is not point.capture:
            raise CUDARuntimeError(905)
        queue.tail = list(dict.fromkeys([*queue.tail, *point.after]))


def streamIsCapturing(stream):
    return bool(gpu.stream(stream).capture)


def streamSynchronize(stream):
    ops = gpu.frontier(_outside_captures(gpu.stream(stream)))
    while gpu.query(ops) == NOT_READY:
        gpu.sleep(1e-4)
    check()


def hostRegister(ptr, size, flags):
    check()
    gpu.pinned[ptr] = size


def hostUnregister(ptr):
    del gpu.pinned[ptr]


def is_memory_pinned(data):
    return gpu.is_pinned(data)


class _PinnedMemory(np.ndarray):
    ptr = property(lambda self: self.ctypes.data)


def alloc_pinned_memory(size):
    memory = _PinnedMemory(max(size, 1), np.uint8)
    memory.fill(0xAB)
    gpu.pinned[memory.ctypes.data] = memory.size
    weakref.finalize(memory, gpu.pinned.pop, memory.ctypes.data)
    return memory


def memcpyAsync(dst, src, size, kind, stream):
    check()
    target, source = gpu.locate(dst, size), gpu.locate(src, size)
    host = src if target else dst
    machine = gpu

    def copy():
        if (source and target) or machine.is_pinned(host, size):
            ctypes.memmove(dst, src, size)
        else:
            machine.violations.append("a copy uses host memory that is pageable, or freed")

    reads, writes = [source] if source else [], [target] if target else []
    gpu.queue(_task_stream(stream, "memcpyAsync"), copy, reads=reads, writes=writes)


def _stacks():
    return vars(_local).setdefault("stacks", defaultdict(lambda: [Stream.null]))


def get_current_stream(device_id=-1):
    return vars(_local).setdefault("current", {}).get(gpu.device) or Stream.null


def current_queue():
    check()
    return gpu.stream(get_current_stream().ptr)


class _BaseStream:
    def __enter__(self):
        self._make_current()
        _stacks()[gpu.device].append(self)
        vars(_local).setdefault("entered", []).append(gpu.device)
        return self

    def __exit__(self, *args):
        device = _local.entered.pop()
        _stacks()[device].pop()
        _local.current[device] = _stacks()[device][-1]

    def use(self):
        self._make_current()
        return self

    def _make_current(self):
        if self.device_id not in (-1, gpu.device):
            raise RuntimeError("The device that the stream is created on does not match")
        vars(_local).setdefault("current", {})[gpu.device] = self

    def __cuda_stream__(self):
        return 0, self.ptr

    @property
    def done(self):
        return gpu.query(gpu.stream(self.ptr).tail) == 0

    @property
    def priority(self):
        return gpu.stream(self.ptr).priority

    def synchronize(self):
        streamSynchronize(self.ptr)

    def begin_capture(self):
        Capture(_outside_captures(gpu.stream(self.ptr)))

    def end_capture(self):
        queue = gpu.stream(self.ptr)
        graph = Graph(queue.capture)
        if not queue.capture.end(queue):
            raise CUDARuntimeError(904)
        return graph


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = 0, -1
        if not null:
            check()
            self.ptr, self.device_id = next(gpu.ids), gpu.device
            queue = Queue(self.ptr, gpu.device, not non_blocking, max(priority or 0, -5))
            with gpu.lock:
                gpu.streams[self.ptr] = queue


Stream.null = Stream(null=True)


class Device:
    def __init__(self, device=None):
        self.id = gpu.device if device is None else device

    def __enter__(self):
        previous = gpu.device
        setDevice(self.id)
        vars(_local).setdefault("devices", []).append(previous)
        return self

    def __exit__(self, *args):
        setDevice(_local.devices.pop())

    def use(self):
        setDevice(self.id)
        return self

    def synchronize(self):
        for stream in list(gpu.streams):
            streamSynchronize(stream)


deviceSynchronize = None  # only hooked


class BaseMemory:
    __slots__ = ("ptr", "size", "device_id")


class _PooledMemory(BaseMemory):
    __slots__ = ("free",)

    def __del__(self):
        self.free()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    copy_from_async = copy_from_device_async = memset_async = None  # only hooked


class Event:
    record = None


class Graph:
    def __init__(self, capture):
        self._capture = capture

    def launch(self, stream=None):
        check()
        self._capture.replay(gpu, gpu.stream((stream or get_current_stream()).ptr))


class MemoryPool:
    """Like CuPy's: a dropped block goes straight back to the arena of the stream that made it."""

    def __init__(self, allocator=None):
        self._arenas = defaultdict(list)
        self._used = self._total = self._limit = 0

    def malloc(self, size):
        check()
        size = -(-size // 512) * 512
        arena = self._arenas[gpu.device, get_current_stream().ptr, size]
        with gpu.lock:
            allocation = arena.pop() if arena else self._grow(size)
            self._used += size
        mem = _PooledMemory()
        mem.ptr, mem.size, mem.device_id = allocation.ptr, size, gpu.device
        mem.free = functools.partial(self._free, arena, allocation)
        return MemoryPointer(mem, 0)

    def _grow(self, size):
        if self._limit and self._used + size > self._limit:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        self._total += size
        gpu.allocations.append(Allocation(size, gpu.device))
        return gpu.allocations[-1]

    def _free(self, arena, allocation):
        self._used -= allocation.size
        arena.append(allocation)

    def free_all_blocks(self, stream=None):
        self._arenas.clear()
        self._total = self._used

    def set_limit(self, size=None, fraction=None):
        self._limit = size

    def used_bytes(self):
        return self._used

    def total_bytes(self):
        return self._total


def _malloc(size):
    return MemoryPool().malloc(size)


def get_allocator():
    return getattr(_local, "allocator", None) or _allocator


def set_allocator(allocator=None):
    global _allocator
    _allocator = allocator or _malloc


def _set_thread_local_allocator(allocator):
    _local.allocator = allocator


def alloc(size):
    return get_allocator()(size)


def get_default_memory_pool():
    return default_pool


reset()
