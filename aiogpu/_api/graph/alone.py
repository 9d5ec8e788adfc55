"""Keeps all other code from running during a capture, whose objects are in a state of rehearsal.

Other threads would see stand-ins, and their changes would be taken for the function's. The same
goes for signal handlers and finalizers.
"""

import contextlib
import gc
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from aiogpu._api.graph.libraries import is_library
from aiogpu._api.graph.other_threads import stack_of, stepping
from aiogpu._patches import Patches
from aiogpu._runtime.frames import is_from

PATIENCE = 10.0  # seconds at one instruction, after which a capture may be waiting for a thread

_turn = threading.RLock()  # a capture changes globals and patches CuPy, which threads share
# A thread is not stopped where it may have a lock that the capture needs.
_LOCKS_IN_ITS_OWN_CODE = ("threading.", "concurrent.")
_LOCKS_AROUND_LIBRARIES = ("aiogpu.", "cupy.", "cupyx.")
_LOCKS_AROUND_ANY_CODE = (
    "importlib.",
    "_frozen_importlib",
    "aiogpu._compiler.",
    "aiogpu._cuda.graphs.",
)
_OURS = "aiogpu-"  # the names of threads that run none of the user's code
_DEBUGGERS = ("debugpy.", "pydevd", "_pydev")  # whose threads serve a breakpoint


class Pause:
    def __init__(self) -> None:
        self.is_broken = False  # whether the threads have gone on without waiting for its end
        self.ended = threading.Event()
        self.owner = threading.get_ident()

    def wait(self) -> None:
        before = self._position()
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":  # a signal would interrupt the wait, to run its handler
                blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            if not self.ended.wait(PATIENCE) and self._position() == before:
                self.is_broken = True
                self.ended.set()

    def _position(self) -> object:
        stack = stack_of(sys._current_frames().get(self.owner))
        if any(is_from(frame, "cupy.cuda.compiler.") for frame in stack):
            return object()  # which is slow, but waits for nobody
        return [(frame, frame.f_lasti) for frame in stack]


_pauses: list[Pause] = []  # the one that is under way, if any


@contextlib.contextmanager
def alone() -> Iterator[Pause]:
    """Other threads stop at their next instruction, until the block ends."""
    with _later_signals(), _turn, _without_the_collector():
        _pauses.append(pause := Pause())
        try:
            with stepping(_step) if _has_company() else contextlib.nullcontext():
                yield pause
        finally:
            _pauses.pop().ended.set()


def _has_company() -> bool:
    """Whether another thread may run the user's code. A function that starts one is no graph."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith(_OURS)}
    return bool(sys._current_frames().keys() - ours - {threading.get_ident()})


def _step(frame: FrameType) -> None:
    # The test comes last, since the next pause may have begun by the time that a thread wakes.
    while (latest := _pauses[-1:]) and not latest[0].is_broken:
        if latest[0].owner == threading.get_ident() or not _can_stop(frame):
            return
        latest[0].wait()


def _can_stop(innermost: FrameType) -> bool:
    if is_from(innermost, _LOCKS_IN_ITS_OWN_CODE) and innermost.f_code.co_name != "run":
        return False
    stack = stack_of(innermost)
    for frame in stack:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_filename.startswith("<") and module not in sys.modules:
            continue  # generated code, such as a named tuple's, is its caller's
        if code.co_name == "call_in_thread" or not is_library(module):
            break
        if is_from(frame, _LOCKS_AROUND_LIBRARIES):
            return False
    return not threading.current_thread().name.startswith(_OURS) and not any(
        is_from(frame, _LOCKS_AROUND_ANY_CODE + _DEBUGGERS)
        or (sys.version_info < (3, 12) and frame.f_code.co_qualname == "cached_property.__get__")
        for frame in stack
    )


@contextlib.contextmanager
def _later_signals() -> Iterator[None]:
    """Ctrl-C still interrupts, and a loop's handlers are callbacks that come later anyway."""
    handlers: dict[Any, Any] = {}
    arrived: list[tuple[Any, FrameType | None]] = []
    is_main = threading.current_thread() is threading.main_thread()  # which runs the handlers
    try:
        for number in signal.valid_signals() if is_main else ():
            handler = signal.getsignal(number)
            module = getattr(getattr(handler, "func", handler), "__module__", None) or ""
            if callable(handler) and not module.startswith(("_signal", "asyncio.", "uvloop.")):
                handlers[number] = handler
                signal.signal(number, lambda number, _: arrived.append((number, sys._getframe(1))))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while arrived:
            number, frame = arrived.pop(0)
            handlers[number](number, frame)


@contextlib.contextmanager
def _without_the_collector() -> Iterator[None]:
    enabled, patches = gc.isenabled(), Patches()
    gc.disable()
    patches.set(gc, "collect", lambda generation=2: 0)  # CuPy calls it when memory runs out
    try:
        yield
    finally:
        patches.undo()
        if enabled:
            gc.enable()
