"""`print`: an item writes its numbers to the log, and the host makes the line from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from aiogpu._compiler import ir, log
from aiogpu._compiler.frontend import vectors
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import expr_of
from aiogpu._compiler.frontend.values import (
    List,
    Mixed,
    Scalar,
    Struct,
    Value,
    View,
    is_constant,
    needs,
    options_of,
    scalar,
)
from aiogpu._compiler.ir import DOUBLE, INT, Element, Expr, integer
from aiogpu._compiler.source import Refusal


@dataclass(frozen=True, eq=False)
class Formatted:
    """An f-string, which only `print` can use."""

    template: str
    values: tuple[Value, ...]


def print_(k: Builder, *values: Value, sep: Value = " ", end: Value = "\n") -> None:
    if not (isinstance(sep, str) and isinstance(end, str)):
        raise Refusal("print takes constant strings for sep and end")
    words: list[Expr] = [integer(len(k.printouts) + 1)]
    readers = [_reader(k, value, words) for value in values]
    k.printouts.append(lambda record: print(*[read(record) for read in readers], sep=sep, end=end))
    start, count = k.variable(INT), integer(len(words))
    k.emit(ir.Atomic(start, "add", Element(log.WORDS, (integer(1),)), (count,)))
    with k.when(k.test("less_equal", start, log.PRINT_WORDS - len(words))):
        for offset, word in enumerate(words, log.HEADER):
            k.emit(ir.Store(Element(log.WORDS, (k.integers("add", start, offset),)), word))


def _reader(k: Builder, value: Value, words: list[Expr]) -> Callable[[Iterator[int]], object]:
    """Add a value's words, and return what makes it again from them on the host."""
    if is_constant(value):
        return lambda record: list(value) if isinstance(value, List) else value
    if isinstance(value, Mixed):
        if any(isinstance(option, View) for option in options_of(value)):
            return _reader(k, vectors.array(k, tuple(vectors.read(k, value).tolist())), words)
        pairs: Value = _reader(
            k, tuple((scalar(test), option) for test, option in value.options), words
        )
        return lambda record: next(option for holds, option in pairs(record) if holds)
    if isinstance(value, Scalar):
        dtype, kind, expr = value.expr.dtype, value.kind, expr_of(value)
        if dtype.kind not in "fc":
            words.append(k.cast(expr, INT))
            return lambda record: kind(np.int64(next(record)).astype(dtype))
        names = ("real", "imag")[: 1 + (dtype.kind == "c")]
        words += [k.op("bits", INT, k.cast(k.part(expr, name), DOUBLE)) for name in names]
        return lambda record: kind(
            _float(record) if dtype.kind == "f" else complex(_float(record), _float(record))
        )
    if isinstance(value, View):
        grid = vectors.read(k, value)
        flat = _reader(k, tuple(grid.flat), words)
        return lambda record: np.array(flat(record), value.dtype).reshape(grid.shape)
    if isinstance(value, Formatted):
        inner: Value = _reader(k, value.values, words)
        return lambda record: value.template.format(*inner(record))
    if isinstance(value, Struct):
        fields: Value = _reader(k, tuple(value.fields.values()), words)
        shown = f"{value.cls.__name__}({', '.join(f'{name}={{}}' for name in value.fields)})"
        return lambda record: shown.format(*fields(record))
    if not isinstance(value, tuple):
        raise needs("something that can be printed", value)
    parts = [_reader(k, item, words) for item in value]
    return lambda record: (list if isinstance(value, List) else tuple)(
        read(record) for read in parts
    )


def _float(record: Iterator[int]) -> float:
    return float(np.int64(next(record)).view(DOUBLE))
