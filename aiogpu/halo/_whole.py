"""Between the ranks' parts of a field, and one host array of the whole grid."""

import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import aiogpu
from aiogpu._api.threads import on_the_host
from aiogpu._mpi import datatypes
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.requests import Request
from aiogpu._mpi.world import MPI
from aiogpu.halo import _fields
from aiogpu.halo._fields import Kind
from aiogpu.halo._partition import Part, as_box
from aiogpu.halo._shares import refuse_reductions


def agreement(
    team: Team,
    part: Part,
    name: str,
    subject: Sequence[object],
    *,
    then: Callable[[], list[Request]] = list,
    **options: Any,
) -> Meeting:
    """A meeting that fails unless all ranks have the same grid, and the same `subject`."""

    def start(details: list[Any]) -> list[Request]:
        for rank, (axes, theirs) in enumerate(details):
            if axes != details[0][0]:
                raise ValueError(f"{name} is called on different grids on ranks 0 and {rank}")
            if theirs != details[0][1]:
                first, other = (", ".join(map(str, details[n][1])) or "none" for n in (0, rank))
                raise ValueError(
                    f"{name} needs the same on every rank, and has {first} on rank 0 "
                    f"but {other} on rank {rank}"
                )
        return then()

    return Meeting(team, name, (part.axes, subject), start=start, **options)


class OwnedCopy:
    """A field's owned points as they are now, on their way to the host."""

    def __init__(self, part: Part, field: Any) -> None:
        self.kinds: list[Kind] = []
        self.after: list[aiogpu.Launch[NDArray[Any]]] = []
        self.problem: Exception | None = None
        try:
            refuse_reductions([field])
            self.kinds.append(_fields.kind_of(part, field))
        except (TypeError, ValueError) as error:
            self.problem = error
        else:
            owned = _fields.interior(part, field)
            self._shape = owned.shape
            self.after.append(aiogpu.download(_fields.plain(owned)))

    def host(self) -> NDArray[Any]:
        return self.after[0].result().ravel().view(self.kinds[0].dtype).reshape(self._shape)


def gather(team: Team, part: Part, field: Any) -> Coroutine[Any, Any, NDArray[Any] | None]:
    copy, wholes = OwnedCopy(part, field), []

    def start() -> list[Request]:
        (kind,) = copy.kinds
        if team.size == 1:
            return []
        if team.rank:
            return [_exchange(team, part, kind, copy.host(), to_root=True)]
        wholes.append(np.empty((*part.whole_shape(kind.stagger), *kind.components), kind.dtype))
        return [_exchange(team, part, kind, wholes[0], to_root=True)]

    async def finish(meeting: Meeting) -> NDArray[Any] | None:
        await meeting
        if not wholes:
            return None if team.rank else copy.host()
        ours = wholes[0][as_box(part.points(copy.kinds[0].stagger))]
        await on_the_host(np.copyto, ours, copy.host())
        return wholes[0]

    options = {"after": copy.after, "problem": copy.problem}
    return finish(agreement(team, part, "gather()", copy.kinds, then=start, **options))


async def scatter(team: Team, part: Part, host: ArrayLike | None) -> Any:
    """A field whose halos are zeros."""
    kind = problem = None
    try:
        if team.rank == 0:
            array = np.asarray(host)
            kind = _fields.kind_of_whole(part, array, "on rank 0, scatter() needs")
            if team.size > 1:
                array = await on_the_host(np.ascontiguousarray, array, kind.dtype)
    except (TypeError, ValueError) as error:
        problem = error
    await (meeting := Meeting(team, "scatter()", kind, problem=problem))
    kind = meeting.details[0]
    points = part.points(kind.stagger)
    if team.rank:
        array = np.empty((*map(len, points), *kind.components), kind.dtype)

    def start() -> list[Request]:
        return [_exchange(team, part, kind, array, to_root=False)] if team.size > 1 else []

    await agreement(team, part, "scatter()", (), then=start, continues=meeting)
    return await field_from(part, kind, array if team.rank else array[as_box(points)])


async def field_from(part: Part, kind: Kind, owned: NDArray[Any]) -> Any:
    field = _fields.zeros(part, kind)
    if kind.dtype.kind == "V":
        owned = await on_the_host(np.ascontiguousarray, owned, kind.dtype)
    await aiogpu.upload(_fields.plain(owned), out=_fields.plain(_fields.interior(part, field)))
    return field


def _exchange(team: Team, part: Part, kind: Kind, array: NDArray[Any], to_root: bool) -> Request:
    """Between rank 0's `array` of the whole grid, and the other ranks' of their parts.

    Only alltoallw takes a datatype for each rank, which puts its part in place with no copy.
    """
    if team.rank:
        types = {0: datatypes.part_of(array, (slice(None),))}
    else:
        others = (Part(part.axes, rank) for rank in range(1, team.size))
        types = {p.rank: datatypes.part_of(array, as_box(p.points(kind.stagger))) for p in others}
    ranks, zeros = range(team.size), [0] * team.size
    counts = [int(rank in types) for rank in ranks]
    ours = [array.ravel().view(np.uint8), counts, zeros, [types.get(r, MPI.BYTE) for r in ranks]]
    nothing = [np.empty(1, np.uint8), zeros, zeros, [MPI.BYTE] * team.size]
    send, receive = (ours, nothing) if bool(team.rank) == to_root else (nothing, ours)
    request = Request(team.comm.Ialltoallw(send, receive), (ours, nothing))
    for datatype in types.values():
        weakref.finalize(request, datatype.free)
    return request
