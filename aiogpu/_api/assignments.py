"""Guesses from a function's source which arrays it writes."""

import ast
import functools
import linecache
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

_WRITE = re.compile(
    r"([\w.]+)\[(?!:\]|\.\.\.\]).*\]\s*[-+*/]?=(?!=)|(?:\bout=|\bcopyto\(|into\()([\w.]+)"
)
_UPDATED = re.compile(r"([\w.]+)(?:\[(?::|\.\.\.)\])?\s*[-+*/]=")
_FILLED = re.compile(r"([\w.]+)(?:\[(?::|\.\.\.)\]\s*=(?!=)|\.fill\()")
_REBOUND = re.compile(r"(?:^|;)\s*(\w+) = ", re.MULTILINE)  # as to a copy
_PART = re.compile(r"(\w+)(?: = | in (?:enumerate\()?)([\w.]+)")


def value_of(dotted: str, variables: Mapping[str, Any]) -> Any:
    """None if there is none. It runs no code of the user's."""
    name, *attributes = dotted.split(".")
    value = variables.get(name)
    for attribute in attributes:
        value = getattr(value, "__dict__", {}).get(attribute)
    return value


def assigned_in(code: CodeType) -> set[str]:
    """The dotted names of the given values that it writes, in whole or in part."""
    source = "".join(_lines(code, code.co_filename)[code.co_firstlineno - 1 :])
    found = [name for kind in (_WRITE, _UPDATED, _FILLED) for name in kind.findall(source)]
    return set(map("".join, found)) - set(_REBOUND.findall(source))


@functools.lru_cache(1024)
def assigned_near(code: CodeType, file: str, line: int) -> set[str]:
    """The dotted names whose parts are written in the line's loop, or before the next await."""
    first, last = code.co_firstlineno, len(lines := _lines(code, file))
    indented = "".join(lines[first - 1 : first]).startswith((" ", "\t"))
    try:
        before = "\n" * (first - 2) + "if 1:\n" if indented else "\n" * (first - 1)
        nodes = list(ast.walk(ast.parse(before + "".join(lines[first - 1 :]))))
    except SyntaxError:  # a lambda or a comprehension is only a part of its lines
        return set()

    def spans(*kinds: type[ast.expr | ast.stmt]) -> list[tuple[int, int]]:
        return sorted((n.lineno, n.end_lineno or 0) for n in nodes if isinstance(n, kinds))

    awaited = next((start for start, end in spans(ast.Await) if end >= line), last + 1)
    if awaited <= line:
        return set()
    loops = [(a, b) for a, b in spans(ast.For, ast.AsyncFor, ast.While) if a <= line <= b]
    start, end = loops[-1] if loops else (line, line)
    source = "".join(lines[start - 1 : max(end, awaited - 1)])
    names = {"".join(found) for found in _WRITE.findall(source)}
    parts = {*names, *_FILLED.findall(source)}
    return names | {whole for part, whole in _PART.findall(source) if part in parts}


def _lines(code: CodeType, file: str) -> list[str]:
    """Those of its file, up to its last."""
    return linecache.getlines(file)[: max(end or 0 for _, end, _, _ in code.co_positions())]
