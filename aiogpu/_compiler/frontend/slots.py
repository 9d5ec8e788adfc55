"""Variables in which several paths can each leave a value, whatever its type."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, expr_of
from aiogpu._compiler.frontend.values import (
    VECTOR_LIMIT,
    Function,
    List,
    Mixed,
    Outside,
    Partial,
    Scalar,
    Site,
    Struct,
    Unusable,
    Value,
    View,
    dtype_of,
    is_number,
    kind_of,
    scalar,
    with_makers,
)
from aiogpu._compiler.ir import BOOL, FALSE, TRUE, Const, DType, Element, Expr, Var, integer
from aiogpu._compiler.watching import same

Copies: TypeAlias = Mapping[str, str]
"""The private arrays to copy rather than refer to, each with why its copy is read-only, if so."""

Moves: TypeAlias = dict[Var | Element, Expr]

_TOO_LARGE = Unusable("a large array that is made inside a loop cannot outlive its turn")


@dataclass
class _Part:
    """The values of one type."""

    first: Value
    flag: Var
    varies: bool = False
    children: list[Slot] = field(default_factory=list)
    copy: View | None = None
    made: frozenset[Site] = frozenset()


class Slot:
    """Call `admit` with each path's value, then `move` on each path, and `value` at their end."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self._parts: dict[Hashable, _Part] = {}
        self._numbers: dict[DType, Var] = {}  # each holds the number, converted to its type

    def admit(self, value: Value, copies: Copies, repeats: bool = False) -> bool:
        """True if the slot had to grow. A value that `repeats` is worked out anew in each turn."""
        k, grown = self._k, False
        for _, key, option in _options(value, copies):
            if (part := self._parts.get(key)) is None:
                part = self._parts[key] = _Part(option, k.variable(BOOL))
                part.varies, grown = repeats and isinstance(option, Scalar), True
                if _is_copied(option, copies):
                    array = k.allocate("private", _shape(option), option.dtype)
                    k.labels[array.name] = k.labels[option.array.name]
                    part.copy = View.of(array, option.read_only or copies[option.array.name])
                else:
                    part.children = [Slot(k) for _ in _children(option)]
                if _is_held(option) and dtype_of(option) not in self._numbers:
                    self._numbers[dtype_of(option)] = k.variable(dtype_of(option))
            elif _is_held(option) and not part.varies and not identical(option, part.first):
                part.varies = grown = True
            if isinstance(option, Struct | List) and not option.made <= part.made:
                part.made, grown = part.made | option.made, True
            for slot, child in zip(part.children, _children(option), strict=False):
                grown |= slot.admit(child, copies, repeats)
        return grown

    def value(self) -> Value:
        options = tuple((part.flag, self._value(part)) for part in self._parts.values())
        return Mixed(options, dict(self._numbers)) if len(options) > 1 else options[0][1]

    def move(self, value: Value, copies: Copies, moves: Moves, test: Expr = TRUE) -> None:
        k, options = self._k, list(_options(value, copies))

        def put(target: Var | Element, new: Expr, when: Expr) -> None:
            moves[target] = k.where(when, new, moves[target]) if target in moves else new

        if any(_is_held(option) for _, _, option in options):
            for dtype, variable in self._numbers.items():
                put(variable, cast(k, value, dtype), test)
        for key, part in self._parts.items():
            flag: Expr = FALSE
            for chosen, _, option in (entry for entry in options if entry[1] == key):
                flag = chosen if flag is FALSE else k.integers("bitwise_or", flag, chosen)
                when = chosen if test is TRUE else k.integers("bitwise_and", test, chosen)
                if part.copy:
                    for target, source in zip(
                        elements(k, part.copy), elements(k, option), strict=True
                    ):
                        k.emit(ir.Load(loaded := k.variable(option.dtype), source))
                        put(target, loaded, when)
                for slot, child in zip(part.children, _children(option), strict=False):
                    slot.move(child, copies, moves, when)
            if len(self._parts) > 1:
                put(part.flag, flag, test)

    def _value(self, part: _Part) -> Value:
        first = part.first
        if part.varies:
            return Scalar(self._numbers[dtype_of(first)], kind_of(first))
        value = part.copy or _rebuilt(first, [slot.value() for slot in part.children])
        return with_makers(value, part.made) if part.made else value


def perform(k: Builder, moves: Moves) -> None:
    """All at once, since one may overwrite what another reads."""
    held = [value if isinstance(value, Const) else k.hold(value) for value in moves.values()]
    for target, value in zip(moves, held, strict=True):
        k.emit(ir.Assign(target, value) if isinstance(target, Var) else ir.Store(target, value))


def identical(a: Value, b: Value) -> bool:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return a.kind is b.kind and a.expr == b.expr
    return a is b or (is_number(a) and same(a, b))


def elements(k: Builder, view: View) -> Iterator[Element]:
    """Of a view whose shape is constant, in C's order."""
    for position in itertools.product(*map(range, _shape(view))):
        indices = list(view.origin)
        for axis, index in zip(view.axes, position, strict=True):
            indices[axis.of] = k.integers("add", indices[axis.of], integer(index * axis.step))
        yield Element(view.array, tuple(indices))


def _shape(view: View) -> tuple[int, ...]:
    return tuple(axis.size.value for axis in view.axes if isinstance(axis.size, Const))


def _is_held(value: Value) -> bool:
    """Whether it is a number that a variable can hold. The members of an enum are not."""
    return isinstance(value, Scalar) or (
        is_number(value) and (isinstance(value, np.generic) or type(value) is kind_of(value))
    )


def _is_copied(value: Value, copies: Copies) -> bool:
    return isinstance(value, View) and value.array.name in copies


def can_copy(view: View) -> bool:
    known = all(isinstance(n, Const) for n in (*view.origin, *(axis.size for axis in view.axes)))
    return known and math.prod(_shape(view)) <= VECTOR_LIMIT


def _options(value: Value, copies: Copies) -> Iterator[tuple[Expr, Hashable, Value]]:
    for test, option in value.options if isinstance(value, Mixed) else [(TRUE, value)]:
        if _is_copied(option, copies) and not can_copy(option):
            option = _TOO_LARGE
        yield test, _key(option, copies), option


def _key(value: Value, copies: Copies) -> Hashable:
    """The same for values that can share variables."""
    if _is_held(value):
        return kind_of(value), expr_of(value).dtype
    match value:
        case View() if _is_copied(value, copies):
            return value.dtype, _shape(value), value.read_only or copies[value.array.name]
        case View():
            return value.array, tuple(axis[:2] for axis in value.axes), value.read_only
        case tuple():
            return type(value), len(value), isinstance(value, List) and bool(value.made)
        case Struct():
            return Struct, value.cls, bool(value.made), *value.fields
        case Partial():
            return Partial, len(value.args), *value.kwargs
        case Function():
            return value.source.definition, value.parent, *map(id, value.cells.values())
        case Outside():
            return value.path
        case str() | range() | np.dtype():
            return type(value), value
    return id(value)


def _children(value: Value) -> list[Value]:
    match value:
        case View():
            return [scalar(n, int) for n in (*value.origin, *(axis.size for axis in value.axes))]
        case Struct():
            return list(value.fields.values())
        case Partial():
            return [value.function, *value.args, *value.kwargs.values()]
        case Function():
            return list(value.defaults.values())
    return list(value) if isinstance(value, tuple) else []


def _rebuilt(value: Value, children: list[Value]) -> Value:
    match value:
        case View():
            numbers, ndim = list(map(expr_of, children)), len(value.origin)
            sized = zip(value.axes, numbers[ndim:], strict=True)
            axes = tuple(axis._replace(size=size) for axis, size in sized)
            return replace(value, origin=tuple(numbers[:ndim]), axes=axes)
        case Struct():
            return Struct(value.cls, dict(zip(value.fields, children, strict=True)))
        case Partial():
            end = 1 + len(value.args)
            kwargs = dict(zip(value.kwargs, children[end:], strict=True))
            return Partial(children[0], tuple(children[1:end]), kwargs)
        case Function() if children:
            return replace(value, defaults=dict(zip(value.defaults, children, strict=True)))
    return type(value)(children) if isinstance(value, tuple) else value
