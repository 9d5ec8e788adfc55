"""Array code that blocks the host."""

import asyncio
import functools
import inspect
import math
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import anyio.to_thread
from anyio.lowlevel import RunVar

from aiogpu._api.libraries import pytorch
from aiogpu._asyncio.abandoned import abandon
from aiogpu._asyncio.lookup import current_state
from aiogpu._runtime.capture import refuse_in_a_graph
from aiogpu._runtime.observers import observers
from aiogpu._runtime.streams import Event
from aiogpu._runtime.threads import CallState

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 40  # for each loop
# Not anyio's default limiter: a server's sync handlers may hold all of that while they wait for us.
_limiter: RunVar[anyio.CapacityLimiter] = RunVar("aiogpu.threads")


async def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` in one of anyio's threads, on the task's stream, and return its value.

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
    name = getattr(fn, "__name__", None) or type(fn).__name__
    done: Future[None] = Future()
    try:
        call: Callable[[], T] = functools.partial(fn, *args, **kwargs)
        if "torch" in sys.modules:
            call = await pytorch.in_turn(state, done, fn, args, kwargs)
        return await _in_a_thread(done, functools.partial(_run, state, name, call))
    finally:
        if not done.cancel() and not done.done():
            queued: Future[Event | None] = Future()
            done.add_done_callback(lambda _: queued.set_result(state.last))
            abandon(queued)
        owner.prepare()  # the call's work is the task's own
        if state.lent:
            owner.lend()


async def on_the_host(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """The same, for aiogpu's own work that needs no stream."""
    return await _in_a_thread(Future(), functools.partial(fn, *args, **kwargs))


def _run(state: CallState, name: str, call: Callable[[], T]) -> T:
    with state.running() as stream:
        if tracer := observers.tracer:
            tracer.launching(state, stream, "launch", name)
        try:
            result: T = state.backend.call_in_thread(state, call)
            return result
        finally:
            if tracer:
                tracer.launched()


async def _in_a_thread(done: Future[None], call: Callable[[], T]) -> T:
    """A call that is abandoned counts against the limit on threads for as long as it runs."""

    def unless_cancelled() -> Any:
        if done.set_running_or_notify_cancel():
            try:
                return call()
            finally:
                done.set_result(None)

    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    try:
        limiter.acquire_on_behalf_of_nowait(done)  # which saves a turn of the loop
    except anyio.WouldBlock:
        await limiter.acquire_on_behalf_of(done)
    try:
        result: T = await anyio.to_thread.run_sync(
            unless_cancelled, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf)
        )
        return result
    finally:
        if done.cancel() or done.done():
            limiter.release_on_behalf_of(done)
        else:
            # The loop waits for its own executor before it closes, and so for this call.
            ended = asyncio.get_running_loop().run_in_executor(None, done.result)
            ended.add_done_callback(lambda _: limiter.release_on_behalf_of(done))
