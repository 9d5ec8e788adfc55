"""A kernel as the front end hands it to a backend: typed, checked, and cut at its barriers.

Expressions have no effects, and the operands of an operation have one type unless it says
otherwise. No text of the user's appears in it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

NUMBERS = (int, float, complex, np.number, np.bool_)
HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
BOOL, INT, UINT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.uint64)


def full_width(kind: type) -> DType:
    """How a number of this type travels to a kernel, which narrows it."""
    if issubclass(kind, complex | np.complexfloating):
        return np.dtype(np.complex128)
    if issubclass(kind, float | np.floating):
        return np.dtype(np.float64)
    return UINT if issubclass(kind, np.uint64 | np.ulonglong) else INT


class Const(NamedTuple):
    value: Any
    dtype: DType


class Var(NamedTuple):
    name: str
    dtype: DType


class Query(NamedTuple):
    """A number that is fixed for one item of one launch."""

    kind: Literal["index", "local", "group", "extent", "size"]
    axis: int
    array: str = ""  # whose size
    dtype: DType = INT


class Op(NamedTuple):
    """Named as NumPy's ufuncs are, plus `cast`, `where`, `complex`, `real` and `imag`."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType


Expr: TypeAlias = Const | Var | Query | Op


class Array(NamedTuple):
    name: str
    dtype: DType
    ndim: int
    space: Literal["argument", "log", "shared", "private"]
    shape: tuple[int, ...] = ()  # of shared and private arrays
    dense: bool = True  # whether neighbours on the last axis are adjacent in memory


class Element(NamedTuple):
    array: Array
    indices: tuple[Expr, ...]


class Assign(NamedTuple):
    target: Var
    value: Expr


class Load(NamedTuple):
    target: Var
    element: Element


class Store(NamedTuple):
    element: Element
    value: Expr


class Atomic(NamedTuple):
    target: Var  # gets the old value
    op: str  # add, min, max, exchange or cas
    element: Element
    values: tuple[Expr, ...]
    part: int  # of a complex element: 0 is real, 1 imaginary


class If(NamedTuple):
    test: Expr
    body: Block
    orelse: Block


class Loop(NamedTuple):
    """Over `range(*bounds)`, or for ever if it has no counter."""

    counter: Var | None
    bounds: tuple[Expr, ...]
    body: Block


class Jump(NamedTuple):
    word: Literal["break", "continue"]


class Barrier(NamedTuple):
    """With a target, it also combines a value of each item."""

    where: Any  # in the user's source
    target: Var | None = None
    op: str = ""  # add, minimum or maximum
    value: Var | None = None


class Items(NamedTuple):
    """Run by each item in the range. What lies outside these is the same for a whole group."""

    body: Block


Stmt: TypeAlias = Assign | Load | Store | Atomic | If | Loop | Jump | Barrier | Items
Block: TypeAlias = list[Stmt]


@dataclass(eq=False)
class Program:
    name: str  # a valid name in C
    parameters: list[Array | Var]  # the user's arguments, then views of the log
    scratch: list[Array]  # shared and private arrays, which start as zeros
    ndim: int
    group: tuple[int, ...] | None  # None if it cannot tell, so the backend may choose
    body: Block
    built: dict[object, Any] = field(default_factory=dict)  # the backend's compiled forms


class Layout(NamedTuple):
    """Where the elements of a device array lie, relative to its first."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int


@dataclass(eq=False)
class Plan:
    """All of a launch but its arrays' addresses and its scalars."""

    program: Program
    ranges: tuple[range, ...]
    layouts: list[Layout | None]  # of each argument
    boxes: list[list[tuple[tuple[slice, ...], bool]]]  # what it uses of each, and if it writes
    log_words: int
    read_log: Callable[[HostArray], None]  # prints, and raises for an index out of bounds
    prepared: Any = None  # the backend's


def walk(block: Block) -> Iterator[Stmt]:
    for statement in block:
        yield statement
        yield from walk(getattr(statement, "body", []))
        yield from walk(getattr(statement, "orelse", []))


def leaves(node: Any) -> Iterator[Var | Query]:
    """What a statement's own expressions read, or an expression."""
    if isinstance(node, Var | Query):
        yield node
    elif isinstance(node, tuple) and not isinstance(node, Const | Array):
        assigns = hasattr(node, "target") or isinstance(node, Loop)
        for name, part in zip(getattr(node, "_fields", [""] * len(node)), node, strict=True):
            if not (assigns and name in ("target", "counter", "where")):
                yield from leaves(part)


def target(statement: Stmt) -> Var | None:
    """The variable that a statement sets."""
    return getattr(statement, "target", None) or getattr(statement, "counter", None)


def written(block: Block) -> set[Array]:
    return {s.element.array for s in walk(block) if isinstance(s, Store | Atomic)}


def tallies(block: Block) -> set[Array]:
    """The arguments that are only added to, by atomics whose result nobody reads."""
    read = {leaf for statement in walk(block) for leaf in leaves(statement)}
    others = {
        s.element.array
        for s in walk(block)
        if isinstance(s, Load | Store)
        or (isinstance(s, Atomic) and (s.op != "add" or s.target in read))
    }
    return {array for array in written(block) - others if array.space == "argument"}


def read_before_set(block: Block, done: set[Var]) -> set[Var]:
    """The variables whose earlier values a block may need. Adds those it sets to `done`."""
    needed: set[Var] = set()
    for statement in block:
        needed |= {v for v in leaves(statement) if isinstance(v, Var)} - done
        if isinstance(statement, If):
            a, b = set(done), set(done)
            needed |= read_before_set(statement.body, a) | read_before_set(statement.orelse, b)
            done |= a & b
        elif isinstance(statement, Loop):
            needed |= read_before_set(statement.body, done | {*filter(None, [statement.counter])})
        elif variable := target(statement):
            done.add(variable)
    return needed


def identity(op: str, dtype: DType) -> Const:
    """What an item outside the range contributes to a reduction."""
    if op == "add":
        return Const(0, dtype)
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return Const(high if op == "minimum" else low, dtype)
