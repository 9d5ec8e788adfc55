"""Finds the state that a hook reports to, and whose code has called the hook."""

import sys
from types import FrameType
from typing import Any

from aiogpu._runtime.current import current
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.state import State
from aiogpu._runtime.threads import Untracked

installed: list[object] = []
"""Empty once the backend has closed. A wrapper that someone has kept then just passes calls on."""

_CUPY = ("cupy.", "cupyx.", "cupy_backends.")
_INSIDE = ("aiogpu._cuda.", *_CUPY)
_UNTRACKED = Untracked()


def find() -> State:
    return current.find() if installed else _UNTRACKED


def running() -> State:
    """The hottest wrappers write this out."""
    return current.state or find()


def running_stream() -> Any:
    """The running state's stream, made current. None on a thread that is not tracked."""
    return running().prepare().stream


def is_outside(frame: FrameType) -> bool:
    """Whether it is neither CuPy's nor this backend's, and so may keep an address or a stream."""
    return bool(installed) and not is_from(frame, _INSIDE)


def is_the_users_call() -> bool:
    """Whether the running hook's caller is not CuPy, whose calls use only the arrays they name."""
    if running().depth:
        return False
    frame = sys._getframe(1)
    while is_from(frame, "aiogpu._cuda.") and frame.f_back:
        frame = frame.f_back
    return not is_from(frame, _CUPY)
