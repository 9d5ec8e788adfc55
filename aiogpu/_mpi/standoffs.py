"""Notices when a rank waits in a collective call that another has skipped for a halo exchange.

A halo exchange is no meeting, so its ranks compare no notes. After a long wait, the rank in the
call tells those whose messages it has not received. Both must have no other task that could go on.
"""

from collections.abc import Sized
from time import monotonic
from typing import Any
from weakref import WeakSet

from aiogpu._asyncio.awaited import awaited_events
from aiogpu._errors import AiogpuError
from aiogpu._mpi.world import MPI, translate

PATIENCE = 2.0
"""Seconds in which the other ranks may still get on, or exit, by themselves."""

_comm: Any = MPI and MPI.COMM_WORLD.Dup()
_all: WeakSet["Standoff"] = WeakSet()


class Patience:
    """Keeps costly checks out of all but long waits."""

    def __init__(self) -> None:
        self.looks = 0
        self._next_look = monotonic() + PATIENCE

    def is_over(self) -> bool:
        if monotonic() < self._next_look:
            return False
        self.looks += 1
        self._next_look = monotonic() + PATIENCE / 8
        return True


class Standoff:
    """One team's side of it."""

    def __init__(self, comm: Any, waiting: Sized) -> None:
        self.comm, self.waiting = comm, waiting
        self.met = 0  # meetings that have begun. A notice is out of date once there are more
        _all.add(self)

    def tell(self, meeting: object, call: str) -> None:
        """Call this again and again during a long wait for a meeting."""
        if awaited_events() != [meeting]:
            return
        status = MPI.Status()
        for rank in range(self.comm.size):
            if self.comm.Iprobe(rank, status=status):
                (peer,) = translate(self.comm, [rank], _comm)
                _comm.send((status.tag, self.met, self.comm.rank, call), peer)


def check(comm: Any, tag: int, is_stuck: bool) -> None:
    """Read the notices, and raise if the only task is stuck on messages that will never come."""
    ours = next((each for each in _all if each.comm is comm and not each.waiting), None)
    while message := _comm.improbe():
        their_tag, met, rank, call = message.recv()
        if is_stuck and ours and (their_tag, met) == (tag, ours.met):
            raise AiogpuError(
                f"rank {rank} calls {call} where rank {comm.rank} calls update() or step(): "
                "a task makes the same collective calls on every rank"
            )
