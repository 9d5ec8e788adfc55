"""A software GPU under the real CuPy, which sees every race. README.md says how far to trust it."""

import ctypes
import functools


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def active():
    """Whether this process's CUDA driver is softgpu."""
    try:
        return hasattr(_library(), "softgpu_races")
    except OSError:
        return False


def races():
    """How many races the device has seen in this process."""
    return _library().softgpu_races()


def plans():
    """How many cuFFT plans have been made."""
    return _library().softgpu_plans()


def replays():
    """How many graphs have been launched."""
    return _library().softgpu_replays()
