"""Starts MPI, if it is installed. Every rank must import this."""

import asyncio
import ctypes
import os
from typing import Any

from aiogpu._asyncio.lookup import current_state
from aiogpu._errors import AiogpuError
from aiogpu._runtime import helpers
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._startup import runtime

_INSTALL = "Install mpi4py and an MPI library, such as with: pip install mpi4py mpich"


def _start() -> Any:
    launched = max(int(os.environ.get(name, 1)) for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        if launched > 1:
            message = f"mpiexec started {launched} ranks, but MPI does not load. {_INSTALL}"
            raise AiogpuError(message) from error
        return None
    if launched > 1 and MPI.COMM_WORLD.size == 1:
        raise AiogpuError("this mpiexec belongs to another MPI library than the one mpi4py loaded")
    return MPI


def _use_device(index: int) -> None:
    if asyncio._get_running_loop():
        state = current_state()
        state.move(state.place._replace(device=index))
    else:
        runtime().backend.set_device(index)


def _takes_device_memory() -> bool:
    if MPI is None or os.environ.get("AIOGPU_MPI_STAGING", "0") not in ("", "0"):
        return False
    if runtime().backend.name == "cpu":
        return True
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


MPI: Any = _start()
"""mpi4py's module, or None."""
NODE: Any = MPI and MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
"""The ranks that can share memory with this one."""
if MPI and MPI.COMM_WORLD.size > 1:
    _use_device(NODE.rank % runtime().backend.device_count)
    _ours = helpers.cores()
    helpers.processes = sum(bool(_ours & theirs) for theirs in NODE.allgather(_ours))
TAKES_DEVICE_MEMORY = _takes_device_memory()


def communicator(comm: Any) -> Any:
    """`comm`, or the world. None if there is no MPI."""
    if comm is None:
        return MPI and MPI.COMM_WORLD
    if MPI is None or not isinstance(comm, MPI.Intracomm) or not comm:
        raise TypeError(f"comm= takes an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}")
    return comm


def translate(comm: Any, ranks: list[int], other: Any) -> list[int]:
    """The numbers that some ranks of `comm` have in another communicator, or `MPI.UNDEFINED`."""
    theirs, ours = comm.group, other.group
    translated: list[int] = theirs.Translate_ranks(ranks, ours)
    theirs.Free()
    ours.Free()
    return translated


def needed(comm: Any) -> Any:
    refuse_in_a_graph("MPI")
    if MPI is None:
        raise AiogpuError(f"there is no other rank to talk to. {_INSTALL}")
    return communicator(comm)
