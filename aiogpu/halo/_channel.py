"""Carries one task's packed halos to its neighbours, one message each."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import aiogpu
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.waiter import Waiter
from aiogpu._mpi.datatypes import message
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Messages, Protocol, Trade
from aiogpu._mpi.shared import WINDOW, on_this_node
from aiogpu._mpi.world import TAKES_DEVICE_MEMORY
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event, Events
from aiogpu.halo._launches import Calls, launch
from aiogpu.halo._packing import Packing
from aiogpu.halo._transfers import Beside, Transfer

SHARES_MEMORY = True  # tests turn it off, to take the way that ranks on different nodes do

_SIGNAL = np.empty(0, np.uint8)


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
        self._pack, self._unpack = outgoing.bind(self._packed), incoming.bind(self._arrived)
        self._neighbours = sorted({*outgoing.messages, *incoming.messages})
        self._on_device = TAKES_DEVICE_MEMORY and not (SHARES_MEMORY and aiogpu.backend() == "cpu")
        self._turns: list[_Turn] = []
        self._beside = Beside(current_state())
        self._is_beside = False  # whether the latest exchange's copies go there
        self._ready: Event  # once it is reached, the latest exchange's messages can go
        self._emptying: Events = ()
        self.carrying: Protocol | None = None
        """Await this before `send`: it is an exchange that its task gave up on."""

    async def open(self) -> None:
        """Meet the other ranks' channels, and tell them where their messages go."""
        team, size = self._team, self._incoming.nbytes
        near = on_this_node(team.comm, self._neighbours) if SHARES_MEMORY else set()
        taken = WINDOW.take(2 * size) if near and not self._on_device else None
        places = {rank: self._incoming.messages.get(rank, slice(0, 0)) for rank in near}
        meeting = Meeting(team, "a halo exchange", taken and (taken[0], size, places))
        await meeting
        self._tag = meeting.tag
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

    def send(self, fields: Sequence[Any]) -> None:
        """Queue the packing, and the copies to the host."""
        turn = self._next_turn(beside=False)
        if turn.download is None:
            self._start(turn, self._pack(fields))
        else:
            self._start(turn, launch("send_halos", self._send, fields, turn.download))

    def packer(self, fields: Sequence[Any]) -> Calls:
        return self._pack.calls(fields)

    def send_beside(self) -> None:
        """After a launch that ends with the `packer`: copy beside the work that follows."""
        turn = self._next_turn(beside=True)
        packed = current_state().last
        assert packed is not None
        # The copy may not wait for the slabs' reports, which the step must have before it ends.
        self._start(turn, turn.download.on(self._beside) if turn.download else packed, packed)

    def _next_turn(self, beside: bool) -> "_Turn":
        self._is_beside = beside
        self._turns.reverse()
        return self._turns[0]

    def _start(self, turn: "_Turn", ready: Event, *others: Event) -> None:
        self._ready = ready
        self.carrying = Protocol(self._carry(turn, (*self._emptying, ready, *others)))

    async def receive(self, fields: Sequence[Any]) -> None:
        """Trade the messages, and queue the unpacking. A cancel does not keep others waiting."""
        carrying, state = self.carrying, current_state()
        assert carrying is not None
        if not state.driver.poller.spin_until_done(self._ready):
            try:
                await Waiter(state, self._ready)
            except BaseException:
                carrying.detach()
                raise
        await carrying
        self.carrying = None
        if (upload := self._turns[0].upload) is None:
            self._unpack(fields)
        elif self._is_beside and state.last is not None and state.last.pending():
            self._emptying = (upload.on(self._beside),)
            self._unpack(fields)
        else:
            self._emptying = (launch("receive_halos", self._receive, fields, upload),)

    # On one stream, a kernel and its copies share a launch, which saves the host an event.

    def _send(self, state: State, outcome: Outcome, fields: Any, download: Transfer) -> None:
        state.backend.run_all(state, outcome, *self._pack.calls(fields))
        download.queue(state, outcome)

    def _receive(self, state: State, outcome: Outcome, fields: Any, upload: Transfer) -> None:
        upload.queue(state, outcome)
        state.backend.run_all(state, outcome, *self._unpack.calls(fields))

    def _carry(self, turn: "_Turn", after: Events) -> Iterator[None]:
        for event in after:
            while event.pending():
                yield
        WINDOW.sync()
        trade = Trade(self._team.comm, self._tag, turn.receives, turn.sends)
        while not trade.advance():
            yield
        WINDOW.sync()

    def _turn(self, inbox: Any, outbox: Any, signals: set[int], theirs: dict[int, Any]) -> "_Turn":
        """`theirs` has the inboxes that we map, and `signals` the ranks that map ours."""
        sends, receives, copies, nothing = [], [], [], slice(0, 0)
        for rank in self._neighbours:
            out, into = (p.messages.get(rank, nothing) for p in (self._outgoing, self._incoming))
            sends.append((rank, message(_SIGNAL if rank in theirs else outbox[out])))
            receives.append((rank, message(_SIGNAL if rank in signals else inbox[into])))
            copies.append((self._packed[out], theirs[rank] if rank in theirs else outbox[out]))
        if self._on_device:
            return _Turn(None, sends, receives, None)
        download = Transfer(copies if theirs else [(self._packed, outbox)], up=False)
        return _Turn(download, sends, receives, Transfer([(self._arrived, inbox)], up=True))


class _Turn(NamedTuple):
    """The copies and the messages of one exchange, made ready beforehand."""

    download: Transfer | None
    sends: Messages
    receives: Messages
    upload: Transfer | None
