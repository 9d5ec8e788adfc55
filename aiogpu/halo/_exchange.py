"""Moves halos: one kernel packs all that a field sends, and one unpacks all that it receives."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

import aiogpu
from aiogpu import lang
from aiogpu._mpi import requests
from aiogpu._mpi.world import TAKES_DEVICE_MEMORY
from aiogpu.halo._partition import Box, Partition

MESSAGE_CELLS = 1 << 19  # larger messages are cut, so that their copies and sends overlap
SHORTCUT_TO_SELF = True  # whether a rank that is its own neighbour skips the host and MPI


def _cell(cells: Any, n: Any, ndim: Any) -> Any:
    if ndim == 1:
        return cells[0, n]
    return (cells[0, n], cells[1, n]) if ndim == 2 else (cells[0, n], cells[1, n], cells[2, n])


@aiogpu.kernel(check_bounds=False)
def _pack(buffer: Any, field: Any, cells: Any) -> None:
    n = lang.index()
    buffer[n] = field[_cell(cells, n, field.ndim)]


@aiogpu.kernel(check_bounds=False)
def _unpack(buffer: Any, field: Any, cells: Any) -> None:
    n = lang.index()
    field[_cell(cells, n, field.ndim)] = buffer[n]


class Route:
    """The cells that go one way, in the order in which they are packed."""

    def __init__(self, messages: Iterable[tuple[int, Box]]) -> None:
        by_rank: defaultdict[int, list[Any]] = defaultdict(list)
        for rank, box in messages:
            wide = any(axis.stop >= 2**31 for axis in box)
            axes = (np.arange(a.start, a.stop, dtype=np.int64 if wide else np.int32) for a in box)
            by_rank[rank].append(np.reshape(np.meshgrid(*axes, indexing="ij"), (len(box), -1)))
        self.count = 0
        self.pieces: list[tuple[int, slice]] = []
        for rank, tables in by_rank.items():
            start, self.count = self.count, self.count + sum(table.shape[1] for table in tables)
            self.pieces += [
                (rank, slice(at, min(at + MESSAGE_CELLS, self.count)))
                for at in range(start, self.count, MESSAGE_CELLS)
            ]
        tables = [table for tables in by_rank.values() for table in tables]
        self.cells = aiogpu.xp.asarray(np.concatenate(tables, axis=1)) if tables else None


class Message(NamedTuple):
    rank: int
    device: Any
    staged: Any  # what MPI is given


class Parcel:
    """The buffers of one field's exchange."""

    def __init__(self, exchange: Exchange, dtype: Any) -> None:
        self.packed, self.sends, own_sends = self._buffers(exchange, exchange.outgoing, dtype)
        self.arrived, self.receives, own = self._buffers(exchange, exchange.incoming, dtype)
        self.shortcuts = list(zip(own_sends, own, strict=True))

    @staticmethod
    def _buffers(
        exchange: Exchange, route: Route, dtype: Any
    ) -> tuple[Any, list[Message], list[Any]]:
        device = aiogpu.xp.empty(route.count, dtype)
        own = exchange.own
        far = [(rank, part) for rank, part in route.pieces if rank != own]
        staged = (
            device if TAKES_DEVICE_MEMORY or not far else aiogpu.empty_pinned(route.count, dtype)
        )
        messages = [Message(rank, device[part], staged[part]) for rank, part in far]
        return device, messages, [device[part] for rank, part in route.pieces if rank == own]


class Exchange:
    def __init__(self, partition: Partition, rank: int, comm: Any) -> None:
        self.comm = comm
        self.outgoing = Route(partition.messages(rank, incoming=False))
        self.incoming = Route(partition.messages(rank, incoming=True))
        self.own = rank if SHORTCUT_TO_SELF else None
        self.needs_mpi = any(other != self.own for other, _ in self.outgoing.pieces)
        self._spare: defaultdict[Any, list[Parcel]] = defaultdict(list)

    def pack(self, fields: Iterable[Any]) -> list[Parcel]:
        parcels = []
        for field in fields if self.outgoing.count else ():
            spare = self._spare[field.dtype]
            parcels.append(parcel := spare.pop() if spare else Parcel(self, field.dtype))
            _pack(parcel.packed, field, self.outgoing.cells)
        return parcels

    async def deliver(self, parcels: list[Parcel], tag: int) -> None:
        """Everything between packing and unpacking. It is to be a task of its own."""
        with aiogpu.priority("high"):
            await self._deliver(parcels, tag)

    async def _deliver(self, parcels: list[Parcel], tag: int) -> None:
        sends = [message for parcel in parcels for message in parcel.sends]
        receives = [message for parcel in parcels for message in parcel.receives]
        if TAKES_DEVICE_MEMORY:
            await aiogpu.synchronize()
        coming = deque((m, requests.receive(self.comm, m.staged, m.rank, tag)) for m in receives)
        try:
            staging = [TAKES_DEVICE_MEMORY or aiogpu.download(m.device, m.staged) for m in sends]
            going = []
            for message, staged in zip(sends, staging, strict=True):
                if isinstance(staged, aiogpu.Launch):
                    await staged
                going.append(requests.send(self.comm, message.staged, message.rank, tag))
                while coming and not coming[0][1].pending():
                    await self._land(coming)
            while coming:
                await self._land(coming)
            for request in going:
                await request
        finally:
            for _, request in coming:
                request.withdraw()

    def unpack(self, fields: Iterable[Any], parcels: list[Parcel]) -> None:
        for field, parcel in zip(fields, parcels, strict=False):
            for source, target in parcel.shortcuts:
                aiogpu.copy(source, target)
            _unpack(parcel.arrived, field, self.incoming.cells)
            self._spare[field.dtype].append(parcel)

    @staticmethod
    async def _land(coming: deque[tuple[Message, requests.Request]]) -> None:
        message, request = coming[0]
        await request
        coming.popleft()
        if not TAKES_DEVICE_MEMORY:
            aiogpu.upload(message.staged, message.device)
