"""Debug mode: names the lines that block the loop."""

import asyncio
import os
import sys
from types import FrameType

from aiogpu._errors import logger
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.observers import observers

_LIBRARIES = ("aiogpu.", "cupy.", "cupyx.", "numpy.", "scipy.", "threading.")


class BlockingReporter:
    """Subscribes until `close`, and reports each line once while its loop is in debug mode."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        asked = os.environ.get("AIOGPU_DEBUG", "").strip().lower()
        self._always = asked not in ("", "0", "false", "no")
        self._reported: set[str] = set()
        observers.blocking = [*observers.blocking, self._report]

    def close(self) -> None:
        observers.blocking = [other for other in observers.blocking if other != self._report]

    def _report(self) -> None:
        if asyncio._get_running_loop() is self._loop and (self._always or self._loop.get_debug()):
            line = _users_line()
            if line not in self._reported:
                self._reported.add(line)
                logger.warning(
                    "%s blocks the event loop until the device catches up. Put `await "
                    "aiogpu.synchronize()` before it, or use aiogpu.download() or "
                    "aiogpu.to_thread()",
                    line,
                )


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_from(frame, _LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
