"""The process's one backend, started on first use."""

import os
import threading

from aiogpu._backends.choice import choose
from aiogpu._backends.protocol import Backend, Place, Stream, here
from aiogpu._core.dependencies import Dependencies
from aiogpu._errors import AiogpuError


class Runtime:
    """A backend, and the streams that closed loops have left for later ones."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.dependencies = Dependencies()
        self._unowned: list[Stream] = []
        self._lock = threading.RLock()

    def lease(self, place: Place) -> Stream:
        """An idle stream that no loop owns."""
        with self._lock:
            for stream in self._unowned:
                if stream.place == place and not stream.busy():
                    self._unowned.remove(stream)
                    return stream
        return self.backend.new_stream(place)

    def restock(self, streams: list[Stream]) -> None:
        with self._lock:
            self._unowned += streams


_runtime: Runtime | None = None
_starting = threading.Lock()
_forked = False


def runtime() -> Runtime:
    global _runtime
    if _forked:
        raise AiogpuError(
            "aiogpu cannot be used in a process that was forked after it started. "
            "Start workers with multiprocessing.get_context('spawn')"
        )
    if _runtime is None:
        with _starting:
            _runtime = _runtime or Runtime(choose())
    return _runtime


def started() -> Runtime | None:
    return _runtime


def replace(new: Runtime | None) -> None:
    """Stop the backend, for tests and benchmarks. Its arrays and loops must not be used again."""
    global _runtime
    old, _runtime = _runtime, new
    if old is not None:
        old.backend.close()


def _after_fork() -> None:
    # Neither a CUDA context nor the CPU backend's threads survive a fork.
    global _forked
    _forked = _runtime is not None
    here.lane = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
