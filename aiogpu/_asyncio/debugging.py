"""Keeps debug mode on while any loop wants it."""

import asyncio
import os
import threading

from aiogpu._runtime.debug import Debugger
from aiogpu._startup import runtime

_wanted_by: set[object] = set()
_debugger: Debugger | None = None
_lock = threading.RLock()


def switch(loop: object, asyncio_debug: bool | None) -> None:
    """Say whether a loop is in asyncio's debug mode, or with None that it has closed."""
    global _debugger
    asked = os.environ.get("AIOGPU_DEBUG", "").strip().lower() not in ("", "0", "false", "no")
    with _lock:
        if asyncio_debug is not None and (asyncio_debug or asked):
            _wanted_by.add(loop)
        else:
            _wanted_by.discard(loop)
        if _wanted_by and _debugger is None:
            _debugger = Debugger(runtime().backend, _task_name)
        elif _debugger is not None and not _wanted_by:
            _debugger.close()
            _debugger = None


def _task_name() -> str:
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    return f"task {task.get_name()!r}" if task else f"thread {threading.current_thread().name!r}"
