"""A kernel as it is lowered for one combination of types, and the plans for its launches."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import NamedTuple

from aiogpu._compiler import groups, ir, log, passes
from aiogpu._compiler.checks import Checks, Unsure
from aiogpu._compiler.extents import Extents
from aiogpu._compiler.frontend import outside
from aiogpu._compiler.frontend.builder import SPACE_LIMITS, too_much
from aiogpu._compiler.frontend.lowering import Lowering
from aiogpu._compiler.frontend.parameters import ArrayType, BadArgument, Parameters
from aiogpu._compiler.frontend.values import VECTOR_LIMIT
from aiogpu._compiler.ir import Layout, Plan, Program, Query
from aiogpu._compiler.printers import arguments
from aiogpu._compiler.source import Line, Refusal
from aiogpu._compiler.spans import Span, Spans
from aiogpu._compiler.trees import Tree
from aiogpu._compiler.watching import Path

_REDUCTION_BYTES = 256  # of shared memory, for all of a kernel's group reductions


class Signature(NamedTuple):
    trees: tuple[Tree, ...]  # of each parameter
    leaves: tuple[ArrayType | type, ...]
    passed: tuple[Path, ...]  # the constants that arrive as the last leaves
    ndim: int
    group: tuple[int, ...]
    chosen: bool  # whether the launch asked for that group
    check_bounds: bool


class Lowered:
    def __init__(
        self,
        function: FunctionType,
        names: list[str],
        line: Line,
        signature: Signature,
        sizes: Mapping[Query, int],
    ) -> None:
        k = Lowering(line, signature.group, signature.ndim, sizes)
        parameters = Parameters(k, signature.leaves)
        try:
            values = {
                name: parameters.argument(name, tree)
                for name, tree in zip(names, signature.trees, strict=True)
            }
            k.passed = {path: parameters.value(str(path[-1]), None) for path in signature.passed}
            body = passes.tidy(k.kernel(outside.function(k, function, False), values))
        except Refusal as refusal:
            raise k.line.error(str(refusal)) from None
        except RecursionError:
            raise k.line.error("the kernel is nested too deeply: make parts of it loops") from None
        _check_space(k, body)
        groups.check(body)
        self.watches, self.assumed, self.names = k.watches, k.assumed, parameters.names
        self.long = k.long
        self._assume_packed_rows(parameters.inputs, sizes)
        self._inputs = parameters.inputs
        self._name = "aiogpu_" + re.sub(r"\W", "_", line.kernel, flags=re.ASCII)
        self._fixed_group = signature.group if signature.chosen or k.knows_its_group else None
        prints = log.WORDS.name in ir.written(body)
        self._printouts = k.printouts if prints else []
        self._programs: dict[object, Program] = {}

        self._positions = {parameter.name: n for n, parameter in enumerate(self._inputs)}
        self._checks = Checks(body, spans := Spans(k.sources), signature.check_bounds)
        self.unsure = self._checks.unsure
        self.extents = Extents(body, self._inputs, spans, signature.group)

    def suits(self, layouts: Sequence[Layout | None]) -> bool:
        """Whether the arrays have the sizes that it took for granted."""
        for query, size in self.assumed.items():
            if self._size(layouts, query) != size:
                return False
        return not self.long or all(self._size(layouts, q) > VECTOR_LIMIT for q in self.long)

    def plan(self, ranges: tuple[range, ...], layouts: list[Layout | None]) -> Plan:
        spans, parts = self.extents.evaluate(ranges, layouts)
        program = self._program(self.unsure(spans), tuple([axis.step != 1 for axis in ranges]))
        boxes: list[list[tuple[tuple[slice, ...], bool]]] = [[] for _ in layouts]
        for position, write, axes in self.extents.boxes:
            boxes[position].append((tuple(map(parts.__getitem__, axes)), write))
        words = log.HEADER * (len(program.parameters) > len(layouts))
        words += log.PRINT_WORDS * bool(self._printouts)
        return Plan(program, ranges, layouts, boxes, words, self.log_reader(spans))

    def log_reader(self, spans: list[Span]) -> Callable[[ir.HostArray], None]:
        stop = functools.partial(self._checks.stop, spans)
        return functools.partial(log.read, self._checks.all, stop, self._printouts)

    def _assume_packed_rows(
        self, inputs: list[ir.Array | ir.Var], sizes: Mapping[Query, int]
    ) -> None:
        """Vectors that lie side by side get a constant stride, for cheaper addresses."""
        for array in (given for given in inputs if isinstance(given, ir.Array)):
            stride = array.dtype.itemsize
            for axis in reversed(range(1, len(array.shape))):
                stride *= self.assumed.get(Query("size", axis, array.name), 0)
                if not stride or sizes[query := Query("stride", axis - 1, array.name)] != stride:
                    break
                self.assumed[query] = stride

    def _program(self, unsure: Unsure, stepped: tuple[bool, ...]) -> Program:
        if (program := self._programs.get((unsure, stepped))) is None:
            body = groups.split(passes.without_dead_code(self._checks.written_out(unsure)))
            inputs = self._inputs + [log.WORDS] * bool(unsure.checks or self._printouts)
            known = {query.name: value for query, value in self.assumed.items()}
            program = Program(
                self._name,
                inputs,
                stepped,
                self._fixed_group,
                body,
                passes.longest_run(body),
                known,
                unsure,
            )
            if len(list(arguments.fields(program))) >= arguments.LIMIT:
                raise BadArgument("the arguments take more than 4 KiB: put the numbers in an array")
            self._programs[unsure, stepped] = program
        return program

    def _size(self, layouts: Sequence[Layout | None], query: Query) -> int:
        layout = layouts[self._positions[query.array]]
        assert layout
        return (layout.shape if query.kind == "size" else layout.strides)[query.axis]


def _check_space(k: Lowering, body: ir.Block) -> None:
    reduces = any(isinstance(s, ir.Barrier) and s.target for s in ir.walk(body))
    used = dict.fromkeys(SPACE_LIMITS, 0) | {"shared": _REDUCTION_BYTES * reduces}
    for array in ir.own_arrays(body):
        used[array.space] += array.nbytes
        if used[array.space] > SPACE_LIMITS[array.space]:
            raise k.births[array.name][1].error(too_much(used[array.space], array.space))
