"""Work that runs on after the task or the await that began it was cancelled, or failed."""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TypeAlias

from aiogpu._runtime.streams import Event

Work: TypeAlias = Event | Future[Event | None]
"""A future stands for host code, and gives the end of what that has queued."""

LISTENERS: ContextVar[tuple[Callable[[Work], None], ...]] = ContextVar("aiogpu.work", default=())
"""One for each block of a budget that the running code is in, or that its task was started in."""


def abandon(work: Work) -> None:
    for listener in LISTENERS.get():
        listener(work)
