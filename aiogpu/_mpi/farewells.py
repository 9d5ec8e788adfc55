"""Lets a rank that has exited tell the others, which would wait for it for ever."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from aiogpu._errors import AiogpuError
from aiogpu._mpi import requests
from aiogpu._mpi.world import MPI, translate

PATIENCE = 2.0
"""Seconds in which the other ranks may still exit by themselves."""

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
        self._next_look = monotonic() + PATIENCE
        self._gone: list[int] = []

    def check(self) -> None:
        if monotonic() < self._next_look or not self._comm:
            return
        self._next_look = monotonic() + PATIENCE / 8
        # Not at the first sight: its last message may have come along with its farewell.
        if self._gone:
            raise exited(self._gone[0], self._comm.rank, self._call)
        self._gone = [
            n for n in translate(_comm, sorted(receive()), self._comm) if n in self._peers
        ]


class Watched(requests.Polled):
    """Waits for a message's `work`, and fails if the rank at its other end has exited."""

    def __init__(self, work: requests.Polled, comm: Any, peer: int, call: str) -> None:
        super().__init__()
        self._work, self._lookout = work, Lookout(comm, [peer], call)
        self.outlives_its_awaiter = work.outlives_its_awaiter

    def advance(self) -> bool:
        if self._work.pending():
            self._lookout.check()
            return False
        self.error = self._work.error
        return True


def exited(peer: int, rank: int, call: str) -> AiogpuError:
    return AiogpuError(f"rank {peer} has exited, and rank {rank} waits for it in {call}")
