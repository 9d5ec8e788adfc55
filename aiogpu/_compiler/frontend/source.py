"""Finds a function's source, and points at its lines in errors."""

import ast
import functools
import inspect
import linecache
from types import CodeType
from typing import NamedTuple

from aiogpu._errors import KernelError


class Refusal(Exception):
    """Why some code cannot be compiled. Whoever knows the line turns it into a `KernelError`."""


class Line(NamedTuple):
    kernel: str
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'File "{self.file}", line {self.number}, in kernel {self.kernel}\n    {text}'

    def error(self, message: str) -> KernelError:
        return KernelError(f"{message}\n  {self}")


@functools.lru_cache(1024)
def parse(code: CodeType, file: str) -> ast.FunctionDef | ast.Lambda:
    """The function's syntax, with its lines numbered as in its file or notebook cell."""
    try:
        lines, _ = inspect.findsource(code)
    except OSError:
        raise Refusal(
            f"the source of {code.co_name} cannot be found: define it in a file or a notebook cell"
        ) from None
    if code.co_name == "<lambda>":
        found = [
            node
            for node in ast.walk(ast.parse("".join(lines)))
            if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno
        ]
        if len(found) != 1:
            raise Refusal("two lambdas on one line cannot be told apart: use def")
        return found[0]
    block = inspect.getblock(lines[code.co_firstlineno - 1 :])
    indented = block[0][0] in " \t"  # dedenting would trip over strings and comments
    tree = ast.parse("if 1:\n" * indented + "".join(block))
    node = ast.increment_lineno(tree, code.co_firstlineno - 1 - indented).body[0]
    node = node.body[0] if isinstance(node, ast.If) else node
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        raise Refusal(f"{code.co_name} must be a plain def, in a file that has not changed since")
    return node
