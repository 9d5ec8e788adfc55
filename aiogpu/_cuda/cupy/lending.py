"""Notices when a stream's handle, or a library's C call, is in the hands of code outside CuPy.

What such code queues is unseen work: see `_runtime/unseen.py`.
"""

import re
import sys
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any

from cupy.cuda.runtime import streamLegacy

from aiogpu._cuda.cupy.operations import run
from aiogpu._cuda.cupy.signatures import argument, parameters_of
from aiogpu._cuda.cupy.states import is_outside, is_the_users_call, running
from aiogpu._patches import Function
from aiogpu._runtime.threads import Untracked
from aiogpu._runtime.unseen import UNSEEN

_QUEUES_NOTHING = re.compile(r"^_|^check|[Cc]reate(?!Id)|[Dd]estroy|[Bb]ufferSize|[GSgs]et[A-Z]")


def _read_ptr(handle: Any) -> int:
    """Holding a stream lends nothing. Another library can only use it through its `ptr`."""
    attributes = vars(handle)
    if "ptr" not in attributes:
        raise AttributeError("ptr")
    ptr: int = attributes["ptr"]
    if ptr > streamLegacy and is_outside(sys._getframe(1)) and not (state := running()).depth:
        attributes["_aiogpu_lent"] = True  # for whoever enters it later
        if type(state) is Untracked:
            return ptr
        streams = (*state.user_streams, *(lease.stream for lease in state.leases.values()))
        if any(stream.ptr == ptr for stream in streams):  # type: ignore[attr-defined]
            state.lend()
    return ptr


PTR = property(_read_ptr, lambda handle, ptr: vars(handle).update(ptr=ptr))


def keeping_the_ptr(original: Function) -> Function:
    """For a compiled method that reads `ptr`, which would look like its caller's doing."""
    return lambda *args, **kwargs: original(*args, **kwargs)


def calls_in(bindings: ModuleType) -> list[str]:
    """The names of those of a library's functions that may queue work."""
    return [
        name
        for name, value in vars(bindings).items()
        if isinstance(value, BuiltinFunctionType) and not _QUEUES_NOTHING.search(name)
    ]


def library_call(original: Function) -> Function:
    """Its integers may be addresses of any age, or tables or descriptors that hold some."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_the_users_call():
            return original(*args, **kwargs)
        given = None
        if "stream" in parameters_of(original):
            ptr = argument(original, "stream")(args, kwargs) or 0
            given = SimpleNamespace(ptr=ptr) if ptr > streamLegacy else None
        return run((UNSEEN,), original, args, kwargs, given)

    return call
