"""What the functions of `aiogpu.lang` lower to."""

import functools
from typing import Any

import numpy as np

from aiogpu import lang
from aiogpu._compiler import ir
from aiogpu._compiler.frontend import arrays, library, operators, printing, vectors
from aiogpu._compiler.frontend.attributes import as_dtype
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, convert
from aiogpu._compiler.frontend.library import HANDLERS, TAKE_MIXED, handles
from aiogpu._compiler.frontend.paths import each
from aiogpu._compiler.frontend.slots import elements
from aiogpu._compiler.frontend.values import (
    PYTHON,
    Mixed,
    Scalar,
    Value,
    View,
    dtype_of,
    is_number,
    kind_of,
    options_of,
    scalar,
)
from aiogpu._compiler.ir import HALF, INT, SINGLE, UINT, Element, Expr
from aiogpu._compiler.source import Refusal


def _per_axis(kind: Any, k: Builder) -> Value:
    k.knows_its_group |= kind not in ("index", "extent")
    values = tuple(
        size if kind == "size" else Scalar(ir.Query(kind, axis), int)
        for axis, size in enumerate(k.group[: k.ndim])
    )
    return values[0] if len(values) == 1 else values


HANDLERS[lang.index] = functools.partial(_per_axis, "index")
HANDLERS[lang.local_index] = functools.partial(_per_axis, "local")
HANDLERS[lang.group_index] = functools.partial(_per_axis, "group")
HANDLERS[lang.group_size] = functools.partial(_per_axis, "size")
HANDLERS[lang.ndrange] = functools.partial(_per_axis, "extent")


def _constant_shape(shape: Value, space: str) -> tuple[int, ...]:
    sizes = library.sizes_in(shape)
    if not sizes or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
        raise Refusal(
            f"the shape of a {space} array must be positive constants: "
            "literals, module constants, or lang.group_size()"
        )
    return tuple(map(int, sizes))


@handles(lang.shared)
def _shared(k: Builder, shape: Value, dtype: Value) -> View:
    k.knows_its_group = True
    return View.of(k.allocate("shared", _constant_shape(shape, "shared"), as_dtype(dtype)))


@handles(lang.private)
def _private(k: Builder, shape: Value, dtype: Value) -> Value:
    return library.full(k, _constant_shape(shape, "private"), 0, dtype)


@handles(lang.barrier)
def _barrier(k: Builder) -> None:
    k.knows_its_group = True
    k.emit(ir.Barrier(k.line))


def _combine(op: str, k: Builder, value: Value) -> Value:
    """The items may come with different types, and all of them must meet at one barrier."""
    options = options_of(value)
    if not all(map(is_number, options)):
        vector = vectors.array(k, tuple(vectors.read(k, value).tolist()))
        return vectors.elementwise(k, functools.partial(_combine, op, k), vector)
    samples = (kind_of(n)(1) if kind_of(n) in PYTHON else dtype_of(n) for n in options)
    dtype = UINT if {dtype_of(n) for n in options} == {UINT} else np.result_type(*samples)
    if op in ("add", "scan") and dtype.kind in "biu":  # as `np.sum` widens them
        dtype = UINT if dtype.kind == "u" else INT
    weak = all(kind_of(option) in PYTHON for option in options)
    kind = type(dtype.type(0).item()) if weak else None
    if dtype.kind != "c":
        return scalar(_meet(k, op, cast(k, value, dtype)), kind)
    if op not in ("add", "scan"):
        raise Refusal("complex numbers have no order")
    parts = (_meet(k, op, k.part(cast(k, value, dtype), name)) for name in ("real", "imag"))
    return scalar(k.op("complex", dtype, *parts), kind)


def _meet(k: Builder, op: str, value: Expr) -> Expr:
    k.knows_its_group = True
    dtype = value.dtype
    wide = dtype if dtype.itemsize >= 4 else SINGLE if dtype == HALF else np.dtype(np.int32)
    k.emit(ir.Barrier(k.line, result := k.variable(wide), op, k.hold(k.cast(value, wide))))
    return k.cast(result, dtype)


for _function, _op in (
    (lang.group_sum, "add"),
    (lang.group_min, "minimum"),
    (lang.group_max, "maximum"),
    (lang.group_scan, "scan"),
):
    HANDLERS[_function] = functools.partial(_combine, _op)
    TAKE_MIXED.add(_function)


def _atomic(op: str, k: Builder, array: Value, index: Value, *values: Value) -> Value:
    if isinstance(array, Mixed):
        return each(k, lambda option: _atomic(op, k, option, index, *values), array)
    if not isinstance(array, View):
        raise Refusal(f"write atomic_{op}(array, index, ...), with the index as an argument")
    dtype = array.dtype
    kinds = "iufc" if op == "add" else "iu" if op in ("and", "or", "xor") else "iuf"
    if dtype.kind not in kinds or (dtype.itemsize < 4 and (op, dtype) != ("add", HALF)):
        raise Refusal(f"atomic_{op} does not work on {dtype}")
    if array.array.space == "private" or not array.array.aligned:
        raise Refusal("atomics work on shared arrays, and on arguments whose elements are aligned")
    arrays.check_writable(k, array)

    def update(key: Value) -> Value:
        view, shape = vectors.fixed(k, arrays.locate(k, array, key))
        try:
            grids = [np.broadcast_to(vectors.read(k, value), shape).flat for value in values]
        except ValueError:
            raise Refusal(
                f"atomic_{op} needs a number here, or a vector of shape {shape}"
            ) from None
        olds = [
            _update(k, op, element, [convert(k, number, dtype) for number in numbers])
            for element, *numbers in zip(elements(k, view), *grids, strict=True)
        ]
        return vectors.new(k, olds, shape, dtype)

    return operators.with_plain_key(k, index, update)


def _update(k: Builder, op: str, element: Element, values: list[Expr]) -> Expr:
    array, dtype = element.array, element.array.dtype
    if dtype.kind != "c":
        k.emit(ir.Atomic(old := k.variable(dtype), op, element, tuple(values)))
        return old
    real, parts = np.finfo(dtype).dtype, []
    for offset, name in ((array.offset, "real"), (array.offset + real.itemsize, "imag")):
        half = Element(array._replace(dtype=real, offset=offset), element.indices)
        parts.append(_update(k, op, half, [k.part(values[0], name)]))
    return k.op("complex", dtype, *parts)


for _op in ("add", "min", "max", "and", "or", "xor", "exchange", "cas"):
    HANDLERS[getattr(lang, f"atomic_{_op}")] = functools.partial(_atomic, _op)
    TAKE_MIXED.add(getattr(lang, f"atomic_{_op}"))
HANDLERS[lang.print] = HANDLERS[print] = printing.print_
