"""Keeps the threads that use our streams out of the way of another thread's graph capture.

While any thread captures in global mode, as PyTorch does by default, even asking whether an event
is done fails on every other thread, and spoils that capture. Threads in relaxed mode are exempt.
"""

import ctypes
import threading

from aiogpu._cuda.devices import driver

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class _CaptureMode(threading.local):
    relaxed = False

    def relax(self) -> None:
        """Callers test `relaxed` first, which is quicker than a call."""
        driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
        self.relaxed = True


capture_mode = _CaptureMode()
