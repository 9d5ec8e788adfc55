"""The process's one backend: which it is, and starting it on first use."""

import ctypes
import importlib.util
import os
import sys
import sysconfig
import threading
import warnings

from aiogpu._cuda import devices
from aiogpu._errors import CUPY_RANGE, AiogpuError, UnsupportedCuPy
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.current import current
from aiogpu._runtime.placement import this_thread
from aiogpu._runtime.runtime import Runtime
from aiogpu._runtime.threads import forget_thread_state

why_not_cuda = "AIOGPU_BACKEND is 'cpu'"


def choose() -> Backend:
    """CUDA where it works and the CPU elsewhere, unless `AIOGPU_BACKEND` names one."""
    global why_not_cuda
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise AiogpuError("aiogpu relies on the GIL: use a Python that is not free-threaded")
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

    from aiogpu._cpu.backend import CpuBackend

    return CpuBackend()


def driver_version() -> int | None:
    """The newest major version of CUDA that the NVIDIA driver runs, if there is a driver."""
    try:
        driver = ctypes.CDLL(devices.DRIVER)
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
        raise AiogpuError(f"CuPy is not installed. Run: pip install '{wheel}[ctk]{CUPY_RANGE}'")
    counting = threading.Thread(target=devices.count)  # it takes about as long as the import
    counting.start()
    try:
        from aiogpu._cuda.backend import CudaBackend
    except (ImportError, AttributeError, KeyError) as error:
        if cupy := sys.modules.get("cupy"):  # it imports, so a name that we need has gone
            raise UnsupportedCuPy(cupy.__version__, error) from error
        raise AiogpuError(f"CuPy does not import: {error}") from error
    finally:
        counting.join()
    return CudaBackend()


_runtime: Runtime | None = None
_starting = threading.RLock()
_is_starting = False
_forked = False


def runtime() -> Runtime:
    global _runtime, _is_starting
    if _forked:
        raise AiogpuError(
            "aiogpu cannot be used in a process that was forked after array work. Fork before "
            "that, or start workers with multiprocessing.get_context('spawn')"
        )
    if _runtime is None:
        with _starting:
            if _is_starting:  # on this very thread, which cannot wait for itself
                raise AiogpuError(
                    "a signal handler or a finalizer used aiogpu while it was starting: "
                    "call aiogpu.backend() before you set that up"
                )
            try:
                _is_starting = True
                _runtime = _runtime or Runtime(choose())
            finally:
                _is_starting = False
    return _runtime


def started() -> Runtime | None:
    return _runtime


def replace(new: Runtime | None) -> None:
    """Stop the backend, for tests and benchmarks. Its arrays and loops must not be used again."""
    global _runtime
    this_thread.leave()
    old, _runtime = _runtime, new
    if old is not None:
        old.backend.close()


def _after_fork() -> None:
    # Neither a CUDA context nor the CPU backend's threads survive a fork. Both come with a stream.
    global _forked
    _forked = _runtime is not None and bool(_runtime.backend.streams)
    current.state = this_thread.entered = None
    forget_thread_state()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
