"""Tuples, ranges and the other things that can be looped over."""

import functools
from collections.abc import Callable, Container

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.frontend import arrays, paths
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import as_index, cast, expr_of
from aiogpu._compiler.frontend.values import (
    Consumer,
    Generator,
    Mixed,
    Scalar,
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
)
from aiogpu._compiler.ir import INT, UINT, Const, Expr, Op, integer
from aiogpu._compiler.source import Refusal

_SHORT = 4  # elements, in a vector whose loops are written out
_LONGEST = 4096  # items, in a sequence that is written out


def ranging(k: Builder, *args: Value) -> Sequence:
    """`range`."""
    numbers = [option for arg in args for option in options_of(arg)]
    if not 1 <= len(args) <= 3 or not all(
        is_number(n) and dtype_of(n).kind in "biu" for n in numbers
    ):
        raise Refusal("range() takes one to three integers")
    start, stop, step = (as_index(k, n) for n in (*[0] * (len(args) == 1), *args, 1)[:3])
    if step == integer(0):
        raise Refusal("the step of range() must not be zero")

    def item(position: Value) -> Value:
        value = k.integers("add", start, k.integers("multiply", expr_of(position), step))
        if isinstance(value, Const):
            return value.value
        k.sources[held := k.hold(value)] = (Op("range", (start, stop, step), INT),)
        return Scalar(held, int)

    bounds = tuple(scalar(bound, int) for bound in (start, stop, step))
    return Sequence(scalar(_length(k, start, stop, step), int), item, bounds=bounds)


def _length(k: Builder, start: Expr, stop: Expr, step: Expr) -> Expr:
    """Worked out in unsigned integers, since the ends may be more than 2**63 apart."""
    if (start, step) == (integer(0), integer(1)):
        return k.integers("maximum", stop, 0)
    rising = k.test("greater", step, 0)
    low, high = k.where(rising, start, stop), k.where(rising, stop, start)
    stride = k.cast(k.where(rising, step, k.op("negative", INT, step)), UINT)
    distance = k.cast(k.integers("subtract", k.integers("maximum", high, low), low), UINT)
    count = k.integers("floor_divide", distance, stride)
    if stride != Const(1, UINT):
        count = k.integers(
            "add",
            count,
            k.cast(k.test("not_equal", k.integers("remainder", distance, stride), 0), UINT),
        )
    return k.cast(k.integers("minimum", count, 2**63 - 1), INT)


def as_sequence(k: Builder, value: Value) -> Sequence:
    if isinstance(value, Sequence):
        return value
    if isinstance(value, range):
        return ranging(k, value.start, value.stop, value.step)
    if isinstance(value, View) and value.axes:
        size, *_ = value.axes
        short = isinstance(size.size, Const) and size.size.value <= _SHORT
        row = functools.partial(arrays.subscript, k, value)
        return Sequence(scalar(size.size, int), row, short, (value,))
    found = tuple(items(k, value)) if isinstance(value, Generator | Mixed) else as_tuple(value)
    if isinstance(value, View) and value.dtype.names:
        found = tuple(arrays.subscript(k, value, name) for name in value.dtype.names)
    if found is None:
        raise needs("a tuple, a range or an array", value)
    return Sequence(len(found), found.__getitem__, True, found)


def items(k: Builder, value: Value) -> list[Value]:
    """All the items of something whose length is a constant."""
    if isinstance(value, Mixed):
        if isinstance(found := paths.each(k, lambda one: tuple(items(k, one)), value), Mixed):
            raise Refusal("this does not have the same length on every path")
        return list(found)
    if isinstance(value, Generator):
        produced: list[Value] = []
        value.produce(functools.partial(_for_all, k), _constant_filter, produced.append)
        return produced
    sequence = as_sequence(k, value)
    length = arrays.constant(k, sequence.length, "the length of this")
    if length > _LONGEST:
        raise Refusal(f"{length} items are too many to write out: use a for loop over range()")
    return [sequence.item(position) for position in range(length)]


def _for_all(k: Builder, value: Value, consume: Consumer) -> None:
    for item in items(k, value):
        consume(item)


def _constant_filter(test: Expr, then: Callable[[], None]) -> None:
    if not isinstance(test, Const):
        raise Refusal("a comprehension needs a fixed length, so its `if` must be a constant")
    if test.value:
        then()


def iterate(
    k: Builder, value: Value, body: Callable[[Value, str], None], kept: Container[str]
) -> None:
    """Lower a `for` loop. Its body is given an item, and the label that `continue` leaves."""
    if isinstance(value, Mixed):
        paths.each(k, lambda option: iterate(k, option, body, kept), value)
        return

    def turn(item: Value) -> None:
        paths.join(k, paths.scope(k, functools.partial(body, item)), k.clock)

    if isinstance(value, Generator):
        value.produce(
            lambda inner, consume: iterate(k, inner, lambda item, _: consume(item), kept),
            lambda test, then: paths.choose(k, test, then, lambda: None),
            turn,
        )
        return
    sequence = as_sequence(k, value)
    if sequence.unrolled:
        for position in range(arrays.constant(k, sequence.length, "the length of this")):
            turn(sequence.item(position))
    elif (trips := expr_of(sequence.length)) != integer(0):
        counter = k.variable(INT)
        k.sources[counter] = (Op("range", (integer(0), trips, integer(1)), INT),)
        paths.loop(
            k, counter, trips, lambda label: body(sequence.item(Scalar(counter, int)), label), kept
        )


def pick(k: Builder, choices: tuple[Value, ...], index: Value) -> Value:
    """`choices[index]`."""
    if not all(is_number(n) and dtype_of(n).kind in "biu" for n in options_of(index)):
        raise Refusal("an index must be an integer: convert with int(), or divide with //")
    if not choices:
        raise Refusal("an empty tuple cannot be indexed")
    whole = index if isinstance(index, Mixed) else scalar(as_index(k, index), int)
    return _picked(k, choices, arrays.position(k, whole, integer(len(choices)), "a tuple"))


def _picked(k: Builder, choices: tuple[Value, ...], position: Expr) -> Value:
    if isinstance(position, Const):
        return choices[position.value]
    first = choices[0]
    if isinstance(first, tuple) and all(
        type(c) is type(first) and len(c) == len(first) for c in choices
    ):
        return type(first)(_picked(k, column, position) for column in zip(*choices, strict=True))
    known = all(
        is_number(c) and not isinstance(c, Scalar) and type(c) is kind_of(c) for c in choices
    )
    if known and len({type(choice) for choice in choices}) == 1:
        # Python's integers may need 64 bits with no sign, and then all of them are held so.
        unsigned = UINT in map(dtype_of, choices)
        if not unsigned or min(choices) >= 0:
            dtype = UINT if unsigned else dtype_of(first)
            host = np.array([cast(k, choice, dtype)[0] for choice in choices], dtype)
            entry = arrays.load(k, ir.Element(arrays.table(k, host, "a tuple").array, (position,)))
            return Scalar(entry.expr, type(first))
    half = len(choices) // 2
    if not half:
        return first
    return paths.choose(
        k,
        k.test("less", position, half),
        lambda: _picked(k, choices[:half], position),
        lambda: _picked(k, choices[half:], k.integers("subtract", position, half)),
    )


def zipped(k: Builder, *values: Value, strict: bool = False) -> Sequence:
    parts = [as_sequence(k, value) for value in values]
    lengths = [expr_of(part.length) for part in parts] or [integer(0)]
    unrolled = any(part.unrolled for part in parts)
    for length in lengths[1:] if strict else ():
        differ = k.cast(k.test("not_equal", length, lengths[0]), INT)
        k.check(differ, 0, integer(1), "the arguments of zip() differ in length", always=True)
    shortest = functools.reduce(functools.partial(k.integers, "minimum"), lengths)
    return Sequence(
        scalar(shortest, int), lambda n: tuple(p.item(n) for p in parts), unrolled, values
    )


def enumerated(k: Builder, iterable: Value, start: Value = 0) -> Sequence:
    inner, first = as_sequence(k, iterable), as_index(k, start)

    def item(position: Value) -> Value:
        return scalar(k.integers("add", first, expr_of(position)), int), inner.item(position)

    return Sequence(inner.length, item, inner.unrolled, (iterable,))


def backwards(k: Builder, sequence: Value, /) -> Sequence:
    inner = as_sequence(k, sequence)
    length = arrays.constant(k, inner.length, "its length") if inner.unrolled else inner.length
    last = k.integers("subtract", expr_of(length), 1)

    def item(position: Value) -> Value:
        return inner.item(scalar(k.integers("subtract", last, expr_of(position)), int))

    return Sequence(length, item, inner.unrolled, (sequence,))


def mapped(k: Builder, function: Value, /, *iterables: Value) -> Sequence:
    inner = zipped(k, *iterables)
    return Sequence(
        inner.length, lambda n: k.call(function, *inner.item(n)), inner.unrolled, iterables
    )
