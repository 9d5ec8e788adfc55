"""Sends and receives device arrays, in the task's stream order."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

import aiogpu
from aiogpu._mpi import labels, requests
from aiogpu._mpi.farewells import Watched
from aiogpu._mpi.requests import Request
from aiogpu._mpi.world import MPI, TAKES_DEVICE_MEMORY

_last_in_line: dict[object, asyncio.Future[None]] = {}
_left: defaultdict[object, deque[Request]] = defaultdict(deque)  # by receives that were cancelled


def snapshot(array: Any) -> tuple[Any, aiogpu.Launch[Any]]:
    """A labelled copy where MPI can read it, and the launch that fills it."""
    empty = aiogpu.xp.empty if TAKES_DEVICE_MEMORY else aiogpu.empty_pinned
    buffer = empty(array.nbytes + labels.SIZE, np.uint8)
    data, label = buffer[: array.nbytes].view(array.dtype), labels.label(array.dtype)
    if TAKES_DEVICE_MEMORY:
        aiogpu.upload(label, buffer[array.nbytes :])
        return buffer, aiogpu.copy(array, data.reshape(array.shape))
    buffer[array.nbytes :] = label
    return buffer, aiogpu.download(array, data.reshape(array.shape))


async def send(comm: Any, buffer: Any, filling: aiogpu.Launch[Any], dest: int, tag: int) -> None:
    async with _in_line((comm.handle, dest, tag)) as earlier:
        await filling
        await earlier()
        request = requests.send(comm, buffer, dest, tag)
    await Watched(request, comm, dest, "send()")


async def receive(comm: Any, out: Any, dtype: np.dtype[Any], source: int, tag: int) -> Any:
    """Without `out`, the array is as long as the message."""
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
    async with _in_line((*key, "receive")) as earlier:
        await earlier()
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


@contextlib.asynccontextmanager
async def _in_line(key: object) -> AsyncIterator[Any]:
    """MPI matches calls by their order, and the device may finish its part in another.

    This gives a function that waits until the earlier blocks with this key have been left.
    """
    before = _last_in_line.get(key)
    mine = _last_in_line[key] = asyncio.get_running_loop().create_future()

    async def earlier() -> None:
        if before:
            await asyncio.shield(before)

    def leave(_: object = None) -> None:
        mine.set_result(None)
        if _last_in_line.get(key) is mine:
            del _last_in_line[key]

    try:
        yield earlier
    finally:
        if before and not before.done():
            before.add_done_callback(leave)
        else:
            leave()
