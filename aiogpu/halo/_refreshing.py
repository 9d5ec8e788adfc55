"""Before a step, updates the halos that it reads if any rank has changed what they copy."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.votes import Vote
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu.halo._halos import clear, flags_of
from aiogpu.halo._layers import RIM, SPANNED, WRAP, WRAP_ALONE
from aiogpu.halo._planes import union
from aiogpu.halo._work import Work

Stencil: TypeAlias = dict[object, int]
"""The layers that a function has read in each array that it names."""
Update: TypeAlias = Callable[[list[Any], bool], Awaitable[None]]
"""Takes some fields, and whether to wrap them round periodic edges too."""
_States: TypeAlias = dict[object, tuple[int, int]]  # each input's flags, and the layers needed


class Refresher:
    """For one task's steps with one kernel or function. `stencil` is shared among tasks."""

    def __init__(self, team: Team, stencil: Stencil) -> None:
        self._team, self._stencil = team, stencil
        self._shared: Stencil = {}  # as much of it as all ranks know
        self._vote: Vote | None = None

    async def before(self, work: Work, update: Update) -> None:
        is_due = False
        for _, field, needs in work.inputs.values():
            is_due = is_due or _is_behind(flags_of(field), needs)
        if self._vote is not None:
            is_due = await self._vote.any(is_due or self._stencil != self._shared)
        if is_due:
            await self.compare(work, update)
        else:
            _accept(work)

    async def compare(self, work: Work | None, update: Update, problem: Any = None) -> None:
        """Tell the other ranks which inputs this one has written, and update those that any has."""
        ours = _states(work) if work else {}
        if work and self._team.size == 1:
            return await _refresh(ours, work, update)
        await (meeting := Meeting(self._team, "step()", (ours, self._stencil), problem=problem))
        assert work
        everybodys, stencils = zip(*meeting.details, strict=True)
        if any(everybodys):
            self._vote = self._vote or Vote(self._team, meeting)
        # A rank that owns none of a source launches nothing to learn from.
        for name, layers in [item for stencil in stencils for item in stencil.items()]:
            self._stencil[name] = self._stencil.get(name, 0) | layers
        self._shared = dict(self._stencil)
        joined = {}
        for name, (array, field, _) in work.inputs.items():
            if all(name in theirs for theirs in everybodys):
                states = zip(*(theirs[name] for theirs in everybodys), strict=True)
                flags, needs = map(union, states)
                joined[name], work.inputs[name] = (flags, needs), (array, field, needs)
        await _refresh(joined, work, update)


async def refresh_in_a_graph(team: Team, work: Work, update: Update) -> None:
    """It cannot ask other ranks, so there it trusts what code outside a step would."""
    if team.size == 1:
        await _refresh(_states(work), work, update)
    elif not work.is_a_guess and any(flags & needs for flags, needs in _states(work).values()):
        refuse_in_a_graph("a halo exchange with other ranks")


async def _refresh(states: _States, work: Work, update: Update) -> None:
    """Where the user has written the halo behind a periodic edge, that stays as it is."""
    due: dict[bool, dict[int, Any]] = {True: {}, False: {}}
    updated = []
    for name, (flags, needs) in states.items():
        if _is_behind(flags, needs):
            array, field, _ = work.inputs[name]
            wraps = not flags & (WRAP_ALONE if flags & needs else WRAP_ALONE | WRAP)
            due[wraps][id(array)] = array
            updated.append((field, field[0].watcher, RIM | SPANNED | WRAP * wraps))
    for wraps, arrays in due.items():
        if arrays:
            await update([*arrays.values()], wraps)
    # Other layers than it reads stay out of date, as they do where no rank needs an update.
    for (block, _), watcher, _ in updated:
        block.watcher = watcher
    for field, _, flags in updated:
        clear(field, flags)
    _accept(work)


def _states(work: Work) -> _States:
    return {name: (flags_of(field), needs) for name, (_, field, needs) in work.inputs.items()}


def _is_behind(flags: int, needs: int) -> bool:
    return bool(needs and flags & (RIM | WRAP) and flags & (SPANNED | needs))


def _accept(work: Work) -> None:
    """No rank has changed what the layers that it reads have copied."""
    for _, field, needs in work.inputs.values():
        clear(field, needs)
