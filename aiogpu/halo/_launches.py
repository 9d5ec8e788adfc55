"""Launches that are checked once and queued many times.

A step makes the same few launches for hours, and checking their arguments costs the host more than
queueing them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import aiogpu
from aiogpu._asyncio.lookup import current_state
from aiogpu._compiler.ir import Plan
from aiogpu._runtime.backend import KernelCall
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.footprints import Footprint, uses_of, whole
from aiogpu._runtime.streams import Event
from aiogpu.halo._partition import Cut, paired

Calls: TypeAlias = tuple[list[Use], list[KernelCall]]
"""Kernels that can be queued as one, and all that they use."""
Pieces: TypeAlias = tuple[list[Plan], Plan, list[Footprint]]
"""The plans of a launch's slabs and of its interior, and what they use."""

_BATCH = 16


class Planned:
    """A kernel's launch over a box that is not empty, which has yet to be queued."""

    def __init__(
        self,
        kernel: aiogpu.Kernel,
        args: Any,
        box: Any,
        group: Any = None,
        kwargs: Any = None,
    ) -> None:
        self._kernel, self._args, self._options = kernel, args, (group, kwargs)
        planned = kernel._plan(current_state(), args, kwargs or {}, box, group)
        self.entry, self.leaves, self.addresses, self.blocks = planned
        assert self.entry.plan is not None
        self.plan = self.entry.plan

    def uses(self) -> list[Use]:
        return uses_of(self.entry.footprints, self.addresses, self.blocks)

    def pieces(self, cut: Cut, check: Callable[[str, Entry], Plan]) -> Pieces:
        """They are ordered as their whole arrays are, which the tracker does quickest."""
        # A kernel with groups of its own may count on its items lying side by side.
        boxes = cut.slabs if self.plan.program.group else paired(cut.slabs)
        kernel, args, options = self._kernel, self._args, self._options
        entries = (Planned(kernel, args, box, *options).entry for box in (*boxes, cut.interior))
        *slabs, interior = (check(kernel.__name__, entry) for entry in entries)
        used = enumerate(zip(self.plan.layouts, self.plan.boxes, strict=True))
        footprints = [
            whole(position, layout, write)
            for position, (layout, parts) in used
            for write in sorted({write for _, write in parts})
        ]
        return slabs, interior, footprints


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
        self._known: dict[object, tuple[list[Use], list[_Call], list[weakref.ref[Any]]]] = {}

    def __call__(self, fields: Sequence[Any]) -> Event:
        return run(self._kernel.__name__, *self.calls(fields))

    def calls(self, fields: Sequence[Any]) -> Calls:
        key, known = (current_state().place.device, *map(id, fields)), self._known
        if (found := known.get(key)) is None:
            planned = [self._plan(fields, batch) for batch in batches(len(fields))]
            watches = [weakref.ref(field, lambda _: known.pop(key, None)) for field in fields]
            uses = [use for some, _ in planned for use in some]
            found = known[key] = uses, [call for _, call in planned], watches
        return found[0], [(c.plan, c.leaves((*fields, *c.others)), c.addresses) for c in found[1]]

    def _plan(self, fields: Sequence[Any], batch: range) -> tuple[list[Use], _Call]:
        planned = Planned(self._kernel, self._arguments(fields, batch), self._ndrange)
        ours = {id(fields[n]) for n in batch}
        others = [leaf for leaf in planned.leaves if id(leaf) not in ours]
        positions = {id(leaf): n for n, leaf in enumerate((*fields, *others))}
        leaves = itemgetter(*(positions[id(leaf)] for leaf in planned.leaves))
        return planned.uses(), _Call(planned.plan, others, leaves, planned.addresses)


class _Call(NamedTuple):
    """A launch without its fields, which it must not keep alive."""

    plan: Plan
    others: list[Any]  # its other arguments
    leaves: Callable[[Any], Any]  # picks its arguments from the fields and those
    addresses: list[Any]


def launch(name: str, queue: Callable[..., None], *args: Any) -> Event:
    """Call `queue(state, outcome, *args)` as one launch of the running task, and give its end."""
    state = current_state()
    queued: aiogpu.Launch[None] = aiogpu.Launch(name, state)
    state.launch_told(queued, "launch", queue, *args)
    return queued.event


def run(name: str, uses: list[Use], calls: list[KernelCall]) -> Event:
    """The same for some kernels."""
    return launch(name, current_state().backend.run_all, uses, calls)
