"""What writing a program as CUDA C and as Python for Numba have in common."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from aiogpu._compiler import ir

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}


class Printer(ABC):
    """Calls a method named after each kind of statement, in lower case with an underscore."""

    templates: ClassVar[dict[str, str]]  # for operations that are neither infix nor a plain call
    opening: ClassVar[str]
    closing: ClassVar[str]

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.axes = range(program.ndim)
        targets = map(ir.target, ir.walk(program.body))
        read = (leaf for statement in ir.walk(program.body) for leaf in ir.leaves(statement))
        used = dict.fromkeys(v for v in (*targets, *read) if isinstance(v, ir.Var))
        self.variables = [variable for variable in used if variable not in program.parameters]
        self._lines: list[str] = []
        self._depth = 0

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def nested(self, head: str) -> Iterator[None]:
        self.line(head + self.opening)
        self._depth += 1
        yield
        self._depth -= 1
        if self.closing:
            self.line(self.closing)

    def block(self, statements: ir.Block) -> None:
        for statement in statements:
            getattr(self, f"{type(statement).__name__.lower()}_")(statement)

    def if_(self, statement: ir.If) -> None:
        with self.nested(f"if ({self.value(statement.test)})"):
            self.block(statement.body)
        if statement.orelse:
            with self.nested("else"):
                self.block(statement.orelse)

    def value(self, value: ir.Expr) -> str:
        match value:
            case ir.Const():
                return self.constant(value)
            case ir.Var():
                return value.name
            case ir.Query():
                return f"{value.array}_{value.kind}{value.axis}".lstrip("_")
        args = [self.value(arg) for arg in value.args]
        if value.name in _INFIX:
            return f"({args[0]} {_INFIX[value.name]} {args[1]})"
        if value.name in self.templates:
            return self.templates[value.name].format(*args, type=self.type(value.dtype))
        return self.call(value, args)

    @abstractmethod
    def type(self, dtype: ir.DType) -> str: ...

    @abstractmethod
    def constant(self, value: ir.Const) -> str: ...

    @abstractmethod
    def call(self, op: ir.Op, args: list[str]) -> str: ...
