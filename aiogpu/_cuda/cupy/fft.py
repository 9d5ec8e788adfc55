"""Lets all tasks and threads share their FFT plans, since planning waits for every stream.

CuPy keeps a plan for each stream in a cache for each thread, because a plan has one work area.
Here each transform brings its own.
"""

import ctypes
import functools
import threading
from typing import Any
from weakref import WeakValueDictionary, finalize

import cupy
from cuda import pathfinder
from cupy.cuda.runtime import getDevice

from aiogpu._cuda.context import Context
from aiogpu._cuda.cupy.arrays import add_uses
from aiogpu._cuda.cupy.operations import reading, run
from aiogpu._cuda.cupy.states import running_stream
from aiogpu._errors import KernelError
from aiogpu._patches import Function, Patches
from aiogpu._runtime.blocks import Use

_plan_lock = threading.RLock()  # from setting a plan's stream and work area until it has run


class Plans:
    def __init__(self, context: Context, patches: Patches) -> None:
        self._context = context
        self._patches = patches
        self._caches: dict[int, Any] = {}
        finalize(self, self._caches.clear)  # a cache cannot be collected as part of a cycle
        self._cache_lock = threading.RLock()
        self._sizes: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
        self._legacy_kinds: set[type] = set()

    def one_cache(self, get_plan_cache: Function) -> Function:
        def get_plan_cache_() -> Any:
            device = getDevice()
            if device not in self._caches:
                self._caches.setdefault(device, get_plan_cache())
            return self._caches[device]

        return get_plan_cache_

    def on_any_stream(self, method: Function) -> Function:
        """For a method of the cache that takes a key."""

        def call(cache: Any, key: Any, *plan: Any) -> Any:
            if isinstance(key, tuple):
                key = tuple(cupy.cuda.Stream.null if self._is_ours(part) else part for part in key)
            with self._cache_lock:
                return method(cache, key, *plan)

        return call

    def through_nvmath(self, transform: Function) -> Function:
        """Its plans take their work area for each call, but hold the operand while they run."""
        ordered = reading(transform)

        def _try_use_nvmath(operand: Any, *args: Any, **kwargs: Any) -> Any:
            if (stream := running_stream()) is not None and stream.captured:
                return None  # as it would, but a thread that plans may hold the lock until we end
            with self._cache_lock:  # only arrays of one size can share a plan
                lock = self._sizes.setdefault(getattr(operand, "size", 0), threading.RLock())
            with lock:
                return ordered(operand, *args, **kwargs)

        return _try_use_nvmath

    def with_legacy_callbacks(self, create_plan: Function) -> Function:
        """Each such plan is of a class that CuPy compiles, with a cuFFT of its own."""

        def create_plan_(*args: Any, **kwargs: Any) -> Any:
            plan = create_plan(*args, **kwargs)
            if type(plan) not in self._legacy_kinds:
                self._legacy_kinds.add(type(plan))
                self._patches.wrap(type(plan), "fft", _taking_turns)
            return plan

        return create_plan_

    def _is_ours(self, part: Any) -> bool:
        return isinstance(part, cupy.cuda.Stream) and part.ptr in self._context.by_ptr


def after_its_scale(execute: Function) -> Function:
    """An nvmath plan may scale by a number on the device, which the planning stream wrote."""

    def execute_(plan: Any, *args: Any, **kwargs: Any) -> Any:
        uses: list[Use] = []
        add_uses(uses, (plan._cupy_normalization_scalar,), False)
        return run(uses, execute, (plan, *args), kwargs)

    return execute_


def once_unused(free: Function) -> Function:
    """The cache frees an nvmath plan that it drops, which another thread may be running."""

    def _cupy_fft_cache_cleanup(plan: Any) -> None:
        kind: Any = type(plan)
        plan.__class__ = _freeing_itself(kind)

    return _cupy_fft_cache_cleanup


@functools.cache
def _freeing_itself(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"__del__": kind.free, "__slots__": ()})


def with_own_work_area(original: Function) -> Function:
    taking_turns = _taking_turns(original)

    def transform(plan: Any, a: Any, out: Any, direction: int) -> Any:
        own = plan.work_area
        area = cupy.cuda.alloc(own.mem.size) if own and own.mem.size else None
        with _plan_lock:
            if area is None:
                return original(plan, a, out, direction)
            _set_work_area(plan, area)
            try:
                return original(plan, a, out, direction)
            finally:
                _set_work_area(plan, own)

    def fft(plan: Any, a: Any, out: Any, direction: int) -> Any:
        if plan.gpus:
            return taking_turns(plan, a, out, direction)
        return run(_uses(plan, a, out), transform, (plan, a, out, direction), {})

    return fft


def _taking_turns(original: Function) -> Function:
    """For a plan whose work area we cannot change."""

    def fft(plan: Any, a: Any, out: Any, direction: int) -> Any:
        uses = _uses(plan, a, out)
        add_uses(uses, (plan.work_area,), True)
        return run(uses, original, (plan, a, out, direction), {})

    return fft


def _uses(plan: Any, a: Any, out: Any) -> list[Use]:
    if (stream := running_stream()) is not None and stream.captured:
        stream.hold(plan)  # the cache may drop it
    uses: list[Use] = []
    add_uses(uses, (a,), False)
    # A transform to real numbers spoils its input.
    add_uses(uses, (out,) if out.dtype.kind == "c" else (a, out), True)
    if callbacks := cupy.fft.config.get_current_callback_manager():
        add_uses(uses, (callbacks.cb_load_data, callbacks.cb_store_data), True)
    return uses


def _set_work_area(plan: Any, area: Any) -> None:
    if status := _cufft().cufftSetWorkArea(plan.handle, ctypes.c_void_p(area.ptr)):
        raise KernelError(f"cufftSetWorkArea failed with status {status}")


@functools.cache
def _cufft() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)
