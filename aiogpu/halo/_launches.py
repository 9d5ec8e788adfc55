"""Launches that are checked once and queued many times.

A step makes the same few launches for hours, and checking their arguments costs the host more than
queueing them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import aiogpu
from aiogpu._asyncio.lookup import current_state
from aiogpu._compiler.ir import Plan
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import Footprint, uses_of, whole
from aiogpu._runtime.observers import Kind
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event
from aiogpu.halo._partition import Ranges, paired

Queue: TypeAlias = Callable[[State, Outcome], None]
"""Adds work to a launch that is under way."""
_Pieces: TypeAlias = tuple[list[Plan], list[Footprint]]

_BATCH = 16

# For the plan of a whole box, those of its pieces.
_pieces: weakref.WeakKeyDictionary[Plan, dict[object, _Pieces]] = weakref.WeakKeyDictionary()


class Planned:
    """A kernel's launch over a box that is not empty, which has yet to be queued."""

    def __init__(
        self,
        kernel: aiogpu.Kernel,
        args: Any,
        box: Any,
        group: Any = None,
        kwargs: Any = None,
        check: Callable[[str, Entry], Plan] | None = None,
    ) -> None:
        self._kernel, self._args, self._options = kernel, args, (group, kwargs, check)
        state = current_state()
        self._backend = state.backend
        planned = kernel._plan(state, args, kwargs or {}, box, group)
        entry, self.leaves, self.addresses, self.blocks = planned
        assert entry.plan is not None
        self.entry, self.plan = entry, check(kernel.__name__, entry) if check else entry.plan
        self._footprints = entry.footprints

    def uses(self) -> list[Use]:
        return uses_of(self._footprints, self.addresses, self.blocks)

    def queue(self) -> None:
        run, call = self._backend.run, (self.uses(), self.plan, self.leaves, self.addresses)
        launch(self._kernel.__name__, "launch", run, *call)

    def queue_pieces(self, boxes: tuple[Ranges, ...], then: Queue | None = None) -> Event:
        """Queue some pieces of the box as one launch, which is ordered as its whole arrays are."""
        known = _pieces.get(self.plan) or _pieces.setdefault(self.plan, {})
        plans, footprints = known.get(boxes) or known.setdefault(boxes, self._plan_pieces(boxes))
        # The tracker passes over whole arrays that the same launch has used already.
        leaves, addresses = self.leaves, self.addresses
        uses = uses_of(footprints, addresses, self.blocks)

        def queue(state: State, outcome: Outcome) -> None:
            for plan in plans:
                state.backend.run(state, outcome, uses, plan, leaves, addresses)
            if then is not None:
                then(state, outcome)

        return launch(self._kernel.__name__, "launch", queue)

    def _plan_pieces(self, boxes: Sequence[Ranges]) -> _Pieces:
        if self.plan.program.group is None:  # or its items may count on lying side by side
            boxes = paired(boxes)
        plans = [Planned(self._kernel, self._args, box, *self._options).plan for box in boxes]
        used = enumerate(zip(self.plan.layouts, self.plan.boxes, strict=True))
        footprints = [
            whole(position, layout, write)
            for position, (layout, parts) in used
            for write in sorted({write for _, write in parts})
        ]
        return plans, footprints


def batches(count: int) -> list[range]:
    """The positions of the fields for each launch: a kernel's arguments must fit in 4 KiB."""
    return [range(count)[start : start + _BATCH] for start in range(0, count, _BATCH)]


class Repeated:
    """One of our kernels, whose arguments differ only in their fields.

    `arguments` gets all the fields, and the positions of those that one launch is to take.
    """

    def __init__(
        self, kernel: aiogpu.Kernel, ndrange: Any, arguments: Callable[[Sequence[Any], range], Any]
    ) -> None:
        self._kernel, self._ndrange, self._arguments = kernel, ndrange, arguments
        # By the fields' ids, for as long as they all live.
        self._known: dict[object, tuple[list[_Call], list[weakref.ref[Any]]]] = {}

    def __call__(self, fields: Sequence[Any]) -> Event:
        return launch(self._kernel.__name__, "launch", self.queue, fields)

    def queue(self, state: State, outcome: Outcome, fields: Sequence[Any]) -> None:
        """Add it to a launch that is under way."""
        key, known = (state.place.device, *map(id, fields)), self._known
        if (found := known.get(key)) is None:
            calls = [self._plan(fields, batch) for batch in batches(len(fields))]
            watches = [weakref.ref(field, lambda _: known.pop(key, None)) for field in fields]
            found = known[key] = calls, watches
        for uses, plan, others, places, addresses in found[0]:
            leaves = list(others)
            for place, position in places:
                leaves[place] = fields[position]
            state.backend.run(state, outcome, uses, plan, tuple(leaves), addresses)

    def _plan(self, fields: Sequence[Any], batch: range) -> _Call:
        planned = Planned(self._kernel, self._arguments(fields, batch), self._ndrange)
        positions = {id(fields[n]): n for n in batch}
        places = [(n, positions[id(x)]) for n, x in enumerate(planned.leaves) if id(x) in positions]
        others = [None if id(leaf) in positions else leaf for leaf in planned.leaves]
        return _Call(planned.uses(), planned.plan, others, places, planned.addresses)


class _Call(NamedTuple):
    """A launch without its fields, which it must not keep alive."""

    uses: list[Use]
    plan: Plan
    others: list[Any]  # its arguments, with None for each field
    places: list[tuple[int, int]]  # among those, and among the fields
    addresses: list[Any]


def launch(name: str, kind: Kind, queue: Callable[..., None], *args: Any) -> Event:
    """Call `queue(state, outcome, *args)` as one launch of the running task, and give its end."""
    state = current_state()
    queued: aiogpu.Launch[None] = aiogpu.Launch(name, state)
    state.launch_told(queued, kind, queue, *args)
    return queued.event
