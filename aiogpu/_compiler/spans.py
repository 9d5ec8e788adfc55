"""The values that an integer can take in one launch, worked out on the host.

An access that is in bounds by this needs no check on the device, and the spans say which part
of an array the launch uses.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from aiogpu._compiler.ir import Const, DType, Expr, Op, Query, Var

Span: TypeAlias = tuple[int, int, int]
"""The least value, the greatest, and the step between them, which is 0 if there is only one."""


class Spans:
    """Puts the expressions of one program in order once, so that each launch's spans are cheap."""

    def __init__(self, sources: Mapping[Var, tuple[Expr, ...]]) -> None:
        self._sources = sources  # each of these variables equals one of its expressions
        self._places: dict[Expr, int] = {}
        self._known: list[Span] = []  # all that is known before a launch
        self._queries: list[tuple[int, Query]] = []
        self._steps: list[tuple[int, Callable[..., Span | None], list[int]]] = []

    def place(self, value: Expr) -> int:
        """Where `lines` will put an expression's span."""
        pending = [value]  # not by recursion, since a long chain of variables would overflow it
        while pending:
            rule, operands = self._rule(node := pending[-1])
            if missing := [operand for operand in operands if operand not in self._places]:
                pending += missing
                continue
            if pending.pop() in self._places:
                continue
            place = self._places[node] = len(self._known)
            self._known.append(_any(node.dtype))
            if isinstance(node, Const) and node.dtype.kind in "biu":
                self._known[place] = int(node.value), int(node.value), 0
            elif isinstance(node, Query):
                self._queries.append((place, node))
            elif rule:
                self._steps.append((place, rule, [self._places[operand] for operand in operands]))
        return self._places[value]

    def has(self, value: Var) -> bool:
        """Whether it is an integer that has a place."""
        return value.dtype.kind in "iu" and value in self._places

    def lines(self, formula: Callable[[Query], str], names: dict[str, Any]) -> list[str]:
        """Python that sets the list `spans`. It needs what this adds to `names`."""
        names["known"] = self._known
        lines = ["spans = known.copy()"]
        lines += [f"spans[{place}] = {formula(query)}" for place, query in self._queries]
        for place, rule, operands in self._steps:
            names[f"rule{place}"], (least, most, _) = rule, self._known[place]
            span = f"rule{place}({', '.join(f'spans[{n}]' for n in operands)})"
            fits = f"{least} <= span[0] and span[1] <= {most}"  # or else it may wrap
            lines.append(f"if (span := {span}) and {fits}: spans[{place}] = span")
        return lines

    def _rule(self, value: Expr) -> tuple[Callable[..., Span | None] | None, tuple[Expr, ...]]:
        if value.dtype.kind in "iu":
            if isinstance(value, Var) and value in self._sources:
                return hull, self._sources[value]
            if isinstance(value, Op) and value.name == "where":
                return hull, value.args[1:]
            if isinstance(value, Op) and value.name in _RULES and value.args[0].dtype.kind in "biu":
                return _RULES[value.name], value.args
        return None, ()


def hull(*spans: Span) -> Span:
    low, high, step = spans[0]
    for least, most, other in spans[1:]:
        low, high, step = min(low, least), max(high, most), math.gcd(step, other, least - low)
    return low, high, step


@functools.cache
def _any(dtype: DType) -> Span:
    return (
        (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 1) if dtype.kind in "iu" else (0, 1, 1)
    )


def _between(values: list[int]) -> Span:
    return min(values), max(values), 1


def _multiply(a: Span, b: Span) -> Span:
    ends = [x * y for x in a[:2] for y in b[:2]]
    return min(ends), max(ends), math.gcd(a[0] * b[2], b[0] * a[2], a[2] * b[2])


def _floor_divide(a: Span, b: Span) -> Span | None:
    return _between([x // y for x in a[:2] for y in b[:2]]) if b[0] > 0 else None


def _remainder(a: Span, b: Span) -> Span | None:
    if b[0] <= 0:
        return None
    return a if a[0] >= 0 and a[1] < b[0] else (0, b[1] - 1, 1)


def _shift(rule: Callable[[Span, Span], Span | None], a: Span, b: Span) -> Span | None:
    if b[0] < 0 or b[1] >= 64:
        return None
    return rule(a, (1 << b[0], 1 << b[1], int(b[0] != b[1])))


def _bitwise_and(a: Span, b: Span) -> Span | None:
    highs = [span[1] for span in (a, b) if span[0] >= 0]
    return (0, min(highs), 1) if highs else None


def _bitwise_or(a: Span, b: Span) -> Span | None:
    return (0, 2 ** max(a[1], b[1]).bit_length() - 1, 1) if min(a[0], b[0]) >= 0 else None


def _counter(start: Span, stop: Span, step: Span) -> Span | None:
    stride = math.gcd(start[2], step[0], step[2])
    if step[0] > 0:
        return start[0], start[0] + max(stop[1] - 1 - start[0], 0) // stride * stride, stride
    if step[1] < 0:
        return start[1] - max(start[1] - stop[0] - 1, 0) // stride * stride, start[1], stride
    return None


_RULES: dict[str, Callable[..., Span | None]] = {
    "range": _counter,  # stands for any number in that range, and is never printed
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1], math.gcd(a[2], b[2])),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0], math.gcd(a[2], b[2])),
    "negative": lambda a: (-a[1], -a[0], a[2]),
    "multiply": _multiply,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "left_shift": functools.partial(_shift, _multiply),
    "right_shift": functools.partial(_shift, _floor_divide),
    "bitwise_and": _bitwise_and,
    "bitwise_or": _bitwise_or,
    "bitwise_xor": _bitwise_or,
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1]), 1),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1]), 1),
    "cast": lambda a: a,
}
