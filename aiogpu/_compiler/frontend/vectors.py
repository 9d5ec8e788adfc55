"""Small arrays, whose arithmetic is written out element by element.

A new vector is a private array, so it can be changed in place and have two names, as in NumPy.
One that is only indexed with constants ends up in registers.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.frontend import array_functions, arrays, ufuncs
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, convert
from aiogpu._compiler.frontend.paths import each
from aiogpu._compiler.frontend.slots import elements
from aiogpu._compiler.frontend.values import (
    VECTOR_LIMIT,
    Mixed,
    Sequence,
    Value,
    View,
    as_tuple,
    dtype_of,
    is_number,
    needs,
    options_of,
    scalar,
    supported,
)
from aiogpu._compiler.ir import INT, DType, Element, Expr, HostArray, integer
from aiogpu._compiler.source import Refusal


def read(k: Builder, value: Value) -> HostArray:
    """The numbers in a view or in nested tuples, as an array of objects."""
    if isinstance(value, View):
        if value.dtype.names:
            raise Refusal("a number is needed here, and this is a record: take one of its fields")
        view, shape = fixed(k, value)
        return _grid([arrays.load(k, element) for element in elements(k, view)], shape)
    if isinstance(value, Sequence) and value.bounds:
        value = tuple(map(value.item, range(arrays.constant(k, value.length, "its length"))))
    if (items := as_tuple(value)) is None:
        if all(map(is_number, options_of(value))):
            return _grid([value], ())
        if not isinstance(value, Mixed):
            raise needs("a number or a vector", value)
        forms = {(o.dtype, len(o.axes)) if isinstance(o, View) else None for o in options_of(value)}
        if len(forms) > 1 or isinstance(copy := each(k, functools.partial(array, k), value), Mixed):
            raise Refusal("this is not the same kind of vector on every path")
        return read(k, copy)
    rows = [read(k, item) for item in items]
    if len({row.shape for row in rows}) != 1:
        raise Refusal("a vector needs items, and the rows of a matrix need the same length")
    return _grid([number for row in rows for number in row.flat], (len(rows), *rows[0].shape))


def fixed(k: Builder, view: View) -> tuple[View, tuple[int, ...]]:
    """The view with a constant shape, and that shape."""
    shape = tuple(arrays.constant(k, n, "a vector's length") for n in arrays.shape_of(view))
    if math.prod(shape) > VECTOR_LIMIT:
        raise Refusal(arrays.too_long(math.prod(shape)))
    axes = tuple(axis._replace(size=integer(n)) for axis, n in zip(view.axes, shape, strict=True))
    return replace(view, axes=axes), shape


def _grid(numbers: list[Value], shape: tuple[int, ...]) -> HostArray:
    return np.fromiter(numbers, object, len(numbers)).reshape(shape)


def new(k: Builder, values: list[Expr], shape: tuple[int, ...], dtype: DType) -> Value:
    """A vector of these values, or a number if the shape has no axes."""
    if not shape:
        return scalar(values[0])
    view = View.of(k.allocate("private", shape, dtype))
    for element, value in zip(elements(k, view), values, strict=True):
        k.emit(ir.Store(element, value))
    return view


def array(k: Builder, value: Value, dtype: DType | None = None) -> Value:
    """`np.array`."""
    numbers = read(k, value)

    def make(dtype: DType) -> Value:
        return new(k, [convert(k, n, dtype) for n in numbers.flat], numbers.shape, dtype)

    if dtype is None and isinstance(value, View):
        dtype = value.dtype
    if dtype is not None:
        return make(dtype)
    common: Value = np.dtype(bool)
    for number in numbers.flat:
        common = each(k, lambda so_far, n: np.result_type(so_far, dtype_of(n)), common, number)
    return each(k, make, common)


def as_operand(k: Builder, value: Value) -> Value:
    """A tuple is an array to NumPy, while a Python number stays weak."""
    return value if isinstance(value, View) or is_number(value) else array(k, value)


def elementwise(k: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Call a function of numbers, which gives NumPy's numbers, with NumPy's broadcasting."""
    if all(map(is_number, operands)):
        return function(*operands)
    if not all(isinstance(operand, View) or is_number(operand) for operand in operands):
        converted = (as_operand(k, operand) for operand in operands)
        return each(k, functools.partial(elementwise, k, function), *converted)
    grids = _broadcast([read(k, operand) for operand in operands])
    if not grids[0].size:
        raise Refusal("a kernel cannot compute with a vector that has no elements")
    results = [function(*row) for row in zip(*(grid.flat for grid in grids), strict=True)]

    def gather(numbers: list[Value]) -> Value:
        dtype = dtype_of(numbers[0])
        return new(k, [cast(k, number, dtype) for number in numbers], grids[0].shape, dtype)

    if isinstance(results[0], tuple):
        return tuple(gather(list(column)) for column in zip(*results, strict=True))
    return gather(results)


def _broadcast(grids: list[HostArray]) -> tuple[HostArray, ...]:
    try:
        return np.broadcast_arrays(*grids)
    except ValueError:
        shapes = " and ".join(str(grid.shape) for grid in grids)
        raise Refusal(f"vectors of shapes {shapes} cannot be broadcast together") from None


def apply(k: Builder, ufunc: np.ufunc, *operands: Value) -> Value:
    if ufunc is np.matmul:
        return dot(k, *operands)
    return elementwise(k, functools.partial(ufuncs.apply, k, ufunc), *operands)


def assign(k: Builder, view: View, value: Value) -> None:
    """`view[...] = value`."""
    arrays.check_writable(k, view)
    if view.dtype.names:
        return _assign_record(k, view, value)
    if all(map(is_number, options_of(value))):
        return _fill(k, view, convert(k, value, view.dtype))
    if isinstance(value, Mixed):
        each(k, functools.partial(assign, k, view), value)
        return None
    numbers, (view, shape) = read(k, value), fixed(k, view)
    if _broadcast([numbers, np.empty(shape)])[0].shape != shape:
        raise Refusal(f"a vector of shape {numbers.shape} cannot be stored in one of shape {shape}")
    values = [convert(k, number, view.dtype) for number in np.broadcast_to(numbers, shape).flat]
    for element, converted in zip(elements(k, view), values, strict=True):
        k.emit(ir.Store(element, converted))
    return None


def _assign_record(k: Builder, view: View, value: Value) -> None:
    names = view.dtype.names or ()
    if isinstance(value, View) and value.dtype.names:
        parts = [arrays.subscript(k, value, name) for name in value.dtype.names]
    else:
        parts = list(as_tuple(value) or [value] * len(names))
    if len(parts) != len(names):
        raise Refusal(f"{len(parts)} values cannot be stored in a record of {len(names)} fields")
    for name, part in zip(names, parts, strict=True):
        assign(k, arrays.field(view, name), part)


def _fill(k: Builder, view: View, value: Expr) -> None:
    sizes = [axis.size.value for axis in view.axes if isinstance(axis.size, ir.Const)]
    if len(sizes) == len(view.axes) and math.prod(sizes) <= VECTOR_LIMIT:
        for element in elements(k, view):
            k.emit(ir.Store(element, value))
        return
    block, indices = k.block, list(view.origin)
    for axis in view.axes:
        counter = k.variable(INT)
        k.sources[counter] = (ir.Op("range", (integer(0), axis.size, integer(1)), INT),)
        block.append(loop := ir.Loop(counter, axis.size, []))
        with k.into(block := loop.body):
            step = k.integers("multiply", counter, axis.step)
            indices[axis.of] = k.integers("add", indices[axis.of], step)
    block.append(ir.Store(Element(view.array, tuple(indices)), value))


def reduce(k: Builder, ufunc: np.ufunc, value: Value, dtype: DType | None = None) -> Value:
    """`np.sum` and its like, over all the elements."""
    is_long = arrays.is_long(k, value)
    if isinstance(operand := value if is_long else array(k, value), Mixed):
        return each(k, lambda option: reduce(k, ufunc, option, dtype), operand)
    own = operand.dtype if isinstance(operand, View) else dtype_of(operand)
    dtype = supported(ufunc.reduce(np.ones(1, own), dtype=dtype).dtype)
    if not is_long:
        numbers = [scalar(cast(k, number, dtype)) for number in read(k, operand).flat]
        return _combined(k, ufunc, numbers, dtype)
    start = None if ufunc.identity is None else _widest(dtype).type(ufunc.identity)
    total = k.call(array_functions.reduce_in_a_loop, ufunc, operand, dtype, start)

    def result(number: Value) -> Value:
        if number is None:
            k.fail("an empty array has no least or greatest element")
        return scalar(cast(k, number, dtype))

    return each(k, result, total)


def _combined(k: Builder, ufunc: np.ufunc, numbers: list[Value], dtype: DType) -> Value:
    combine = functools.partial(ufuncs.apply, k, ufunc)
    wide = [scalar(cast(k, number, _accumulator(dtype))) for number in numbers]
    if ufunc is np.add and (end := len(wide) // 8 * 8):  # in NumPy's order, which rounds less
        sums = [functools.reduce(combine, wide[n:end:8]) for n in range(8)]
        while len(sums) > 1:
            sums = list(map(combine, sums[::2], sums[1::2]))
        wide[:end] = sums
    return scalar(cast(k, functools.reduce(combine, wide), dtype))


def _widest(dtype: DType) -> DType:
    """A loop adds in 64 bits, to be as accurate as NumPy's sum of halves."""
    return np.result_type(dtype, float) if dtype.kind in "fc" else dtype


def _accumulator(dtype: DType) -> DType:
    return ir.SINGLE if dtype == ir.HALF else dtype


def dot(k: Builder, a: Value, b: Value) -> Value:
    """The product of vectors and matrices."""
    if not all(isinstance(operand, View) for operand in (a, b)):
        a, b = array(k, a), array(k, b)
        if is_number(a) or is_number(b):
            return each(k, functools.partial(apply, k, np.multiply), a, b)
        return each(k, functools.partial(dot, k), a, b)
    dtype = np.result_type(a.dtype, b.dtype)
    if len(a.axes) == len(b.axes) == 1 and arrays.is_long(k, a):
        total = k.call(array_functions.dot_in_a_loop, a, b, _widest(dtype).type(0))
        return scalar(cast(k, total, dtype))
    x, y = read(k, a), read(k, b)
    if not (x.ndim in (1, 2) and y.ndim in (1, 2) and x.shape[-1] == len(y) > 0):
        raise Refusal(f"arrays of shapes {x.shape} and {y.shape} cannot be multiplied in a kernel")

    wide = _accumulator(dtype)

    def inner(row: HostArray, column: HostArray) -> Expr:
        total = None
        for pair in zip(row, column, strict=True):
            p, q = (cast(k, number, wide) for number in pair)
            if total is not None and wide.kind == "f":  # fused, as BLAS does it
                total = k.op("fma", wide, p, q, total)
            else:
                term = ufuncs.apply(k, np.multiply, scalar(p), scalar(q))
                total = cast(
                    k, term if total is None else ufuncs.apply(k, np.add, scalar(total), term), wide
                )
        assert total is not None
        return k.cast(total, dtype)

    sums = [
        inner(row, column) for row in x.reshape(-1, len(y)) for column in y.reshape(len(y), -1).T
    ]
    return new(k, sums, x.shape[:-1] + y.shape[1:], dtype)
