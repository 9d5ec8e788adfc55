"""Indexing: views of arrays, their records' fields, and loads and stores of single elements."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import as_index
from aiogpu._compiler.frontend.values import (
    VECTOR_LIMIT,
    Axis,
    Scalar,
    Value,
    View,
    dtype_of,
    is_number,
    kind_of,
    needs,
    options_of,
    scalar,
    supported,
)
from aiogpu._compiler.ir import INT, Const, DType, Element, Expr, HostArray, Op, Query, integer
from aiogpu._compiler.source import Refusal

_LINEAR = ("add", "subtract", "multiply")


def locate(k: Builder, view: View, key: Value) -> View:
    """`view[key]`, as a view even if it is one element."""
    if isinstance(key, str):
        return field(view, key)
    keys = list(key) if type(key) is tuple else [key]
    missing = len(view.axes) - sum(part is not ... and part is not None for part in keys)
    label = k.labels[view.array.name]
    if missing < 0:
        raise Refusal(f"{label} has {len(view.axes)} axes, and is given {len(keys)} indices")
    gap = next((n for n, part in enumerate(keys) if part is ...), len(keys))
    keys[gap : gap + 1] = [slice(None)] * missing
    origin, axes, remaining = list(view.origin), [], iter(view.axes)
    for part in keys:
        if part is None and origin:
            axes.append(Axis(0, 0, integer(1)))
            continue
        if part is ... or part is None:
            raise Refusal("this index cannot be used in a kernel")
        axis = next(remaining)
        if isinstance(part, slice):
            start, step, size = _sliced(k, axis.size, part)
            axes.append(Axis(axis.of, axis.step * step, size))
        else:
            # Past the end of a slice lies more of the array, so no access would know to skip.
            whole = axis == (axis.of, 1, view.array.shape[axis.of]) and origin[axis.of] == integer(
                0
            )
            start = position(k, part, axis.size, f"axis {axis.of} of {label}", stops=not whole)
        origin[axis.of] = k.integers(
            "add", origin[axis.of], k.integers("multiply", start, axis.step)
        )
    return replace(view, origin=tuple(origin), axes=tuple(axes))


def position(k: Builder, index: Value, size: Expr, place: str, stops: bool = True) -> Expr:
    """An index that is checked. A negative constant counts from the end."""
    value = _integer(k, index)
    if isinstance(value, Const) and value.value < 0:
        value = k.integers("add", size, value)
    message = f"index {{value}} is out of bounds for {place}, which has size {{stop}}"
    k.check(value, 0, size, message, stops=stops)
    return value


def _integer(k: Builder, index: Value) -> Expr:
    for option in options_of(index):
        if not is_number(option) or dtype_of(option).kind not in "iu":
            if is_number(option):
                raise Refusal("an index must be an integer: convert with int(), or divide with //")
            raise needs("an integer", option)
    k.keep_constant(value := as_index(k, index))  # since a negative one counts from the end
    return value


def _sliced(k: Builder, size: Expr, part: slice) -> tuple[Expr, int, Expr]:
    """The start, step and size of a slice."""
    if part.step is not None and not (isinstance(part.step, int | np.integer) and part.step):
        raise Refusal("the step of a slice must be a constant integer, and not zero")
    if part == slice(None):
        return integer(0), 1, size
    step = int(part.step or 1)
    low, high = integer(-(step < 0)), k.integers("subtract", size, int(step < 0))

    def clipped(end: Expr | None, default: Expr) -> Expr:
        if end is None:
            return default
        if isinstance(end, Const) and end.value < 0:
            return k.integers("maximum", k.integers("add", size, end), low)
        k.check(end, 0, integer(2**63 - 1), "a slice cannot start or stop at a computed {value}")
        return k.integers("minimum", high, end)

    ends = [None if end is None else _integer(k, end) for end in (part.start, part.stop)]
    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clipped(ends[0], first), clipped(ends[1], last)
    distance = k.integers("subtract", *((stop, start) if step > 0 else (start, stop)))
    count = k.integers("floor_divide", k.integers("add", distance, abs(step) - 1), abs(step))
    count = k.integers("maximum", count, 0)
    if step > 0 and ends[0] and ends[1] and not isinstance(ends[0], Const):
        terms = _terms(k, ends[1])
        terms.subtract(_terms(k, ends[0]))
        if (width := terms.pop(None, 0)) > 0 and not any(terms.values()):
            length = -(-width // step)
            k.windows[count := k.hold(count)] = (
                length,
                k.integers("add", ends[0], (length - 1) * step),
                size,
            )
    return start, step, count


def _terms(k: Builder, value: Expr) -> Counter[Expr | None]:
    """An integer as a sum of multiples. Its constant part is under None."""
    if isinstance(value, Const):
        return Counter({None: value.value})
    sources = k.sources.get(value, ()) if isinstance(value, ir.Var) else ()
    if len(sources) == 1 and isinstance(sources[0], Op) and sources[0].name in _LINEAR:
        value = sources[0]
    if isinstance(value, Op) and value.name in _LINEAR:
        a, b = (_terms(k, arg) for arg in value.args)
        if value.name != "multiply":
            (a.update if value.name == "add" else a.subtract)(b)
            return a
        for terms, factor in ((a, b), (b, a)):
            if factor.keys() == {None}:
                return Counter({term: n * factor[None] for term, n in terms.items()})
    return Counter({value: 1})


def field(view: View, name: str) -> View:
    fields: Value = view.dtype.fields or {}
    if name not in fields:
        raise Refusal(f"there is no field {name!r} in dtype {view.dtype}")
    dtype, offset = fields[name][:2]
    inner = np.empty(dtype.shape, dtype.base)  # a field may be a small array
    array = reinterpreted(view, dtype.base, offset).array
    shape = tuple(map(integer, inner.shape))
    axes = [Axis(len(array.shape) + n, 1, size) for n, size in enumerate(shape)]
    strides = array.strides + tuple(map(integer, inner.strides))
    array = array._replace(shape=array.shape + shape, strides=strides)
    origin = view.origin + (integer(0),) * len(shape)
    return replace(view, array=array, origin=origin, axes=(*view.axes, *axes))


def reinterpreted(view: View, dtype: DType, offset: int) -> View:
    """The bytes at an offset in each element, as another type."""
    array = view.array
    dtype = dtype if dtype.names else supported(dtype)
    unit = 1 if dtype.names else dtype.itemsize
    aligned = array.aligned and (array.offset + offset) % unit == array.dtype.itemsize % unit == 0
    return replace(
        view, array=array._replace(dtype=dtype, offset=array.offset + offset, aligned=aligned)
    )


def subscript(k: Builder, view: View, key: Value) -> Value:
    if view.dtype.names and not view.axes and isinstance(key, int):
        key = view.dtype.names[key]
    found = locate(k, view, key)
    return found if found.axes or found.dtype.names else load(k, Element(found.array, found.origin))


def load(k: Builder, element: Element) -> Value:
    array, indices = element
    known = [index.value for index in indices if isinstance(index, Const)]
    if array.space == "constant" and not array.offset and len(known) == len(indices):
        start = sum(n * stride[0] for n, stride in zip(known, array.strides, strict=True))
        return np.frombuffer(array.data, array.dtype, 1, start)[0]
    k.emit(ir.Load(loaded := k.variable(array.dtype), element))
    if array in k.tables.values() and array.dtype.kind == "i" and array.data:
        entries = np.frombuffer(array.data, array.dtype)  # or zero, if it is out of bounds
        bounds = (int(entries.min(initial=0)), int(entries.max(initial=0)) + 1, 1)
        if bounds[1] < 2**63:
            k.sources[loaded] = (Op("range", tuple(map(integer, bounds)), INT),)
    return scalar(loaded)


def check_writable(k: Builder, view: View) -> None:
    if view.read_only:
        raise Refusal(f"{k.labels[view.array.name]} cannot be changed in place: {view.read_only}")


def table(k: Builder, host: HostArray, label: str) -> View:
    """A copy of a host array that is compiled into the kernel."""
    dtype = host.dtype if host.dtype.names and not host.dtype.hasobject else supported(host.dtype)
    key = dtype, host.shape, host.tobytes()
    if key not in k.tables:
        k.tables[key] = k.allocate("constant", host.shape, dtype, key[-1])
        k.labels[k.tables[key].name] = label
    return View.of(k.tables[key], "it is a constant. Pass a device array, or change a .copy()")


def shape_of(view: View) -> tuple[Value, ...]:
    return tuple(scalar(axis.size, int) for axis in view.axes)


def constant(k: Builder, number: Value, what: str) -> int:
    """An integer that is needed now. If it is an array's size, each size compiles anew."""
    if not is_number(number) or (kind_of(number) is not bool and dtype_of(number).kind not in "iu"):
        raise needs("an integer", number)
    if not isinstance(number, Scalar):
        return int(number)
    if number.expr in k.windows:
        length, last, size = k.windows[number.expr]
        k.check(last, 0, size, "this slice needs index {value}, and its axis has size {stop}")
        return length
    value = _assuming_sizes(k, number.expr)
    if not isinstance(value, Const):
        raise Refusal(f"{what} must be a constant, or the size of an array")
    if value.value > VECTOR_LIMIT:
        raise Refusal(too_long(value.value))
    return int(value.value)


def is_long(k: Builder, value: Value) -> bool:
    """Whether it is an array with too many elements to write out, or an unknown number."""
    if not isinstance(value, View):
        return False
    assumed, count = dict(k.assumed), 1.0
    for _, _, size in value.axes:
        known = integer(k.windows[size][0]) if size in k.windows else _assuming_sizes(k, size)
        count *= known.value if isinstance(known, Const) else math.inf
    # A loop is right for any size, but only a short axis is worth a program of its own.
    for query, taken in list(k.assumed.items()):
        if taken > VECTOR_LIMIT and query not in assumed:
            del k.assumed[query]
            k.long.add(query)
    return count > VECTOR_LIMIT


def too_long(count: int) -> str:
    return (
        f"{count} elements are too many to handle at once, as {VECTOR_LIMIT} could be: use a loop"
    )


def _assuming_sizes(k: Builder, value: Expr) -> Expr:
    if isinstance(value, Query) and value in k.sizes:
        return integer(k.assumed.setdefault(value, k.sizes[value]))
    if isinstance(value, ir.Var) and len(k.sources.get(value, ())) == 1:
        known = _assuming_sizes(k, k.sources[value][0])
        return known if isinstance(known, Const) else value
    if not isinstance(value, Op) or value.name == "range":
        return value
    args = [_assuming_sizes(k, arg) for arg in value.args]
    if not all(isinstance(arg, Const) for arg in args):
        return value
    return (
        k.cast(args[0], value.dtype)
        if value.name == "cast"
        else k.op(value.name, value.dtype, *args)
    )
