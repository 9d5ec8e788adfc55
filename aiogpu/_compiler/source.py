"""Finds the source that a function was compiled from, and points at its lines in errors.

A file may have been edited since it was imported, and a notebook keeps a cell's text in one of
several places. So we try each text that we know of, and take the definition that compiles to the
function's own bytecode.
"""

import __future__

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
import warnings
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from aiogpu._compiler.codes import RESUMABLE, names_in
from aiogpu._errors import KernelError
from aiogpu._origins import is_standard

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_UNSTABLE = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Refusal(Exception):
    """Why some code cannot be compiled. Whoever knows the line turns it into a `KernelError`."""


class Line(NamedTuple):
    kernel: str
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.number}, in kernel {self.kernel}\n    {self.text}'

    def error(self, message: str) -> KernelError:
        return KernelError(f"{message}\n  {self}")


class Source(NamedTuple):
    definition: Definition
    lines: dict[int, str]  # the definition's own, by number


_found: weakref.WeakKeyDictionary[CodeType, Source] = weakref.WeakKeyDictionary()


def find(code: CodeType, module: dict[str, Any]) -> Source:
    """The source of a function, given its code and its globals."""
    if code in _found:
        return _found[code]
    if code.co_flags & RESUMABLE:
        raise Refusal(f"{code.co_name} must be a plain def, with no `yield` and no `async`")
    for text in _texts(code, module):
        candidates = _definitions(text).get(code.co_name, [])
        for node in sorted(candidates, key=lambda node: abs(node.lineno - code.co_firstlineno)):
            if _compiles_to(node, code):
                numbers = range(min(node.lineno, code.co_firstlineno), (node.end_lineno or 0) + 1)
                lines = {
                    n: line.strip() for n, line in enumerate(text.split("\n"), 1) if n in numbers
                }
                return _found.setdefault(code, Source(node, lines))
    if linecache.getlines(code.co_filename):
        raise Refusal(
            f"{code.co_filename} has changed since {code.co_name} was imported from it, and the "
            "old source is gone: reload the module"
        )
    raise Refusal(
        f"the source of {code.co_name} cannot be found: define it in a file or a notebook cell"
    )


def remember(function: FunctionType) -> dict[CodeType, Source]:
    """Find the source of all that a function may call now, before a file can change."""
    sources: dict[CodeType, Source] = {}
    seen: dict[object, Any] = {}
    pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
    while pending:
        value, names = pending.pop()  # with the attributes that its user may take from it
        if (id(value), names) in seen or _is_a_library(value):
            continue
        seen[id(value), names] = value
        inner: list[Any] = []
        if isinstance(value, FunctionType):
            with contextlib.suppress(Refusal):
                sources[value.__code__] = find(value.__code__, value.__globals__)
            names = names_in(value.__code__)
            inner = [value.__globals__[name] for name in names & value.__globals__.keys()]
            inner += value.__defaults__ or ()
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # it is empty
                    inner.append(cell.cell_contents)
        elif type(value) in (tuple, list, dict):
            inner = list(filter(callable, value.values() if type(value) is dict else value))
        elif type(value) in (MethodType, staticmethod, classmethod, property):
            inner = [getattr(value, "__func__", None), getattr(value, "fget", None)]
        elif type(value).__module__ != "builtins" or isinstance(value, ModuleType | type):
            inner = [inspect.getattr_static(value, name, None) for name in (*names, "__wrapped__")]
        pending += [(item, names) for item in inner]
    return sources


def adopt(sources: dict[CodeType, Source]) -> None:
    """Take sources that another process found."""
    _found.update(sources)


def _is_a_library(value: Any) -> bool:
    """Whether it comes from Python or NumPy, whose functions we know by name or not at all."""
    if isinstance(value, ModuleType | FunctionType | type):
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        package = str(module).partition(".")[0]
        return package in ("aiogpu", "numpy", "cupy", "scipy") or is_standard(package)
    return False


def _texts(code: CodeType, module: dict[str, Any]) -> Iterator[str]:
    yield "".join(linecache.getlines(code.co_filename, module))  # perhaps from before an edit
    with contextlib.suppress(OSError):
        # The REPL's lines are found only from a function.
        cells = tuple(CellType() for _ in code.co_freevars)
        yield "".join(inspect.findsource(FunctionType(code, module, closure=cells))[0])
    if isinstance(file := module.get("__file__"), str):  # %autoreload compiles with no file's name
        linecache.checkcache(file)
        yield "".join(linecache.getlines(file))
    # IPython turns a `%%time` cell into a call that has the cell as a string.
    for name in reversed(list(linecache.cache)):
        lines = linecache.cache.get(name, ())[2:3]
        if lines and lines[0] and lines[0][0].startswith("get_ipython().run_cell_magic("):
            for node in ast.walk(ast.parse("".join(lines[0]))):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


@functools.lru_cache(16)
def _definitions(text: str) -> dict[str, list[Definition]]:
    definitions: dict[str, list[Definition]] = {}
    for attempt in (text, re.sub(r"^(\s*)[%!].*", r"\1pass", text, flags=re.M)):  # IPython's lines
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            for node in ast.walk(ast.parse(attempt)):
                if isinstance(node, Definition):
                    definitions.setdefault(getattr(node, "name", "<lambda>"), []).append(node)
            break
    return definitions


def _compiles_to(node: Definition, code: CodeType) -> bool:
    module = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    module.body[0].body = [statement]  # type: ignore[attr-defined]
    if isinstance(node, ast.FunctionDef) and node.name not in code.co_freevars:
        module.body[0].body.insert(0, ast.copy_location(ast.Global([node.name]), node))  # type: ignore[attr-defined]
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings(action="ignore"):
            twin = compile(module, "", "exec", flags, dont_inherit=True)
    except SyntaxError:
        return False
    for _ in range(2):
        twin = [constant for constant in twin.co_consts if isinstance(constant, CodeType)][-1]
    # pytest rewrites assertions, so those lines say nothing.
    asserts = (inner for inner in ast.walk(node) if isinstance(inner, ast.Assert))
    skipped = {n for a in asserts for n in range(a.lineno, (a.end_lineno or 0) + 1)}
    if not any(name.startswith("@py") for name in names_in(code)):
        skipped.clear()
    return _outline(twin, skipped) == _outline(code, skipped)


def _outline(code: CodeType, skipped: set[int]) -> list[Any]:
    """A function's bytecode, without what depends on the code around the function."""
    count = code.co_argcount + code.co_kwonlyargcount
    outline: list[Any] = [code.co_varnames[:count]]
    places, jumps = {}, []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        places[instruction.offset] = len(outline)
        line = instruction.positions and instruction.positions.lineno
        if name in _UNSTABLE or line in skipped or (skipped and instruction.opcode in _JUMPS):
            continue
        if instruction.opcode in _JUMPS:
            jumps.append(value)
            outline.append(name)
        elif isinstance(value, CodeType):
            outline.append(_outline(value, skipped))
        elif words := re.findall(r"(?:LOAD|STORE)_FAST", name):  # two on one line may be fused
            outline += zip(words, value if len(words) > 1 else [value], strict=True)
        else:
            shown = sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
            outline.append((name.replace("LOAD_METHOD", "LOAD_ATTR"), shown))
    return [*outline, *(places[offset] for offset in jumps)]
