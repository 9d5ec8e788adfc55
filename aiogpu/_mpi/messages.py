"""Sends and receives device arrays, in the task's stream order."""

import asyncio
import weakref
from collections import defaultdict, deque
from collections.abc import Coroutine
from typing import Any

import numpy as np

import aiogpu
from aiogpu._mpi import labels, requests
from aiogpu._mpi.farewells import Watched
from aiogpu._mpi.order import Caller, Place, has_ended
from aiogpu._mpi.requests import Request
from aiogpu._mpi.world import MPI, TAKES_DEVICE_MEMORY

_unsent: defaultdict[object, deque["_Send"]] = defaultdict(deque)
_left: defaultdict[object, deque[Request]] = defaultdict(deque)  # by receives that were cancelled


def _snapshot(array: Any) -> tuple[Any, aiogpu.Launch[Any]]:
    """A labelled copy where MPI can read it, and the launch that fills it."""
    empty = aiogpu.xp.empty if TAKES_DEVICE_MEMORY else aiogpu.empty_pinned
    buffer = empty(array.nbytes + labels.SIZE, np.uint8)
    data, label = buffer[: array.nbytes].view(array.dtype), labels.label(array.dtype)
    if TAKES_DEVICE_MEMORY:
        aiogpu.upload(label, buffer[array.nbytes :])
        return buffer, aiogpu.copy(array, data.reshape(array.shape))
    buffer[array.nbytes :] = label
    return buffer, aiogpu.download(array, data.reshape(array.shape))


def send(comm: Any, array: Any, dest: int, tag: int) -> Coroutine[Any, Any, None]:
    sending = _Send(comm, array, dest, tag)
    sending.caller = weakref.ref(finishing := sending.finish())
    return finishing


class _Send(requests.Polled):
    """MPI matches messages by their order, so a send first posts those that were called earlier.

    It does not wait for their tasks, which may be late or may never come.
    """

    caller: Caller

    def __init__(self, comm: Any, array: Any, dest: int, tag: int) -> None:
        super().__init__()
        self._comm, self._dest, self._tag = comm, dest, tag
        self._buffer, self._filling = _snapshot(array)
        self._request: Request | None = None
        self._is_awaited = False  # from then on it goes, also if it is cancelled
        self._key = (comm.handle, dest, tag)
        _unsent[self._key].append(self)

    async def finish(self) -> None:
        await self._filling
        self._is_awaited = True
        await Watched(self, self._comm, self._dest, "send()")

    def advance(self) -> bool:
        while self._request is None and self.error is None:
            line = _unsent[self._key]
            if not line[0]._post():
                return False
            line.popleft()
            if not line:
                del _unsent[self._key]
        if self._request is not None:
            if self._request.pending():
                return False
            self.error = self._request.error
        return True

    def _post(self) -> bool:
        """False while it has to keep its place."""
        if not self._is_awaited and has_ended(self.caller):
            return True
        if not self._filling.done():
            return False
        try:
            self._filling.result()
            self._request = requests.send(self._comm, self._buffer, self._dest, self._tag)
        except Exception as error:
            self.error = error
        return True


def receive(
    comm: Any, out: Any, dtype: np.dtype[Any], source: int, tag: int
) -> Coroutine[Any, Any, Any]:
    """Without `out`, the array is as long as the message."""
    return _receive(Place((comm.handle, source, tag)), comm, out, dtype, source, tag)


async def _receive(
    place: Place, comm: Any, out: Any, dtype: np.dtype[Any], source: int, tag: int
) -> Any:
    async with place:
        request = await _post(comm, source, tag)
    try:
        await request
        data, end = request.buffer, request.buffer[-labels.SIZE :]
        if labels.check(await aiogpu.download(end) if TAKES_DEVICE_MEMORY else end, dtype.base):
            data = data[: -labels.SIZE]
        arrived = _as_array(data, out, dtype)
        return await (aiogpu.copy if TAKES_DEVICE_MEMORY else aiogpu.upload)(arrived, out)
    except asyncio.CancelledError:
        _left[comm.handle, source, tag].append(request)
        raise


async def _post(comm: Any, source: int, tag: int) -> Request:
    """The buffer fits the message, since Open MPI writes past the end of one that is too short."""
    key = (comm.handle, source, tag)
    status = MPI.Status()
    while True:
        await Watched(probe := _Probe(comm, source, tag, status), comm, source, "recv()")
        if _left.get(key):
            return _left[key].popleft()
        buffer = await _room(status.Get_elements(MPI.BYTE))
        # A receive from any source may have taken the message meanwhile.
        if (
            probe.advance()
            and not _left.get(key)
            and status.Get_elements(MPI.BYTE) == buffer.nbytes
        ):
            return requests.receive(comm, buffer, status.source, status.tag)


class _Probe(requests.Polled):
    """Done when a message waits. It leaves the message there, so a cancel loses nothing."""

    outlives_its_awaiter = False

    def __init__(self, comm: Any, source: int, tag: int, status: Any) -> None:
        super().__init__()
        self._comm, self._arguments = comm, (source, tag, status)
        self._key = (comm.handle, source, tag)

    def advance(self) -> bool:
        return bool(_left.get(self._key) or self._comm.Iprobe(*self._arguments))


async def _room(nbytes: int) -> Any:
    if not TAKES_DEVICE_MEMORY:
        return aiogpu.empty_pinned(nbytes, np.uint8)
    # MPI knows no streams, so earlier users of this memory have to be finished.
    return await aiogpu.launch(aiogpu.xp.empty, nbytes, np.uint8)


def _as_array(data: Any, out: Any, dtype: np.dtype[Any]) -> Any:
    if out is None:
        if data.nbytes % dtype.itemsize:
            raise labels.mismatch(f"a multiple of {dtype.itemsize} bytes", data.nbytes)
        return data.view(dtype.base).reshape(data.nbytes // dtype.itemsize, *dtype.shape)
    if data.nbytes != out.nbytes:
        raise labels.mismatch(f"{out.nbytes} bytes", data.nbytes)
    return data.view(out.dtype).reshape(out.shape)
