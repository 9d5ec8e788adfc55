"""The functions of Python and NumPy that the front end knows by name."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._compiler.frontend import (
    array_functions,
    arrays,
    attributes,
    numbers,
    operators,
    prelude,
    sequences,
    vectors,
)
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, convert, expr_of
from aiogpu._compiler.frontend.values import (
    PYTHON,
    Outside,
    Partial,
    Sequence,
    Value,
    View,
    as_tuple,
    dtype_of,
    is_number,
    kind_of,
    needs,
    options_of,
    scalar,
    type_of,
    with_makers,
)
from aiogpu._compiler.ir import DOUBLE, INT, UINT, DType
from aiogpu._compiler.source import Refusal

Handler = Callable[..., Value]
HANDLERS: dict[Any, Handler] = {
    range: sequences.ranging,
    zip: sequences.zipped,
    enumerate: sequences.enumerated,
    reversed: sequences.backwards,
    map: sequences.mapped,
    np.dot: vectors.dot,
    dataclasses.replace: attributes.replaced,
    tuple: lambda k, items=(), /: tuple(sequences.items(k, items)),
    list: lambda k, items=(), /: with_makers(sequences.items(k, items), k.sites()),
    bool: lambda k, x=False, /: scalar(operators.truth(k, x), bool),
    type: lambda k, x, /: type_of(x),
    functools.partial: lambda k, function, /, *args, **kwargs: Partial(function, args, kwargs),
}
"""Each takes the builder, then the call's arguments."""

TAKE_MIXED = {range, bool, min, max}
"""Those that see for themselves to arguments whose type depends on the path."""


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _operator(op: numbers.Operator, k: Builder, /, *operands: Value) -> Value:
    if len(operands) != numbers.UFUNCS[op].nin:
        raise Refusal(f"{op.__name__}() takes {numbers.UFUNCS[op].nin} arguments")
    return operators.operate(k, op, *operands)


def _of_floats(name: str, k: Builder, /, *args: Value) -> Value:
    if len(args) != (3 if name == "fma" else 1):
        raise Refusal(f"math.{name}() is given the wrong number of arguments")
    return scalar(k.op(name, DOUBLE, *(expr_of(_float(k, arg)) for arg in args)), float)


def _reduce(
    function: Any, ufunc: np.ufunc, k: Builder, a: Value, axis: Value = None, *, dtype: Value = None
) -> Value:
    if axis is not None:
        return k.call(array_functions.along, Partial(function, (), {"dtype": dtype}), a, axis)
    return vectors.reduce(k, ufunc, a, _dtype(dtype))


for _op in numbers.UFUNCS:
    HANDLERS[_op] = functools.partial(_operator, _op)
HANDLERS[abs] = HANDLERS[operator.abs]
for _name, _in_c in {
    "erf": "erf",
    "erfc": "erfc",
    "gamma": "tgamma",
    "lgamma": "lgamma",
    "fma": "fma",
}.items():
    if hasattr(math, _name):
        HANDLERS[getattr(math, _name)] = functools.partial(_of_floats, _in_c)
HANDLERS[prelude.fused] = functools.partial(_of_floats, "fma")
for _functions, _ufunc in (
    ([np.sum], np.add),
    ([np.prod], np.multiply),
    ([np.min, np.amin], np.minimum),
    ([np.max, np.amax], np.maximum),
    ([np.any], np.logical_or),
    ([np.all], np.logical_and),
):
    handles(*_functions)(functools.partial(_reduce, _functions[0], _ufunc))


def _single(k: Builder, x: Value) -> Value:
    """A number, or what an array with no axes holds."""
    if isinstance(x, View) and not x.axes:
        return vectors.read(k, x)[()]
    if not is_number(x):
        raise needs("a number", x)
    return x


@handles(float)
def _float(k: Builder, x: Value = 0.0, /) -> Value:
    return scalar(convert(k, _single(k, x), DOUBLE), float)


@handles(int)
def _int(k: Builder, x: Value = 0, /) -> Value:
    x = _single(k, x)
    return scalar(convert(k, x, UINT if dtype_of(x) == UINT else INT), int)


@handles(operator.index)
def _index(k: Builder, x: Value, /) -> Value:
    if dtype_of(_single(k, x)).kind not in "biu":
        raise Refusal("an integer is needed here: convert with int(), or divide with //")
    return _int(k, x)


@handles(complex)
def _complex(k: Builder, real: Value = 0, imag: Value = None) -> Value:
    dtype = np.dtype(complex)
    if imag is None:
        return scalar(cast(k, _single(k, real), dtype), complex)
    return scalar(k.op("complex", dtype, *(expr_of(_float(k, x)) for x in (real, imag))), complex)


def to_numpy(k: Builder, kind: type, x: Value = 0, /) -> Value:
    """`np.float32(x)` and its like. An integer wraps."""
    dtype = attributes.as_dtype(kind)
    if all(map(is_number, options_of(x))):
        return scalar(convert(k, x, dtype, checked=False))
    return vectors.array(k, x, dtype)


def _extreme(pick: Any, k: Builder, first: Value, /, *others: Value, key: Value = None) -> Value:
    if (
        others
        and key is None
        and all(is_number(n) for x in (first, *others) for n in options_of(x))
    ):
        name = "minimum" if pick is min else "maximum"
        return functools.reduce(functools.partial(numbers.extreme, k, name), others, first)
    if key is None and len(others) == 1:  # also keeps the prelude from calling itself
        return k.call(prelude.least if pick is min else prelude.greatest, first, *others)
    return k.call(prelude.extreme, pick, (first, *others) if others else first, key)


HANDLERS[min], HANDLERS[max] = functools.partial(_extreme, min), functools.partial(_extreme, max)


@handles(len)
def _len(k: Builder, sized: Value, /) -> Value:
    if method := attributes.of_class(k, sized, "__len__"):
        return k.call(method)
    if isinstance(sized, Outside) and hasattr(sized.cls, "__len__"):
        return k.watches.read((*sized.path, len), lambda: len(sized.read()))
    if (
        isinstance(sized, View | range)
        or as_tuple(sized) is not None
        or (isinstance(sized, Sequence) and sized.bounds)
    ):
        return sequences.as_sequence(k, sized).length
    raise needs("an array or a tuple", sized)


@handles(isinstance)
def _isinstance(k: Builder, value: Value, kinds: Value, /) -> bool:
    try:
        return issubclass(type_of(value), kinds)
    except TypeError as error:
        raise Refusal(str(error)) from None


@handles(getattr)
def _getattr(k: Builder, owner: Value, name: Value, /) -> Value:
    if not isinstance(name, str):
        raise needs("a constant string", name)
    return attributes.attribute(k, name, owner)


def _dtype(dtype: Value) -> DType | None:
    return None if dtype is None else attributes.as_dtype(dtype)


@handles(np.array)
def _array(k: Builder, object: Value, dtype: Value = None) -> Value:
    return vectors.array(k, object, _dtype(dtype))


@handles(np.asarray)
def _asarray(k: Builder, a: Value, dtype: Value = None) -> Value:
    if isinstance(a, View) and (dtype is None or _dtype(dtype) == a.dtype):
        return a
    return vectors.array(k, a, _dtype(dtype))


@handles(np.full)
def full(k: Builder, shape: Value, fill_value: Value, dtype: Value = None) -> Value:
    sizes = tuple(arrays.constant(k, n, "a vector's length") for n in sizes_in(shape))
    if min(sizes, default=1) < 1:
        raise Refusal("a vector's sizes must be positive")
    fill_value = vectors.array(k, fill_value, _dtype(dtype))
    if not sizes:
        return fill_value
    own = fill_value.dtype if isinstance(fill_value, View) else dtype_of(fill_value)
    vectors.assign(k, view := View.of(k.allocate("private", sizes, own)), fill_value)
    return view


def sizes_in(shape: Value) -> tuple[Value, ...]:
    return (shape,) if (sizes := as_tuple(shape)) is None else sizes


@handles(np.where)
def _where(k: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    def choose(test: Value, a: Value, b: Value) -> Value:
        dtype = np.result_type(
            *(kind_of(n)(1) if kind_of(n) in PYTHON else dtype_of(n) for n in (a, b))
        )
        return scalar(k.where(operators.truth(k, test), cast(k, a, dtype), cast(k, b, dtype)))

    return vectors.elementwise(k, choose, condition, x, y)


@handles(np.result_type)
def _result_type(k: Builder, *values: Value) -> DType:
    samples = (
        v.dtype
        if isinstance(v, View)
        else kind_of(v)(1)
        if is_number(v)
        else attributes.as_dtype(v)
        for v in values
    )
    return np.result_type(*samples)


@handles(np.finfo)
def _finfo(k: Builder, dtype: Value) -> Value:
    dtype = dtype_of(dtype) if is_number(dtype) else attributes.as_dtype(dtype)
    if dtype.kind not in "fc":
        raise Refusal(f"np.finfo() takes a float's type, not {dtype}")
    return np.finfo(dtype)
