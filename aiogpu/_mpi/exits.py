"""Ends the job if one rank fails or exits while the others would wait for it for ever."""

import atexit
import math
import os
import sys
import time
from typing import Any, NoReturn

from aiogpu._mpi import farewells
from aiogpu._mpi.meetings import team_of, teams
from aiogpu._mpi.standoffs import PATIENCE
from aiogpu._mpi.world import MPI


class _Exit(SystemExit):
    """What `sys.exit` raises. Python shows an exit's status to no hook, but does read `code`."""

    status: object = None  # of the one that nobody caught

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _Exit.status = value
        return value


def watch() -> None:
    """Every rank of a job with several must call this."""
    world, show, pid = team_of(None), sys.excepthook, os.getpid()
    world.wait_until_open()

    def fail(*exception: Any) -> None:
        try:
            print(f"Rank {world.rank} of {world.size} failed:", file=sys.stderr)
            show(*exception)
        finally:
            _abort(1)

    def exit(status: object = None, /) -> NoReturn:
        raise _Exit() if status is None else _Exit(status)

    @atexit.register
    def leave() -> None:
        """Until all ranks have got here, tell any that makes a collective call that it is vain."""
        if os.getpid() != pid or MPI.Is_finalized():
            return
        world.exited, needed_since = True, None
        farewell_at = time.monotonic() + PATIENCE
        while world.exited:
            for team in list(teams):
                team.advance(*team.queues)  # calls that were cancelled still take part
            if time.monotonic() > farewell_at:
                farewell_at = math.inf
                farewells.send()
            farewells.receive()
            # A message that nobody expects is a halo, whose sender waits for ours.
            if _Exit.status or any(team.has_mail() for team in teams):
                needed_since = needed_since or time.monotonic()
                if time.monotonic() > needed_since + PATIENCE:
                    print(f"Rank {world.rank} of {world.size} exited early", file=sys.stderr)
                    _abort(_Exit.status if type(_Exit.status) is int and _Exit.status else 1)
            time.sleep(0.002)

    sys.excepthook, sys.exit = fail, exit


def _abort(status: int) -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.25)  # aborting also kills the process that forwards this output
    finally:
        MPI.COMM_WORLD.Abort(status)
