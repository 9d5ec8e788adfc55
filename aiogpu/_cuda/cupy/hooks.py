"""Every change that aiogpu makes to CuPy, with its reason."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cupy
from cupy._core import _fusion_kernel, _reduction, _routines_math
from cupy.random import _bit_generator

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy import fft, foreign, generators, handles, operations
from aiogpu._cuda.cupy.arrays import add_uses, data_of
from aiogpu._cuda.cupy.operations import operation
from aiogpu._cuda.cupy.scopes import Scopes, on_device
from aiogpu._cuda.graphs.recording import between_captures
from aiogpu._cuda.memory.allocator import wrap_allocator
from aiogpu._patches import Function, Patches
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.current import current
from aiogpu._runtime.layouts import region_of
from aiogpu._runtime.observers import observers


class Hook(NamedTuple):
    owner: Any
    name: str
    wrapper: Callable[[Function], Function]


def _out(position: int | None) -> Callable[[Function], Function]:
    return operation(lambda args, kw: (kw.get("out"), *(args[position:] if position else ())[:1]))


def _waiting_first(get: Function) -> Function:
    """A copy to pageable memory waits inside the driver, where it holds up other threads."""

    def get_(
        array: Any, stream: Any = None, order: Any = "C", out: Any = None, blocking: Any = True
    ) -> Any:
        state = current.state or current.find()
        uses: list[Use] = []
        add_uses(uses, (array,), False)
        if hasattr(out, "ctypes") and out.size and not blocking:
            uses.append((state.runtime.host, region_of(out), True))
        with on_device(data_of(array).device_id):
            ours: Any = state.begin(uses)
            state.end()
            if blocking and ours is not None and not ours.captured and ours.busy():
                observers.about_to_block()
                if not current.runs_a_loop():
                    ours.handle.synchronize()
            state.begin(uses)
            try:
                return get(array, stream, order, out, blocking)
            finally:
                state.end()

    return get_


def hooks(context: Context, scopes: Scopes) -> Iterator[Hook]:
    # A `with` block held across an await must not leak into other tasks.
    stream = cupy.cuda.stream._BaseStream
    yield Hook(stream, "__enter__", scopes.enter)
    yield Hook(stream, "__exit__", scopes.exit)
    yield Hook(stream, "use", scopes.use)
    if context.backend.device_count > 1:
        yield Hook(cupy.cuda.Device, "__enter__", scopes.enter_device)
        yield Hook(cupy.cuda.Device, "__exit__", scopes.exit_device)
        yield Hook(cupy.cuda.Device, "use", scopes.use_device)

    # Kernels.
    for kind in (cupy.ufunc, cupy.ElementwiseKernel, cupy.ReductionKernel):
        yield Hook(kind, "__call__", operations.elementwise)
    yield Hook(_reduction._SimpleReductionKernel, "__call__", _out(4))
    raw = operation(lambda args, kw: kw.get("args") or args[3])
    yield Hook(cupy.cuda.Function, "__call__", raw)
    yield Hook(_fusion_kernel.FusedKernel, "execute", operation(lambda args, kw: args[1]))

    # Compiled code that passes an array's address to CUDA or a library by itself.
    yield Hook(cupy.ndarray, "__setitem__", operations.assignment)
    yield Hook(cupy.ndarray, "get", _waiting_first)
    for name in ("fill", "set", "sort", "partition"):
        yield Hook(cupy.ndarray, name, operation(lambda args, kw: args[:1]))
    for names, position in (
        ("__matmul__ argsort argpartition copy", None),
        ("dot max min argmax argmin", 2),
        ("sum prod mean cumsum cumprod", 3),
    ):
        for name in names.split():
            yield Hook(cupy.ndarray, name, _out(position))
    for name, position in (
        ("dot", 2),
        ("matmul", 2),
        ("tensordot_core", 2),
        ("concatenate_method", 2),
        ("asfortranarray", None),
        ("array", None),
    ):
        yield Hook(cupy._core, name, _out(position))
    yield Hook(type(cupy.matmul), "__call__", _out(3))
    yield Hook(_routines_math, "scan_core", _out(4))
    yield Hook(cupy.ndarray, "__dlpack__", operations.exposing(False))

    for owner, names in (
        (cupy.cuda.MemoryPointer, "copy_from_async copy_from_device_async memset_async"),
        (cupy.cuda.Event, "record"),
        (cupy.cuda.Graph, "launch"),
        (cupy.cuda, "get_current_stream"),
        (cupy.cuda.stream, "get_current_stream"),
    ):
        for name in names.split():
            yield Hook(owner, name, operations.on_the_stream)

    # `stream=` moves the task for one call.
    for owner, name, position in (
        (cupy.ndarray, "get", 1),
        (cupy.ndarray, "set", 2),
        (cupy.cuda.Graph, "launch", 1),
        (cupy.cuda.Function, "__call__", 5),
        (cupy.ElementwiseKernel, "__call__", None),
        (cupy.ReductionKernel, "__call__", None),
    ):
        yield Hook(owner, name, scopes.taking_a_stream(position))

    # Another library's array must not block the loop on its way in.
    for name in ("array", "asarray"):
        yield Hook(cupy, name, foreign.waiting_on_the_device)

    # An allocator that the user sets later must be wrapped too.
    def wrapping(install: Function) -> Function:
        default = cupy.cuda.memory._malloc
        return lambda allocator=None: install(wrap_allocator(context, allocator or default))

    def wrapping_locally(install: Function) -> Function:
        return lambda allocator: install(allocator and wrap_allocator(context, allocator))

    yield Hook(cupy.cuda, "set_allocator", wrapping)
    yield Hook(cupy.cuda.memory, "set_allocator", wrapping)
    yield Hook(cupy.cuda.memory, "_set_thread_local_allocator", wrapping_locally)

    # `del x; pool.free_all_blocks()` should release x.
    def collecting(free: Function) -> Function:
        def free_all_blocks(*args: Any, **kwargs: Any) -> None:
            context.reclaimer.collect()
            free(*args, **kwargs)

        return free_all_blocks

    yield Hook(cupy.cuda.MemoryPool, "free_all_blocks", collecting)

    # Transforms that overlap need a work area each. Without cuFFT there are none.
    with contextlib.suppress(ImportError):
        cufft = cupy.cuda.cufft
        for plan in (cufft.Plan1d, cufft.PlanNd, cufft.XtPlanNd):
            yield Hook(plan, "fft", fft.with_own_work_area)
            yield Hook(plan, "fft", _out(2))
            yield Hook(plan, "__init__", between_captures)

    yield Hook(cupy.cuda.Device, "_get_handle", handles.for_each_stream)

    # One task's capture must not make another's calls fail.
    yield Hook(cupy.cuda.Device, "synchronize", between_captures)
    yield Hook(cupy.cuda.runtime, "deviceSynchronize", between_captures)

    # Draws that overlap would repeat each other's numbers.
    yield Hook(_bit_generator._cuRANDGenerator, "__init__", generators.drawing)
    yield Hook(_bit_generator._cuRANDGenerator, "random_raw", generators.drawing)
    for name, value in list(vars(cupy.random.Generator).items()):
        if callable(value) and not name.startswith("_"):
            yield Hook(cupy.random.Generator, name, generators.drawing)


def install(context: Context, scopes: Scopes, patches: Patches) -> None:
    for hook in hooks(context, scopes):
        patches.wrap(*hook)
    # Python code that takes an array's address may do anything with it.
    for name in ("data", "__cuda_array_interface__"):
        getter = operations.exposing(True)(vars(cupy.ndarray.__base__)[name].__get__)
        patches.set(cupy.ndarray, name, property(getter))
    # A RandomState holds `_lock` around each draw. A property also reaches those made earlier.
    lock = property(generators.state_of, lambda state, lock: vars(state).update(_lock=lock))
    patches.set(cupy.random.RandomState, "_lock", lock)
