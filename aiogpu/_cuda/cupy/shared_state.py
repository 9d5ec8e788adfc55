"""Repairs for device state that CuPy shares between streams: FFT plans and random generators."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import cupy
from cuda import pathfinder
from cupy.cuda.runtime import getDevice, setDevice

from aiogpu._errors import KernelError, Uncapturable
from aiogpu._patches import Function
from aiogpu._runtime.backend import Event, current

_plan_lock = threading.RLock()


def with_own_work_area(fft: Function) -> Function:
    """A plan has one work area, so transforms that overlap would overwrite each other's."""

    def transform(plan: Any, *args: Any, **kwargs: Any) -> Any:
        setDevice(getDevice())  # cuFFT fails on a thread that has made no CUDA call of its own
        if current.state is not None and (stream := current.state.begin_work()).captured:
            stream.hold(plan)  # the cache may drop it
        own = plan.work_area
        if current.state is None or plan.gpus or not own or not own.mem.size:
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


class Turn:
    """A lock that also puts its holders' device work in order: a generator's draws."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._last: Event | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Turn, ()  # a copy of a generator starts a line of its own

    def __enter__(self) -> None:
        if current.state is not None and current.state.claim().captured:
            raise Uncapturable("random numbers")
        self._lock.acquire()
        if current.state is not None:
            current.state.acquire((self._last,) if self._last else ())
            current.state.begin_work()

    def __exit__(self, *exc_info: object) -> None:
        # Outside tasks a draw is on the default stream, which is in order with all of them.
        if current.state is not None:
            self._last = current.state.stream.record()
        self._lock.release()


def turn_of(generator: Any) -> Turn:
    attributes = vars(generator)
    turn: Turn = attributes.get("_aiogpu") or attributes.setdefault("_aiogpu", Turn())
    return turn


def in_turn(method: Function) -> Function:
    """For a method of a `Generator` or of its bit generator, whose state it advances."""

    def draw(generator: Any, *args: Any, **kwargs: Any) -> Any:
        with turn_of(getattr(generator, "bit_generator", generator)):
            return method(generator, *args, **kwargs)

    return draw
