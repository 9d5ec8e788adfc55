"""The threads that run the CPU backend's streams."""

import threading
from collections import deque
from collections.abc import Callable

from aiogpu._runtime.threads import stop_tracking


class Workers:
    """Gives every runnable stream a thread, so that none can starve another.

    One thread at a time is woken, and it wakes the next if more is waiting. A burst of short
    jobs is then done by a few threads, not by one each that fight for the GIL.
    """

    def __init__(self) -> None:
        self.ready: deque[Callable[[], None]] = deque()
        self._asleep: list[threading.Lock] = []
        self._waking = False
        self._closed = False
        self._lock = threading.RLock()

    def wake(self) -> None:
        """Call this after adding to `ready`."""
        if self.ready:
            with self._lock:
                if self.ready and not self._waking:
                    self._wake_one()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._asleep:
                self._asleep.pop().release()

    def _wake_one(self) -> None:
        if self._asleep:
            self._asleep.pop().release()
        else:
            threading.Thread(target=self._serve, name="aiogpu-cpu", daemon=True).start()
        self._waking = True  # last, or Ctrl-C could leave it set with nobody on the way

    def _serve(self) -> None:
        stop_tracking()
        alarm = threading.Lock()
        alarm.acquire()
        woken = True
        while not self._closed:
            with self._lock:
                if woken:
                    self._waking = False
                work = self.ready.popleft() if self.ready else None
                if self.ready and not self._waking:
                    self._wake_one()
                if work is None:
                    self._asleep.append(alarm)
            woken = work is None
            if work is not None:
                work()
            else:
                alarm.acquire()
