"""Awaitable MPI for device arrays, in the task's stream order.

Importing this starts MPI, gives each rank of a node its own GPU, and makes an uncaught error on
one rank abort them all. Without mpi4py the program is a single rank.

Each function takes its argument as it is at the call, also if a task awaits the result later.
A collective call meets the one that the same task makes on each other rank.
"""

from collections.abc import Awaitable, Coroutine
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import aiogpu
from aiogpu._mpi import exits, messages, sweeps, twins
from aiogpu._mpi.meetings import Meeting, team_of
from aiogpu._mpi.reductions import Reduction
from aiogpu._mpi.values import Sharing
from aiogpu._mpi.world import MPI, communicator, needed
from aiogpu._runtime import watchers
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._startup import runtime

__all__ = ["allgather", "allreduce", "barrier", "broadcast", "rank", "recv", "send", "size"]

sweeps.order_as_completed()
if MPI and MPI.COMM_WORLD.size > 1:
    twins.follow_tasks()
    exits.watch()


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


def send(
    array: Any, dest: int | None, *, tag: int = 0, comm: Any = None
) -> Coroutine[Any, Any, None]:
    """Send a device array, as the task's work so far leaves it. A `dest` of None gets nothing.

    Sends with one destination and tag go out in the order of the calls. A send that is cancelled
    may still arrive. ::

        await asyncio.gather(mpi.send(top, right), mpi.recv(halo, left))
    """
    _check_array("send", array)
    _hand_over(array)
    if dest is None:
        return _finish(aiogpu.synchronize())
    comm = needed(comm)
    _check_rank(dest, comm.size, MPI.PROC_NULL)
    return messages.send(comm, array, dest, tag)


def recv(
    out: Any, source: int | None, *, dtype: DTypeLike | None = None, tag: int = 0, comm: Any = None
) -> Coroutine[Any, Any, Any]:
    """Receive into a device array of the sender's size and dtype, and return it.

    If `out` is None, it returns a new array of `dtype` that is as long as the message. A `source`
    of None sends nothing. If it is cancelled, the message waits for the next `recv` with this
    source and tag, though `out` may get it too. ::

        halo = await mpi.recv(xp.empty(n), left)
        positions = await mpi.recv(None, left, dtype=(float, 3))  # of shape (any, 3)
    """
    if (out is None) == (dtype is None):
        raise TypeError("recv() takes an array or a dtype: write recv(None, source, dtype=float)")
    if out is not None:
        _check_array("recv", out)
    item = np.dtype(out.dtype if dtype is None else dtype)
    if source is None or (MPI and source == MPI.PROC_NULL):
        return _nothing(out, item)
    comm = needed(comm)
    _check_rank(source, comm.size, MPI.ANY_SOURCE)
    return messages.receive(comm, out, item, source, tag)


def allreduce(value: Any, op: Any = "sum", *, comm: Any = None) -> Coroutine[Any, Any, Any]:
    """Combine every rank's number, device or NumPy array, or tuple of those, into a new one.

    `op` is "sum", "prod", "min", "max", "any", "all", or an arithmetic, logical, bitwise or
    user-defined one of mpi4py's. Numbers are promoted, and a NaN on one rank is NaN on all. A call
    that is cancelled still takes part. ::

        residual = await mpi.allreduce(xp.abs(new - old).max(), op="max")
    """
    return Reduction(team_of(comm), value, op).result()


def broadcast(value: Any = None, root: int = 0, *, comm: Any = None) -> Coroutine[Any, Any, Any]:
    """A copy of `root`'s array, or of any object that pickles. What others pass is ignored.

    A call that is cancelled still takes part. ::

        config = await mpi.broadcast(read_config() if mpi.rank() == 0 else None)
    """
    team = team_of(comm)
    _check_rank(root, team.size)
    return _only(Sharing(team, f"broadcast(root={root})", value, root))


def allgather(value: Any, *, comm: Any = None) -> Coroutine[Any, Any, list[Any]]:
    """A list of every rank's array, of any length, or of any object that pickles.

    A call that is cancelled still takes part. ::

        particles = xp.concatenate(await mpi.allgather(mine))
    """
    _hand_over(value)
    return Sharing(team_of(comm), "allgather()", value, None).values()


def barrier(comm: Any = None) -> Coroutine[Any, Any, None]:
    """Wait until every rank has got here, and has finished the work that its task had queued.

    A call that is cancelled still takes part. ::

        await mpi.barrier()
        start = time.perf_counter()
    """
    return _finish(Meeting(team_of(comm), "barrier()", after=[aiogpu.synchronize()]))


async def _finish(work: Awaitable[None]) -> None:
    await work


async def _nothing(out: Any, item: np.dtype[Any]) -> Any:
    return aiogpu.xp.empty((0, *item.shape), item.base) if out is None else out


async def _only(sharing: Sharing) -> Any:
    (value,) = await sharing.values()
    return value


def _hand_over(value: Any) -> None:
    """Ranks that trade their parts of a scan or a sum can put the whole together themselves."""
    if watchers.exist and runtime().backend.has_a_shape(value):
        watchers.vouch_for(uses_of_arrays(runtime().backend, [value], True))


def _check_array(call: str, array: Any) -> None:
    if not isinstance(array, aiogpu.xp.ndarray):
        raise TypeError(
            f"{call}() takes a device array, not a {type(array).__name__}: "
            "upload it, or use mpi4py for host data"
        )


def _check_rank(peer: int, ranks: int, *special: int) -> None:
    if peer not in range(ranks) and peer not in special:
        raise ValueError(f"there is no rank {peer!r}: they go from 0 to {ranks - 1}")
