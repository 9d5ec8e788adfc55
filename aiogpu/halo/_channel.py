"""Carries one task's packed halos to its neighbours, one message each."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import aiogpu
from aiogpu._mpi import requests
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Protocol, completion
from aiogpu._mpi.shared import WINDOW, on_this_node
from aiogpu._mpi.world import MPI, TAKES_DEVICE_MEMORY
from aiogpu.halo._launches import Transfer
from aiogpu.halo._packing import Packing

SHARES_MEMORY = True  # tests turn it off, to take the way that ranks on different nodes do

_SIGNAL = np.empty(0, np.uint8)
_deliveries: set[asyncio.Task[None]] = set()  # a loop does not keep its tasks alive


class Channel:
    """A message takes the first of three ways that is open.

    1. A CUDA-aware MPI takes it from device to device.
    2. The sender's device copies it into the receiver's inbox, and MPI carries only a signal.
    3. The device copies it to an outbox, and MPI from there into the inbox.

    There are two inboxes, used in turn. A rank signals only when it has emptied the inbox of the
    turn before, so a neighbour that has its signal may fill that one.
    """

    def __init__(self, team: Team, outgoing: Packing, incoming: Packing) -> None:
        self._team, self._outgoing, self._incoming = team, outgoing, incoming
        self._packed = aiogpu.xp.empty(outgoing.nbytes, np.uint8)
        self._arrived = aiogpu.xp.empty(incoming.nbytes, np.uint8)
        self.pack, self.unpack = outgoing.bind(self._packed), incoming.bind(self._arrived)
        self._neighbours = sorted({*outgoing.messages, *incoming.messages})
        self._on_device = TAKES_DEVICE_MEMORY and not (SHARES_MEMORY and aiogpu.backend() == "cpu")
        self._turns: list[_Turn] = []
        self._emptying: list[aiogpu.Launch[Any]] = []
        self._carrying: Protocol | None = None
        self._aside: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Meet the other ranks' channels, and tell them where their messages go."""
        team, size = self._team, self._incoming.nbytes
        near = on_this_node(team.comm, self._neighbours) if SHARES_MEMORY else set()
        taken = WINDOW.take(2 * size) if near and not self._on_device else None
        places = {rank: self._incoming.messages.get(rank, slice(0, 0)) for rank in near}
        meeting = Meeting(team, "a halo exchange", taken and (taken[0], size, places))
        await meeting
        self._tag = meeting.number % MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
        if self._on_device:
            self._turns = [self._turn(self._arrived, self._packed, set(), {})]
            return
        inboxes = taken[1] if taken else aiogpu.empty_pinned(2 * size, np.uint8)
        shared = {rank: meeting.details[rank] for rank in near if meeting.details[rank]}
        far = set(self._neighbours) - set(shared)
        outbox = aiogpu.empty_pinned(self._outgoing.nbytes if far else 0, np.uint8)
        for turn in (0, 1):
            theirs = {
                rank: WINDOW.bytes(block)[turn * its_size :][its_places[team.rank]]
                for rank, (block, its_size, its_places) in shared.items()
            }
            inbox = inboxes[turn * size : (turn + 1) * size]
            self._turns.append(self._turn(inbox, outbox, near if taken else set(), theirs))

    async def settle(self) -> None:
        """Wait for an exchange that its task gave up on. Call this before packing."""
        if self._aside is not None:
            await asyncio.wait([self._aside])
        if self._carrying is not None:
            await self._carrying

    async def deliver(self) -> None:
        """All between packing and unpacking. A cancel does not keep the others waiting."""
        turn = self._turns[0]
        self._turns.reverse()
        copies = [download() for download in turn.downloads] or [aiogpu.synchronize()]
        self._carrying = carrying = Protocol(self._carry(turn, [*self._emptying, *copies]))
        try:
            await copies[-1]
        except BaseException:
            carrying.detach()
            raise
        await carrying
        self._carrying = None
        self._emptying = [turn.upload()] if turn.upload else []

    def deliver_aside(self) -> "asyncio.Future[None]":
        """The same on a stream of its own, which the task's later work does not hold up.

        The future is done once the upload is queued. The task would wait for the device too.
        """
        queued = asyncio.get_running_loop().create_future()

        async def deliver_halos() -> None:
            try:
                with aiogpu.priority("high"):
                    await self.deliver()
                    if not queued.done():
                        queued.set_result(None)
            except Exception as error:
                if queued.done():
                    raise
                queued.set_exception(error)
            finally:
                self._aside = None
                queued.cancel()

        self._aside = task = asyncio.create_task(deliver_halos())
        _deliveries.add(task)
        task.add_done_callback(_deliveries.discard)
        return queued

    def _carry(self, turn: "_Turn", launches: list[aiogpu.Launch[Any]]) -> Iterator[None]:
        comm, tag = self._team.comm, self._tag
        for launch in launches:
            while not launch.done():
                yield
        WINDOW.sync()
        coming = [requests.receive(comm, buffer, rank, tag) for rank, buffer in turn.receives]
        going = [requests.send(comm, buffer, rank, tag) for rank, buffer in turn.sends]
        yield from completion(coming + going)
        WINDOW.sync()

    def _turn(self, inbox: Any, outbox: Any, signals: set[int], theirs: dict[int, Any]) -> "_Turn":
        """`theirs` has the inboxes that we map, and `signals` the ranks that map ours."""
        turn, nothing = _Turn([], [], [], None), slice(0, 0)
        for rank in self._neighbours:
            out, into = (p.messages.get(rank, nothing) for p in (self._outgoing, self._incoming))
            turn.sends.append((rank, _SIGNAL if rank in theirs else outbox[out]))
            turn.receives.append((rank, _SIGNAL if rank in signals else inbox[into]))
            if theirs:
                target = theirs[rank] if rank in theirs else outbox[out]
                turn.downloads.append(Transfer(self._packed[out], target, up=False))
        if self._on_device:
            return turn
        if not theirs:
            turn.downloads.append(Transfer(self._packed, outbox, up=False))
        return turn._replace(upload=Transfer(self._arrived, inbox, up=True))


class _Turn(NamedTuple):
    """The copies and the messages of one exchange, made ready beforehand."""

    downloads: list[Transfer]
    sends: list[tuple[int, Any]]
    receives: list[tuple[int, Any]]
    upload: Transfer | None
