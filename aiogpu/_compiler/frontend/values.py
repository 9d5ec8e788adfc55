"""What a name or an expression stands for while a kernel is compiled.

A constant is the Python object itself, and a tuple is a tuple. The classes here stand for the rest.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiogpu._compiler.ir import INT, NUMBERS, UINT, Array, Const, DType, Expr
from aiogpu._compiler.source import Refusal, Source
from aiogpu._compiler.watching import Path, Reader

Value: TypeAlias = Any
"""Any Python object can be a constant, so no narrower type would be true."""

Site: TypeAlias = tuple[ast.AST | None, ...]
"""An expression, after the calls that led to it."""

PYTHON = (bool, int, float, complex)
VECTOR_LIMIT = 64  # elements, since arithmetic on a vector is written out for each


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number that is known only when the kernel runs, with the type that Python would give it.

    A Python int has 64 bits. It is unsigned if it comes from a number of 2**63 or more.
    """

    expr: Expr
    kind: type


@dataclass(frozen=True, eq=False)
class Mixed:
    """A value whose type depends on the path taken, as after `total = 0.0` and `total += x[i]`."""

    options: tuple[tuple[Expr, Value], ...]  # exactly one of the tests holds
    casts: dict[DType, Expr] = field(default_factory=dict)  # whichever number it is, converted


class Axis(NamedTuple):
    of: int  # the array's axis
    step: int
    size: Expr


@dataclass(frozen=True, eq=False)
class View:
    """An array, or a part of one such as a row. As in NumPy, making a view reads nothing."""

    array: Array
    origin: tuple[Expr, ...]  # the indices of its first element
    axes: tuple[Axis, ...]
    read_only: str = ""  # why it cannot be written

    @classmethod
    def of(cls, array: Array, read_only: str = "") -> View:
        axes = tuple(Axis(n, 1, size) for n, size in enumerate(array.shape))
        return cls(array, (Const(0, INT),) * len(axes), axes, read_only)

    @property
    def dtype(self) -> DType:
        return self.array.dtype


class List(tuple[Value, ...]):
    """A list. Like a `Struct`, it never changes: setting an item gives its name another."""

    made: frozenset[Site] = frozenset()


@dataclass(frozen=True, eq=False)
class Struct:
    """A named tuple or a dataclass."""

    cls: type
    fields: dict[str, Value]
    made: frozenset[Site] = frozenset()
    """Where the kernel may have made it. Values that share no site are not the same object."""


@dataclass(frozen=True, eq=False)
class Outside:
    """An object of the user's, whose attributes are read when the kernel is compiled."""

    cls: type
    path: Path
    read: Reader


@dataclass(frozen=True, eq=False)
class Unusable:
    """Something that may be passed around, but not used."""

    reason: str


UNBOUND = Unusable("this variable has no value")


@dataclass(frozen=True, eq=False)
class Partial:
    """A function with its first arguments, such as a bound method."""

    function: Value
    args: tuple[Value, ...]
    kwargs: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Function:
    """A Python function, to be inlined."""

    source: Source
    file: str
    globals: dict[str, Any]
    defaults: dict[str, Value]
    cells: Mapping[str, Callable[[], Value]] = field(default_factory=dict)
    parent: Frame | None = None  # if it was defined inside the kernel


@dataclass(eq=False)
class Frame:
    """One inlined call, or one comprehension."""

    function: Function
    locals: frozenset[str]
    born: int  # the builder's clock when it began
    parent: Frame | None
    names: dict[str, Value] = field(default_factory=dict)
    node: ast.AST | None = None  # that is being lowered
    exit: str = ""  # the label that `return` leaves
    loops: list[tuple[str, str]] = field(default_factory=list)  # those of `break` and `continue`
    unsure: set[str] = field(default_factory=set)  # names that were read but might have no value


@dataclass(frozen=True, eq=False)
class Sequence:
    """What `range`, `zip`, `enumerate` and `reversed` give."""

    length: Value
    item: Callable[[Value], Value]
    unrolled: bool = False  # whether `item` needs a constant
    holds: tuple[Value, ...] = ()
    bounds: tuple[Value, ...] = ()  # of a range


Consumer: TypeAlias = Callable[[Value], None]
Looper: TypeAlias = Callable[[Value, Consumer], None]
Filter: TypeAlias = Callable[[Expr, Callable[[], None]], None]


@dataclass(frozen=True, eq=False)
class Generator:
    """A generator expression. Whoever consumes it says how to loop and how to filter."""

    produce: Callable[[Looper, Filter, Consumer], None]
    holds: tuple[Value, ...]


def is_number(value: Value) -> bool:
    return isinstance(value, (Scalar, *NUMBERS))


def kind_of(number: Value) -> type:
    if isinstance(number, Scalar):
        return number.kind
    if isinstance(number, np.generic):
        return supported(number.dtype).type
    for kind in PYTHON:
        if isinstance(number, kind):
            return kind
    raise needs("a number", number)


def dtype_of(number: Value) -> DType:
    if isinstance(number, Scalar):
        return number.expr.dtype
    kind = kind_of(number)
    return UINT if kind is int and number >= 2**63 else np.dtype(kind)


def scalar(expr: Expr, kind: type | None = None) -> Value:
    """A number of the expression's own NumPy type, unless another is given."""
    kind = kind or expr.dtype.type
    return kind(expr.value) if isinstance(expr, Const) else Scalar(expr, kind)


def supported(dtype: DType) -> DType:
    if dtype.char not in "?bBhHiIlLqQefdFD" or not dtype.isnative:
        raise Refusal(
            f"kernels do not take dtype {dtype}. They take booleans, integers, floats of up to 64 "
            "bits, complex64, complex128, and records of those"
        )
    return np.dtype(dtype.str)  # one type for C's `long` and `long long`


def options_of(value: Value) -> list[Value]:
    return [option for _, option in value.options] if isinstance(value, Mixed) else [value]


def as_tuple(value: Value) -> tuple[Value, ...] | None:
    """The items of a tuple, a list or a named tuple."""
    if isinstance(value, Struct) and issubclass(value.cls, tuple):
        return tuple(value.fields.values())
    return tuple(value) if isinstance(value, tuple) else None


def is_constant(value: Value) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, (*NUMBERS, str, range, slice, np.dtype, type))


def parts_of(value: Value) -> Iterator[Value]:
    """The value, and all that it holds."""
    yield value
    match value:
        case Mixed():
            parts = options_of(value)
        case Struct():
            parts = list(value.fields.values())
        case Partial():
            parts = [value.function, *value.args, *value.kwargs.values()]
        case Function():
            parts = list(value.defaults.values())
        case Sequence() | Generator():
            parts = list(value.holds)
        case _:
            parts = list(value) if isinstance(value, tuple) else []
    for part in parts:
        yield from parts_of(part)


def views_in(value: Value) -> Iterator[View]:
    return (part for part in parts_of(value) if isinstance(part, View))


def with_makers(value: Value, sites: frozenset[Site]) -> Value:
    """A list or a struct like this one, that was made at one of these sites."""
    if isinstance(value, Struct):
        return Struct(value.cls, value.fields, sites)
    value = List(value)
    value.made = sites
    return value


def type_of(value: Value) -> type:
    """What `type` would give."""
    match value:
        case Scalar():
            return value.kind
        case Struct() | Outside():
            return value.cls
        case Unusable():
            raise Refusal(value.reason)
        case Sequence() if value.bounds:
            return range
    return {View: np.ndarray, List: list}.get(type(value), type(value))


def needs(what: str, value: Value) -> Refusal:
    if isinstance(value, Unusable):
        return Refusal(value.reason)
    kind = "an array: index it" if isinstance(value, View) else f"a {type_of(value).__name__}"
    return Refusal(f"{what} is needed here, and this is {kind}")
