"""Keeps the threads that use our streams out of the way of another thread's graph capture.

While any thread captures in global mode, as PyTorch does by default, even asking whether an event
is done fails on every other thread, and spoils that capture. Threads in relaxed mode are exempt.
"""

import ctypes
import os
import threading

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class _CaptureMode(threading.local):
    relaxed = False

    def relax(self) -> None:
        """Callers test `relaxed` first, which is quicker than a call."""
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
        self.relaxed = True


capture_mode = _CaptureMode()
