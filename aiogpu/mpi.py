"""Awaitable MPI for device arrays, in the task's stream order.

Importing this starts MPI, gives each rank of a node its own GPU, and makes an uncaught error on
one rank abort them all. Without mpi4py the program is a single rank.
"""

import asyncio
import contextlib
import numbers
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

import aiogpu
from aiogpu._mpi import requests
from aiogpu._mpi.requests import Request
from aiogpu._mpi.world import MPI, TAKES_DEVICE_MEMORY, communicator, needed
from aiogpu._runtime.capture import refuse_in_a_graph

__all__ = ["allreduce", "barrier", "rank", "recv", "send", "size"]

_OPERATIONS = ("sum", "prod", "min", "max")

_last_in_line: dict[object, asyncio.Future[None]] = {}
_withdrawn: defaultdict[object, deque[Request]] = defaultdict(deque)


def rank(comm: Any = None) -> int:
    """This process's number, from 0.

    ::

        if mpi.rank() == 0:
            print(residual)
    """
    comm = communicator(comm)
    return int(comm.rank) if comm else 0


def size(comm: Any = None) -> int:
    """The number of ranks.

    ::

        right = (mpi.rank() + 1) % mpi.size()
    """
    comm = communicator(comm)
    return int(comm.size) if comm else 1


async def send(array: Any, dest: int, *, tag: int = 0, comm: Any = None) -> None:
    """Send a device array, as the task's work so far leaves it.

    Sends with one destination and tag go out in the order in which they began. A send that is
    cancelled may still arrive. ::

        await asyncio.gather(mpi.send(top, right), mpi.recv(halo, left))
    """
    comm = needed(comm)
    _check_message("send", array, comm, dest, (MPI.PROC_NULL,))
    async with _in_line((comm.handle, dest, tag), _for_mpi(array)) as buffer:
        request = requests.send(comm, buffer, dest, tag)
    await request


async def recv(out: Any, source: int, *, tag: int = 0, comm: Any = None) -> Any:
    """Receive into a device array of the sender's size and dtype, and return it.

    If it is cancelled, the message waits for the next `recv` with this source and tag, though
    `out` may get it too. ::

        halo = await mpi.recv(xp.empty(n), left)
    """
    comm = needed(comm)
    _check_message("recv", out, comm, source, (MPI.PROC_NULL, MPI.ANY_SOURCE))
    if source == MPI.PROC_NULL:
        return out
    key = (comm.handle, source, tag)
    while True:
        if _withdrawn.get(key):
            request = _withdrawn[key].popleft()
        else:
            request = requests.receive(comm, await _to_receive(out), source, tag)
        try:
            await request
            if not request.status.Is_cancelled():
                arrived = request.buffer.view(out.dtype).reshape(out.shape)
                return await (aiogpu.copy if TAKES_DEVICE_MEMORY else aiogpu.upload)(arrived, out)
        except asyncio.CancelledError:
            request.withdraw()
            if request.pending() or not request.status.Is_cancelled():
                _withdrawn[key].append(request)
            raise


async def allreduce(value: Any, op: Any = "sum", *, comm: Any = None) -> Any:
    """Combine a number or a device array of every rank, into a new one.

    `op` is "sum", "prod", "min", "max", or one of mpi4py's. All ranks must begin their
    collective calls in the same order. One that is cancelled still takes part. ::

        residual = await mpi.allreduce(xp.abs(new - old).max(), op="max")
    """
    refuse_in_a_graph("MPI")
    comm = communicator(comm)
    if op not in _OPERATIONS and not (MPI and isinstance(op, MPI.Op)):
        raise ValueError(f"unknown op {op!r}: it is one of {', '.join(_OPERATIONS)}")
    on_device = not isinstance(value, numbers.Number | np.bool_)
    if on_device:
        _check_array("allreduce", value)
    if not comm:
        return await aiogpu.copy(value) if on_device else value
    operation = getattr(MPI, op.upper()) if isinstance(op, str) else op

    async def to_host() -> Any:
        return await aiogpu.download(value) if on_device else np.array(value)

    def start(buffer: Any) -> Request:
        return Request(comm.Iallreduce(MPI.IN_PLACE, buffer, operation), buffer)

    result = await _collective(comm, to_host(), start)
    return await aiogpu.upload(result) if on_device else result.item()


async def barrier(comm: Any = None) -> None:
    """Wait until every rank has got here, and has finished the work that its task had queued.

    One that is cancelled still takes part. ::

        await mpi.barrier()
        start = time.perf_counter()
    """
    refuse_in_a_graph("MPI")
    comm = communicator(comm)
    queued = aiogpu.synchronize()
    if comm:
        await _collective(comm, queued, lambda _: Request(comm.Ibarrier(), None))
    await queued


async def _collective(comm: Any, prepare: Any, start: Callable[[Any], Request]) -> Any:
    async def take_part() -> Any:
        async with _in_line(comm.handle, prepare) as buffer:
            request = start(buffer)
        await request
        return buffer

    return await asyncio.shield(take_part())


@contextlib.asynccontextmanager
async def _in_line(key: object, prepare: Any) -> AsyncIterator[Any]:
    """MPI matches calls by their order, and the device may finish `prepare` in another."""
    earlier = _last_in_line.get(key)
    mine = _last_in_line[key] = asyncio.get_running_loop().create_future()

    def leave(_: object = None) -> None:
        mine.set_result(None)
        if _last_in_line.get(key) is mine:
            del _last_in_line[key]

    try:
        prepared = await prepare
        if earlier:
            await asyncio.shield(earlier)
        yield prepared
    finally:
        if earlier and not earlier.done():
            earlier.add_done_callback(leave)
        else:
            leave()


def _for_mpi(array: Any) -> aiogpu.Launch[Any]:
    """A contiguous copy, so that later work may change the array."""
    return aiogpu.copy(array) if TAKES_DEVICE_MEMORY else aiogpu.download(array)


async def _to_receive(like: Any) -> Any:
    if not TAKES_DEVICE_MEMORY:
        return aiogpu.empty_pinned(like.nbytes, np.uint8)
    # MPI knows no streams, so earlier users of this memory have to be finished.
    return await aiogpu.launch(aiogpu.xp.empty, like.nbytes, np.uint8)


def _check_array(call: str, array: Any) -> None:
    if not isinstance(array, aiogpu.xp.ndarray):
        raise TypeError(
            f"{call}() takes a device array, not a {type(array).__name__}: "
            "upload it, or use mpi4py for host data"
        )


def _check_message(call: str, array: Any, comm: Any, peer: int, special: tuple[int, ...]) -> None:
    _check_array(call, array)
    if peer not in range(comm.size) and peer not in special:
        raise ValueError(f"there is no rank {peer!r}: they go from 0 to {comm.size - 1}")
