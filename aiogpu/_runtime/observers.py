"""What tracing and debug mode subscribe to. While nobody does, each costs one test."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, Protocol, TypeAlias

from aiogpu._runtime.blocks import Watcher
from aiogpu._runtime.streams import Event, Stream

Kind: TypeAlias = Literal["launch", "transfer", "plain", "wait"]


class Tracer(Protocol):
    """Each call is made on the thread that queues the work."""

    def launching(self, state: object, stream: Stream, kind: Kind, name: str) -> None: ...

    def launched(self) -> None:
        """Called before the launch's event is recorded."""

    def working(self, state: object, stream: Stream) -> None:
        """Plain array code may follow."""

    def worked(self) -> None:
        """Called before that code's event is recorded."""

    def wait(self, state: object, stream: Stream, event: Event) -> None:
        """Make the stream wait for the event, and note that."""


class Observers:
    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self.blocking: list[Callable[[], None]] = []
        # Given the coroutine of each new task, before it starts. The task keeps what it returns.
        self.label_task: Callable[[object], object] | None = None

    def about_to_block(self) -> None:
        """A backend calls this before it makes the calling thread wait for the device."""
        for observer in self.blocking:
            observer()


observers = Observers()

KERNEL_OBSERVER: ContextVar[Watcher | None] = ContextVar("aiogpu.kernels", default=None)
"""Within a grid's step, this sees each kernel, also one that has no watched argument."""
