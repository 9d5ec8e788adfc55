"""Every change that aiogpu makes to CuPy outside debug mode, with its reason."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
from cupy.cuda import get_current_stream
from cupy.random import _bit_generator

from aiogpu._cuda.cupy import foreign, guards, shared_state
from aiogpu._cuda.cupy.scopes import Visits
from aiogpu._cuda.graphs.recording import between_captures
from aiogpu._patches import Function, Patches
from aiogpu._runtime.backend import current

if TYPE_CHECKING:
    from aiogpu._cuda.backend import CudaBackend


class Hook(NamedTuple):
    owner: Any
    name: str
    wrapper: Callable[[Function], Function]


def hooks(backend: CudaBackend, visits: Visits) -> Iterator[Hook]:
    # A `with` block held across an await must not leak into other tasks.
    stream = cupy.cuda.stream._BaseStream
    yield Hook(stream, "__enter__", visits.enter)
    yield Hook(stream, "__exit__", visits.exit)
    yield Hook(stream, "use", visits.use)
    if backend.device_count > 1:
        yield Hook(cupy.cuda.Device, "__enter__", visits.enter_device)
        yield Hook(cupy.cuda.Device, "__exit__", visits.exit_device)
        yield Hook(cupy.cuda.Device, "use", visits.use_device)

    # A task gets its stream when it makes an array, or at any of these. Most of them also take
    # an array's address without a lookup that would trip its guard.
    yield Hook(cupy.cuda.Function, "__call__", guards.check_raw_arguments)
    yield Hook(cupy.ufunc, "__call__", guards.check_keywords)
    for owner, names in (
        (cupy.ElementwiseKernel, "__call__"),
        (cupy.ReductionKernel, "__call__"),
        (cupy.ndarray, "fill get set sort __dlpack__"),
        (cupy.cuda.MemoryPointer, "copy_from_async copy_from_device_async memset_async"),
        (cupy.cuda.Event, "record"),
        (cupy.cuda.Graph, "launch"),
        (cupy.cuda, "get_current_stream"),
        (cupy.cuda.stream, "get_current_stream"),
    ):
        for name in names.split():
            yield Hook(owner, name, guards.check_arguments)

    # A copy to pageable memory waits inside the driver, where it holds up other threads' calls.
    def waiting_first(get: Function) -> Function:
        def get_(array: Any, stream: Any = None, *args: Any, **kwargs: Any) -> Any:
            if not current.runs_a_loop() and kwargs.get("blocking", True):
                (stream or get_current_stream()).synchronize()
            return get(array, stream, *args, **kwargs)

        return get_

    yield Hook(cupy.ndarray, "get", waiting_first)

    # Another library's array must not block the loop on its way in.
    for name in ("array", "asarray"):
        yield Hook(cupy, name, foreign.waiting_on_the_device)

    # An allocator that the user sets later must defer its frees too.
    def deferring(install: Function) -> Function:
        return lambda allocator=None: install(
            backend.deferred(allocator or cupy.cuda.memory._malloc)
        )

    def deferring_locally(install: Function) -> Function:
        return lambda allocator: install(allocator and backend.deferred(allocator))

    yield Hook(cupy.cuda, "set_allocator", deferring)
    yield Hook(cupy.cuda.memory, "set_allocator", deferring)
    yield Hook(cupy.cuda.memory, "_set_thread_local_allocator", deferring_locally)

    # `del x; pool.free_all_blocks()` should release x.
    def collecting(free: Function) -> Function:
        def free_all_blocks(*args: Any, **kwargs: Any) -> None:
            backend.reclaimer.collect()
            free(*args, **kwargs)

        return free_all_blocks

    yield Hook(cupy.cuda.MemoryPool, "free_all_blocks", collecting)

    # Transforms that overlap need a work area each. Without cuFFT there are none.
    with contextlib.suppress(ImportError):
        cufft = cupy.cuda.cufft
        for plan in (cufft.Plan1d, cufft.PlanNd, cufft.XtPlanNd):
            yield Hook(plan, "fft", shared_state.with_own_work_area)
            yield Hook(plan, "__init__", between_captures)

    # One task's capture must not make another's calls fail.
    yield Hook(cupy.cuda.Device, "synchronize", between_captures)
    yield Hook(cupy.cuda.runtime, "deviceSynchronize", between_captures)

    # Draws that overlap would repeat each other's numbers.
    yield Hook(_bit_generator._cuRANDGenerator, "__init__", shared_state.in_turn)
    yield Hook(_bit_generator._cuRANDGenerator, "random_raw", shared_state.in_turn)
    for name, value in list(vars(cupy.random.Generator).items()):
        if callable(value) and not name.startswith("_"):
            yield Hook(cupy.random.Generator, name, shared_state.in_turn)


def install(backend: CudaBackend, visits: Visits, patches: Patches) -> None:
    for hook in hooks(backend, visits):
        patches.wrap(*hook)
    # Guards need a list of the arrays that each step makes.
    patches.set(cupy.ndarray, "__new__", guards.watch_births(cupy.ndarray.__new__))
    # A RandomState holds `_lock` around each draw. A property also reaches those made earlier.
    turn = property(shared_state.turn_of, lambda state, lock: vars(state).update(_lock=lock))
    patches.set(cupy.random.RandomState, "_lock", turn)
