"""Finds the state that a hook reports to."""

from typing import Any

from aiogpu._runtime.current import current
from aiogpu._runtime.state import State
from aiogpu._runtime.threads import Untracked

installed: list[object] = []
"""Empty once the backend has closed. A wrapper that someone has kept then just passes calls on."""

_UNTRACKED = Untracked()


def find() -> State:
    return current.find() if installed else _UNTRACKED


def running() -> State:
    """The hottest wrappers write this out."""
    return current.state or find()


def running_stream() -> Any:
    """The running state's stream, made current. None on a thread that is not tracked."""
    return running().prepare().stream
