"""A GPU in virtual time, whose vector clocks catch every unordered access.

Work runs only once its turn has come and its time has passed, so results are stale exactly
where a real device's could be.
"""

import functools
import itertools
import threading
import time
from collections import deque

import numpy as np

NOT_READY = 600
CALL_TIME = 1e-6


def join(clock, other):
    for stream, count in other.items():
        if clock.get(stream, 0) < count:
            clock[stream] = count


class Op:
    def __init__(self, after, clock, queued, seconds, action, released):
        self.after, self.clock, self.start = after, clock, queued
        self.seconds, self.action, self.released = seconds, action, released
        self.end = None


class Queue:
    """A stream."""

    def __init__(self, ptr, device, blocking, priority=0):
        self.ptr, self.device, self.blocking, self.priority = ptr, device, blocking, priority
        self.ops = deque()
        self.tail = []  # what its next operation must follow
        self.count = 0
        self.capture = None


class Allocation:
    """Keeps its history when the pool reuses it, so a use after free shows as a race."""

    def __init__(self, size, device):
        self.bytes = np.full(size, 0xAB, np.uint8)
        self.ptr = self.bytes.ctypes.data
        self.size, self.device = size, device
        self.history = []


def locked(method):
    @functools.wraps(method)
    def call(self, *args, **kwargs):
        with self.lock:
            return method(self, *args, **kwargs)

    return call


class Machine:
    def __init__(self, devices=1, virtual=False):
        self.lock = threading.RLock()
        self.devices = devices
        self.virtual = virtual
        self.time = 0.0
        self.status = 0
        self.ids = itertools.count(16)
        self.default = [Queue(0, device, True) for device in range(devices)]
        self.streams = {}
        self.active = set()
        self.events = {}
        self.host_clock = {}
        self.allocations = []
        self.pinned = {}
        self.violations = []
        self.ranges = []  # NVTX's calls: a name for a push, and None for a pop
        self.local = threading.local()

    def now(self):
        if not self.virtual:
            return time.perf_counter()
        self.time += CALL_TIME
        return self.time

    def sleep(self, seconds):
        if self.virtual:
            self.time += seconds
        else:
            time.sleep(seconds)

    @property
    def device(self):
        return getattr(self.local, "device", 0)

    def stream(self, ptr):
        return self.streams[ptr] if ptr else self.default[self.device]

    @locked
    def frontier(self, stream):
        """What an operation queued now would follow, by the rules of the legacy default stream."""
        default = self.default[stream.device]
        others = [default] if stream.blocking else []
        if stream is default:
            others = [s for s in self.streams.values() if s.blocking and s.device == stream.device]
        return list(dict.fromkeys(op for queue in (stream, *others) for op in queue.tail))

    @locked
    def queue(self, stream, action, **options):
        if stream.capture:
            stream.capture.add(stream, action, options)
        else:
            self._queue(stream, action, **options)

    def _queue(self, stream, action, *, reads=(), writes=(), seconds=2e-6, released=None):
        after = self.frontier(stream)
        clock = dict(self.host_clock)
        for op in after:
            join(clock, op.clock)
        stream.count = clock[stream] = stream.count + 1
        for views, write in ((reads, False), (writes, True)):
            for allocation, view in views:
                self._access(allocation, view, write, stream, clock)
        op = Op(after, clock, self.now(), seconds, action, released)
        stream.ops.append(op)
        stream.tail = [op]
        self.active.add(stream)

    def _access(self, allocation, view, write, stream, clock):
        for other, count, other_view, other_write in allocation.history:
            unordered = clock.get(other, 0) < count and (write or other_write)
            if unordered and np.shares_memory(view, other_view):
                self.violations.append(f"streams {other.ptr} and {stream.ptr} race on {view.shape}")
        allocation.history = [
            entry
            for entry in allocation.history
            if self.host_clock.get(entry[0], 0) < entry[1]
            and not (
                write
                and view.nbytes >= entry[2].nbytes
                and view.base is entry[2].base
                and view.ctypes.data == entry[2].ctypes.data
                and view.flags.c_contiguous
                and entry[2].flags.c_contiguous
            )
        ]
        allocation.history.append((stream, stream.count, view, write))

    @locked
    def query(self, ops):
        if self.status:
            return self.status
        self._advance()
        if any(op.end is None for op in ops):
            return NOT_READY
        for op in ops:
            join(self.host_clock, op.clock)
        return 0

    def _advance(self):
        now = self.now()
        while due := [entry for s in self.active if (entry := self._due(s, now))]:
            end, _, stream = min(due)
            op = stream.ops.popleft()
            op.action()
            op.end, op.after, op.action, op.released = end, (), None, None
            if not stream.ops:
                self.active.discard(stream)

    @staticmethod
    def _due(stream, now):
        op = stream.ops[0]
        if any(earlier.end is None for earlier in op.after):
            return None
        end = max([op.start, *(earlier.end for earlier in op.after)]) + op.seconds
        if op.released and op.released():
            end = min(end, now)
        return (end, (stream.ptr, stream.device), stream) if end <= now else None

    def locate(self, ptr, nbytes):
        """The allocation that holds a range of device memory, and the range."""
        for allocation in self.allocations:
            if allocation.ptr <= ptr < allocation.ptr + allocation.size:
                offset = ptr - allocation.ptr
                if offset + nbytes > allocation.size:
                    self.violations.append("a copy runs past the end of an allocation")
                return allocation, allocation.bytes[offset : offset + nbytes]
        return None

    def is_pinned(self, ptr, nbytes=1):
        ranges = list(self.pinned.items())
        return any(start <= ptr and ptr + nbytes <= start + size for start, size in ranges)
