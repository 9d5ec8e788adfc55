"""A one-shot timer that is finer than `call_later`, whose sleep is rounded to a millisecond."""

import asyncio
import contextlib
import ctypes
import os
import sys
from collections.abc import Callable

_CLOCK_MONOTONIC = 1


class CoarseAlarm:
    def __init__(self, call_later: Callable[..., asyncio.Handle], ring: Callable[[], None]) -> None:
        self._call_later = call_later
        self._ring = ring
        self._handle: asyncio.Handle | None = None

    def set(self, seconds: float) -> None:
        self.close()
        self._handle = self._call_later(seconds, self._ring)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()


class TimerfdAlarm:
    """Linux's timerfd, through libc: `os` has it only from Python 3.13."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[], None]) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._fd = self._libc.timerfd_create(_CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._itimerspec = (ctypes.c_long * 4)()
        self._loop = loop
        self._ring = ring
        loop.add_reader(self._fd, self._expire)

    def set(self, seconds: float) -> None:
        self._itimerspec[3] = int(seconds * 1e9)
        self._libc.timerfd_settime(self._fd, 0, self._itimerspec, None)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)

    def _expire(self) -> None:
        with contextlib.suppress(BlockingIOError):  # set again since it expired
            os.read(self._fd, 8)
        self._ring()


def make_alarm(
    loop: asyncio.AbstractEventLoop, ring: Callable[[], None]
) -> CoarseAlarm | TimerfdAlarm:
    if sys.platform == "linux":
        return TimerfdAlarm(loop, ring)
    return CoarseAlarm(loop.call_later, ring)
