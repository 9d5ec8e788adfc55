"""Reads a kernel's source for what it may use. Any doubt counts as a write."""

import ast
import enum
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple


class Access(enum.Enum):
    READ = enum.auto()  # through a pointer to const
    WRITE = enum.auto()  # through any other pointer
    UNKNOWN = enum.auto()  # written, if the argument is an array or an array's address


class Reading(NamedTuple):
    accesses: tuple[Access, ...]  # of its arguments
    changes_variables: bool  # its module's global ones
    loads_addresses: bool  # whether it may use an address that it finds in memory
    has_tables: bool  # whether it declares memory that holds pointers, and so may store some too


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"", re.DOTALL)
_ATTRIBUTE = re.compile(r"__(?:launch_bounds|cluster_dims|maxnreg)__\s*\([^()]*\)")
_KERNEL = re.compile(r"__global__[^(){};]*?(\w+)\s*(?:<[^(){};]*>\s*)?\(([^{};]*)\)\s*[{;]")
_VARIABLE = re.compile(r"[^(){};]*__(?:device|managed)__[^(){};]*?[;=\[]")
_NOT_A_VARIABLE = re.compile(r"\b(?:const|constexpr|operator|__shared__|__constant__)\b")
# A cast to a pointer or a reference, and what it is applied to.
_CAST = re.compile(
    r"(?:\(([\w\s:<>,]+)[*&](?:[\s*&]|const|volatile|__restrict(?:__)?)*\)|_cast\s*<([^;()]+)>)"
    r"(?=((?:[=!<>]=|[^;,=])*))"
)
# A function or a macro, and its parameters.
_HELPER = re.compile(r"(\w+)\s*\(([^(){};]*)\)\s*(?:const\s*)?\{|#\s*define\s+(\w+)\(([^()]*)\)")
_POINTER_ALIAS = re.compile(
    r"\btypedef\b[^;{]*\*\s*(\w+)\s*;|(?:\busing\s+(\w+)\s*=[^;]*|#\s*define\s+(\w+) .*)\*\s*[;\n]"
)
_NAME = re.compile(r"[A-Za-z_]\w*")
# A cast that is only there to load a value, as in `y = *(T*)p`.
_LOAD = re.compile(r"(?<![&+-])\*\s*\([\w\s:<>]+\*\s*\)(?![^;]*(?:[^=!<>]=(?!=)|<<=|>>=|\+\+|--))")
_ASSEMBLY = re.compile(r'\b(?:asm|__asm|__asm__)\b[\w\s]*\(((?:\s*"(?:\\.|[^"\\\n])*")*)')
_HARMLESS = re.compile(r"\b(?:ld|ldu|ldmatrix|prefetch)\.|\b(?:st|atom|red)[\w.]*\.shared")
_UNKNOWN_HEADER = re.compile(
    r"#\s*include\s*(?![\s<\"]*(?:cupy/|cuda|cub/|curand|cuComplex|thrust/|cooperative_groups"
    r"|(?:mma|math\w*|std\w+|float|limits|assert)\.h|\w+>))"
)
_POINTER_VARIABLE = re.compile(r"__(?:device|managed|constant)__[^;{(=]*(?<!operator)\*[^;{(]*[;=]")
_AFTER_A_STAR = r"\*(?:\s|const|volatile|__restrict(?:__)?)*"
_STORED_POINTER = re.compile(
    rf"{_AFTER_A_STAR}[)>,&]"  # a cast, or a template's argument
    rf"|{_AFTER_A_STAR}{_AFTER_A_STAR}\w*\s*[,)=;\[]"  # a pointer to pointers
    rf"|{_AFTER_A_STAR}\w+\s*\[\s*\]"  # an array of them
    r"|\b(?:struct|class|union)\b[^;()]*\{(?:[^{}]|\{[^{}]*\})*?\*"  # a member
    rf"|{_POINTER_VARIABLE.pattern}|{_POINTER_ALIAS.pattern}|\bmemcpy\b|\bdecltype\b"
)
_CAST_OF_A_NAME = re.compile(  # as in `(float4*)x`, which finds no new address if `x` is a pointer
    r"(?:\([\w\s]+\*\s*\)|_cast\s*<[\w\s]+\*\s*>\s*\()(?=\s*(\w+)\s*(?:[;)]|\+(?!\+)))"
)
_HOLDER = re.compile(  # a type with a pointer among its members
    r"\b(?:struct|class|union)\s*(\w*)\s*\{[^(){}]*\*[^{}]*\}\s*(\w*)"
)
_SCANS = ("cupy_scan_naive", "cupy_scan_btree")  # they declare their input as an output


@functools.lru_cache(4096)
def raw_kernel(code: str | None, name: str, count: int) -> Reading:
    unknown = (Access.UNKNOWN,) * count
    if code is None:
        return Reading(unknown, True, True, False)
    kernels, cast, has_variables, loads_addresses = _parse(code)
    loads_addresses |= bool(re.match(r"_Z.*(?:PK?P|[a-z_\d]IK?P)", name))  # as in `k<float*>`
    signature = ",".join(p for kernel, each in kernels if _is_named(kernel, name) for p in each)
    has_tables = loads_addresses and _has_tables(_plain(code), signature)
    overloads = [
        tuple(_access(parameter, cast) for parameter in parameters)
        for declared, parameters in kernels
        if _is_named(declared, name)
    ]
    # A macro may stand for several parameters.
    if not overloads or any(len(accesses) != count for accesses in overloads):
        return Reading(unknown, has_variables, loads_addresses, has_tables)
    merged = (set(choices) for choices in zip(*overloads, strict=True))
    accesses = tuple(c.pop() if len(c) == 1 else Access.UNKNOWN for c in merged)
    return Reading(accesses, has_variables, loads_addresses, has_tables)


def definition(code: str, name: str) -> tuple[list[str], str, str] | None:
    """A kernel's parameters, the text from its body on, and all the text.

    None if there are several such kernels, or if it may use a macro that is not just a number.
    """
    if _UNKNOWN_HEADER.search(code):
        return None
    code = re.sub(r"#\s*pragma.*", "", _plain(code))
    code = re.sub(r"\b(?:thrust::)?complex<(float|double)>", r"\g<1>2", code)  # of the same size
    for macro, value in re.findall(r"#\s*define\s+(\w+)[ \t]+(\d+)[ \t]*$", code, re.MULTILINE):
        if len(re.findall(rf"#\s*define\s+{macro}\b", code)) == 1 and "#if" not in code:
            code = re.sub(rf"\b{macro}\b", value, code)
    found = [each for each in _KERNEL.finditer(code) if _is_named(each[1], name)]
    if len(found) != 1 or not found[0][0].endswith("{"):
        return None
    rest = code[found[0].end() - 1 :]
    macros = set(re.findall(r"#\s*define\s+([A-Za-z_]\w*)", code))
    if "#" in found[0][2] + rest or not macros.isdisjoint(_NAME.findall(found[0][2] + rest)):
        return None
    return _split(found[0][2]), rest, code


def _is_named(declared: str, name: str) -> bool:
    return declared == name or (name.startswith("_Z") and f"{len(declared)}{declared}" in name)


def _plain(code: str) -> str:
    return _ATTRIBUTE.sub(" ", _COMMENT.sub(" ", code))


@functools.lru_cache(256)
def _parse(source: str) -> tuple[list[tuple[str, list[str]]], set[str], bool, bool]:
    code = _plain(source)
    kernels = [
        (name, [] if "#" in parameters else _split(parameters))
        for name, parameters in _KERNEL.findall(code)
    ]
    statements = (_VARIABLE.match(part + ";") for part in re.split(r"[{};]", code))
    has_variables = any(match and not _NOT_A_VARIABLE.search(match[0]) for match in statements)
    return kernels, _written_though_const(source), has_variables, _loads_addresses(source)


def _assembly_with_addresses(source: str) -> list[str]:
    """Its instructions that use memory. A macro may stand for any."""
    texts = [text or "[" for text in _ASSEMBLY.findall(source)]
    return [line for text in texts for line in text.split(";") if "[" in line]


def _loads_addresses(source: str) -> bool:
    hidden = _UNKNOWN_HEADER.search(source) or _assembly_with_addresses(source)
    code = _plain(source)

    def unless_of_a_pointer(cast: re.Match[str]) -> str:
        declared = re.findall(rf"(\w|{_AFTER_A_STAR})\s*\b{cast[1]}\s*[,)=;\[]", code)
        return " " if declared and all(d.startswith("*") for d in declared) else cast[0]

    return bool(hidden or _STORED_POINTER.search(_CAST_OF_A_NAME.sub(unless_of_a_pointer, code)))


def _has_tables(code: str, signature: str) -> bool:
    holders = {name for names in _HOLDER.findall(code) for name in names}
    is_nested = re.search(r"\*[^,]*[*\[]", signature) or _POINTER_VARIABLE.search(code)
    return bool(is_nested) or not holders.isdisjoint(_NAME.findall(signature))


def _written_though_const(source: str) -> set[str]:
    """Every name, if there is code that we cannot follow."""
    code, instructions = _plain(source), _assembly_with_addresses(source)
    if _UNKNOWN_HEADER.search(source) or not all(map(_HARMLESS.search, instructions)):
        return set(_NAME.findall(code))
    return _cast_to_mutable(code)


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
    for alias in filter(None, sum(_POINTER_ALIAS.findall(code), ())):
        code = re.sub(rf"(?<=[(<])\s*{alias}\s*(?=[)>])", "void*", code)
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
    for into, source in re.findall(r"(\w+)\s*=(?!=)([^;]*)", code):  # but for the elements in it
        yield into, re.sub(r"(?<!&)\b\w+\s*\[[^][]*\]", " ", source)
    for found in _HELPER.finditer(code):
        helper, parameters = found[1] or found[3], found[2] or found[4] or ""
        elsewhere = code[: found.start()] + code[found.end() :]
        calls = " ".join(re.findall(rf"\b{helper}\s*(?:<[^;()]*>\s*)?\(([^;]*)", elsewhere))
        for parameter in _split(parameters):
            if found[3] or re.search(r"\bconst\b.*[*&\[]|\*.*\bconst\b", parameter, re.DOTALL):
                yield from ((name, calls) for name in _NAME.findall(parameter.split("[")[0])[-1:])


@functools.lru_cache(4096)
def elementwise(kernel: Any) -> tuple[frozenset[int], frozenset[int], bool]:
    """Reads an `ElementwiseKernel` or a `ReductionKernel`.

    Returns the arguments that it does not write, the `raw` ones that it may index at another
    element than its own, and whether it may use an address that it finds in memory.
    """
    if kernel.name in _SCANS:
        return frozenset((0, 1)), frozenset(), False
    parts = ("preamble", "operation", "map_expr", "post_map_expr")
    loop = [getattr(kernel, "kwargs", {}).get(part, "") for part in ("loop_prep", "after_loop")]
    source = ";\n".join([*(getattr(kernel, part, "") for part in parts), *loop])
    if is_cupys := kernel.name.startswith("cupy"):
        cast = _cast_to_mutable(source)
    else:
        cast = _written_though_const(source)
    only_read = (n for n, p in enumerate(kernel.in_params) if p.is_const and p.name not in cast)
    straying = (
        position
        for position, parameter in enumerate(
            () if is_cupys else kernel.in_params + kernel.out_params
        )
        if parameter.raw and re.search(rf"\b{parameter.name}\b(?!\[i\]|\.size\b)", source)
    )
    return frozenset(only_read), frozenset(straying), not is_cupys and _loads_addresses(source)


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
