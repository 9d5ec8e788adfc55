"""Runs the CUDA backend's own code against a stand-in for CuPy."""

import functools
import importlib
import sys
from types import ModuleType
from unittest import mock

from tests.simulated import arrays, programs, runtime

NAMES = {
    "cupy": """ElementwiseKernel RawKernel ReductionKernel add arange array asarray copyto empty
        empty_like full get_default_memory_pool multiply ndarray ones ufunc zeros""",
    "cupy.cuda": """Device Event Function Graph MemoryPointer MemoryPool Stream alloc
        alloc_pinned_memory get_allocator get_current_stream set_allocator""",
    "cupy.cuda.cufft": "Plan1d PlanNd XtPlanNd",
    "cupy.cuda.driver": "launchKernel",
    "cupy.cuda.memory": """BaseMemory MemoryPointer _malloc _set_thread_local_allocator
        set_allocator""",
    "cupy.cuda.nvtx": "RangePop RangePush",
    "cupy.cuda.pinned_memory": "is_memory_pinned",
    "cupy.cuda.runtime": """CUDARuntimeError deviceSynchronize eventCreateWithFlags eventDefault
        eventDestroy eventDisableTiming eventElapsedTime eventQuery eventRecord getDevice
        getDeviceCount hostRegister hostUnregister memcpyAsync memcpyDefault setDevice
        streamIsCapturing streamQuery streamSynchronize streamWaitEvent""",
    "cupy.cuda.stream": "_BaseStream get_current_stream",
    "cupy.fft": "fft",
    "cupy.random": "Generator RandomState default_rng",
    "cupy.random._bit_generator": "_cuRANDGenerator",
    "cupyx": "empty_pinned",
}
"""All of CuPy that the stand-in has. A test compares it with the real wheel."""

_PACKAGE = "aiogpu._cuda"


def stand_in(name):
    return next(
        vars(module)[name] for module in (arrays, programs, runtime) if name in vars(module)
    )


@functools.cache
def modules():
    """A private copy of the CUDA backend's modules, by their last names."""
    fakes = {name: ModuleType(name) for name in (*NAMES, "cuda", "cuda.pathfinder")}
    for path, module in fakes.items():
        vars(module).update({name: stand_in(name) for name in NAMES.get(path, "").split()})
        parent, _, last = path.rpartition(".")
        if parent:
            setattr(fakes[parent], last, module)
    backends = importlib.import_module("aiogpu")
    ours = lambda: [name for name in sys.modules if name.startswith(_PACKAGE)]  # noqa: E731
    saved = {name: sys.modules.pop(name, None) for name in (*ours(), *fakes)}
    sys.modules.update(fakes)
    try:
        with mock.patch.dict(vars(backends)):
            importlib.import_module(f"{_PACKAGE}.backend")
        copies = {name.rpartition(".")[2]: sys.modules[name] for name in sorted(ours())}
    finally:
        for name in (*ours(), *fakes):
            del sys.modules[name]
        sys.modules.update({name: module for name, module in saved.items() if module})
    copies["shared_state"]._cufft = lambda: arrays.libcufft
    codegen = copies["kernels"].codegen
    codegen.source = programs.remembering(codegen.source)
    return copies


def backend(**options):
    """The CUDA backend on a new simulated machine, which is its `gpu`."""
    gpu = runtime.reset(**options)
    made = modules()["backend"].CudaBackend()
    made.gpu = gpu
    return made
