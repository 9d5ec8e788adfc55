"""From a function and one launch's arguments to a plan that a backend can run."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from aiogpu._compiler import groups, ir, log
from aiogpu._compiler.frontend.lowering import Lowering
from aiogpu._compiler.frontend.numbers import FLOAT64, cast, checked, python_type, real_type
from aiogpu._compiler.frontend.source import Line, Refusal
from aiogpu._compiler.ir import NUMBERS, Array, Layout, Plan, Program, Query, Var
from aiogpu._compiler.spans import Span, Spans

GROUP_LIMIT = 1024  # items, as on a GPU
DEFAULT_GROUPS = {1: (256,), 2: (16, 16), 3: (4, 8, 8)}  # of kernels that can tell
_ITEM_LIMIT = 2**38


class Planner:
    """Lowers one function, once for each combination of types, group and checks."""

    def __init__(self, function: FunctionType, check_bounds: bool) -> None:
        self.function = function
        self.check_bounds = check_bounds
        self.constants: dict[object, tuple[Callable[[], object], object]] = {}
        code = function.__code__
        self.line = Line(function.__name__, code.co_filename, code.co_firstlineno)
        self.names = code.co_varnames[: code.co_argcount]
        self._lowered: dict[object, tuple[Lowering, Program]] = {}

    def plan(self, kinds: Sequence[Any], ndrange: Any, group: Any, in_memory: Any = ()) -> Plan:
        """`kinds` has a layout for each array, and the type of each other argument.

        `in_memory` has the position and type of each number that is passed as a 0-d array.
        """
        layouts = [Layout(*kind) if isinstance(kind, tuple) else None for kind in kinds]
        parameters = tuple(map(self._parameter, range(len(kinds)), kinds))
        ranges = self._ranges(
            ndrange, [a for n, a in enumerate(layouts) if n not in dict(in_memory)]
        )
        shape = DEFAULT_GROUPS[len(ranges)] if group is None else self._group(group, len(ranges))
        key = (parameters, in_memory, shape, group is not None)
        lowering, program = self._lower(*key, frozenset())

        arrays = {p: layout for p, layout in zip(parameters, layouts, strict=True) if layout}
        span = Spans(_query_spans(ranges, shape, arrays), lowering.bounds)
        sites = lowering.sites
        spans = [span(site.element.indices[site.axis]) for site in sites]
        sizes = [span(lowering.size(site.element.array, site.axis))[0] for site in sites]
        unsure = frozenset(n for n, (low, high) in enumerate(spans) if low < 0 or high >= sizes[n])
        if unsure and self.check_bounds:
            _, program = self._lower(*key, unsure)
        logs = log.INTEGERS in program.parameters
        words = log.HEADER * logs + log.PRINT_WORDS * bool(lowering.prints)
        boxes = [_boxes(p, lowering.accesses, span) for p in parameters]
        return Plan(
            program, ranges, layouts, boxes, words, log.Reader(sites, sizes, lowering.prints)
        )

    def refuse(self, kind: type[Exception], message: str) -> Exception:
        return kind(f"{message}\n  {self.line}")

    def _parameter(self, position: int, kind: Any) -> tuple[Any, ...]:
        name = self.names[position]
        try:
            if isinstance(kind, tuple):
                dtype, shape, strides, _ = kind
                dense = not shape or shape[-1] < 2 or strides[-1] == dtype.itemsize
                if any(stride % dtype.itemsize for stride in strides):
                    raise Refusal("its elements are not aligned: pass a copy")
                return Array(f"a{position}", checked(dtype), len(shape), "argument", (), dense)
            if issubclass(kind, NUMBERS):
                python_type(kind, FLOAT64)
                return position, kind
        except Refusal as refusal:
            raise self.refuse(TypeError, f"argument {name}: {refusal}") from None
        hint = ": upload it first" if issubclass(kind, np.ndarray | list) else ""
        raise self.refuse(
            TypeError,
            f"Unsupported type {kind} for argument {name}, "
            f"which takes a device array or a number{hint}",
        )

    def _ranges(self, ndrange: Any, layouts: list[Layout | None]) -> tuple[range, ...]:
        if ndrange is None:
            ndrange = next((layout.shape or 1 for layout in layouts if layout), None)
        axes = ndrange if isinstance(ndrange, tuple | list) else (ndrange,)
        try:
            ranges = tuple(axis if isinstance(axis, range) else range(axis) for axis in axes)
        except TypeError:
            message = f"ndrange takes an int, a shape or a range for each axis, not {ndrange!r}"
            raise self.refuse(TypeError, message) from None
        if not 1 <= len(ranges) <= 3:
            raise self.refuse(ValueError, f"ndrange takes 1 to 3 axes, not {len(ranges)}")
        if any(r.step != 1 if r is a else r.stop < 0 for r, a in zip(ranges, axes, strict=True)):
            message = f"ndrange takes sizes of 0 or more and ranges of step 1, not {ndrange!r}"
            raise self.refuse(ValueError, message)
        if math.prod(max(r.stop - r.start, 0) for r in ranges) > _ITEM_LIMIT or any(
            abs(r.start) > 2**62 for r in ranges
        ):
            raise self.refuse(ValueError, f"ndrange {ndrange!r} has more than 2**38 items")
        return ranges

    def _group(self, group: Any, ndim: int) -> tuple[int, ...]:
        try:
            sizes = tuple(
                map(operator.index, group if isinstance(group, tuple | list) else [group])
            )
        except TypeError:
            raise self.refuse(TypeError, f"group takes an int or a shape, not {group!r}") from None
        if len(sizes) != ndim or min(sizes) < 1:
            message = f"group needs a positive size for each of the {ndim} axes, not {group!r}"
            raise self.refuse(ValueError, message)
        if math.prod(sizes) > GROUP_LIMIT:
            message = f"a group of {group!r} is too large: it may have {GROUP_LIMIT} items"
            raise self.refuse(ValueError, message)
        return sizes

    def _lower(
        self,
        parameters: tuple[Any, ...],
        in_memory: tuple[tuple[int, type], ...],
        group: tuple[int, ...],
        chosen: bool,
        checks: frozenset[int],
    ) -> tuple[Lowering, Program]:
        key = (parameters, in_memory, group, chosen, checks)
        if key in self._lowered:
            return self._lowered[key]
        numbers = dict((*in_memory, *(p for p in parameters if not isinstance(p, Array))))
        dtypes = [p.dtype for n, p in enumerate(parameters) if n not in numbers]
        inexact = [real_type(dtype) for dtype in dtypes if dtype.kind in "fc"]
        floats = np.result_type(*inexact) if inexact else FLOAT64
        inputs = [
            p if isinstance(p, Array) else Var(f"a{p[0]}", ir.full_width(p[1])) for p in parameters
        ]
        types: dict[object, Var] = {}
        while True:  # until every variable is wide enough
            lowering = Lowering(self.line.kernel, group, floats, types, checks)
            lowering.line = self.line
            lowering.fixed.update(p for p in inputs if isinstance(p, Var))
            lowering.labels.update(
                (p, n) for p, n in zip(inputs, self.names, strict=True) if isinstance(p, Array)
            )
            args: list[Any] = list(inputs)
            for position, kind in numbers.items():
                if isinstance(given := args[position], Array):
                    given = lowering.load(ir.Element(given, ()))
                args[position] = cast(given, python_type(kind, floats))
            try:
                lowering.inline(self.function, *args)
            except Refusal as refusal:
                raise lowering.line.error(str(refusal)) from None
            if not lowering.widened:
                break
        self.constants.update(lowering.constants)
        if checks or lowering.prints:
            inputs += [log.INTEGERS, log.FLOATS]
        name = "aiogpu_" + re.sub(r"\W", "_", self.line.kernel, flags=re.ASCII)
        fixed_group = group if chosen or lowering.knows_its_group else None
        body = groups.split(lowering.block)
        program = Program(name, inputs, lowering.scratch, len(group), fixed_group, body)
        return self._lowered.setdefault(key, (lowering, program))


def _query_spans(
    ranges: tuple[range, ...], group: tuple[int, ...], arrays: dict[Any, Layout]
) -> dict[Query, Span]:
    spans = {}
    for axis, (items, size) in enumerate(zip(ranges, group, strict=True)):
        count = max(len(items), 1)
        spans[Query("index", axis)] = (items.start, items.start + count - 1)
        spans[Query("local", axis)] = (0, min(size, count) - 1)
        spans[Query("group", axis)] = (0, (count - 1) // size)
        spans[Query("extent", axis)] = (count, count)
    for array, layout in arrays.items():
        for axis, size in enumerate(layout.shape):
            spans[Query("size", axis, array.name)] = (size, size)
    return spans


def _boxes(
    array: Any, accesses: list[tuple[ir.Element, bool]], span: Spans
) -> list[tuple[tuple[slice, ...], bool]]:
    """The part of an array that a launch reads, and the part that it writes."""
    boxes = []
    for write in (False, True):
        used = [e.indices for e, writes in accesses if e.array == array and writes == write]
        if used:
            ends = (
                [end for index in axis for end in span(index)] for axis in zip(*used, strict=True)
            )
            box = tuple(slice(max(min(axis), 0), max(max(axis) + 1, 0)) for axis in ends)
            boxes.append((box, write))
    return boxes
