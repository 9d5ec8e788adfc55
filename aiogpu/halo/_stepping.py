"""Runs a step: the slabs that other ranks need, then their exchange beside the rest."""

import asyncio
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import aiogpu
from aiogpu._asyncio.lookup import current_state
from aiogpu._mpi.meetings import Team
from aiogpu._runtime.capture import CAPTURE, refuse_in_a_graph
from aiogpu.halo import _walls
from aiogpu.halo._channel import Channel
from aiogpu.halo._fields import kind_of, plain, plain_kind
from aiogpu.halo._halos import clear, field_of, put
from aiogpu.halo._layers import Layers, layers_of
from aiogpu.halo._packing import Packing
from aiogpu.halo._partition import Cut, Part, Ranges
from aiogpu.halo._refreshing import Refresher, refresh_in_a_graph
from aiogpu.halo._shares import refuse_reductions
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
        self.cut = functools.cache(self._cut)

    def _cut(self, box: Ranges) -> Cut | None:
        """The slabs and the interior, if that is worth it."""
        backend = aiogpu.backend()
        if math.prod(map(len, box)) < WORTH_HIDING[backend]:
            return None
        stagger = tuple(map(max, zip(*(kind.stagger for kind in self.kinds), strict=True)))
        return self._part.cut(box, self._sent, _ROWS[backend], stagger)

    @functools.cached_property
    def packings(self) -> tuple[Packing, Packing]:
        packing = functools.partial(Packing, self._part, self._plain_kinds, self._sent)
        return packing(out=True), packing(out=False)


class _Seen(NamedTuple):
    """Some fields that have been exchanged together."""

    known: _FieldSet
    blocks: list[Any]
    watches: list[weakref.ref[Any]]


class _Session:
    """What one task has settled with its twins on the other ranks."""

    def __init__(self) -> None:
        self.agreed: set[object] = set()
        self.refreshers: dict[object, Refresher] = {}  # for each kernel or function
        self.channels: dict[_FieldSet, Channel] = {}


class Stepper:
    def __init__(self, layers: Layers, team: Team, is_watching: bool = True) -> None:
        self._layers, self._team, self._is_watching = layers, team, is_watching
        self._part = part = layers.part
        wrapped = [bool(a.periodic and a.width and a.parts == 1) for a in part.axes]
        shortcut = SHORTCUT_TO_SELF or team.comm is None
        self._sent = tuple(
            axis.parts > 1 or (wraps and not shortcut)
            for axis, wraps in zip(part.axes, wrapped, strict=True)
        )
        self._edges = _walls.Edges(part, [wraps and shortcut for wraps in wrapped])
        self._workshop = Workshop(layers)
        self._sessions: weakref.WeakKeyDictionary[object, _Session] = weakref.WeakKeyDictionary()
        self._field_sets: dict[object, _FieldSet] = {}
        self._seen: dict[object, _Seen] = {}  # by the fields' ids, for as long as they all live
        self._unwrapped: Stepper | None = None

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
        state = current_state()
        seen = self._seen.get(ids := (state.place.device, *map(id, fields)))
        if not seen:
            refuse_reductions(fields)
        known = seen.known if seen else self._field_sets.get(_signature(fields))
        key = (identity := _identity(fn), known.dtypes if known else _dtypes(fields))
        in_a_graph = (capture := CAPTURE.get()) is not None and capture.open
        sends = bool(fields) and any(self._sent)
        if sends and in_a_graph:
            refuse_in_a_graph("a halo exchange with other ranks")

        if key in session.agreed or in_a_graph:
            known = known or self._learn(fields)
            conditions = _walls.parse(self._part, walls, fields)
            work = self._workshop.prepare(fn, identity, args, group, fields)
            if work and in_a_graph:
                await refresh_in_a_graph(self._team, work, self._update)
            elif work:
                await session.refreshers[identity].before(work, self._update)
        else:
            first = self._first(session, fields, walls, fn, identity, args, group)
            known, conditions = await first
            session.agreed.add(key)
            work = None

        if sends:
            plains = list(map(plain, fields)) if known.has_records else fields
            channel = session.channels.get(known) or await self._open(session, known)
            if channel.carrying is not None:
                await channel.carrying
                channel.carrying = None
            try:
                if work and (cut := known.cut(work.box)) and work.allows(cut):
                    work.compute_in_pieces(cut, channel.packer(plains), channel.send_beside)
                elif work:
                    work.compute(work.box)
            finally:  # also after an error, or the other ranks would hang, not raise
                if work:
                    work.finish()
                if channel.carrying is None:
                    channel.send(plains)
                await channel.receive(plains)
        elif work:
            _compute(work)
        if fields:
            self._edges.fill(fields, conditions)
        if self._is_watching:
            self._note_fresh(seen or self._see(ids, known, fields), fields)
        if in_a_graph:
            return
        if state.failures.unseen:
            await _synchronize()
        if not sends:
            await asyncio.sleep(0)

    async def _first(
        self,
        session: _Session,
        fields: Sequence[Any],
        walls: _walls.Walls,
        fn: Any,
        identity: object,
        args: Any,
        group: Any,
    ) -> tuple[_FieldSet, dict[tuple[int, int], Any]]:
        """Compute in one piece, wait for the device, and raise any rank's error on all."""
        kinds, checked, work, problem = [], None, None, None
        try:
            checked = self._learn(fields), _walls.parse(self._part, walls, fields)
            kinds = checked[0].kinds
            work = self._workshop.prepare(fn, identity, args, group, fields)
        except Exception as error:
            problem = error
        if fn is not None:
            refresher = Refresher(self._team, self._workshop.stencils[identity])
            await session.refreshers.setdefault(identity, refresher).compare(
                work, self._update, problem
            )
        try:
            if work:
                work.is_first = True
                _compute(work)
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

    async def _update(self, fields: Sequence[Any], wraps: bool) -> None:
        """Without `wraps`, it fills only the halos that one rank would not have."""
        if not wraps and self._unwrapped is None:
            axes = tuple(dataclasses.replace(axis, periodic=False) for axis in self._part.axes)
            layers = layers_of(axes, self._part.rank, self._layers.splittable)
            self._unwrapped = Stepper(layers, self._team, False)
        await (self if wraps else self._unwrapped or self).run(fields, None)

    def _see(self, ids: object, known: _FieldSet, fields: Sequence[Any]) -> _Seen:
        seen = self._seen
        watches = [weakref.ref(field, lambda _: seen.pop(ids, None)) for field in fields]
        seen[ids] = _Seen(known, [field_of(self._layers, field)[0] for field in fields], watches)
        return seen[ids]

    def _note_fresh(self, seen: _Seen, fields: Sequence[Any]) -> None:
        for block, field in zip(seen.blocks, fields, strict=True):
            planes, state = block.watcher or (None, 0)
            if planes is None or planes.layers is not self._layers or (state and planes.ones > 1):
                clear(field_of(self._layers, field))
            elif state:  # it is the block's only plane
                put(block, 0)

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


def _compute(work: Work) -> None:
    try:
        work.compute(work.box)
    finally:
        work.finish()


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
