"""The threads that share a kernel's groups.

Waking a thread and passing it the GIL takes as long as a small kernel. So a helper stays in machine
code between launches, and watches a board for the next. Meanwhile it yields its core to any thread.
"""

import ctypes
import functools
import sys
import threading
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char, c_char_p, c_int64, c_void_p
from importlib.resources import files
from queue import SimpleQueue
from time import perf_counter, thread_time
from types import SimpleNamespace

from aiogpu._cpu import machine_code
from aiogpu._runtime import helpers
from aiogpu._runtime.streams import poll

CORES = len(helpers.cores())
_PATIENCE = 512  # looks at the board
_LULL = 200e-6  # seconds, which is about as long as those take
# Seconds of work for each thread: in a run of launches, and for one that must wake its helpers.
_WORTH_A_SEAT, _WORTH_A_WAKE = 14e-6, 80e-6
_LONG = 10e-3  # seconds of work, during which other launches may well end

# No executor, since Ctrl-C in its `submit` can leave a lock taken.
_vacancies: SimpleQueue[tuple["Crew", int]] = SimpleQueue()
_idle: list["Crew"] = []
_running: set[int] = set()  # the addresses of jobs
_last_ended = 0.0


class Job(ctypes.Structure):
    """One launch. Its seats' arguments lie one after another, and so do their workspaces."""

    _fields_ = (
        ("kernel", c_void_p),
        ("arguments", c_char_p),
        ("arguments_size", c_int64),
        ("workspaces", ctypes.POINTER(c_char)),
        ("workspace_size", c_int64),
        ("share", c_int64),
        ("seats", c_int64),
        ("joined", c_int64),  # threads
        ("taken", c_char * (64 * CORES)),
    )


class _Board(ctypes.Structure):
    _fields_ = (
        ("number", c_int64),  # of the job, or 0 once it is too late to join
        ("inside", c_int64),  # helpers that may be working on it
        ("job", c_void_p),
    )


class Crew:
    """The helpers of one leader at a time, which is the thread that has the launch."""

    def __init__(self) -> None:
        _start_helpers()
        self._board = _Board()
        self._address = ctypes.addressof(self._board)
        self._number = 0
        self._seated = {0}
        self._lock = threading.RLock()
        self._memory: object = None  # that the helpers use, even if Ctrl-C ends the wait for them

    def run(self, job: Job, memory: object) -> float:
        """Gives the leader's `thread_time` when it began to work, having woken the others."""
        code, board, address = _code(), self._address, ctypes.addressof(job)
        self._number, self._memory = self._number + 1, (job, memory)
        inside = True
        try:
            code.post(board, self._number, address)
            with self._lock:
                absent = [seat for seat in range(job.seats) if seat not in self._seated]
                self._seated.update(absent)
            for seat in absent:
                _vacancies.put((self, seat))
            start = thread_time()
            inside = code.lead(board, _PATIENCE, address)
        finally:
            if inside:
                poll(lambda: code.close(board, 0))
        self._memory = None
        return start

    def help(self, seat: int) -> None:
        code, seen = _code(), 0
        while True:
            seen = code.serve(self._address, _PATIENCE, seat, seen)
            with self._lock:
                if self._board.number <= seen:  # or else its leader may count on this seat
                    return self._seated.remove(seat)


def seats_for(seconds: float, groups: int) -> int:
    """How many threads should share this much work."""
    if seconds < 2 * _WORTH_A_SEAT:
        return 1
    cores = CORES // helpers.processes // (1 if seconds > _LONG else len(_running) + 1)
    worth = _WORTH_A_SEAT if perf_counter() - _last_ended < _LULL else _WORTH_A_WAKE
    return int(min(cores, groups, seconds / worth)) or 1


def run(job: Job, memory: object) -> float:
    """Gives the time that it took, summed over the threads.

    A wait for the GIL must not count, or a brief kernel that is queued once would stay queued.
    """
    global _last_ended
    code, address, start = _code(), ctypes.addressof(job), thread_time()
    try:
        _running.add(address)
        if job.seats == 1:
            code.work(address, 0)
        else:
            try:
                crew = _idle.pop()
            except IndexError:
                crew = Crew()
            start = crew.run(job, memory)
            _idle.append(crew)  # not after an error, which may have left a seat without its helper
    finally:
        _running.discard(address)
    _last_ended = perf_counter()
    return (thread_time() - start) * job.joined  # type: ignore[no-any-return]


@functools.cache
def _start_helpers() -> None:
    def fill_vacancies() -> None:
        while True:
            Crew.help(*_vacancies.get())

    for _ in range(CORES):
        threading.Thread(target=fill_vacancies, name="aiogpu-kernel", daemon=True).start()


@functools.cache
def _code() -> SimpleNamespace:
    """Keep it for as long as you call its functions."""
    source = files(__package__).joinpath("crew.ll").read_text()
    if sys.platform == "win32":
        source = source.replace("sched_yield", "SwitchToThread")
    library = machine_code.load(source, "work", "post", "lead", "close", "serve")
    return SimpleNamespace(
        library=library,
        work=CFUNCTYPE(None, c_void_p, c_int64)(library["work"]),
        post=PYFUNCTYPE(None, c_void_p, c_int64, c_void_p)(library["post"]),  # it keeps the GIL
        lead=CFUNCTYPE(c_int64, c_void_p, c_int64, c_void_p)(library["lead"]),
        close=CFUNCTYPE(c_int64, c_void_p, c_int64)(library["close"]),
        serve=CFUNCTYPE(c_int64, c_void_p, *[c_int64] * 3)(library["serve"]),
    )
