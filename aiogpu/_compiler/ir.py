"""A kernel as the front end hands it to a backend: typed, checked, and cut at its barriers.

Expressions have no effects, and each is defined for all operands: integers wrap. The operands of
an operation have one type. Complex numbers and float16 are only moved, taken apart and converted.
No text of the user's is printed from it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiogpu._compiler.source import Line

NUMBERS = (int, float, complex, np.number, np.bool_)
HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
BOOL, INT, UINT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.uint64)
HALF, SINGLE, DOUBLE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


def full_width(kind: type) -> DType:
    """How a number of this type travels to a kernel, which narrows it."""
    if issubclass(kind, complex | np.complexfloating):
        return np.dtype(np.complex128)
    if issubclass(kind, float | np.floating):
        return DOUBLE
    return UINT if issubclass(kind, np.uint64 | np.ulonglong) else INT


class Const(NamedTuple):
    value: Any
    dtype: DType


class Var(NamedTuple):
    name: str
    dtype: DType


class Query(NamedTuple):
    """A number that is fixed for one item of one launch."""

    kind: Literal["index", "local", "group", "extent", "size", "stride"]
    axis: int
    array: str = ""  # whose size or stride
    dtype: DType = INT

    @property
    def name(self) -> str:
        return f"{self.array}_{self.kind}{self.axis}".lstrip("_")


class Op(NamedTuple):
    """Named as NumPy's ufuncs or C's functions are, or `cast`, `bits`, `where` or `complex`."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType


Expr: TypeAlias = Const | Var | Query | Op
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


def integer(value: int) -> Const:
    return Const(value, INT)


class Array(NamedTuple):
    """Memory, or one field of the records in it. The fields of an argument share its name."""

    name: str
    dtype: DType
    space: Literal["argument", "log", "shared", "private", "constant"]
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in bytes
    offset: int = 0
    aligned: bool = True
    data: bytes = b""  # of a constant table
    nbytes: int = 0  # of an array that the kernel makes itself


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
    op: str  # add, min, max, and, or, xor, exchange or cas
    element: Element
    values: tuple[Expr, ...]


class If(NamedTuple):
    test: Expr
    body: Block
    orelse: Block


class Loop(NamedTuple):
    """Counts from 0 up to `trips`, or runs for ever if it has no counter."""

    counter: Var | None
    trips: Expr
    body: Block


class Scope(NamedTuple):
    """A block that can be left early, as `break`, `continue` and `return` do."""

    label: str
    body: Block


class Leave(NamedTuple):
    label: str


STOP = Leave("item")
"""Ends this item. The rest of its group goes on, as if it lay outside the range."""


class Check(NamedTuple):
    """Fails the launch unless `low <= value < stop`."""

    value: Expr
    low: int
    stop: Expr
    message: str  # may name {value} and {stop}
    line: Line
    always: bool = False  # also with check_bounds=False
    stops: bool = True  # if not, the item goes on, and skips its accesses that are out of bounds


class Barrier(NamedTuple):
    """With a target, it also combines a value of each item."""

    line: Line
    target: Var | None = None
    op: str = ""  # add, minimum, maximum or scan
    value: Var | None = None


class Vote(NamedTuple):
    """A barrier that ends the group if all of its items have stopped."""


class Items(NamedTuple):
    """Run by each item in the range. What lies outside these is the same for a whole group."""

    body: Block


Stmt: TypeAlias = (
    Assign | Load | Store | Atomic | If | Loop | Scope | Leave | Check | Barrier | Vote | Items
)
Block: TypeAlias = list[Stmt]


@dataclass(eq=False)
class Program:
    name: str  # a valid name in C
    parameters: list[Array | Var]  # the user's arrays and numbers, then the log
    stepped: tuple[bool, ...]  # for each axis, whether its range has a step other than 1
    group: tuple[int, ...] | None  # None if it cannot tell, so the backend may choose
    body: Block
    longest_run: float  # the most statements that an item can run
    known: dict[str, int]  # the sizes and strides that are the same in all of its launches
    unsure: object  # which checks it makes on the device
    built: dict[object, Any] = field(default_factory=dict)  # the backend's compiled forms

    @functools.cached_property
    def takes_complex(self) -> bool:
        return any(isinstance(p, Var) and p.dtype.kind == "c" for p in self.parameters)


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
    ranges: tuple[range, ...]  # at least one
    layouts: list[Layout | None]  # of each array and number among the arguments
    boxes: list[list[tuple[tuple[slice, ...], bool]]]  # what it uses of each, and if it writes
    log_words: int
    read_log: Callable[[HostArray], None]  # prints, and raises if an item failed
    prepared: Any = None  # the backend's


def walk(block: Block) -> Iterator[Stmt]:
    pending = block[::-1]
    while pending:
        yield (statement := pending.pop())
        if isinstance(statement, If):
            pending += statement.orelse[::-1]
        if isinstance(statement, If | Loop | Scope | Items):
            pending += statement.body[::-1]


def map_blocks(statement: Stmt, change: Callable[[Block], Block]) -> Stmt:
    if isinstance(statement, If):
        return If(statement.test, change(statement.body), change(statement.orelse))
    if isinstance(statement, Loop | Scope | Items):
        return statement._replace(body=change(statement.body))
    return statement


def leaves(values: Iterable[Expr]) -> Iterator[Var | Query]:
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, Op):
            pending += value.args
        elif not isinstance(value, Const):
            yield value


def reads(statement: Stmt) -> Iterator[Var | Query]:
    """What a statement's own expressions read."""
    match statement:
        case Assign():
            return leaves([statement.value])
        case Load():
            return leaves(statement.element.indices)
        case Store():
            return leaves([*statement.element.indices, statement.value])
        case Atomic():
            return leaves([*statement.element.indices, *statement.values])
        case If():
            return leaves([statement.test])
        case Loop():
            return leaves([statement.trips])
        case Check():
            return leaves([statement.value, statement.stop])
        case Barrier(value=Var() as value):
            return leaves([value])
    return leaves([])


def target(statement: Stmt) -> Var | None:
    """The variable that a statement sets."""
    return statement.counter if isinstance(statement, Loop) else getattr(statement, "target", None)


def variables(block: Block) -> list[Var]:
    found = (v for statement in walk(block) for v in (target(statement), *reads(statement)))
    return [variable for variable in dict.fromkeys(found) if isinstance(variable, Var)]


def accesses(block: Block) -> Iterator[Load | Store | Atomic]:
    return (statement for statement in walk(block) if isinstance(statement, Load | Store | Atomic))


def own_arrays(block: Block) -> list[Array]:
    """The shared, private and constant arrays, each as the widest type that it is taken for."""
    found = sorted((s.element.array for s in accesses(block)), key=lambda a: a.dtype.itemsize)
    arrays = {array.name: array for array in found}
    return [array for array in arrays.values() if array.space not in ("argument", "log")]


def written(block: Block) -> set[str]:
    return {s.element.array.name for s in accesses(block) if not isinstance(s, Load)}


def stops(block: Block) -> bool:
    return any(statement is STOP for statement in walk(block))


def identity(op: str, dtype: DType) -> Const:
    """What an item outside the range contributes to a reduction."""
    if op in ("add", "scan"):
        return Const(0, dtype)
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return Const(high if op == "minimum" else low, dtype)
