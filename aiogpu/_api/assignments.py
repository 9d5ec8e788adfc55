"""Guesses from a function's source which arrays it writes while an upload is under way."""

import ast
import functools
import linecache
import re
from types import CodeType

_WRITE = re.compile(
    r"([\w.]+)\[(?!:\]|\.\.\.\]).*\]\s*[-+*/]?=(?!=)|(?:\bout=|\bcopyto\(|into\()([\w.]+)"
)
_FILLED = re.compile(r"(\w+)(?:\[(?::|\.\.\.)\]\s*=(?!=)|\.fill\()")
_PART = re.compile(r"(\w+)(?: = | in (?:enumerate\()?)([\w.]+)")


@functools.lru_cache(1024)
def assigned_near(code: CodeType, file: str, line: int) -> list[list[str]]:
    """The dotted names whose parts are written in the line's loop, or before the next await."""
    first, last = code.co_firstlineno, max(end or 0 for _, end, _, _ in code.co_positions())
    lines = linecache.getlines(file)[:last]
    indented = "".join(lines[first - 1 : first]).startswith((" ", "\t"))
    try:
        before = "\n" * (first - 2) + "if 1:\n" if indented else "\n" * (first - 1)
        nodes = list(ast.walk(ast.parse(before + "".join(lines[first - 1 :]))))
    except SyntaxError:  # a lambda or a comprehension is only a part of its lines
        return []

    def spans(*kinds: type[ast.expr | ast.stmt]) -> list[tuple[int, int]]:
        return sorted((n.lineno, n.end_lineno or 0) for n in nodes if isinstance(n, kinds))

    awaited = next((start for start, end in spans(ast.Await) if end >= line), last + 1)
    if awaited <= line:
        return []
    loops = [(a, b) for a, b in spans(ast.For, ast.AsyncFor, ast.While) if a <= line <= b]
    start, end = loops[-1] if loops else (line, line)
    source = "".join(lines[start - 1 : max(end, awaited - 1)])
    names = {"".join(found) for found in _WRITE.findall(source)}
    parts = {*names, *_FILLED.findall(source)}
    names |= {whole for part, whole in _PART.findall(source) if part in parts}
    return [name.split(".") for name in names]
