"""What each device is doing, for metrics and for choosing one."""

import bisect
import contextlib
from collections import Counter
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from aiogpu._asyncio.poller import pollers
from aiogpu._asyncio.waiter import Waiter
from aiogpu._runtime.backend import Backend, Memory
from aiogpu._runtime.streams import Stream
from aiogpu._startup import runtime

_seen_finished: WeakKeyDictionary[Stream, int] = WeakKeyDictionary()


class Stats(NamedTuple):
    """One device's figures."""

    device: int
    in_flight: int
    """Launches and transfers that are queued or running."""
    finished: int
    """Those that have ended, well or badly. It only grows."""
    waiting: int
    """Tasks that are suspended until some of its work is done."""
    streams: int
    busy_streams: int
    """Those with work left, plain array code included."""
    memory: Memory
    fault: str | None
    """What a `DeviceError` would say. A fault leaves every device of the process unusable."""


def stats() -> list[Stats]:
    """The figures of each device, over all loops and threads. It never waits for the device.

    ::

        healthy = not any(device.fault for device in aiogpu.stats())
    """
    backend = runtime().backend
    waiting = Counter(
        watch.event.stream.place.device
        for poller in pollers()
        for watch in poller.watches()
        if type(watch) is Waiter
    )
    devices = []
    for device in range(backend.device_count):
        streams = _streams(backend, device)
        busy = sum(stream.busy() for stream in streams)
        finished = sum(_finished(stream) for stream in streams)
        in_flight = sum(stream.launched for stream in streams) - finished
        # Asking an unused GPU for its memory would make a context there.
        memory = _memory(backend, device) if streams else Memory(0, 0, 0)
        counts = in_flight, finished, waiting[device], len(streams), busy
        devices.append(Stats(device, *counts, memory, backend.fault))
    return devices


def load(backend: Backend, device: int) -> int:
    """Its launches in flight. A stream that has only plain array code left counts as one."""
    busy = [stream for stream in _streams(backend, device) if stream.busy()]
    return sum(stream.launched - _finished(stream) or 1 for stream in busy)


def _streams(backend: Backend, device: int) -> list[Stream]:
    return [stream for stream in list(backend.streams) if stream.place.device == device]


def _finished(stream: Stream) -> int:
    """A GPU's stream learns how far it has got only when asked, so an idle one is remembered."""
    count = stream.launched
    if count > (known := _seen_finished.get(stream, 0)):
        if stream.busy():
            launches = list(stream.launches)
            count -= len(launches) - bisect.bisect(launches, stream.reached, key=itemgetter(0))
        known = _seen_finished[stream] = max(count, known)
    return known


def _memory(backend: Backend, device: int) -> Memory:
    with contextlib.ExitStack() as stack:
        if backend.fault is not None:
            stack.enter_context(contextlib.suppress(RuntimeError))  # CUDA may answer no call
        if device != (before := backend.current_device()):
            backend.set_device(device)
            stack.callback(backend.set_device, before)
        return backend.memory()
    return Memory(0, 0, 0)
