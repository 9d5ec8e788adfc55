"""Array code that blocks the host."""

import asyncio
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from aiogpu._asyncio.lookup import current_state
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.threads import CallState

P = ParamSpec("P")
T = TypeVar("T")


async def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` in a thread, on the task's stream, and return its value.

    This is for array code that makes the host wait, such as `nonzero`, `svd` or a kernel's
    first compilation. Cancelling ends the wait at once, and a call that has begun runs on. ::

        indices = await aiogpu.to_thread(xp.nonzero, mask)
    """
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise TypeError(f"to_thread() takes a plain function, not {fn!r}: write to_thread(f, x)")
    refuse_in_a_graph("to_thread()")
    owner = current_state()
    owner.backend.check()
    state = CallState(owner)

    def call() -> T:
        with state.running():
            result: T = state.backend.call_in_thread(state, fn, args, kwargs)
            return result

    try:
        return await asyncio.to_thread(call)
    finally:
        owner.prepare()  # the call's work is the task's own
