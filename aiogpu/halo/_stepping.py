"""Runs a step: the slabs that other ranks need, then their exchange beside the rest."""

import asyncio
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import aiogpu
from aiogpu._asyncio.lookup import current_state
from aiogpu._mpi.meetings import Team
from aiogpu._runtime.capture import CAPTURE, refuse_in_a_graph
from aiogpu.halo import _walls
from aiogpu.halo._channel import Channel
from aiogpu.halo._fields import kind_of, plain, plain_kind
from aiogpu.halo._packing import Packing
from aiogpu.halo._partition import Part, Ranges
from aiogpu.halo._whole import agreement
from aiogpu.halo._work import Work, Workshop

SHORTCUT_TO_SELF = True  # whether a rank that is its own neighbour skips the host and MPI
WORTH_HIDING = {"cuda": 1 << 20, "cpu": 1 << 16}  # cells. Fewer are done before slabs are queued
_ROWS = {"cuda": 16, "cpu": 1}  # a GPU reads this many cells at once, so a thinner slab is wasteful


class _FieldSet:
    """What holds for any fields that have the shapes and dtypes of these."""

    def __init__(self, part: Part, fields: Sequence[Any], sent: tuple[bool, ...]) -> None:
        self._part, self._sent = part, sent
        self.kinds = [kind_of(part, field) for field in fields]
        self.dtypes = _dtypes(fields)
        self.has_records = any(kind.dtype.kind == "V" for kind in self.kinds)
        self._plain_kinds = [plain_kind(kind) for kind in self.kinds]

    @functools.cached_property
    def packings(self) -> tuple[Packing, Packing]:
        packing = functools.partial(Packing, self._part, self._plain_kinds, self._sent)
        return packing(out=True), packing(out=False)


class _Session:
    """What one task has settled with its twins on the other ranks."""

    def __init__(self) -> None:
        self.agreed: set[object] = set()
        self.channels: dict[_FieldSet, Channel] = {}


class Stepper:
    def __init__(self, part: Part, team: Team) -> None:
        self._part, self._team = part, team
        wrapped = [bool(a.periodic and a.width and a.parts == 1) for a in part.axes]
        shortcut = SHORTCUT_TO_SELF or team.comm is None
        self._sent = tuple(
            axis.parts > 1 or (wraps and not shortcut)
            for axis, wraps in zip(part.axes, wrapped, strict=True)
        )
        self._edges = _walls.Edges(part, [wraps and shortcut for wraps in wrapped])
        self._workshop = Workshop(part)
        self._sessions: weakref.WeakKeyDictionary[object, _Session] = weakref.WeakKeyDictionary()
        self._cuts: dict[Ranges, list[Ranges] | None] = {}
        self._field_sets: dict[object, _FieldSet] = {}
        self._unwrapped: Stepper | None = None

    def adopt(self, field: Any) -> None:
        """Note a new field, whose cells may be set with no update before a step reads them."""
        if self._team.size > 1:
            unfilled = self._workshop.unfilled
            unfilled.add(id(field))
            weakref.finalize(field, unfilled.discard, id(field))

    async def run(
        self,
        fields: Sequence[Any],
        walls: _walls.Walls,
        fn: Callable[..., object] | None = None,
        args: Sequence[Any] = (),
        group: Any = None,
    ) -> None:
        task = asyncio.current_task()
        session = self._sessions.get(task) or self._sessions.setdefault(task, _Session())
        known = self._field_sets.get(_signature(fields))
        key = (identity := _identity(fn), known.dtypes if known else _dtypes(fields))
        in_a_graph = (capture := CAPTURE.get()) is not None and capture.open
        sends = bool(fields) and any(self._sent)
        if sends and in_a_graph:
            refuse_in_a_graph("a halo exchange with other ranks")
        if capture is not None:
            capture.consult(self._workshop.unsent)

        if key in session.agreed or in_a_graph:
            known = known or self._learn(fields)
            conditions = _walls.parse(self._part, walls, fields)
            work = self._workshop.prepare(fn, identity, args, group, fields)
            if work and (work.stale or work.unfilled):
                await self._refresh(work)
        else:
            known, conditions = await self._first(fields, walls, fn, identity, args, group)
            session.agreed.add(key)
            work = None

        if sends:
            plains = list(map(plain, fields)) if known.has_records else fields
            channel = session.channels.get(known) or await self._open(session, known)
            await channel.settle()
            await self._exchange(channel, plains, work)
        elif work:
            work.compute(work.box)
        self._workshop.note(work, fields)
        if fields:
            self._edges.fill(fields, conditions)
        if in_a_graph:
            return
        if current_state().failures.unseen:
            await _synchronize()
        if not sends:
            await asyncio.sleep(0)

    async def _exchange(self, channel: Channel, fields: Sequence[Any], work: Work | None) -> None:
        boxes = self._cut(work.box) if work and work.can_be_cut else None
        if work and boxes:
            # The slabs go first, which costs little on a device that either part would fill.
            # The exchange then needs no kernel, so the interior cannot hold it up.
            work.compute(*boxes[:-1])
            channel.send(fields, beside=True)
            try:
                work.compute(boxes[-1])
            finally:  # also after an error, or the other ranks would hang, not raise
                await channel.receive(fields)
        else:
            if work:
                work.compute(work.box)
            channel.send(fields, beside=False)
            await channel.receive(fields)

    async def _first(
        self,
        fields: Sequence[Any],
        walls: _walls.Walls,
        fn: Any,
        identity: object,
        args: Any,
        group: Any,
    ) -> tuple[_FieldSet, dict[tuple[int, int], Any]]:
        """Compute in one piece, wait for the device, and raise any rank's error on all."""
        kinds, checked, problem = [], None, None
        try:
            checked = self._learn(fields), _walls.parse(self._part, walls, fields)
            kinds = checked[0].kinds
            if work := self._workshop.prepare(fn, identity, args, group, fields):
                await self._refresh(work)
                work.compute(work.box)
                self._workshop.note(work, ())
                await _synchronize()
        except Exception as error:
            problem = error
            if isinstance(error, aiogpu.KernelError) and "out of bounds" in str(error):
                widths = tuple(axis.width for axis in self._part.axes)
                error.add_note(
                    f"A kernel can reach only as far as the halo, which is {widths} wide. "
                    "Give Grid a larger `width`"
                )
        await agreement(
            self._team, self._part, "update()" if fn is None else "step()", kinds, problem=problem
        )
        assert checked
        return checked

    async def _refresh(self, work: Work) -> None:
        if work.stale:
            await self.run(work.stale, None)
        if work.unfilled:
            await self._seams().run(work.unfilled, None)
            self._workshop.unfilled.difference_update(map(id, work.unfilled))

    def _seams(self) -> "Stepper":
        """Fills only the halos that one rank would not have: a periodic edge's are the user's."""
        if not any(axis.periodic for axis in self._part.axes):
            return self
        if self._unwrapped is None:
            axes = tuple(dataclasses.replace(axis, periodic=False) for axis in self._part.axes)
            self._unwrapped = Stepper(Part(axes, self._part.rank), self._team)
        return self._unwrapped

    def _learn(self, fields: Sequence[Any]) -> _FieldSet:
        if (known := self._field_sets.get(signature := _signature(fields))) is None:
            known = self._field_sets[signature] = _FieldSet(self._part, fields, self._sent)
        return known

    async def _open(self, session: _Session, field_set: _FieldSet) -> Channel:
        await agreement(self._team, self._part, "a halo exchange", field_set.kinds)
        channel = Channel(self._team, *field_set.packings)
        await channel.open()
        session.channels[field_set] = channel
        return channel

    def _cut(self, box: Ranges) -> list[Ranges] | None:
        if box not in self._cuts:
            backend = aiogpu.backend()
            worth_it = math.prod(map(len, box)) >= WORTH_HIDING[backend]
            self._cuts[box] = (
                self._part.slabs(box, self._sent, _ROWS[backend]) if worth_it else None
            )
        return self._cuts[box]


async def _synchronize() -> None:
    """One mistake fails the launch of each box. The first error stands for them all."""
    try:
        await aiogpu.synchronize()
    except aiogpu.KernelError as first:
        while True:
            try:
                await aiogpu.synchronize()
                break
            except aiogpu.KernelError as error:
                if str(error).splitlines()[1:] != str(first).splitlines()[1:]:  # another line
                    first.add_note(f"Another launch failed too: {error}")
        raise


def _signature(fields: Sequence[Any]) -> object:
    try:
        return current_state().place.device, *[(type(f), f.shape, f.dtype) for f in fields]
    except AttributeError:
        return None


def _dtypes(fields: Sequence[Any]) -> str:
    """What ranks can be taken to agree on. A string, since that keeps its hash."""
    return repr([getattr(field, "dtype", None) for field in fields])


def _identity(fn: object) -> object:
    """The same for each of the closures or partials that a loop may make."""
    fn = getattr(fn, "func", fn)
    fn = getattr(fn, "__func__", fn)
    return fn if isinstance(fn, aiogpu.Kernel) else getattr(fn, "__code__", type(fn))
