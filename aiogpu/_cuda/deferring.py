"""Queues device work from a thread, in the stream's order, when the loop cannot wait for it.

Later work on other arrays goes ahead of it. Its own arrays are guarded, so any later use of
them is either deferred too, or blocks until this work is queued.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cupy

from aiogpu._cuda.cupy import census, guards
from aiogpu._cuda.host_work import Chore
from aiogpu._runtime.backend import Event, Outcome

if TYPE_CHECKING:
    from aiogpu._cuda.streams import CudaStream


def defer(
    stream: CudaStream,
    outcome: Outcome,
    queue: Callable[[CudaStream], object],
    uses: tuple[Any, ...],
    prepare: Callable[[], object],
) -> Chore:
    """Call `prepare`, then `queue` with the stream entered. `uses` includes its arrays."""
    arrays = [value for value in uses if issubclass(type(value), cupy.ndarray)]
    blocks = [block for array in arrays if (block := census.block_of(array))]
    earlier = [writer for array in arrays for writer in guards.earlier_chores(array)]
    ready = [block.ready for block in blocks]

    def work() -> Event:
        prepare()
        alias = stream.alias()
        for event in (*ready, *(writer.join() for writer in earlier)):
            if event and event.pending():
                alias.wait(event)
        alias.errands = {}  # they include this chore's own queue
        alias.enter()
        try:
            queue(alias)
        finally:
            alias.leave()
        alias.hold(blocks, arrays)
        return alias.record()

    chore = Chore(outcome, work)
    stream.add_errand(chore, writes_device=True)
    found = [guards.guard_target(array, chore) for array in arrays]
    if not all(found) and (queued := chore.join()):
        stream.wait(queued)
    return chore
