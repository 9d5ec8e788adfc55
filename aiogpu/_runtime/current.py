"""Whose code this thread is running."""

import threading

from aiogpu._runtime.state import State


class Current(threading.local):
    """Array code finds its state with `current.state or current.find()`."""

    state: State | None = None
    """Set while a step runs, if the task has a state and we saw the step begin."""

    # `_asyncio` replaces these two. This package cannot import it.
    @staticmethod
    def find() -> State:
        """The state of the running task, callback or thread, made now if it has none."""
        raise NotImplementedError

    @staticmethod
    def runs_a_loop() -> object:
        """Whether an event loop is running on this thread, which must then not block."""
        raise NotImplementedError


current = Current()
