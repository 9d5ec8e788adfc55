"""Lets transforms that share a plan overlap."""

import ctypes
import functools
import threading
from typing import Any

import cupy
from cuda import pathfinder

from aiogpu._errors import KernelError
from aiogpu._patches import Function
from aiogpu._runtime.current import current

_plan_lock = threading.RLock()


def with_own_work_area(fft: Function) -> Function:
    """A plan has one work area, so transforms that overlap would overwrite each other's."""

    def transform(plan: Any, *args: Any, **kwargs: Any) -> Any:
        stream: Any = (current.state or current.find()).prepare().stream
        if stream.captured:
            stream.hold(plan)  # the cache may drop it
        own = plan.work_area
        if plan.gpus or not own or not own.mem.size:
            with _plan_lock:
                return fft(plan, *args, **kwargs)
        area = cupy.cuda.alloc(own.mem.size)
        with _plan_lock:
            _set_work_area(plan, area)
            try:
                return fft(plan, *args, **kwargs)
            finally:
                _set_work_area(plan, own)

    return transform


def _set_work_area(plan: Any, area: Any) -> None:
    if status := _cufft().cufftSetWorkArea(plan.handle, ctypes.c_void_p(area.ptr)):
        raise KernelError(f"cufftSetWorkArea failed with status {status}")


@functools.cache
def _cufft() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)
