"""Switching task streams on."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiogpu._asyncio.driver import Driver
from aiogpu._asyncio.lookup import current_state
from aiogpu._errors import AiogpuError
from aiogpu._runtime.streams import unfinished

T = TypeVar("T")


def install() -> None:
    """Give every task of the running loop its own stream, from now on.

    The first aiogpu call in a loop does this too. Call it where tasks use plain array code
    before any such call, as in a server's start-up hook::

        async def on_startup(app):
            aiogpu.install()
    """
    current_state()


def run(
    main: Coroutine[Any, Any, T],
    *,
    loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> T:
    """Like `asyncio.run`, with task streams from the first step.

    It returns once the device has finished all of the loop's work, also that of cancelled tasks.
    Only Ctrl-C ends it sooner. ::

        aiogpu.run(main(), loop_factory=uvloop.new_event_loop)
    """
    if not asyncio.iscoroutine(main):
        hint = f": write aiogpu.run({main.__name__}())" if inspect.iscoroutinefunction(main) else ""
        raise TypeError(f"aiogpu.run() takes a coroutine, not {main!r}{hint}")
    installed = None
    try:
        if asyncio._get_running_loop() is not None:
            raise AiogpuError(
                "aiogpu.run() cannot be called inside a running loop, such as a notebook's. "
                "Write `await main()` instead"
            )
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            installed = Driver(runner.get_loop())
            result = runner.run(main)
    except Exception:
        main.close()
        _drain(installed)
        raise
    _drain(installed)
    return result


def _drain(installed: Driver | None) -> None:
    for event in unfinished(installed.pools.streams() if installed else ()):
        event.block()
