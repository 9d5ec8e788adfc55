"""Collects a program's statements."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from aiogpu._compiler import ir, log
from aiogpu._compiler.frontend.values import Frame, Site, Value
from aiogpu._compiler.ir import (
    BOOL,
    HALF,
    INT,
    SINGLE,
    UINT,
    Array,
    Block,
    Const,
    DType,
    Expr,
    Op,
    Query,
    Var,
    integer,
)
from aiogpu._compiler.source import Line, Refusal
from aiogpu._compiler.watching import Path, Watches

SPACE_LIMITS = {"shared": 48 << 10, "private": 16 << 10, "constant": 256 << 10}  # bytes
_INLINE = 16  # operations, in an expression that gets no variable of its own
_STATEMENTS = 200_000
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}


class DeadEnd(Exception):
    """No item gets past this point, as after `return` or `raise`."""


class Edge(NamedTuple):
    """One of the paths that meet after a branch, a loop or a call."""

    block: Block  # where it ends
    names: dict[str, Value]
    value: Value


class Builder(ABC):
    """A variable is set once, or on each of the paths that meet. So no expression goes stale."""

    frame: Frame

    def __init__(
        self, line: Line, group: tuple[int, ...], ndim: int, sizes: Mapping[Query, int]
    ) -> None:
        self.line = line
        self.group = group
        self.ndim = ndim  # of the range; with none, the group still has one axis
        self.knows_its_group = False
        self.block: Block = []
        self.exits: list[tuple[str, Edge]] = []  # by the label of the scope that they leave
        self.callers: list[Frame] = []  # of the running frame
        self.loop_depth = 0
        self.clock = 0
        self.sources: dict[Var, tuple[Expr, ...]] = {}  # each equals one of its expressions
        self.printouts: list[log.Printout] = []
        self.watches = Watches()
        self.passed: dict[Path, Value] = {}  # numbers from outside that arrive as arguments
        self.labels: dict[str, str] = {}  # of arrays, as the source names them
        self.births: dict[str, tuple[int, Line]] = {}  # of the kernel's own arrays
        self.shared_arrays = 0
        self.tables: dict[object, Array] = {}
        self.sizes = sizes  # of this launch's arrays
        self.assumed: dict[Query, int] = {}  # the sizes that the program is only right for
        self.long: set[Query] = set()  # those that it takes to be more than a vector's
        # By the length of a slice such as `x[i : i + 3]`: what that is unless the axis cuts it
        # short, its last index, and the size of the axis.
        self.windows: dict[Expr, tuple[int, Expr, Expr]] = {}

    @abstractmethod
    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        """Lower a call of anything that a kernel can call."""

    def name(self, prefix: str) -> str:
        self.clock += 1
        if self.clock > _STATEMENTS:
            raise Refusal("the kernel is too large once its helpers and tuples are written out")
        return f"{prefix}{self.clock}"

    def sites(self) -> frozenset[Site]:
        """For a list or a struct that is being made."""
        return frozenset([tuple(frame.node for frame in (*self.callers, self.frame))])

    def variable(self, dtype: DType) -> Var:
        return Var(self.name("v"), dtype)

    def emit(self, statement: ir.Stmt) -> None:
        self.block.append(statement)

    @contextlib.contextmanager
    def into(self, block: Block) -> Iterator[None]:
        """Emit into another block, up to any dead end."""
        outer, self.block = self.block, block
        try:
            with contextlib.suppress(DeadEnd):
                yield
        finally:
            self.block = outer

    def when(self, test: Expr) -> contextlib.AbstractContextManager[None]:
        """What is emitted inside runs only if `test` holds."""
        self.emit(statement := ir.If(test, [], []))
        return self.into(statement.body)

    def leave(self, label: str, value: Value = None) -> NoReturn:
        self.emit(moves := ir.Scope("", []))  # filled in once all the paths are known
        self.emit(ir.Leave(label))
        self.exits.append((label, Edge(moves.body, self.frame.names, value)))
        raise DeadEnd

    def fail(self, message: str) -> NoReturn:
        """Fail the launch if an item gets here."""
        self.emit(ir.Check(integer(0), 0, integer(0), message, self.line, always=True))
        self.emit(ir.STOP)
        raise DeadEnd

    def check(self, value: Expr, low: int, stop: Expr, message: str, **how: bool) -> None:
        """Fail the launch unless `low <= value < stop`."""
        if isinstance(value, Const) and isinstance(stop, Const):
            if low <= value.value < stop.value:
                return
            message = message.replace("{value}", str(value.value)).replace(
                "{stop}", str(stop.value)
            )
            if not self.loop_depth:  # where a first turn's constants may not be the last's
                raise Refusal(message)
            self.fail(message)
        self.emit(ir.Check(value, low, stop, message, self.line, **how))

    def keep_constant(self, *values: Expr) -> None:
        """If these are made only of `passed` numbers, have the planner try constants instead."""
        leaves = set(ir.leaves(values))
        if leaves and leaves <= {number.expr for number in self.passed.values()}:
            raise Refusal("this has to be a constant")

    def hold(self, value: Expr) -> Var:
        self.emit(ir.Assign(held := self.variable(value.dtype), value))
        self.sources[held] = (value,)
        return held

    def op(self, name: str, dtype: DType, *args: Expr) -> Expr:
        whole = dtype.kind in "biu" and args[-1].dtype.kind in "biu"
        if whole and all(isinstance(arg, Const) for arg in args) and hasattr(np, name):
            with np.errstate(all="ignore"):
                return Const(getattr(np, name)(*map(as_numpy, args)).item(), dtype)  # type: ignore[arg-type]
        if whole and name in _NEUTRAL:
            if args[1] == Const(_NEUTRAL[name], dtype):
                return args[0]
            if name in ("add", "multiply") and args[0] == Const(_NEUTRAL[name], dtype):
                return args[1]
        # A small expression of integers is cheaper to work out again than to keep past a barrier.
        result = Op(name, args, dtype)
        return result if whole and _size(result) <= _INLINE else self.hold(result)

    def test(self, name: str, a: Expr, b: Expr | int) -> Expr:
        return self.op(name, BOOL, a, Const(b, a.dtype) if isinstance(b, int) else b)

    def integers(self, name: str, a: Expr, b: Expr | int) -> Expr:
        return self.op(name, a.dtype, a, Const(b, a.dtype) if isinstance(b, int) else b)

    def negation(self, test: Expr) -> Expr:
        return self.op("bitwise_xor", BOOL, test, ir.TRUE)

    def where(self, test: Expr, a: Expr, b: Expr) -> Expr:
        if isinstance(test, Const):
            return a if test.value else b
        return self.op("where", a.dtype, test, a, b)

    def part(self, value: Expr, name: str) -> Expr:
        """`real` or `imag`."""
        if value.dtype.kind != "c":
            return value if name == "real" else Const(0, value.dtype)
        dtype = np.finfo(value.dtype).dtype
        if isinstance(value, Const):
            return Const(getattr(complex(value.value), name), dtype)
        return Op(name, (value,), dtype)

    def cast(self, value: Expr, dtype: DType) -> Expr:
        """As `astype` does, but a float saturates at 64 bits on its way to an integer."""
        source = value.dtype
        if source == dtype:
            return value
        if isinstance(value, Const) and not (source.kind in "fc" and dtype.kind in "iu"):
            number = as_numpy(value)
            with np.errstate(all="ignore"):
                return Const(
                    (number if dtype.kind in "bc" else number.real).astype(dtype).item(), dtype
                )
        if dtype.kind == "c":
            parts = (
                self.cast(self.part(value, n), np.finfo(dtype).dtype) for n in ("real", "imag")
            )
            return self.op("complex", dtype, *parts)
        if source.kind == "c":
            real = self.cast(self.part(value, "real"), dtype)
            if dtype != BOOL:
                return real
            return self.integers("bitwise_or", real, self.cast(self.part(value, "imag"), BOOL))
        if HALF in (source, dtype) and SINGLE not in (source, dtype) and source != ir.DOUBLE:
            return self.cast(self.cast(value, SINGLE), dtype)
        if dtype == BOOL:
            return self.test("not_equal", value, 0)
        if source.kind == "f" and dtype.kind in "iu" and dtype not in (INT, UINT):
            return self.cast(self.cast(value, INT), dtype)
        return self.op("cast", dtype, value)

    def allocate(
        self, space: Value, shape: tuple[int, ...], dtype: DType, data: bytes = b""
    ) -> Array:
        """An array of the kernel's own. Only a shared one starts as zeros."""
        if (nbytes := math.prod(shape) * dtype.itemsize) > SPACE_LIMITS[space]:
            raise Refusal(too_much(nbytes, space))
        # A shared array keeps its name when a loop around it is lowered again.
        self.shared_arrays += space == "shared"
        name = f"shared{self.shared_arrays}" if space == "shared" else self.name(space)
        steps = itertools.accumulate(shape[:0:-1], int.__mul__, initial=dtype.itemsize)
        strides = tuple(map(integer, steps))[::-1][: len(shape)]
        self.births[name] = self.clock, self.line
        self.labels[name] = f"a {space} array"
        return Array(
            name, dtype, space, tuple(map(integer, shape)), strides, data=data, nbytes=nbytes
        )


def too_much(nbytes: int, space: str) -> str:
    return f"{nbytes} bytes of {space} arrays is too much; {SPACE_LIMITS[space]} will fit"


def as_numpy(constant: Const) -> np.generic:
    return constant.dtype.type(constant.value)  # type: ignore[no-any-return]


def _size(value: Expr) -> int:
    return 1 + sum(map(_size, value.args)) if isinstance(value, Op) else 0
