"""What a launch's sizes decide: the spans of its integers, and the part of each array that it uses.

That is worked out for each new shape, so it is written as straight-line Python. The code reads the
variables that `arguments.fields` names, and a backend can make it part of its own.
"""

from collections.abc import Sequence
from typing import Any

from aiogpu._compiler import ir
from aiogpu._compiler.spans import Span, Spans, hull


class Extents:
    """`lines` set `spans`, and `part0` and so on, which are slices. They need `names`."""

    def __init__(
        self,
        body: ir.Block,
        inputs: Sequence[ir.Array | ir.Var],
        spans: Spans,
        group: Sequence[int],
    ) -> None:
        arrays = {a.name: (n, a) for n, a in enumerate(inputs) if isinstance(a, ir.Array)}
        indices: dict[tuple[int, bool], list[set[int]]] = {}
        self.accesses: set[tuple[int, bool, tuple[int, ...]]] = set()
        """An argument's position, whether it is written, and where each index is in `spans`."""
        for access in ir.accesses(body):
            if access.element.array.name in arrays:
                position, array = arrays[access.element.array.name]
                empty: list[set[int]] = [set() for _ in array.shape]
                key = position, not isinstance(access, ir.Load)
                own = tuple(map(spans.place, access.element.indices))
                self.accesses.add((*key, own))
                for places, place in zip(indices.setdefault(key, empty), own, strict=False):
                    places.add(place)
        parts: dict[frozenset[int], int] = {}  # arrays are often indexed alike
        self.boxes = [
            (position, write, [parts.setdefault(frozenset(places), len(parts)) for places in axes])
            for (position, write), axes in sorted(indices.items())
        ]
        """An argument's position, whether it is written, and the number of each axis's part."""

        self.numbers = {
            n: spans.place(x)
            for n, x in enumerate(inputs)
            if isinstance(x, ir.Var) and spans.has(x)
        }
        """Where in `spans` each integer argument is, if anything depends on it."""

        self.names: dict[str, Any] = {"hull": hull, "as_slice": _slice, "of_range": _of_range}
        self.lines = spans.lines(lambda query: _formula(query, group), self.names)
        for some, number in parts.items():
            found = ", ".join(f"spans[{place}]" for place in sorted(some))
            self.lines.append(f"part{number} = as_slice({'hull' * (len(some) > 1)}({found}))")

        given = [
            f"[{', '.join(f'{name}_size{axis}' for axis in range(len(a.shape)))}] = layouts[{n}][1]"
            for name, (n, a) in arrays.items()
        ]
        for n in range(len(group)):
            given.append(f"axis = ranges[{n}] or range(1)")
            given.append(f"start{n}, step{n}, extent{n} = axis.start, axis.step, len(axis)")
        result = f"return spans, [{', '.join(f'part{number}' for number in parts.values())}]"
        scope = dict(self.names)
        exec(
            "\n    ".join(
                ["def evaluate(ranges, layouts, known=known):", *given, *self.lines, result]
            ),
            scope,
        )
        self.evaluate = scope.pop("evaluate")

    def spans(self, ranges: Any, layouts: Any, numbers: dict[int, int]) -> list[Span]:
        """They are narrower if it is given the values at some places."""
        known = list(self.names["known"])
        for place, value in numbers.items():
            known[place] = value, value, 0
        return self.evaluate(ranges, layouts, known)[0]  # type: ignore[no-any-return]


def _formula(query: ir.Query, group: Sequence[int]) -> str:
    kind, axis, _, _ = query
    if kind in ("size", "extent"):
        return f"{query.name}, {query.name}, 0"
    if kind == "index":
        return f"of_range(start{axis}, step{axis}, extent{axis})"
    if kind == "local":
        return f"0, min({group[axis]}, extent{axis}) - 1, 1"
    return f"0, (extent{axis} - 1) // {group[axis]}, 1"


def _of_range(start: int, step: int, extent: int) -> Span:
    last = start + step * (extent - 1)
    return (start, last, step) if start < last else (last, start, -step * (extent > 1))


def _slice(span: Span) -> slice:
    low, high, step = span
    if low < 0:
        low %= step or 1
    return slice(low, high + 1 if high >= 0 else 0, step if step > 1 else None)
