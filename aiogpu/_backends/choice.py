"""Picks the backend."""

import ctypes
import importlib.util
import os
import warnings

from aiogpu._backends.protocol import Backend
from aiogpu._errors import AiogpuError

why_not_cuda = "AIOGPU_BACKEND is 'cpu'"


def choose() -> Backend:
    """CUDA where it works and the CPU elsewhere, unless `AIOGPU_BACKEND` names one."""
    global why_not_cuda
    wanted = os.environ.get("AIOGPU_BACKEND", "").strip().lower()
    if wanted not in ("", "cuda", "cpu"):
        raise AiogpuError(f"AIOGPU_BACKEND is {wanted!r}; set it to 'cuda' or 'cpu', or unset it")
    if wanted != "cpu":
        version = driver_version()
        try:
            return _cuda(version)
        except AiogpuError as cause:
            if wanted:
                raise AiogpuError(f"AIOGPU_BACKEND is 'cuda', but {cause}") from cause
            why_not_cuda = str(cause)
            if version:
                warnings.warn(f"aiogpu is using the CPU: {cause}", RuntimeWarning, stacklevel=2)
    return start("cpu")


def start(name: str) -> Backend:
    if name == "cuda":
        return _cuda(driver_version())

    from aiogpu._backends.cpu.backend import CpuBackend

    return CpuBackend()


def driver_version() -> int | None:
    """The newest major version of CUDA that the NVIDIA driver runs, if there is a driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _cuda(version: int | None) -> Backend:
    if not version:
        raise AiogpuError("this machine has no NVIDIA driver")
    if importlib.util.find_spec("cupy") is None:
        wheel = "cupy-cuda13x" if version >= 13 else "cupy-cuda12x"
        raise AiogpuError(f"CuPy is not installed. Run: pip install '{wheel}[ctk]>=14.2'")
    try:
        from aiogpu._backends.cuda.backend import CudaBackend
    except ImportError as error:
        raise AiogpuError(f"CuPy does not import: {error}") from error
    return CudaBackend()
