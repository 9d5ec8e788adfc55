"""Work that runs on after the task or the await that began it was cancelled, or failed."""

from concurrent.futures import Future
from contextvars import ContextVar
from typing import Protocol, TypeAlias

from aiogpu._runtime.streams import Event

Work: TypeAlias = Event | Future[Event | None]
"""A future stands for host code, and gives the end of what that has queued."""


class Listener(Protocol):
    open: bool

    def note(self, work: Work) -> None: ...


LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("aiogpu.work", default=())
"""One for each block of a budget that the running code is in, or that its task was started in."""


def listen(listener: Listener) -> None:
    """Until it is no longer open.

    The end of a block cannot take its listener out: the collector may be closing its coroutine in
    the middle of another task's code, where setting a context variable can crash Python 3.11.
    """
    LISTENERS.set((*(other for other in LISTENERS.get() if other.open), listener))


def abandon(work: Work) -> None:
    for listener in LISTENERS.get():
        if listener.open:
            listener.note(work)
