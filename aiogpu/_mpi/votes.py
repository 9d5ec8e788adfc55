"""Asks all ranks one question again and again, for far less than a meeting costs."""

from collections.abc import Iterator

import numpy as np

from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Protocol, Trade


class Vote:
    """In round k a rank tells the one 2**k above it all that it has heard.

    MPI's own allreduce would need a communicator for each task, since tasks vote in any order.
    """

    def __init__(self, team: Team, meeting: Meeting) -> None:
        self._team, self._tag = team, meeting.tag
        self._latest: Protocol | None = None
        self._said, self._heard = np.zeros((2, 1), np.uint8)
        distances = [1 << k for k in range((team.size - 1).bit_length())]
        self._rounds = [
            (
                [((team.rank - distance) % team.size, [self._heard, "B"])],
                [((team.rank + distance) % team.size, [self._said, "B"])],
            )
            for distance in distances
        ]

    async def any(self, ours: bool) -> bool:
        """Whether it is true on some rank. A call that is cancelled still takes part."""
        if self._latest is not None:
            await self._latest
        self._said[0] = ours
        self._latest = Protocol(self._spread())
        await self._latest
        self._latest = None
        return bool(self._said[0])

    def _spread(self) -> Iterator[None]:
        for receives, sends in self._rounds:
            trade = Trade(self._team.comm, self._tag, receives, sends)
            while not trade.advance():
                yield
            if self._heard[0]:
                self._said[0] = True
