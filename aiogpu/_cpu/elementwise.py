"""Ufuncs and assignments, which are most of array code, and need no trial to be queued."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._cpu import jobs, pool
from aiogpu._cpu.adapters import adapted, saturated
from aiogpu._cpu.arrays import check_dtype, ndarray, own, promise, release, uses_of
from aiogpu._cpu.jobs import BRIEF, NOT_NOW, is_idle, is_quiet
from aiogpu._cpu.memory import Block, running
from aiogpu._cpu.operations import Operation
from aiogpu._cpu.traits import Traits
from aiogpu._runtime import watchers
from aiogpu._runtime.current import current
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.hazards import lock
from aiogpu._runtime.state import State

SCALARS = frozenset(
    {int, float, bool, complex, *(np.dtype(char).type for char in "?bhilqBHILQefdFD")}
)
_POOLED = 1 << 15  # elements


class Ufunc(Operation):
    """Takes a short way for device arrays and scalars, with no option but `out`."""

    def __init__(self, ufunc: np.ufunc) -> None:
        super().__init__(adapted(ufunc), Traits(ufunc, "numpy"))
        self.inputs = ufunc.nin if ufunc.nout == 1 and ufunc.signature is None else -1
        self.brief = max(self.traits.brief, BRIEF)

    def start(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], launch: Outcome | None = None
    ) -> Any:
        out = kwargs.get("out")
        if type(out) is tuple and len(out) == 1:
            (out,) = out
        if len(args) == self.inputs and (not kwargs or (len(kwargs) == 1 and type(out) is ndarray)):
            result = self.apply(args, out)
            if result is not NOT_NOW:
                return result
        return super().start(args, kwargs, launch)

    def apply(self, args: tuple[Any, ...], out: ndarray | None = None) -> Any:
        """Return `NOT_NOW` for operands that need the general way."""
        state = current.state or current.find()
        if is_idle(state):
            with lock:
                operands: list[Any] = []
                size, last = 1, None
                for arg in args:
                    if type(arg) is ndarray:
                        block, view = arg._block, arg._view
                        used = block.writer or block.parts or block.failure or block.watcher
                        if (used or block.share) and not is_quiet(state, block, False):
                            break
                        if view is None:
                            view = arg._data
                        if last is None or view.shape != last.shape:
                            size *= view.size  # the most that broadcasting can make of them
                        operands.append(last := view)
                    elif type(arg) in SCALARS:
                        operands.append(arg)
                    else:
                        return NOT_NOW
                else:
                    if size < _POOLED and out is None:
                        return own(np.asarray(self.function(*operands), None, "C"), 0)
                    if size <= self.brief and out is None:
                        return own(_pooled(self.function, operands), 0)
                    if (
                        size <= self.brief
                        and is_quiet(state, out._block, True)  # type: ignore[union-attr]
                        and (target := out._data).size <= self.brief  # type: ignore[union-attr]
                    ):
                        self.function(*operands, out=target)
                        return out
        return self._in_turn(state, args, out)

    def _in_turn(self, state: State, args: tuple[Any, ...], out: ndarray | None) -> Any:
        arrays = [arg for arg in args if type(arg) not in SCALARS]
        operands = arrays if out is None else [*arrays, out]
        for array in operands:
            if type(array) is not ndarray or array._block.guessed or array._block.is_shared():
                return NOT_NOW
        if not arrays:
            return NOT_NOW
        ufunc, layouts = self.function, [array._layout for array in operands]
        uses = uses_of(arrays, False)
        if out is not None:
            uses += uses_of([out], True)
        shape = layouts[0].shape
        if any(layout.shape != shape for layout in layouts):
            shape = _broadcast(layouts, out is not None)

        def now() -> ndarray:
            if out is None:
                return own(np.asarray(_call(ufunc, args, None), None, "C"), running.device)
            _call(ufunc, args, out)
            return out

        heir = watchers.heir(uses)
        name, brief = self.traits.name, math.prod(shape) <= self.brief
        result = jobs.try_now(state, uses, now, brief)
        if result is not NOT_NOW:
            return heir(result)

        dtype = _dtype_of(ufunc, args, out)
        if out is not None:
            _check_writable(layouts[-1], "output array")
            jobs.queue(state, name, uses, _call, (ufunc, args, out), brief=brief)
            return heir(out)
        check_dtype(dtype)
        state.prepare()
        result = promise(pool.blank(shape, dtype), running.device)
        block = result._block
        jobs.queue(state, name, uses, _compute, (ufunc, [*args], block), (block,), brief=brief)
        return heir(result)


def _call(ufunc: Callable[..., Any], args: tuple[Any, ...], out: ndarray | None) -> Any:
    values = [arg._data if type(arg) is ndarray else arg for arg in args]
    return ufunc(*values, out=None if out is None else out._data)


def _pooled(ufunc: Callable[..., Any], operands: list[Any]) -> Any:
    """`malloc` would hand a few such temporaries back to the system, and fault them in again."""
    arrays = [item for item in operands if type(item) is np.ndarray]
    shape = _broadcast(arrays, False)
    return ufunc(*operands, out=pool.allocate(shape, _dtype_of(ufunc, operands, None)))


def _dtype_of(ufunc: Callable[..., Any], args: Sequence[Any], out: ndarray | None) -> Any:
    """NumPy checks the dtypes and the scalars as well on no elements as on many."""
    empties = [arg if type(arg) in SCALARS else _empty(arg.dtype) for arg in args]
    return ufunc(*empties, out=None if out is None else _empty(out.dtype)).dtype


def _compute(ufunc: Callable[..., Any], args: list[Any], block: Block) -> None:
    values, spare, _kept = release(args)
    blank = block.root
    for data in spare if block.movable else ():
        if (data.shape, data.dtype, data.strides) == (blank.shape, blank.dtype, blank.strides):
            block.deliver(ufunc(*values, out=data))
            return
    ufunc(*values, out=block.pin())


def assign(target: ndarray, value: Any) -> None:
    """`target[...] = value`, for a device array or a host array that nothing else refers to."""
    state = current.state or current.find()
    view = target._data
    on_device = type(value) is ndarray

    if (brief := view.size <= 4 * BRIEF) and is_idle(state):
        with lock:
            if is_quiet(state, target._block, True) and (
                not on_device or is_quiet(state, value._block, False)
            ):
                return _assign(view, value)
    work = partial(_assign, view, value)
    uses = uses_of([target], True) + (uses_of([value], False) if on_device else [])
    if jobs.try_now(state, uses, work, brief) is not NOT_NOW:
        return None
    if target._block.is_shared() or (on_device and value._block.is_shared()):
        return jobs.wait_for(state, uses, work)
    _check_writable(view, "assignment destination")
    shape = value.shape
    while len(shape) > view.ndim and shape[0] == 1:
        shape = shape[1:]
    fits = all(n in (1, m) for n, m in zip(reversed(shape), reversed(view.shape), strict=False))
    if not fits or len(shape) > view.ndim:
        raise ValueError(
            f"could not broadcast input array from shape {value.shape} into shape {view.shape}"
        )
    host_bytes = 0 if on_device else value.nbytes
    return jobs.queue(
        state, "assignment", uses, _assign, (view, value), (), host_bytes, brief=brief
    )


def _assign(view: HostArray, value: Any) -> None:
    view[...] = saturated(value._data, view.dtype) if type(value) is ndarray else value


@cache
def _empty(dtype: np.dtype[Any]) -> Any:
    return np.empty(0, dtype)


def _broadcast(layouts: list[Any], has_output: bool) -> tuple[int, ...]:
    try:
        shape: tuple[int, ...] = np.broadcast(*layouts).shape
    except ValueError:
        shapes = " ".join(str(layout.shape).replace(" ", "") for layout in layouts)
        raise ValueError(f"operands could not be broadcast together with shapes {shapes}") from None
    if has_output and shape != layouts[-1].shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {layouts[-1].shape} "
            f"doesn't match the broadcast shape {shape}"
        )
    return shape


def _check_writable(layout: Any, role: str) -> None:
    if not layout.flags.writeable:
        raise ValueError(f"{role} is read-only")
