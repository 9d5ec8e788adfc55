"""Writes a program as CUDA C. Its one parameter is a struct of 8-byte fields."""

import contextlib
import math
from collections.abc import Iterator
from importlib.resources import files

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.printers.arguments import fields

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")
"""Python rounds each product before it adds it, and keeps subnormal numbers."""

_PRELUDE = files(__package__).joinpath("prelude.cuh").read_text()
_TEMPLATES = {
    "divide": "({0} / {1})",
    "equal": "({0} == {1})",
    "not_equal": "({0} != {1})",
    "less": "({0} < {1})",
    "less_equal": "({0} <= {1})",
    "greater": "({0} > {1})",
    "greater_equal": "({0} >= {1})",
    "bitwise_and": "({type})({0} & {1})",
    "bitwise_or": "({type})({0} | {1})",
    "bitwise_xor": "({type})({0} ^ {1})",
    "remainder": "floor_remainder({0}, {1})",
    "where": "({0} ? {1} : {2})",
    "complex": "{type}{{{0}, {1}}}",
    "real": "{0}.real",
    "imag": "{0}.imag",
    "bits": "bits<{type}>({0})",
    "cast": "({type})({0})",
}


def source(program: ir.Program, flat: bool) -> str:
    """With `flat`, the groups are numbered along the grid's x, whose limit is the highest."""
    return _PRELUDE + "\n".join(_Printer(program, flat).lines) + "\n"


def _value(value: ir.Expr) -> str:
    if isinstance(value, ir.Const):
        return _constant(value)
    if not isinstance(value, ir.Op):
        return value.name
    args, source = [_value(arg) for arg in value.args], value.args[0].dtype
    if value.name == "cast" and ir.HALF in (source, value.dtype):
        return f"{'from' if source == ir.HALF else 'to'}_half({args[0]})"
    if value.name == "cast" and source.kind == "f" and value.dtype.kind in "iu":
        return f"to_{value.dtype.name}({args[0]})"
    if value.name in _TEMPLATES:
        return _TEMPLATES[value.name].format(*args, type=value.dtype.name)
    return f"{value.name}({', '.join(args)})"


def _constant(value: ir.Const) -> str:
    kind, number = value.dtype.name, np.array(value.value, value.dtype)
    if value.dtype.kind in "biu":
        return f"({kind}){int(number) % 2**64}ULL"
    if value.dtype.kind == "c":
        parts = (_constant(ir.Const(part, part.dtype)) for part in (number.real, number.imag))
        return f"{kind}{{{', '.join(parts)}}}"
    return f"bits<{kind}>((uint{8 * number.itemsize}){number.view(f'u{number.itemsize}')}ULL)"


def _address(element: ir.Element) -> str:
    array = element.array
    # The kernel's own arrays are small, and 32-bit addresses are cheaper.
    kind = "uint64" if array.space in ("argument", "log") else "uint32"
    terms = [f"({kind}){array.offset}"] + [
        f"({kind}){_value(index)} * ({kind}){_value(stride)}"
        for index, stride in zip(element.indices, array.strides, strict=True)
    ]
    return f"(char*){array.name} + ({kind[1:]})({' + '.join(terms)})"


class _Printer:
    """Has a method for each kind of statement."""

    def __init__(self, program: ir.Program, flat: bool) -> None:
        self.program = program
        self.threads = math.prod(program.group or ())
        self.lines: list[str] = []
        self._depth = 0
        self._regions = 0
        members = [(dtype.name if dtype else "char*", name) for name, dtype in fields(program)]
        self.line(f"struct Arguments {{ {' '.join(f'{k} {name};' for k, name in members)} }};")
        bounds = f"__launch_bounds__({self.threads}) " if program.group else ""
        with self.nested(f'extern "C" __global__ void {bounds}{program.name}(const Arguments p)'):
            for kind, name in members:
                self.line(f"{kind} const {name} = {program.known.get(name, f'p.{name}')};")
            self._position(flat)
            given = {name for _, name in members}
            for variable in ir.variables(program.body):
                if variable.name not in given:
                    self.line(f"{variable.dtype.name} {variable.name} = {{}};")
            self._own_arrays()
            self.block(program.body)

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def nested(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def block(self, statements: ir.Block) -> None:
        for statement in statements:
            getattr(self, f"_{type(statement).__name__}")(statement)

    def _position(self, flat: bool) -> None:
        group, axes = self.program.group, range(len(self.program.stepped))
        for axis in axes:
            xyz = "xyz"[len(axes) - 1 - axis :][:1]  # none for the axes before the last three
            if group:
                size = str(group[axis])
                local = f"threadIdx.x / {math.prod(group[axis + 1 :])} % {size}"
            else:
                size, local = (f"blockDim.{xyz}", f"threadIdx.{xyz}") if xyz else ("1", "0")
            later = "".join(f" / (uint32)groups{other}" for other in axes[axis + 1 :])
            which = f"blockIdx.x{later} % (uint32)groups{axis}" if flat else f"blockIdx.{xyz}"
            step = f" * (uint64)step{axis}" if self.program.stepped[axis] else ""
            self.line(f"const int64 local{axis} = {local}, group{axis} = {which};")
            self.line(f"const int64 offset{axis} = group{axis} * {size} + local{axis};")
            self.line(f"const int64 index{axis} = start{axis} + offset{axis}{step};")
        self.line(f"bool active = {' && '.join(f'offset{n} < extent{n}' for n in axes)};")

    def _own_arrays(self) -> None:
        arrays = ir.own_arrays(self.program.body)
        for array in arrays:
            size = array.nbytes // array.dtype.itemsize
            declaration = f"{array.dtype.name} {array.name}[{max(size, 1)}]"
            if array.space == "constant":
                words = np.frombuffer(array.data + bytes(16 - len(array.data) % 16), np.uint64)
                values = ", ".join(f"{word}ULL" for word in words)
                self.line(f"alignas(16) static const uint64 {array.name}[] = {{{values}}};")
            elif array.space == "private":
                self.line(f"{declaration};")
            else:
                self.line(f"__shared__ {declaration};")
                with self.nested(f"for (int n = threadIdx.x; n < {size}; n += {self.threads})"):
                    self.line(f"{array.name}[n] = {{}};")
        if any(array.space == "shared" for array in arrays):
            self.line("__syncthreads();")

    def _Assign(self, statement: ir.Assign) -> None:
        self.line(f"{statement.target.name} = {_value(statement.value)};")

    def _element(self, element: ir.Element) -> str:
        kind = element.array.dtype.name
        if element.array.aligned:
            return f"*({kind}*)({_address(element)})"
        return f"*(Unaligned<{kind}>*)({_address(element)})"

    def _Load(self, statement: ir.Load) -> None:
        self.line(f"{statement.target.name} = {self._element(statement.element)};")

    def _Store(self, statement: ir.Store) -> None:
        self.line(f"{self._element(statement.element)} = {_value(statement.value)};")

    def _Atomic(self, statement: ir.Atomic) -> None:
        operands = ", ".join(
            [f"&{self._element(statement.element)}", *map(_value, statement.values)]
        )
        self.line(f"{statement.target.name} = atomic_{statement.op}({operands});")

    def _If(self, statement: ir.If) -> None:
        with self.nested(f"if ({_value(statement.test)})"):
            self.block(statement.body)
        if statement.orelse:
            with self.nested("else"):
                self.block(statement.orelse)

    def _Loop(self, statement: ir.Loop) -> None:
        head = "while (true)"
        if statement.counter:
            n = statement.counter.name
            head = f"for ({n} = 0; {n} < {_value(statement.trips)}; {n}++)"
        with self.nested(head):
            self.block(statement.body)

    def _Scope(self, statement: ir.Scope) -> None:
        self.block(statement.body)
        self.line(f"{statement.label}:;")

    def _Leave(self, statement: ir.Leave) -> None:
        if statement is ir.STOP:
            self.line(f"active = false; goto region{self._regions};")
        else:
            self.line(f"goto {statement.label};")

    def _Barrier(self, statement: ir.Barrier) -> None:
        if not (statement.target and statement.value):
            self.line("__syncthreads();")
            return
        op, dtype = statement.op, statement.target.dtype
        value = f"active ? {statement.value.name} : {_value(ir.identity(op, dtype))}"
        function = f"reduce<{self.threads}, {dtype.name}, {op}<{dtype.name}>>"
        if op == "scan":
            function = f"scan<{self.threads}, {dtype.name}>"
        self.line(f"{statement.target.name} = {function}({value});")

    def _Vote(self, statement: ir.Vote) -> None:
        self.line("if (!__syncthreads_or(active)) return;")

    def _Items(self, statement: ir.Items) -> None:
        with self.nested("if (active)"):
            self.block(statement.body)
        if ir.stops(statement.body):
            self.line(f"region{self._regions}:;")
            self._regions += 1
