"""Collects a program's statements, and makes its accesses to memory safe."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiogpu._compiler import ir, log
from aiogpu._compiler.frontend.numbers import binary, cast, common, part, widened
from aiogpu._compiler.frontend.source import Line, Refusal
from aiogpu._compiler.ir import BOOL, INT, UINT, Array, Block, Const, DType, Element, Expr, Var

FAILED = Var("failed", BOOL)  # whether this item has gone out of bounds
_SIMPLE = 40  # nodes, in an expression that stands in for a variable


def integer(value: int) -> Const:
    return Const(value, INT)


class Builder:
    line: Line

    def __init__(self, types: dict[object, Var], checks: frozenset[int]) -> None:
        self.block: Block = []
        self.types = types  # of variables, kept from the last attempt
        self.widened = False  # whether this attempt changed one, and so has to be repeated
        self.checks = checks  # the sites to check on the device
        self.sites: list[log.Site] = []
        self.accesses: list[tuple[Element, bool]] = []  # and whether each writes
        self.prints: list[tuple[Any, ...]] = []
        self.scratch: list[Array] = []
        self.bounds: dict[Var, tuple[Expr, ...]] = {}
        self.fixed: set[Var] = set()  # variables that keep their value wherever they are in scope
        self.labels: dict[Array, str] = {}
        self._numbers = itertools.count()

    def emit(self, statement: ir.Stmt) -> None:
        self.block.append(statement)

    @contextlib.contextmanager
    def into(self, block: Block) -> Iterator[Block]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def when(self, test: Expr) -> contextlib.AbstractContextManager[Block]:
        """What is emitted inside runs only if `test` holds."""
        self.emit(statement := ir.If(test, [], []))
        return self.into(statement.body)

    def temporary(self, dtype: DType) -> Var:
        return Var(f"t{next(self._numbers)}", dtype)

    def variable(self, key: object, dtype: DType) -> Var:
        """A variable of the source, whose type is wide enough for all that it is given."""
        old = self.types.get(key)
        if old is None:
            self.types[key] = Var(f"v{len(self.types)}", dtype)
        elif common(old.dtype, dtype) != old.dtype:
            self.types[key] = Var(old.name, common(old.dtype, dtype))
            self.widened = True
        return self.types[key]

    def is_fixed(self, value: Expr) -> bool:
        """Whether the expression can be used again later, in place of its value."""
        nodes = [value]
        for node in nodes:  # grows as it goes
            if len(nodes) > _SIMPLE or (isinstance(node, Var) and node not in self.fixed):
                return False
            nodes += getattr(node, "args", ())
        return isinstance(value, Const | Var) or value.dtype == INT

    def hold(self, value: Expr) -> Expr:
        """The value as it is now, to use more than once."""
        if self.is_fixed(value):
            return value
        self.emit(ir.Assign(held := self.temporary(value.dtype), value))
        self.bounds[held] = (value,)
        self.fixed.add(held)
        return held

    def size(self, array: Array, axis: int) -> Expr:
        return integer(array.shape[axis]) if array.shape else ir.Query("size", axis, array.name)

    def element(self, array: Array, index: Any) -> Element:
        indices = index if type(index) is tuple else (index,)
        if len(indices) != array.ndim:
            raise Refusal(
                f"{self.labels[array]} has {array.ndim} axes and takes an index for each, "
                f"not {len(indices)}"
            )
        resolved = []
        for axis, value in enumerate(indices):
            if not isinstance(value, Expr) or value.dtype.kind not in "iu":
                raise Refusal("an index must be an integer: convert with int(), or divide with //")
            if isinstance(value, Const) and value.value < 0:
                value = binary("add", self.size(array, axis), value)
            resolved.append(self.hold(cast(value, INT)))
        return Element(array, tuple(resolved))

    def load(self, element: Element) -> Expr:
        dtype = element.array.dtype
        loaded = self.temporary(dtype)
        self.emit(ir.Assign(loaded, Const(0, dtype)))  # in case the load is skipped
        with self._checked(element, write=False):
            self.emit(ir.Load(loaded, element))
        self.fixed.add(loaded)
        if widened(dtype) == dtype:
            return loaded
        self.emit(ir.Assign(wide := self.temporary(INT), cast(loaded, INT)))
        self.bounds[wide] = tuple(map(integer, (np.iinfo(dtype).min, np.iinfo(dtype).max + 1, 1)))
        self.fixed.add(wide)
        return wide

    def store(self, element: Element, value: Expr) -> None:
        value = cast(value, element.array.dtype)
        with self._checked(element, write=True):
            self.emit(ir.Store(element, value))

    def atomic(self, op: str, element: Element, *values: Expr) -> list[Expr]:
        """The old value, in two parts if it is complex."""
        dtype = element.array.dtype
        if dtype.itemsize < 4 or (dtype.kind == "c" and op != "add"):
            raise Refusal(f"atomic_{op} does not work on {dtype}")
        values = tuple(self.hold(cast(value, dtype)) for value in values)
        parts = [(part(values[0], n),) for n in ("real", "imag")] if dtype.kind == "c" else [values]
        olds = [self.temporary(operands[0].dtype) for operands in parts]
        self.block += [ir.Assign(old, Const(0, old.dtype)) for old in olds]
        with self._checked(element, write=True):
            for number, operands in enumerate(parts):
                self.emit(ir.Atomic(olds[number], op, element, operands, number))
        return [cast(old, widened(old.dtype)) for old in olds]

    def print(self, values: tuple[Any, ...]) -> None:
        self.prints.append(values)
        words: list[Expr] = [integer(len(self.prints))]
        for value in log.numbers_in(values):
            words += (
                [part(value, n) for n in ("real", "imag")] if value.dtype.kind == "c" else [value]
            )
        start, count = self.temporary(INT), integer(len(words))
        self.emit(ir.Atomic(start, "add", Element(log.INTEGERS, (integer(1),)), (count,), 0))
        with self.when(binary("less_equal", start, integer(log.PRINT_WORDS - len(words)))):
            for offset, word in enumerate(words, log.HEADER):
                array = log.FLOATS if word.dtype.kind == "f" else log.INTEGERS
                position = binary("add", start, integer(offset))
                self.emit(ir.Store(Element(array, (position,)), cast(word, array.dtype)))

    @contextlib.contextmanager
    def _checked(self, element: Element, write: bool) -> Iterator[None]:
        """An access that is out of bounds is skipped, and noted in the log."""
        self.accesses.append((element, write))
        with contextlib.ExitStack() as stack:
            for axis, index in enumerate(element.indices):
                site = log.Site(element, axis, self.labels[element.array], self.line)
                self.sites.append(site)
                if len(self.sites) - 1 in self.checks:
                    size = self.size(element.array, axis)
                    inside = binary("less", cast(index, UINT), cast(size, UINT))
                    self.emit(check := ir.If(inside, [], self._report(index, len(self.sites))))
                    stack.enter_context(self.into(check.body))
            yield

    @staticmethod
    def _report(index: Expr, number: int) -> Block:
        # One plain store: a million items may fail at once, and atomics would queue on the bus.
        limit = 2 ** (log.INDEX_BITS - 1) - 1
        clipped = binary("maximum", binary("minimum", index, integer(limit)), integer(-limit))
        word = binary(
            "add", binary("multiply", clipped, integer(2**log.SITE_BITS)), integer(number)
        )
        return [
            ir.Store(Element(log.INTEGERS, (integer(0),)), word),
            ir.Assign(FAILED, Const(True, BOOL)),
        ]
