"""What happens once the CUDA context is lost."""

import atexit
import ctypes
import gc
from collections.abc import Iterable

from cupy.cuda.runtime import CUDARuntimeError

from aiogpu._runtime.streams import Stream

OUT_OF_MEMORY = 2
PASSING = {OUT_OF_MEMORY, *range(900, 909)}
"""Statuses that leave the context usable: the others here are about somebody's graph capture."""

_NAMED = 8  # launches in one message


def describe(status: int, streams: Iterable[Stream]) -> str:
    in_flight = dict.fromkeys(
        name for stream in streams for seq, name in list(stream.launches) if seq > stream.reached
    )
    names = ", ".join([*in_flight][:_NAMED]) + (", ..." if len(in_flight) > _NAMED else "")
    return (
        f"The GPU faulted, and is unusable until the process restarts: {CUDARuntimeError(status)}. "
        f"In flight: {names or 'plain array code only'}. "
        "CUDA_LAUNCH_BLOCKING=1 shows which call it was"
    )


def exit_quietly() -> None:
    """Every CuPy object's destructor would now print a traceback, so let none run at exit."""
    atexit.register(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(gc.get_objects())))
