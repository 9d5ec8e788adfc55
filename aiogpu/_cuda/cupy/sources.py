"""Reads a kernel's source for the arguments that it only reads. Any doubt counts as a write."""

import ast
import enum
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any


class Access(enum.Enum):
    READ = enum.auto()  # through a pointer to const
    WRITE = enum.auto()  # through any other pointer
    UNKNOWN = enum.auto()  # written, if the argument is an array or an array's address


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"", re.DOTALL)
_ATTRIBUTE = re.compile(r"__(?:launch_bounds|cluster_dims|maxnreg)__\s*\([^()]*\)")
_KERNEL = re.compile(r"__global__[^(){};]*?(\w+)\s*(?:<[^(){};]*>\s*)?\(([^{};]*)\)\s*[{;]")
_VARIABLE = re.compile(r"[^(){};]*__(?:device|managed)__[^(){};]*?[;=\[]")
_NOT_A_VARIABLE = re.compile(r"\b(?:const|constexpr|operator|__shared__|__constant__)\b")
# A cast to a pointer or a reference, and what it is applied to.
_CAST = re.compile(
    r"(?:\(([\w\s:<>,]+)[*&](?:[\s*&]|const|volatile|__restrict(?:__)?)*\)|_cast\s*<([^;()]+)>)"
    r"(?=([^;,]*))"
)
# A function or a macro, and its parameters.
_HELPER = re.compile(r"(\w+)\s*\(([^(){};]*)\)\s*(?:const\s*)?\{|#\s*define\s+(\w+)\(([^()]*)\)")
_NAME = re.compile(r"[A-Za-z_]\w*")
# A cast that is only there to load a value, as in `y = *(T*)p`.
_LOAD = re.compile(r"(?<![&+-])\*\s*\([\w\s:<>]+\*\s*\)(?![^;]*(?:[^=!<>]=(?!=)|<<=|>>=|\+\+|--))")
_SCANS = ("cupy_scan_naive", "cupy_scan_btree")  # they declare their input as an output


@functools.lru_cache(4096)
def raw_kernel(code: str | None, name: str, count: int) -> tuple[tuple[Access, ...], bool]:
    """How a kernel uses its `count` arguments, and whether it may write global variables."""
    unknown = (Access.UNKNOWN,) * count
    if code is None:
        return unknown, True
    kernels, cast, has_variables = _parse(code)
    overloads = [
        tuple(_access(parameter, cast) for parameter in parameters)
        for declared, parameters in kernels
        if declared == name or (name.startswith("_Z") and f"{len(declared)}{declared}" in name)
    ]
    # A macro may stand for several parameters.
    if not overloads or any(len(accesses) != count for accesses in overloads):
        return unknown, has_variables
    merged = (set(choices) for choices in zip(*overloads, strict=True))
    return tuple(c.pop() if len(c) == 1 else Access.UNKNOWN for c in merged), has_variables


@functools.lru_cache(256)
def _parse(code: str) -> tuple[list[tuple[str, list[str]]], set[str], bool]:
    code = _ATTRIBUTE.sub(" ", _COMMENT.sub(" ", code))
    kernels = [
        (name, [] if "#" in parameters else _split(parameters))
        for name, parameters in _KERNEL.findall(code)
    ]
    statements = (_VARIABLE.match(part + ";") for part in re.split(r"[{};]", code))
    has_variables = any(match and not _NOT_A_VARIABLE.search(match[0]) for match in statements)
    return kernels, _cast_to_mutable(code), has_variables


def _split(parameters: str) -> list[str]:
    while (shorter := re.sub(r"<[^<>]*>", " ", parameters)) != parameters:
        parameters = shorter
    return [part for part in parameters.split(",") if part.strip() not in ("", "void")]


def _access(parameter: str, cast: set[str]) -> Access:
    """`const T*`, `T const*` and `const T x[]` are only read, unlike `T* const` or `const T**`."""
    declared, _, bounds = parameter.partition("[")
    pointee, *pointers = declared.split("*")
    levels = len(pointers) + bool(bounds)
    is_const = "const" in pointee.split() and cast.isdisjoint(re.findall(r"\w+", declared)[-1:])
    if is_const and (levels == 1 or (not levels and "CArray" in pointee.split())):
        return Access.READ
    return Access.WRITE if levels else Access.UNKNOWN


def _cast_to_mutable(code: str) -> set[str]:
    """The names from which a cast may take `const` away, also once they have been handed on."""
    names = {
        name
        for old_style, new_style, operand in _CAST.findall(_LOAD.sub(" ", code))
        if "const" not in _NAME.findall(old_style + new_style)
        and (old_style or re.search(r"[*&]", new_style))
        for name in _NAME.findall(operand)
    }
    flows = list(_flows(code)) if names else []
    while (
        new := {n for into, source in flows if into in names for n in _NAME.findall(source)} - names
    ):
        names |= new
    return names


def _flows(code: str) -> Iterator[tuple[str, str]]:
    """Each name that may be given a pointer to const, with the text that it is given it from."""
    yield from re.findall(r"(?:\*|\bauto\b)[\s\w&]*?(\w+)\s*=([^;]*)", code)
    for found in _HELPER.finditer(code):
        helper, parameters = found[1] or found[3], found[2] or found[4] or ""
        elsewhere = code[: found.start()] + code[found.end() :]
        calls = " ".join(re.findall(rf"\b{helper}\s*(?:<[^;()]*>\s*)?\(([^;]*)", elsewhere))
        for parameter in _split(parameters):
            if found[3] or re.search(r"\bconst\b.*[*&\[]|\*.*\bconst\b", parameter, re.DOTALL):
                yield from ((name, calls) for name in _NAME.findall(parameter.split("[")[0])[-1:])


@functools.lru_cache(4096)
def only_read(kernel: Any) -> frozenset[int]:
    """The arguments that an `ElementwiseKernel` or a `ReductionKernel` does not write."""
    if kernel.name in _SCANS:
        return frozenset((0, 1))
    cast = _cast_to_mutable(f"{kernel.preamble};{getattr(kernel, 'operation', '')}")
    return frozenset(
        position
        for position, parameter in enumerate(kernel.in_params)
        if parameter.is_const and parameter.name not in cast
    )


@functools.lru_cache(4096)
def jit_kernel(function: Any, ranks: tuple[int, ...]) -> tuple[Access, ...]:
    """A `cupyx.jit` kernel only reads an array if it only loads elements and asks for its size."""
    unknown = (Access.UNKNOWN,) * len(ranks)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return unknown
    if not isinstance(definition, ast.FunctionDef) or len(definition.args.args) != len(ranks):
        return unknown
    rank_of = {arg.arg: rank for arg, rank in zip(definition.args.args, ranks, strict=True)}
    nodes = list(ast.walk(definition))
    harmless = {id(_only_loaded(node, rank_of)) for node in nodes}
    written = {n.id for n in nodes if isinstance(n, ast.Name) and id(n) not in harmless}
    return tuple(
        Access.READ if rank and name not in written else Access.UNKNOWN
        for name, rank in rank_of.items()
    )


def _only_loaded(node: ast.AST, rank_of: dict[str, int]) -> ast.AST | None:
    """The array that this expression takes one element or some metadata from, if it does."""
    if isinstance(node, ast.Attribute) and node.attr in ("ndim", "shape", "size", "strides"):
        return node.value
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "len" and node.args:
        return node.args[0]
    indices: list[ast.expr] = []
    while isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        indices += node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        node = node.value
    is_element = isinstance(node, ast.Name) and len(indices) == rank_of.get(node.id)
    return node if is_element and not any(isinstance(i, ast.Slice) for i in indices) else None
