"""Counts the GPUs without initialising CUDA, which no forked child could use afterwards."""

import ctypes
import functools
import os
import subprocess
import sys

DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_COUNT = f"""
import ctypes
driver, count = ctypes.CDLL({DRIVER!r}), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def count() -> int:
    """0 if only initialising CUDA would tell how many there are, or why there is none."""
    return count_if_initialised() or count_in_a_child(os.environ.get("CUDA_VISIBLE_DEVICES"))


def count_if_initialised() -> int:
    found = ctypes.c_int()
    return 0 if driver().cuDeviceGetCount(ctypes.byref(found)) else found.value


@functools.cache
def count_in_a_child(visible: str | None) -> int:
    """`visible` only keys the cache: a forked worker may choose its own devices."""
    if not hasattr(os, "fork") or hasattr(sys, "frozen"):  # a frozen program would run itself
        return 0
    try:
        return int(subprocess.run([sys.executable, "-ISc", _COUNT], capture_output=True).stdout)
    except (OSError, ValueError):  # a program that embeds Python
        return 0


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL(DRIVER)
