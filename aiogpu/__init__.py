"""Await the GPU: every asyncio task gets its own CUDA stream."""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

from aiogpu import lang, scipy, testing
from aiogpu._api import info as _info
from aiogpu._api.array import Array
from aiogpu._api.batch import batch
from aiogpu._api.budget import Budget
from aiogpu._api.graph.graph import graph
from aiogpu._api.info import backend, device_count, memory
from aiogpu._api.kernels import Kernel, kernel
from aiogpu._api.launch import Launch, launch, synchronize
from aiogpu._api.map import map
from aiogpu._api.run import install, run
from aiogpu._api.scopes import current_stream, device, priority
from aiogpu._api.stats import stats
from aiogpu._api.threads import to_thread
from aiogpu._api.trace.trace import Trace, trace
from aiogpu._api.transfers import copy, download, empty_pinned, upload
from aiogpu._errors import AiogpuError, DeviceError, KernelError
from aiogpu._integrations import pytorch as _pytorch
from aiogpu._integrations.ipython import load_ipython_extension

__version__ = "0.2.0"
__all__ = [
    "AiogpuError",
    "Array",
    "Budget",
    "DeviceError",
    "Kernel",
    "KernelError",
    "Launch",
    "Trace",
    "backend",
    "batch",
    "copy",
    "current_stream",
    "device",
    "device_count",
    "download",
    "empty_pinned",
    "graph",
    "install",
    "kernel",
    "lang",
    "launch",
    "load_ipython_extension",
    "map",
    "memory",
    "priority",
    "run",
    "scipy",
    "stats",
    "synchronize",
    "testing",
    "to_thread",
    "trace",
    "upload",
    "xp",
]

# With CUDA's default of 8 hardware queues, only 8 chains of kernels overlap. The driver reads
# this once, when the context is made.
_os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

_pytorch.install()
if "IPython" in _sys.modules and (_shell := _sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)

if _typing.TYPE_CHECKING:  # which sees no `__getattr__`, and so catches a misspelt name
    from aiogpu import halo as halo
    from aiogpu import mpi as mpi
    from aiogpu._api import xp
else:

    def __getattr__(name: str) -> object:
        # `xp` is `cupy` on a GPU, and NumPy behind device arrays on the CPU. Asking for it picks
        # the backend, which importing the package must not do.
        if name == "xp":
            return _info.namespace()
        if name in ("halo", "mpi"):  # and these start MPI
            return _importlib.import_module(f"aiogpu.{name}")
        raise AttributeError(f"module 'aiogpu' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), "xp"})
