"""The range that an index can take in one launch, worked out on the host.

An access that is in bounds by this needs no check on the device, and the ranges say which part
of an array the launch uses.
"""

from collections.abc import Mapping
from typing import TypeAlias

from aiogpu._compiler.ir import BOOL, INT, Const, Expr, Op, Query, Var

Span: TypeAlias = tuple[int, int]  # both ends included
ANYTHING: Span = (-(2**63), 2**63 - 1)


class Spans:
    def __init__(
        self, queries: Mapping[Query, Span], bounds: Mapping[Var, tuple[Expr, ...]]
    ) -> None:
        self._queries = queries
        self._bounds = bounds  # what each of some variables equals, or the `range` that it is in

    def __call__(self, value: Expr) -> Span:
        if value.dtype != INT:
            return (0, 1) if value.dtype == BOOL else ANYTHING
        match value:
            case Const():
                return value.value, value.value
            case Query():
                return self._queries[value]
            case Var():
                bounds = [self(bound) for bound in self._bounds.get(value, ())]
                return self._counter(*bounds) if len(bounds) == 3 else (*bounds, ANYTHING)[0]
        low, high = self._operation(value)
        return (low, high) if ANYTHING[0] <= low and high <= ANYTHING[1] else ANYTHING  # it wraps

    @staticmethod
    def _counter(start: Span, stop: Span, step: Span) -> Span:
        if step[0] > 0:
            last = stop[1] - 1
            if start[0] == start[1] and step[0] == step[1]:
                last -= (last - start[0]) % step[0]
            return start[0], max(last, start[0])
        if step[1] < 0:
            return min(stop[0] + 1, start[1]), start[1]
        return ANYTHING

    def _operation(self, op: Op) -> Span:
        spans = [self(arg) for arg in op.args]
        a, b = spans[0], spans[-1]
        match op.name:
            case "add":
                return a[0] + b[0], a[1] + b[1]
            case "subtract":
                return a[0] - b[1], a[1] - b[0]
            case "negative":
                return -a[1], -a[0]
            case "multiply":
                return _hull([x * y for x in a for y in b])
            case "floor_divide" if b[0] > 0:
                return _hull([x // y for x in a for y in b])
            case "right_shift" if b[0] >= 0 and b[1] < 64:
                return _hull([x >> y for x in a for y in b])
            case "remainder" if b[0] > 0:
                return 0, b[1] - 1
            case "bitwise_and" if a[0] >= 0 or b[0] >= 0:
                return 0, min(span[1] for span in (a, b) if span[0] >= 0)
            case "minimum":
                return min(a[0], b[0]), min(a[1], b[1])
            case "maximum":
                return max(a[0], b[0]), max(a[1], b[1])
            case "where":
                return _hull([*spans[1], *b])
            case "cast":
                return a
        return ANYTHING


def _hull(values: list[int]) -> Span:
    return min(values), max(values)
