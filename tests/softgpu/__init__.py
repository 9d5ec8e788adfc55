"""A software GPU under the real CuPy, which sees every race. README.md says how far to trust it.

These are its counters and controls. They act on this process, and a test that uses them is marked
`softgpu`.
"""

import contextlib
import ctypes
import functools

OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700  # CUDA's statuses


class _Counts(ctypes.Structure):
    """`Counts` of api/calls.h."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            "streams",
            "events",
            "timed_events",
            "plans",
            "default_stream_calls",
            "pageable_copies",
        )
    )


@functools.cache
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.softgpu_available.restype = ctypes.c_long
    return driver


def _counts():
    _driver().softgpu_counts(ctypes.byref(counts := _Counts()))
    return counts


def _known(call):
    getattr(_driver(), call)  # a misspelt name would count as zero for ever
    return call.encode()


def active():
    """Whether this process's CUDA driver is softgpu."""
    try:
        return bool(_driver())
    except (OSError, AttributeError):
        return False


def races():
    """How many pairs of operations have raced."""
    return _driver().softgpu_races()


def calls(name):
    """How often a call has been made, such as "cudaEventRecord" or "cuLaunchKernel".

    Calls that need a context are counted, and so are those that make a library's handle. Every new
    stream counts as "cudaStreamCreateWithPriority", and every event as "cudaEventCreateWithFlags".
    """
    return _driver().softgpu_calls(_known(name))


def replays():
    """How many graphs have been launched."""
    return calls("cudaGraphLaunch")


def plans():
    """How many cuFFT plans have been made."""
    return _counts().plans


def streams():
    """How many streams exist now."""
    return _counts().streams


def events():
    """How many events exist now."""
    return _counts().events


def timed_events():
    """How many of those keep time."""
    return _counts().timed_events


def default_stream_calls():
    """How many calls have used the default stream, which is a barrier across blocking streams."""
    return _counts().default_stream_calls


def pageable_copies():
    """How many asynchronous copies have used host memory that was not pinned, and so may block."""
    return _counts().pageable_copies


@contextlib.contextmanager
def _changed(control, on, off):
    control(on)
    try:
        yield
    finally:
        control(off)


def set_fault(status=ILLEGAL_ADDRESS):
    """Gives every device a sticky error, or with 0 drops their queued work and clears it."""
    _driver().softgpu_set_fault(status)


def fault(status=ILLEGAL_ADDRESS):
    """A block in which every device has a sticky error."""
    return _changed(set_fault, status, 0)


def failing(call, status=OUT_OF_MEMORY):
    """A block in which one of the calls that `calls` counts fails, with an error that passes."""
    return _changed(functools.partial(_driver().softgpu_set_failure, _known(call)), status, 0)


def free_memory(size):
    """A block that starts with only `size` bytes free on the current device."""
    taken = _driver().softgpu_available() - size
    return _changed(_driver().softgpu_take_memory, ctypes.c_long(taken), ctypes.c_long(-taken))


def paused():
    """A block in which no queued work starts. A wait for the device inside it never ends."""
    return _changed(_driver().softgpu_add_pauses, 1, -1)


def lazy():
    """A block in which work runs only once the host blocks on it, or on work that follows it.

    Asking whether work is done does not run it, so nothing is ordered by having been quick.
    """
    return _changed(_driver().softgpu_add_laziness, 1, -1)


def loading_held():
    """A block in which loading a new kernel waits, as if it were still compiling."""
    return _changed(_driver().softgpu_add_loading_holds, 1, -1)
