"""Works out from a `RawKernel`'s source how far it reaches from each pointer that it is given.

A kernel gets only a view's address, so it can go past the view's ends. This follows the usual
ways to keep an index in bounds: the grid's size, `if (i < n)`, an early return, and `for` loops.
Each integer becomes a Python expression for its least and greatest value at a launch.
"""

import ast
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from aiogpu._cuda.cupy.sources import definition

Span: TypeAlias = tuple[float, float]
RawLaunch: TypeAlias = tuple[str | None, str, Any, Any]  # the source, name, grid and block
Known: TypeAlias = dict[str, str]  # the expression for each variable's span

ANYWHERE: Span = (-math.inf, math.inf)
_SIZES = {"bool": 1, "char": 1, "short": 2, "half": 2, "__half": 2, "int": 4, "unsigned": 4}
_SIZES |= {"float": 4, "double": 8, "long": 8, "size_t": 8}
_SIZES |= {f"{u}{kind}{n}": _SIZES[kind] * n for kind in _SIZES for u in ("", "u") for n in (2, 4)}
_SIZES |= {f"{u}int{8 * size}_t": size for u in ("", "u") for size in (1, 2, 4, 8)}
_INTEGER = r"(?:(?:const|unsigned|int|long|size_t|ptrdiff_t|u?int(?:32|64)_t|auto)\b\s*)+"
_DECLARATION = re.compile(rf"\s*{_INTEGER}(\w+\s*=[^;]*)")
_LOOP = re.compile(
    rf"\s*{_INTEGER}(\w+)\s*=([^;,]*);([^;]*);\s*(?:\+\+\1|\1\+\+|\1\s*\+=([^,]*))\s*"
)
_CHANGED = re.compile(
    r"(\w+)[\s)]*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--|(?<!&)&(?!&))[\s(]*(\w+)"
)
_LEAVES = re.compile(r"[\s{]*(?:return|continue|break)\s*;[\s}]*")
# Jumps defeat reading from top to bottom, and so does a change that has no operator.
_TOO_HARD = re.compile(
    r"\b(?:goto|switch|_*asm_*|swap|exchange|tie)\b"
    r"|[;{}(][\w\s:]*\w\s*&+\s*\w+\s*=(?!=)"  # a reference: as a variable,
    r"|\w\s*&\s*[)>]"  # in a cast,
    r"|\b(?!if\b|while\b)\w+\s*\([^(){};]*&[^(){};]*\)\s*(?:const\s*)?\{"  # or as a parameter
)
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply"}


def _multiply(a: Span, b: Span) -> Span:
    products = [x * y if x and y else 0 for x in a for y in b]
    return min(products), max(products)


_FUNCTIONS = {
    "anywhere": ANYWHERE,
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _multiply,
    "rising": lambda start, step: (start[0], math.inf) if step[0] >= 0 else ANYWHERE,
    "below": lambda a, limit, gap: (a[0], min(a[1], limit[1] - gap)),
    "above": lambda a, limit, gap: (max(a[0], limit[0] + gap), a[1]),
    "either": lambda *spans: (min(a[0] for a in spans), max(a[1] for a in spans)),
}


def extents(launch: RawLaunch, args: Sequence[Any]) -> Sequence[Span]:
    """For each argument, the offsets of the first byte that may be used, and of the last."""
    code, name, grid, block = launch
    expression, positions = _read(code, name, len(args))
    numbers = [n if isinstance(n := args[at], (int, np.integer)) else None for at in positions]
    return _evaluate(expression, tuple(grid), tuple(block), *numbers)


@functools.lru_cache(4096)
def _evaluate(expression: Any, grid: Any, block: Any, *numbers: Any) -> Sequence[Span]:
    spans: dict[str, Any] = {
        "numbers": [ANYWHERE if n is None else (int(n), int(n)) for n in numbers]
    }
    for axis, blocks, threads in zip("xyz", (*grid, 1, 1), (*block, 1, 1), strict=False):
        spans[f"gridDim_{axis}"], spans[f"blockIdx_{axis}"] = (blocks, blocks), (0, blocks - 1)
        spans[f"blockDim_{axis}"], spans[f"threadIdx_{axis}"] = (threads, threads), (0, threads - 1)
    found: Sequence[Span] = eval(expression.__code__, _FUNCTIONS | spans)
    return [span if math.isfinite(span[1] - span[0]) else ANYWHERE for span in found]


@functools.lru_cache(1024)
def _read(code: str | None, name: str, count: int) -> tuple[Any, list[int]]:
    """The expression for the extents, and the positions of the numbers that they depend on.

    It is kept in a function, which is quicker to hash than its code.
    """
    found = code and definition(code, name)
    if found and len(found[0]) == count and not _TOO_HARD.search(found[2]):
        try:
            text = _Reader(*found[:2]).extents()
            positions = sorted({int(at) for at in re.findall(r"@(\d+)", text)})
            text = re.sub(r"@(\d+)", lambda at: f"numbers[{positions.index(int(at[1]))}]", text)
            return eval(f"lambda: {text}"), positions
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            pass
    return eval(f"lambda: [anywhere] * {count}"), []


class _Reader:
    def __init__(self, parameters: list[str], body: str) -> None:
        self._body = body = re.sub(r"\b((?:grid|block|thread)(?:Dim|Idx))\.", r"\1_", body)
        self._parameters = [re.findall(r"\w+|\S", parameter) for parameter in parameters]
        self._indices: dict[str, list[str]] = {p[-1]: [] for p in self._parameters if "*" in p}
        # Only a variable that keeps its first value, or that a `for` counts up, is followed.
        rest = re.sub(rf"\bfor\s*\({_LOOP.pattern}\)", r"\2;\3;\4", body)
        rest = _DECLARATION.sub(lambda d: re.sub(r"(?:^|,)\s*\w+\s*=", ";", d[1]), rest)
        self._changed = {before or after for before, after in _CHANGED.findall(rest)}

    def extents(self) -> str:
        known = {name: name for name in re.findall(r"\w+(?:Dim|Idx)_[xyz]\b", self._body)}
        for position, (*kind, name) in enumerate(self._parameters):
            if re.fullmatch(_INTEGER, " ".join(kind)) and name not in self._changed:
                known[name] = f"@{position}"
        self._statement(self._body, known)
        return f"[{', '.join(map(self._extent, self._parameters))}]"

    def _extent(self, parameter: list[str]) -> str:
        *kind, name = [w for w in parameter if not re.match("const$|volatile$|__restrict", w)]
        if kind[-1:] != ["*"] or not kind[:-1] or not all(word in _SIZES for word in kind[:-1]):
            return "anywhere"
        size = max(_SIZES[word] for word in kind[:-1] if word != "unsigned" or len(kind) == 2)
        indices = ", ".join(["(0, 0)", *self._indices[name]])
        return f"add(multiply(either({indices}), ({size}, {size})), (0, {size - 1}))"

    def _statement(self, text: str, known: Known) -> str:
        """Read one statement, and return the text after it. `known` learns what holds there."""
        text = text.lstrip()
        if text.startswith("{"):
            inside, rest = _bracketed(text)
            known = dict(known)
            while inside.strip():
                inside = self._statement(inside, known)
            return rest
        if keyword := re.match(r"(if|for|while)\s*(?=\()", text):
            head, body = _bracketed(text[keyword.end() :])
            inner = {name: span for name, span in known.items() if not _assigns(head, name)}
            if keyword[1] != "for" and (terms := _terms(head, "&&")):
                for term in terms:  # each guards those after it
                    self._note(term, inner)
                    self._narrow(inner, term, "&&")
            else:
                self._note(head, inner)
            if (loop := _LOOP.fullmatch(head)) and loop[1] not in self._changed:
                inner[loop[1]] = f"rising({_span(loop[2], known)}, {_span(loop[4] or '1', known)})"
                self._narrow(inner, loop[3], "&&")
            rest = self._statement(body, inner)
            if keyword[1] == "if" and (otherwise := re.match(r"\s*else\b", rest)):
                return self._statement(rest[otherwise.end() :], dict(known))
            if keyword[1] == "if" and _LEAVES.fullmatch(body[: len(body) - len(rest)]):
                self._narrow(known, head, "||")
            return rest
        if re.match(r"do\b", text):
            return self._statement(text[2:], dict(known))
        simple, rest = text.split(";", 1)
        if "{" in simple:
            raise ValueError("it may be a lambda, whose statements run at another time")
        declared = _DECLARATION.fullmatch(simple)
        for name in [name for name in known if _assigns(simple, name)]:
            del known[name]  # a new variable hides it
        self._note(simple, known)
        for part in declared[1].split(",") if declared else ():
            name, _, value = (side.strip() for side in part.partition("="))
            if name.isidentifier() and name not in self._changed:
                known[name] = _span(value, known)
        return rest

    def _narrow(self, known: Known, condition: str, joiner: str) -> None:
        """With `&&` the condition holds, and with `||` it does not."""
        for part in _terms(condition, joiner):
            if found := re.fullmatch(r"\s*(\w+)\s*([<>]=?|[=!]=)([^<>=]*)", part):
                name, relation, limit = found.groups()
                relation = relation if joiner == "&&" else _OPPOSITES[relation]
                for function, signs in (("below", "< <= =="), ("above", "> >= ==")):
                    if name in known and relation in signs.split():
                        gap = 2 - len(relation)
                        known[name] = f"{function}({known[name]}, {_span(limit, known)}, {gap})"

    def _note(self, text: str, known: Known) -> None:
        for name in re.finditer(r"(?<![\w.])\w+", text):  # not a member, as in `v.x`
            if name[0] in self._indices:
                index = _index(text[: name.start()], text[name.end() :].lstrip())
                self._indices[name[0]].append(_span(index, known))


def _terms(condition: str, joiner: str) -> list[str]:
    """Without their parentheses. Nothing, if an operator may bind more loosely than `joiner`."""
    terms = [term.strip() for term in condition.split(joiner)]
    if any(re.search(r"[?|&^,;]|\bor\b", t) or t.count("(") != t.count(")") for t in terms):
        return []
    return [t[1:-1] if t.startswith("(") and not _bracketed(t)[1] else t for t in terms]


def _index(before: str, after: str) -> str:
    """Of the one element that a pointer is used for, between these two texts. Else nothing."""
    index, rest = _bracketed(after) if after.startswith("[") else ("0", after)
    if re.search(r"\batomic\w+\s*\(\s*&?\s*$", before):
        return index if rest.startswith(",") else ""
    if re.search(r"(?<!&)&[\s(*]*$", before):
        return ""
    is_loaded = before.rstrip().endswith("*") and not after.startswith(("++", "--"))
    return index if after.startswith("[") or is_loaded else ""


def _assigns(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{name}\s*(?:=(?!=)|:)", text))


def _span(expression: str, known: Known) -> str:
    def visit(node: ast.expr) -> str:
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return f"{_OPERATORS[type(node.op)]}({visit(node.left)}, {visit(node.right)})"
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return f"subtract((0, 0), {visit(node.operand)})"
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return f"({node.value}, {node.value})"
        return known.get(node.id, "anywhere") if isinstance(node, ast.Name) else "anywhere"

    plain = re.sub(
        rf"\(\s*{_INTEGER}\)|static_cast<{_INTEGER}>|\b(\d+)[uUlL]+\b", r"\1", expression
    )
    try:
        span = visit(ast.parse(" ".join(plain.split()), mode="eval").body)
    except SyntaxError:
        return "anywhere"
    return span if len(span) < 4096 else "anywhere"  # each variable may double its length


def _bracketed(text: str) -> tuple[str, str]:
    """What is inside the bracket that the text starts with, and what comes after."""
    depth = 0
    for bracket in re.finditer(r"[][(){}]", text):
        depth += 1 if bracket[0] in "([{" else -1
        if not depth:
            return text[1 : bracket.start()], text[bracket.end() :].lstrip()
    raise ValueError("a bracket is never closed")
