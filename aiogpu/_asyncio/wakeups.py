"""How a wake-up passes the waker's unfinished work on, where no task takes it directly."""

from __future__ import annotations

import asyncio
import sys
from types import FrameType
from typing import Any

from anyio.streams.memory import MemoryObjectReceiveStream

from aiogpu._patches import Function
from aiogpu._runtime.streams import Events

_MAKE_ROOM = (asyncio.Queue.get_nowait.__code__, MemoryObjectReceiveStream.receive_nowait.__code__)
_FRAMES = 4  # from `call_soon` up to one of those


class Carrying:
    """A plain callback, which passes events on to whatever it wakes.

    It looks like the callback itself, since asyncio names that in its messages.
    """

    __slots__ = ("_carry", "_events", "__wrapped__")

    def __init__(self, carry: Function, events: Events, callback: Function) -> None:
        self._carry = carry
        self._events = events
        self.__wrapped__ = callback

    def __call__(self, *args: Any) -> None:
        self._carry(self._events, self.__wrapped__, *args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def only_makes_room() -> bool:
    """Whether the caller of `call_soon` is a consumer that wakes a blocked producer.

    If that ordered their work, the stages of a pipeline would never overlap.
    """
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES):
        if frame is None:
            break
        if frame.f_code in _MAKE_ROOM:
            return True
        frame = frame.f_back
    return False
