"""Tasks that were cancelled after their coroutines had returned, while their work drained.

Without that work they would have been done by then, and so would a `gather` of them.
"""

import asyncio
from typing import Any

Gathering: type[asyncio.Future[Any]] = asyncio.tasks._GatheringFuture  # type: ignore[attr-defined]
_GATHERS_CALLBACK = "gather.<locals>._done_callback"


def outran_cancel(ended: Any) -> bool:
    """Whether a task or a `gather` has kept its result, though it was cancelled."""
    if type(ended) is Gathering:
        return hasattr(ended, "_aiogpu_running") and not ended._cancel_requested  # type: ignore[attr-defined]
    state = getattr(ended, "_aiogpu", None)
    return state is not None and state.outran_cancel and ended.cancelling() > 0


def keep_results(callback: Any) -> None:
    """A child has outrun its cancellation. If all have, `gather` must not drop their results."""
    if getattr(callback, "__qualname__", None) != _GATHERS_CALLBACK:
        return
    outer = callback.__closure__[callback.__code__.co_freevars.index("outer")].cell_contents
    if outer is None or not outer._cancel_requested:
        return
    if not hasattr(outer, "_aiogpu_running"):
        outer._aiogpu_running = list(outer._children)
    running = outer._aiogpu_running  # only shrinks, so that many children take linear time
    while running and running[-1].done():
        running.pop()
    if not running and not any(map(_was_stopped, outer._children)):
        outer._cancel_requested = False


def _was_stopped(child: Any) -> bool:
    asked = child.cancelling() if isinstance(child, asyncio.Task) else child.cancelled()
    return bool(asked or getattr(child, "_cancel_requested", False)) and not outran_cancel(child)
