"""Tells debug mode of CuPy's calls that wait for the device."""

from typing import Any

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.states import running
from aiogpu._cuda.graphs.recording import between_captures
from aiogpu._patches import Function, Wrapper
from aiogpu._runtime.current import current
from aiogpu._runtime.observers import observers


def for_a_stream_or_event(original: Function) -> Function:
    def synchronize(self: Any) -> None:
        # Inside an operation it waits for that operation's own copy, which is short.
        if current.runs_a_loop() and not running().depth and not self.done:
            observers.about_to_block()
        original(self)

    return synchronize


def for_the_device(context: Context) -> Wrapper:
    def wrapper(original: Function) -> Function:
        def synchronize(*args: Any) -> None:
            if current.runs_a_loop() and any(each.busy() for each in context.backend.streams):
                observers.about_to_block()
            original(*args)

        return between_captures(synchronize)

    return wrapper
