"""Lets CuPy's operations take a traced number, as a 0-d array that each replay fills.

The array has the dtype that CuPy would have converted the number to, so the result is the same.
"""

import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import cupy
import numpy as np

from aiogpu._patches import Function, Patches
from aiogpu._runtime.recording import Recording
from aiogpu._runtime.traced import TRACEABLE, Traced, follow, frozen, is_traced


def install(patches: Patches, recording: Recording) -> None:
    def in_memory(number: Any, dtype: Any) -> Any:
        """Unless the conversion is a cast, which CuPy does in its own way."""
        if not is_traced(number):
            return frozen(number)
        if dtype is None or np.result_type(dtype, number.value) != dtype:
            return number.freeze()
        return recording.slot(dtype, number)

    def raising(power: Function) -> Function:
        def __pow__(array: Any, exponent: Any, *rest: Any) -> Any:
            if type(exponent) is Traced and follow(_is_a_shortcut, exponent):
                exponent = exponent.freeze()
            return power(array, exponent, *rest)

        return __pow__

    def dispatching(dispatch: Function) -> Function:
        def __array_ufunc__(array: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
            if _has_traced(args):
                args = promoted(args, len(args), method == "__call__" and "dtype" not in kwargs)
            return dispatch(array, ufunc, method, *args, **kwargs)

        return __array_ufunc__

    def promoted(args: tuple[Any, ...], inputs: int, may_follow: bool) -> tuple[Any, ...]:
        values = [arg.value if type(arg) is Traced else arg for arg in args[:inputs]]
        kinds = [getattr(value, "dtype", value) for value in values]
        if not (may_follow and all(isinstance(k, np.dtype) or type(k) in TRACEABLE for k in kinds)):
            return tuple(map(frozen, args))
        weak = np.result_type(*kinds)
        return tuple(in_memory(arg, getattr(arg, "dtype", weak)) for arg in args)

    def calling_a_ufunc(call: Function) -> Function:
        def __call__(ufunc: Any, *args: Any, **kwargs: Any) -> Any:
            if _has_traced(args):
                args = promoted(args, ufunc.nin, kwargs.get("dtype") is None)
            return call(ufunc, *args, **kwargs)

        return __call__

    def calling_a_kernel(call: Function) -> Function:
        def __call__(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if _has_traced(args):
                types = _parameter_types(kernel.in_params, args)
                args = (*map(in_memory, args, types), *args[len(types) :])
            return call(kernel, *args, **kwargs)

        return __call__

    def filling(fill: Function) -> Function:
        def fill_(array: Any, value: Any) -> Any:
            if type(value) is Traced:
                return array.__setitem__(..., value)
            return fill(array, value)

        return fill_

    def calling_a_raw_kernel(call: Function) -> Function:
        """Its numbers are part of the launch, so each value needs a capture."""

        def __call__(kernel: Any, grid: Any, block: Any, args: Any, *rest: Any, **kw: Any) -> Any:
            return call(kernel, grid, block, tuple(map(frozen, args)), *rest, **kw)

        return __call__

    def assigning(assign: Function) -> Function:
        def __setitem__(array: Any, key: Any, value: Any) -> None:
            assign(array, key, in_memory(value, array.dtype))

        return __setitem__

    def copying(copyto: Function) -> Function:
        return lambda dst, src, *args, **kw: copyto(dst, in_memory(src, dst.dtype), *args, **kw)

    def making_full(full: Function) -> Function:
        def full_(shape: Any, fill_value: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if type(fill_value) is Traced:
                dtype = dtype_of(fill_value) if dtype is None else np.dtype(dtype)
                fill_value = in_memory(fill_value, dtype)
            return full(shape, fill_value, dtype, *args, **kwargs)

        return full_

    def making_full_like(full_like: Function) -> Function:
        def full_like_(a: Any, fill_value: Any, dtype: Any = None, *args: Any, **kw: Any) -> Any:
            target = a.dtype if dtype is None else np.dtype(dtype)
            return full_like(a, in_memory(fill_value, target), dtype, *args, **kw)

        return full_like_

    def spacing(linspace: Any) -> Function:
        """It would take `float` of its ends."""
        names = linspace.__globals__ | {"float": functools.partial(follow, float)}
        return FunctionType(linspace.__code__, names, argdefs=linspace.__defaults__)

    def finding_a_type(result_type: Function) -> Function:
        def result_type_(*args: Any) -> Any:
            for number in filter(is_traced, args):
                dtype_of(number)  # holds the capture to it
            return result_type(*[arg.value if type(arg) is Traced else arg for arg in args])

        return result_type_

    patches.wrap(cupy._creation.ranges, "_linspace_scalar", spacing)
    patches.wrap(cupy, "result_type", finding_a_type)
    patches.wrap(cupy.ndarray, "__array_ufunc__", dispatching)
    patches.wrap(cupy.ndarray, "__pow__", raising)
    patches.wrap(cupy.ndarray, "__ipow__", raising)
    patches.wrap(cupy.ufunc, "__call__", calling_a_ufunc)
    patches.wrap(cupy.ElementwiseKernel, "__call__", calling_a_kernel)
    patches.wrap(cupy.ReductionKernel, "__call__", calling_a_kernel)
    patches.wrap(cupy.RawKernel, "__call__", calling_a_raw_kernel)
    patches.wrap(cupy.cuda.Function, "__call__", calling_a_raw_kernel)
    patches.wrap(cupy.ndarray, "fill", filling)
    patches.wrap(cupy.ndarray, "__setitem__", assigning)
    patches.wrap(cupy, "copyto", copying)
    patches.wrap(cupy, "full", making_full)
    patches.wrap(cupy, "full_like", making_full_like)


def dtype_of(number: Traced) -> Any:
    """That of an array of it. An int's depends on its size, so each replay checks that."""
    return follow(_inferred, number) if type(number.value) is int else _inferred(number.value)


def _inferred(number: Any) -> Any:
    return np.array(number).dtype


def _is_a_shortcut(exponent: Any) -> bool:
    """Whether `x ** exponent` is another ufunc than `power`."""
    return exponent in (2, 0.5, -1)


def _has_traced(args: Iterable[Any]) -> bool:
    return Traced in map(type, args)


def _parameter_types(parameters: Any, args: tuple[Any, ...]) -> list[Any]:
    """A placeholder such as `T` takes its type from the arrays."""
    pairs = list(zip(parameters, args, strict=False))
    named = {p.ctype: arg.dtype for p, arg in pairs if type(arg) is cupy.ndarray}
    return [
        None if p.raw else np.dtype(p.dtype) if p.dtype else named.get(p.ctype) for p, _ in pairs
    ]
