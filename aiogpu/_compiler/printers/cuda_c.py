"""Writes a program as CUDA C. Its one parameter is a struct of 8-byte fields."""

import math
from collections.abc import Iterator
from importlib.resources import files
from typing import ClassVar

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.printers.common import Printer

_PRELUDE = files(__package__).joinpath("prelude.cuh").read_text()


def source(program: ir.Program, flat: bool) -> str:
    """With `flat`, the groups are numbered along the grid's x, whose limit is the highest."""
    printer = _CudaPrinter(program)
    printer.kernel(flat)
    return _PRELUDE + printer.text()


class _CudaPrinter(Printer):
    opening, closing = " {", "}"
    templates: ClassVar[dict[str, str]] = {
        "complex": "{type}({0}, {1})",
        "gamma": "tgamma({0})",
        "imag": "{0}.imag",
        "logical_not": "(!{0})",
        "negative": "(-{0})",
        "real": "{0}.real",
        "remainder": "floor_remainder({0}, {1})",
        "where": "({0} ? {1} : {2})",
    }

    def kernel(self, flat: bool) -> None:
        program = self.program
        fields = list(self._fields())
        self.line(f"struct Arguments {{ {' '.join(f'{kind} {name};' for kind, name in fields)} }};")
        bounds = f"__launch_bounds__({math.prod(program.group)}) " if program.group else ""
        with self.nested(f'extern "C" __global__ void {bounds}{program.name}(const Arguments p)'):
            for kind, name in fields:
                self.line(f"{kind} const {name} = p.{name};")
            for parameter in program.parameters:
                if parameter.dtype.kind == "c" and isinstance(parameter, ir.Var):
                    name = parameter.name
                    self.line(f"const complex128 {name}({name}_real, {name}_imag);")
            self._position(flat)
            for variable in self.variables:
                self.line(f"{self.type(variable.dtype)} {variable.name} = 0;")
            self._scratch()
            self.block(program.body)

    def _fields(self) -> Iterator[tuple[str, str]]:
        """In the order in which `kernels.Prepared` packs them."""
        parameters = self.program.parameters
        for parameter in parameters:
            if isinstance(parameter, ir.Array):
                yield f"{self.type(parameter.dtype)}*", parameter.name
            elif parameter.dtype.kind == "c":
                yield "float64", f"{parameter.name}_real"
                yield "float64", f"{parameter.name}_imag"
            else:
                yield self.type(parameter.dtype), parameter.name
        for parameter in parameters:
            if isinstance(parameter, ir.Array) and parameter.space == "argument":
                for what in ("size", "stride"):
                    yield from (
                        ("int64", f"{parameter.name}_{what}{n}") for n in range(parameter.ndim)
                    )
        for what in ("start", "extent", "groups"):
            yield from (("int64", f"{what}{axis}") for axis in self.axes)

    def _position(self, flat: bool) -> None:
        group = self.program.group
        for axis in self.axes:
            xyz = "xyz"[self.program.ndim - 1 - axis]
            size = group[axis] if group else f"blockDim.{xyz}"
            local = (
                f"threadIdx.x / {math.prod(group[axis + 1 :])} % {size}"
                if group
                else f"threadIdx.{xyz}"
            )
            later = "".join(f" / (uint32)groups{other}" for other in self.axes[axis + 1 :])
            which = f"blockIdx.x{later} % (uint32)groups{axis}" if flat else f"blockIdx.{xyz}"
            self.line(f"const int64 local{axis} = {local}, group{axis} = {which};")
            self.line(f"const int64 offset{axis} = group{axis} * {size} + local{axis};")
            self.line(f"const int64 index{axis} = start{axis} + offset{axis};")
        self.line(
            f"const bool active = {' && '.join(f'offset{n} < extent{n}' for n in self.axes)};"
        )

    def _scratch(self) -> None:
        for array in self.program.scratch:
            size = math.prod(array.shape)
            declaration = f"{self.type(array.dtype)} {array.name}[{size}]"
            if array.space == "private":
                self.line(f"{declaration} = {{}};")
                continue
            step = math.prod(self.program.group or ())
            self.line(f"__shared__ {declaration};")
            self.line(f"for (int n = threadIdx.x; n < {size}; n += {step}) {array.name}[n] = 0;")
        if any(array.space == "shared" for array in self.program.scratch):
            self.line("__syncthreads();")

    def type(self, dtype: ir.DType) -> str:
        return dtype.name

    def constant(self, value: ir.Const) -> str:
        kind = self.type(value.dtype)
        if value.dtype.kind in "biu":
            return f"{kind}({int(value.value) % 2**64}ULL)"
        z = complex(value.value)
        parts = (z.real, z.imag) if value.dtype.kind == "c" else (z.real,)
        exact = (f"bits<float64>({np.float64(part).view(np.uint64)}ULL)" for part in parts)
        return f"{kind}({', '.join(exact)})"

    def call(self, op: ir.Op, args: list[str]) -> str:
        name = op.name
        if name == "cast":
            name = self.type(op.dtype)
            if op.args[0].dtype.kind == "f" and op.dtype.kind in "iu":
                name = f"to_integer<{name}>"
        return f"{name}({', '.join(args)})"

    def element(self, element: ir.Element) -> str:
        array, terms = element.array, ["0"]
        for axis, index in enumerate(element.indices):
            if array.space != "argument":
                terms.append(f"(int){self.value(index)} * {math.prod(array.shape[axis + 1 :])}")
            elif array.dense and axis == array.ndim - 1:
                terms.append(self.value(index))
            else:
                terms.append(f"{self.value(index)} * {array.name}_stride{axis}")
        return f"{array.name}[{' + '.join(terms)}]"

    def assign_(self, statement: ir.Assign) -> None:
        self.line(f"{statement.target.name} = {self.value(statement.value)};")

    def load_(self, statement: ir.Load) -> None:
        self.line(f"{statement.target.name} = {self.element(statement.element)};")

    def store_(self, statement: ir.Store) -> None:
        self.line(f"{self.element(statement.element)} = {self.value(statement.value)};")

    def atomic_(self, statement: ir.Atomic) -> None:
        target, element = statement.target, statement.element
        pointer = f"({self.type(target.dtype)}*)&{self.element(element)} + {statement.part}"
        values = ", ".join(map(self.value, statement.values))
        self.line(f"{target.name} = atomic_{statement.op}({pointer}, {values});")

    def loop_(self, statement: ir.Loop) -> None:
        head = "while (true)"
        if statement.counter:
            n, (start, stop, step) = statement.counter.name, map(self.value, statement.bounds)
            test = f"{step} > 0 ? {n} < {stop} : {step} < 0 && {n} > {stop}"
            head = f"for ({n} = {start}; {test}; {n} += {step})"
        with self.nested(head):
            self.block(statement.body)

    def jump_(self, statement: ir.Jump) -> None:
        self.line(f"{statement.word};")

    def barrier_(self, statement: ir.Barrier) -> None:
        if not (statement.target and statement.value):
            self.line("__syncthreads();")
            return
        dtype, threads = statement.target.dtype, math.prod(self.program.group or ())
        value = f"active ? {statement.value.name} : {self.value(ir.identity(statement.op, dtype))}"
        reduce = f"reduce<{threads}, {self.type(dtype)}, {statement.op}<{self.type(dtype)}>>"
        self.line(f"{statement.target.name} = {reduce}({value});")

    def items_(self, statement: ir.Items) -> None:
        with self.nested("if (active)"):
            self.block(statement.body)
