"""Wrappers that tell the tracker what a way into CuPy's compiled code reads and writes."""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import cupy
import numpy as np
from cupy.cuda.runtime import getDevice

from aiogpu._cuda.cupy.arrays import (
    NUMBERS,
    add_array,
    add_pointer,
    add_uses,
    data_of,
    ndarray,
)
from aiogpu._cuda.cupy.scopes import on_stream
from aiogpu._cuda.cupy.signatures import argument, parameters_of
from aiogpu._cuda.cupy.states import find, is_outside, is_the_users_call, running
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._patches import Function, Wrapper
from aiogpu._runtime import filters, reductions, watchers
from aiogpu._runtime.addresses import export
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.current import current
from aiogpu._runtime.layouts import is_basic_index
from aiogpu._runtime.unseen import escape

_view = ndarray.__base__.__getitem__
IN_A_FILTER = ContextVar("in_a_filter", default=False)
"""Whether a grid has been told how far the running call reaches."""


def run(
    uses: Sequence[Use],
    original: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    stream: Any = None,
) -> Any:
    """Make a call as one operation. `stream` is its `stream` argument, if it was given one."""
    if stream is not None:
        with on_stream(stream):
            return run(uses, original, args, kwargs)
    state = current.state or find()
    state.begin(uses)
    try:
        if watchers.exist:
            return watchers.heir(uses)(original(*args, **kwargs))
        return original(*args, **kwargs)
    finally:
        state.end()


def operation(writes: str = "", only_if: str = "") -> Wrapper:
    """For a call that writes `out` and the parameters named here, and reads all the others.

    `only_if` names a flag, such as `overwrite_b`, without which the named ones are only read.
    """

    def wrapper(original: Function) -> Function:
        parameters = parameters_of(original)
        named = [argument(original, name) for name in writes.split()]
        outs = [argument(original, "out")] if "out" in parameters else []
        flag = argument(original, only_if) if only_if else None
        stream = argument(original, "stream") if "stream" in parameters else None

        def call(*args: Any, **kwargs: Any) -> Any:
            uses: list[Use] = []
            add_uses(uses, args, False)
            if kwargs:
                add_uses(uses, kwargs.values(), False)
            for written in outs + named if not flag or flag(args, kwargs) else outs:
                add_uses(uses, (written(args, kwargs),), True)
            return run(uses, original, args, kwargs, stream and stream(args, kwargs))

        return call

    return wrapper


reading = operation()


def using_no_elements(original: Function) -> Function:
    """For Python code that takes an array's address, but only to test it or to make a view."""
    return lambda *args, **kwargs: run((), original, args, kwargs)


def creating(original: Function) -> Function:
    """What has the shape of a grid's field is a field. `zeros` takes its new array's address."""
    create = using_no_elements(original) if original.__name__ == "zeros" else original

    def call(*args: Any, **kwargs: Any) -> Any:
        array = create(*args, **kwargs)
        return watchers.offer(array) if watchers.adopters else array

    return call


def making_a_likeness(original: Function) -> Function:
    """`zeros_like` and its kin use no elements either. What is like a grid's field is a field."""

    def call(*args: Any, **kwargs: Any) -> Any:
        like: list[Use] = []
        if watchers.exist:
            add_uses(like, args[:1], True)
        return watchers.heir(like)(run((), original, args, kwargs))

    return call


def filtering(original: Function) -> Function:
    """For one of SciPy's filters, whose kernels have hooks of their own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        trim = watchers.exist and is_the_users_call() and filters.heir(original, args, kwargs)
        if not trim:
            return original(*args, **kwargs)
        token = IN_A_FILTER.set(True)
        try:
            return trim(original(*args, **kwargs))
        finally:
            IN_A_FILTER.reset(token)

    return call


def reducing(original: Function, writes: str = "out") -> Function:
    """For a sum, a product, a scan, a sort or a transform, whose kernels have their own hooks."""
    out = argument(original, writes) if writes in parameters_of(original) else lambda *_: None

    def call(*args: Any, **kwargs: Any) -> Any:
        if watchers.exist and is_the_users_call():
            heir = reductions.heir(original.__name__, args, kwargs, out(args, kwargs))
            return heir(original(*args, **kwargs))
        return original(*args, **kwargs)

    return call


def overwriting(original: Function) -> Function:
    """`fill` and `copyto` read nothing of their first argument, unless they have a mask."""
    partly = operation(next(iter(parameters_of(original))))(original)

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 2:
            return partly(*args, **kwargs)
        uses: list[Use] = []
        add_uses(uses, args[1:], False)
        add_uses(uses, args[:1], True)
        return run(uses, original, args, kwargs)

    return call


def on_the_stream(original: Function) -> Function:
    """For a call that uses the current stream, and names no array."""

    def call(*args: Any, **kwargs: Any) -> Any:
        running().expose(())
        return original(*args, **kwargs)

    return call


def on_the_given_stream(original: Function) -> Function:
    """For Python code that takes a `stream`, and hands it addresses."""
    stream = argument(original, "stream")

    def call(*args: Any, **kwargs: Any) -> Any:
        with on_stream(stream(args, kwargs)):
            return original(*args, **kwargs)

    return call


def assignment(original: Function) -> Function:
    """`x[key] = value` is a plain copy if the layouts agree. Otherwise it calls hooked kernels."""

    def call(array: Any, key: Any, value: Any, *rest: Any) -> None:
        if watchers.adopters:
            watchers.offer(array, key)
        if type(value) in NUMBERS or (
            not (basic := is_basic_index(key)) and _has_index_arrays(key)
        ):
            original(array, key, value, *rest)
            return
        uses: list[Use] = []
        add_uses(uses, (value,), False)
        add_array(uses, _view(array, key) if basic else array, True)
        run(uses, original, (array, key, value, *rest), {})

    return call


def _has_index_arrays(key: Any) -> bool:
    return any(
        isinstance(part, list) or (isinstance(part, ndarray | np.ndarray) and part.ndim)
        for part in (key if isinstance(key, tuple) else (key,))
    )


def concatenation(original: Function) -> Function:
    """It takes any iterable, and hands many small arrays to one kernel by their addresses."""
    concatenate = reading(original)

    def concatenate_method(tup: Any, *args: Any, **kwargs: Any) -> Any:
        return concatenate(list(tup), *args, **kwargs)

    return concatenate_method


def matrix_product(original: Function) -> Function:
    """`cupy.matmul` keeps its compiled function. Other gufuncs run the user's code."""
    ordered = reading(original)

    @reducing
    def matmul(x1: Any, x2: Any, /, *, out: Any = None, **kwargs: Any) -> Any:
        return ordered(cupy.matmul, x1, x2, out=out, **kwargs)

    return lambda self, *args, **kwargs: (
        matmul(*args, **kwargs) if self is cupy.matmul else original(self, *args, **kwargs)
    )


def with_cached_analysis(original: Function) -> Function:
    """A sparse triangular solver keeps its matrix, and a buffer that each solve may write."""

    def solve(solver: Any, *args: Any, **kwargs: Any) -> Any:
        uses: list[Use] = []
        add_uses(uses, (solver._a, *args, *kwargs.values()), False)
        add_uses(uses, (solver._buff,), True)
        return run(uses, original, (solver, *args), kwargs)

    return solve


def exposing(original: Function) -> Function:
    """For a call that gives out an array's address. Who takes it may write until the step ends.

    Inside an operation, that operation has said what it uses.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        _expose(args[0] if args else next(iter(kwargs.values()), None), sys._getframe(1))
        return original(*args, **kwargs)

    return call


def exposing_pointer(original: Function) -> Function:
    """The same for `x.data`, which operations take often, and never pass on."""

    def data(array: Any) -> Any:
        if not running().depth:
            _expose(array, sys._getframe(1))
        return original(array)

    return data


def _expose(array: Any, taker: FrameType) -> None:
    if isinstance(array, ndarray) and (data := data_of(array)) is not None:
        if type(data.mem) is Allocation and not data.mem.exported:
            export(data.mem)
        if not (state := running()).depth:
            uses: list[Use] = []
            add_array(uses, array, True)
            if uses and is_outside(taker):  # who may keep it
                escape(uses[0][0], data.device_id)
            state.expose(uses)


def before_the_host_uses_it(original: Function) -> Function:
    """`memoryview(x)` asks what kind of memory x has, and then waits for the current stream."""

    def identity(memory: Any) -> Any:
        if not (state := running()).depth:
            uses: list[Use] = []
            add_pointer(uses, cupy.cuda.MemoryPointer(memory, 0), True)
            state.expose(uses)
        return run((), original, (memory,), {})

    return identity


def describing_a_matrix(original: Function) -> Function:
    """Iterative solvers make one cuSPARSE descriptor, and read the matrix through it many times."""

    def create(*args: Any, **kwargs: Any) -> Any:
        uses: list[Use] = []
        add_uses(uses, (*args, *kwargs.values()), False)
        if is_outside(sys._getframe(1)):
            for block, _, _ in uses:
                escape(block, getDevice())
        running().expose(uses)
        return run((), original, args, kwargs)

    return create
