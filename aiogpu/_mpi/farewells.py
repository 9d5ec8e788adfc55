"""Lets a rank that has exited tell the others, which would wait for it for ever."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiogpu._asyncio.awaited import awaited_events
from aiogpu._errors import AiogpuError
from aiogpu._mpi import requests
from aiogpu._mpi.order import Place
from aiogpu._mpi.standoffs import Patience
from aiogpu._mpi.world import MPI, translate

_NOTHING = np.empty(0, np.uint8)
_comm: Any = MPI and MPI.COMM_WORLD.Dup()
_departed: set[int] = set()


def send() -> None:
    for rank in set(range(_comm.size)) - {_comm.rank}:
        requests.send(_comm, _NOTHING, rank, 0)


def receive() -> set[int]:
    """The ranks of the world that have said farewell."""
    status = MPI.Status()
    while _comm.Iprobe(status=status):
        _comm.Recv(_NOTHING, status.source)
        _departed.add(status.source)
    return _departed


class Lookout:
    """Watches, during one long wait, whether any of some ranks has exited."""

    def __init__(self, comm: Any, peers: Sequence[int], call: str) -> None:
        self._comm, self._peers, self._call = comm, peers, call
        self._patience = Patience()
        self._error: AiogpuError | None = None

    def check(self) -> None:
        if not self._patience.is_over() or not self._comm:
            return
        # Not at the first sight: its last message may have come along with its farewell.
        seen = self._error
        self._error = self._judge(translate(_comm, sorted(receive()), self._comm))
        if seen and self._error:
            raise self._error

    def _judge(self, gone: list[int]) -> AiogpuError | None:
        peer = next((rank for rank in gone if rank in self._peers), None)
        return None if peer is None else exited(peer, self._comm.rank, self._call)


class AnySourceLookout(Lookout):
    """Watches whether all other ranks have exited, and no task is left that could send."""

    def __init__(self, comm: Any) -> None:
        super().__init__(comm, range(comm.size), "recv()")

    def _judge(self, gone: list[int]) -> AiogpuError | None:
        if not {*gone, self._comm.rank}.issuperset(self._peers) or not all(
            isinstance(event, Watched) and event.lookout._comm == self._comm
            for event in awaited_events(joins={Place.__aenter__.__code__})
        ):
            return None
        return AiogpuError(
            f"rank {self._comm.rank} waits in recv() for any source, "
            "and every rank that could send has exited"
        )


class Watched(requests.Polled):
    """Waits for a message's `work`, and fails if the rank at its other end has exited."""

    def __init__(self, work: requests.Polled, comm: Any, peer: int, call: str) -> None:
        super().__init__()
        self._work = work
        self.lookout = (
            AnySourceLookout(comm) if peer == MPI.ANY_SOURCE else Lookout(comm, [peer], call)
        )
        self.outlives_its_awaiter = work.outlives_its_awaiter

    def advance(self) -> bool:
        if self._work.pending():
            self.lookout.check()
            return False
        self.error = self._work.error
        return True


def exited(peer: int, rank: int, call: str) -> AiogpuError:
    return AiogpuError(f"rank {peer} has exited, and rank {rank} waits for it in {call}")
