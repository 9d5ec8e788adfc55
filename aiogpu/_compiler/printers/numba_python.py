"""Writes a program as Python for Numba: a loop over groups, and in it loops over their items."""

import contextlib
import math
from collections.abc import Iterator
from typing import ClassVar

from aiogpu._compiler import ir
from aiogpu._compiler.printers.common import Printer

_HEADER = """import math
import numpy as np
from math import inf, nan
from aiogpu._cpu import intrinsics
"""
_FROM_NUMPY = {
    "cbrt",
    "exp2",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "fmod",
    "floor_divide",
    "remainder",
}
_PLAIN_ATOMICS = {
    "add": "{old} + {0}",
    "min": "np.fmin({old}, {0})",
    "max": "np.fmax({old}, {0})",
    "exchange": "{0}",
}


def source(program: ir.Program, tallies: tuple[ir.Array, ...]) -> str:
    """Defines `kernel(taken, share, groups, *arguments, *starts, *extents, *group)`.

    Each thread calls it once, and takes `share` groups at a time by counting up `taken[0]`. It sums
    what it adds to `tallies` by itself, since cores would fight over their elements.
    """
    printer = _PythonPrinter(program, tallies)
    printer.kernel()
    return _HEADER + printer.text()


class _PythonPrinter(Printer):
    opening, closing = ":", ""
    templates: ClassVar[dict[str, str]] = {
        "complex": "{type}(complex({0}, {1}))",
        "imag": "{0}.imag",
        "logical_not": "(not {0})",
        "negative": "{type}(-{0})",
        "pow": "np.power({0}, {1})",
        "real": "{0}.real",
        "where": "({1} if {0} else {2})",
    }

    def __init__(self, program: ir.Program, tallies: tuple[ir.Array, ...]) -> None:
        super().__init__(program)
        self.tallies = tallies
        self.spilled = _living_across_loops(program.body) - set(program.parameters)

    def kernel(self) -> None:
        program, axes = self.program, self.axes
        numbers = [f"{what}{axis}" for what in ("start", "extent", "width") for axis in axes]
        names = ", ".join([*(parameter.name for parameter in program.parameters), *numbers])
        volume = math.prod(program.group or ())
        with self.nested(f"def kernel(taken, share, groups, {names})"):
            for array in program.parameters:
                for axis in range(getattr(array, "ndim", 0)):
                    self.line(f"{array.name}_size{axis} = {array.name}.shape[{axis}]")
            for axis, width in enumerate(program.group or ()):
                self.line(f"width{axis} = {width}")
            for variable in self.variables:
                self.line(f"{variable.name} = {self.value(ir.Const(0, variable.dtype))}")
                if variable in self.spilled:
                    self.line(
                        f"{variable.name}_all = np.zeros({volume}, {self.type(variable.dtype)})"
                    )
            for array in program.scratch:
                shape = (volume, *array.shape) if array.space == "private" else array.shape
                self.line(f"{array.name} = np.empty({shape}, {self.type(array.dtype)})")
            for array in self.tallies:
                self.line(f"{array.name}_sum = np.zeros({array.name}.shape, {array.name}.dtype)")
            with self.nested("while True"):
                self.line("first = intrinsics.atomic('add', taken, (0,), 0, share, share)")
                with self.nested("if first >= groups"):
                    self.line("break")
                with self.nested("for number in range(first, min(first + share, groups))"):
                    self._begin_group()
                    self.block(program.body)
            for array in self.tallies:
                self._hand_in(array.name)

    def _hand_in(self, name: str) -> None:
        with (
            self.nested(f"for at, part in np.ndenumerate({name}_sum)"),
            self.nested("if part != 0"),
        ):
            self.line(f"intrinsics.atomic('add', {name}, at, 0, part, part)")

    def _begin_group(self) -> None:
        self.line("rest = number")
        for n in reversed(self.axes):
            self.line(f"rest, group{n} = divmod(rest, (extent{n} + width{n} - 1) // width{n})")
            self.line(f"count{n} = min(width{n}, extent{n} - group{n} * width{n})")
            self.line(f"origin{n} = start{n} + group{n} * width{n}")
        for array in self.program.scratch:
            self.line(f"{array.name}.fill(0)")

    @contextlib.contextmanager
    def _each_item(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            item = "0"
            for n in self.axes:
                stack.enter_context(self.nested(f"for local{n} in range(count{n})"))
                self.line(f"index{n} = origin{n} + local{n}")
                item = f"({item}) * width{n} + local{n}"
            self.line(f"item = np.uint64({item})")
            yield

    def block(self, statements: ir.Block) -> None:
        super().block(statements)
        if not statements:
            self.line("pass")

    def type(self, dtype: ir.DType) -> str:
        return "np.bool_" if dtype == ir.BOOL else f"np.{dtype.name}"

    def constant(self, value: ir.Const) -> str:
        number = value.value
        text = (
            f"complex({number.real!r}, {number.imag!r})"
            if value.dtype.kind == "c"
            else repr(number)
        )
        return f"{self.type(value.dtype)}({text})"

    def call(self, op: ir.Op, args: list[str]) -> str:
        kind, operands = self.type(op.dtype), ", ".join(args)
        if op.name == "cast":
            if op.args[0].dtype.kind == "f" and op.dtype.kind in "iu":
                return f"intrinsics.to_{op.dtype.name}({operands})"
            return f"{kind}({operands})"
        module = "math"
        if op.name in ("left_shift", "right_shift") or (
            op.name in ("floor_divide", "remainder") and op.dtype == ir.INT
        ):
            module = "intrinsics"
        elif op.name in _FROM_NUMPY or op.name in ("minimum", "maximum"):
            module = "np"
        return f"{kind}({module}.{op.name}({operands}))"

    def indices(self, element: ir.Element) -> str:
        # Unsigned, or Numba would test each for a negative index, and vectorise nothing.
        indices = [f"np.uint64({self.value(index)})," for index in element.indices]
        return f"({' '.join(['item,'] * (element.array.space == 'private') + indices)})"

    def element(self, element: ir.Element) -> str:
        return f"{element.array.name}[{self.indices(element)}]"

    def assign_(self, statement: ir.Assign) -> None:
        target = statement.target
        self.line(f"{target.name} = {self.type(target.dtype)}({self.value(statement.value)})")

    def load_(self, statement: ir.Load) -> None:
        self.line(f"{statement.target.name} = {self.element(statement.element)}")

    def store_(self, statement: ir.Store) -> None:
        self.line(f"{self.element(statement.element)} = {self.value(statement.value)}")

    def atomic_(self, statement: ir.Atomic) -> None:
        old, element, op = statement.target.name, statement.element, statement.op
        values = [self.value(value) for value in statement.values]
        if element.array in self.tallies:
            self.line(f"{element.array.name}_sum[{self.indices(element)}] += {values[0]}")
        # A group's items take turns on one thread, so their own memory needs no atomics.
        elif element.array.shape and element.array.dtype.kind != "c" and op in _PLAIN_ATOMICS:
            self.line(f"{old} = {self.element(element)}")
            self.line(f"{self.element(element)} = {_PLAIN_ATOMICS[op].format(*values, old=old)}")
        else:
            where = f"{element.array.name}, {self.indices(element)}, {statement.part}"
            self.line(f"{old} = intrinsics.atomic({op!r}, {where}, {values[0]}, {values[-1]})")

    def loop_(self, statement: ir.Loop) -> None:
        with contextlib.ExitStack() as stack:
            head = "while True"
            if statement.counter:
                bounds = [self.value(bound) for bound in statement.bounds]
                if not isinstance(statement.bounds[2], ir.Const):
                    stack.enter_context(self.nested(f"if {bounds[2]} != 0"))
                head = f"for {statement.counter.name} in range({', '.join(bounds)})"
            with self.nested(head):
                self.block(statement.body)

    def jump_(self, statement: ir.Jump) -> None:
        self.line(statement.word)

    def barrier_(self, statement: ir.Barrier) -> None:
        if not (statement.target and statement.value):
            self.line("pass")
            return
        total, value = statement.target, statement.value
        self.assign_(ir.Assign(total, ir.identity(statement.op, total.dtype)))
        with self._each_item():
            self.line(f"{value.name} = {value.name}_all[item]")
            self.assign_(ir.Assign(total, ir.Op(statement.op, (total, value), total.dtype)))

    def items_(self, statement: ir.Items) -> None:
        written = set(map(ir.target, ir.walk(statement.body)))
        used = _variables(statement.body)
        spilled = [variable for variable in self.variables if variable in self.spilled & used]
        fresh = _set_first(statement.body)
        with self._each_item():
            for variable in spilled:
                if variable not in fresh:
                    self.line(f"{variable.name} = {variable.name}_all[item]")
            self.block(statement.body)
            for variable in spilled:
                if variable in written:
                    self.line(f"{variable.name}_all[item] = {variable.name}")


def _variables(block: ir.Block) -> set[ir.Var]:
    found = (v for s in ir.walk(block) for v in (ir.target(s), *ir.leaves(s)))
    return {variable for variable in found if isinstance(variable, ir.Var)}


def _set_first(block: ir.Block) -> set[ir.Var]:
    done: set[ir.Var] = set()
    needed = ir.read_before_set(block, done)
    return done - needed


def _living_across_loops(body: ir.Block) -> set[ir.Var]:
    """The variables that an item sets in one loop over the items, and may read in another."""
    regions = [statement.body for statement in ir.walk(body) if isinstance(statement, ir.Items)]
    if len(body) == 1 and isinstance(body[0], ir.Items):
        return set()
    written = {ir.target(statement) for region in regions for statement in ir.walk(region)}
    needed = {variable for region in regions for variable in ir.read_before_set(region, set())}
    reduced = {s.value for s in ir.walk(body) if isinstance(s, ir.Barrier) and s.value}
    return {variable for variable in needed | reduced if variable in written}
