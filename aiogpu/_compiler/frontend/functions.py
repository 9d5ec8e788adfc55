"""The functions and operators that the front end knows by name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu import lang
from aiogpu._compiler import ir
from aiogpu._compiler.frontend import prelude
from aiogpu._compiler.frontend.builder import integer
from aiogpu._compiler.frontend.numbers import (
    binary,
    cast,
    checked,
    common,
    operation,
    part,
    where,
    widened,
)
from aiogpu._compiler.frontend.source import Refusal
from aiogpu._compiler.ir import BOOL, INT, Array, Const, DType, Expr, Op

if TYPE_CHECKING:
    from aiogpu._compiler.frontend.lowering import Lowering

Handler = Callable[..., Any]
HANDLERS: dict[Any, Handler] = {}
"""Each takes the lowering, then the call's arguments."""

SPACE_LIMITS = {"shared": 48 << 10, "private": 16 << 10}  # bytes; shared is CUDA's limit
_UNROLLED_POWER = 16
_OF_FLOATS = """acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 fabs gamma
    lgamma log10 log1p log2 sin sinh sqrt tan tanh isfinite isinf isnan"""


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def number(value: Any) -> Expr:
    if not isinstance(value, Expr):
        kind = "an array: index it" if isinstance(value, Array) else f"a {type(value).__name__}"
        raise Refusal(f"a number is needed here, and this is {kind}")
    return value


def _floats(kernel: Lowering, *values: Any) -> list[Expr]:
    dtype = functools.reduce(common, (number(value).dtype for value in values))
    if dtype.kind == "c":
        raise Refusal("this function takes real numbers: use cmath, .real or abs()")
    return [cast(value, dtype if dtype.kind == "f" else kernel.floats) for value in values]


def _math(name: str, kernel: Lowering, *values: Any) -> Expr:
    args = _floats(kernel, *values)
    return Op(name, tuple(args), BOOL if name.startswith("is") else args[0].dtype)


def _register_math(name: str, arity: int) -> None:
    def unary(kernel: Lowering, x: Any) -> Expr:
        return _math(name, kernel, x)

    def of_two(kernel: Lowering, x: Any, y: Any) -> Expr:
        return _math(name, kernel, x, y)

    HANDLERS[getattr(math, name)] = unary if arity == 1 else of_two


for _name in _OF_FLOATS.split():
    _register_math(_name, 1)
for _name in ("atan2", "copysign", "fmod", "pow"):
    _register_math(_name, 2)


@handles(math.log)
def _log(kernel: Lowering, x: Any, base: Any = None) -> Expr:
    if base is None:
        return _math("log", kernel, x)
    return binary("divide", *(_math("log", kernel, value) for value in _floats(kernel, x, base)))


@handles(math.hypot)
def _hypot(kernel: Lowering, x: Any, y: Any, *more: Any) -> Any:
    return functools.reduce(functools.partial(_math, "hypot", kernel), (y, *more), x)


def _to_whole(name: str, kernel: Lowering, x: Any) -> Expr:
    return cast(_math(name, kernel, x) if number(x).dtype.kind in "fc" else x, INT)


for _function, _name in ((math.floor, "floor"), (math.ceil, "ceil"), (math.trunc, "trunc")):
    HANDLERS[_function] = functools.partial(_to_whole, _name)
HANDLERS[round] = functools.partial(_to_whole, "rint")


@handles(abs)
def _abs(kernel: Lowering, x: Any) -> Any:
    if number(x).dtype.kind == "c":
        return kernel.inline(prelude.complex_abs, x)
    if x.dtype.kind == "f":
        return _math("fabs", kernel, x)
    x = kernel.hold(x)
    return binary("maximum", x, negative(x)) if x.dtype == INT else cast(x, common(x.dtype, INT))


def _extreme(name: str, beats: str, kernel: Lowering, first: Any, *rest: Any) -> Expr:
    best, *others = map(number, first if type(first) is tuple and not rest else (first, *rest))
    for other in others:
        if common(best.dtype, other.dtype) == INT:
            best = binary(name, best, other)
        else:  # as in Python, a NaN wins only if it comes first
            best, other = kernel.hold(best), kernel.hold(other)
            best = where(binary(beats, other, best), other, best)
    return best


HANDLERS[min] = functools.partial(_extreme, "minimum", "less")
HANDLERS[max] = functools.partial(_extreme, "maximum", "greater")


@handles(len)
def _len(kernel: Lowering, sized: Any) -> Expr:
    if isinstance(sized, Array) and sized.ndim:
        return kernel.size(sized, 0)
    if type(sized) is not tuple:
        raise Refusal("len() takes an array or a tuple")
    return integer(len(sized))


@handles(enumerate)
def _enumerate(kernel: Lowering, items: Any) -> tuple[Any, ...]:
    if type(items) is not tuple:
        raise Refusal("enumerate() takes a tuple")
    return tuple((integer(number), item) for number, item in enumerate(items))


@handles(complex)
def _complex(kernel: Lowering, real: Any, imag: Any = None) -> Expr:
    if imag is None and number(real).dtype.kind == "c":
        return number(real)
    parts = _floats(kernel, real, integer(0) if imag is None else imag)
    return Op("complex", tuple(parts), np.result_type(parts[0].dtype, np.complex64))


def as_dtype(kernel: Lowering, kind: Any) -> DType:
    if kind is float or kind is complex:
        return np.result_type(kernel.floats, kind(0))
    try:
        return checked(np.dtype(kind))
    except (TypeError, ValueError):
        raise Refusal("this needs a dtype, such as np.float32 or x.dtype") from None


def convert(kind: Any, kernel: Lowering, x: Any) -> Expr:
    dtype = as_dtype(kernel, kind)
    if kind is float and number(x).dtype.kind == "f":
        dtype = common(dtype, x.dtype)
    return cast(cast(number(x), dtype), widened(dtype))


def negative(x: Expr) -> Expr:
    dtype = common(x.dtype, INT)
    return operation("negative", dtype, cast(x, dtype))


def divide(kernel: Lowering, a: Expr, b: Expr) -> Any:
    dtype = common(a.dtype, b.dtype)
    if dtype.kind != "c":
        return binary("divide", *_floats(kernel, a, b))
    if b.dtype.kind == "c":
        return kernel.inline(prelude.complex_divide, cast(a, dtype), cast(b, dtype))
    a, b = kernel.hold(a), kernel.hold(b)
    return _complex(kernel, *(divide(kernel, part(a, name), b) for name in ("real", "imag")))


def power(kernel: Lowering, base: Expr, exponent: Expr) -> Any:
    dtype = common(common(base.dtype, exponent.dtype), INT)
    if isinstance(exponent, Const) and exponent.dtype == INT:
        if exponent.value < 0:
            base = cast(base, dtype if dtype.kind in "fc" else kernel.floats)
            return divide(kernel, integer(1), power(kernel, base, integer(-exponent.value)))
        if exponent.value <= _UNROLLED_POWER or (isinstance(base, Const) and exponent.value < 1024):
            factors = [kernel.hold(cast(base, dtype))] * exponent.value or [cast(integer(1), dtype)]
            return functools.reduce(functools.partial(binary, "multiply"), factors)
    if dtype.kind == "f":
        return _math("pow", kernel, base, exponent)
    helper = prelude.complex_power if dtype.kind == "c" else prelude.integer_power
    return kernel.inline(helper, cast(base, dtype), cast(exponent, dtype))


def _per_axis(kind: Any, kernel: Lowering) -> Any:
    kernel.knows_its_group |= kind not in ("index", "extent")
    values = tuple(
        integer(size) if kind == "size" else ir.Query(kind, axis)
        for axis, size in enumerate(kernel.group)
    )
    return values if len(values) > 1 else values[0]


HANDLERS[lang.index] = functools.partial(_per_axis, "index")
HANDLERS[lang.local_index] = functools.partial(_per_axis, "local")
HANDLERS[lang.group_index] = functools.partial(_per_axis, "group")
HANDLERS[lang.group_size] = functools.partial(_per_axis, "size")
HANDLERS[lang.ndrange] = functools.partial(_per_axis, "extent")


def _allocate(space: Any, kernel: Lowering, shape: Any, dtype: Any) -> Array:
    sizes = shape if type(shape) is tuple else (shape,)
    if not sizes or not all(isinstance(n, Const) and n.dtype == INT and n.value > 0 for n in sizes):
        raise Refusal(
            f"the shape of a {space} array must be positive constants: "
            "literals, module constants, or lang.group_size()"
        )
    name = f"s{len(kernel.scratch)}"
    array = Array(name, as_dtype(kernel, dtype), len(sizes), space, tuple(n.value for n in sizes))
    kernel.scratch.append(array)
    kernel.labels[array] = f"a {space} array"
    kernel.knows_its_group = True
    used = sum(math.prod(a.shape) * a.dtype.itemsize for a in kernel.scratch if a.space == space)
    if used > SPACE_LIMITS[space]:
        raise Refusal(f"{used} bytes of {space} arrays is too much; {SPACE_LIMITS[space]} will fit")
    return array


HANDLERS[lang.shared] = functools.partial(_allocate, "shared")
HANDLERS[lang.private] = functools.partial(_allocate, "private")


@handles(lang.barrier)
def _barrier(kernel: Lowering) -> None:
    kernel.knows_its_group = True
    kernel.emit(ir.Barrier(kernel.line))


def _reduce(op: str, kernel: Lowering, value: Any) -> Any:
    if number(value).dtype.kind == "c":
        if op != "add":
            raise Refusal("complex numbers have no order")
        value = kernel.hold(value)
        return _complex(kernel, *(_reduce(op, kernel, part(value, n)) for n in ("real", "imag")))
    kernel.knows_its_group = True
    given, result = (kernel.temporary(common(value.dtype, INT)) for _ in range(2))
    kernel.emit(ir.Assign(given, cast(value, given.dtype)))
    kernel.emit(ir.Barrier(kernel.line, result, op, given))
    return result


HANDLERS[lang.group_sum] = functools.partial(_reduce, "add")
HANDLERS[lang.group_min] = functools.partial(_reduce, "minimum")
HANDLERS[lang.group_max] = functools.partial(_reduce, "maximum")


def _atomic(op: str, kernel: Lowering, array: Any, index: Any, *values: Any) -> Expr:
    if not isinstance(array, Array):
        raise Refusal(f"write atomic_{op}(array, index, ...), with the index as an argument")
    old = kernel.atomic(op, kernel.element(array, index), *map(number, values))
    return _complex(kernel, *old) if len(old) == 2 else old[0]


for _name in ("add", "min", "max", "exchange", "cas"):
    HANDLERS[getattr(lang, f"atomic_{_name}")] = functools.partial(_atomic, _name)


@handles(lang.print, print)
def _print(kernel: Lowering, *values: Any) -> None:
    if any(isinstance(value, Array) for value in values):
        raise Refusal("print takes an array's elements, not the array")
    kernel.print(values)
