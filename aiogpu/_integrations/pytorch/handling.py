"""What a function's code does with the value of each of its variables and attributes."""

import dis
import enum
import functools
from collections import defaultdict
from types import CodeType

from aiogpu._compiler.codes import RESUMABLE, nested_codes

CHANGE_CONTENTS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "pop"),
    *("popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"),
    *("heapify", "heappop", "heappush", "heappushpop", "heapreplace", "insort", "setitem"),
    *("__setitem__", "at", "copyto", "fill", "put", "putmask", "readinto", "shuffle"),
    *("difference_update", "extendleft", "intersection_update", "subtract"),
}
_LOADS = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_METHOD")
_COMPREHENSIONS = ("<dictcomp>", "<genexpr>", "<listcomp>", "<setcomp>")
_READ_A_CONTAINER = {"count", "get", "index", "items", "keys", "values"}
_ONLY_READ = {"enumerate", "len", "list", "max", "min", "sorted", "sum", "tuple"}  # built-ins
_LONGEST = 64  # instructions in an index, or in a call's arguments


class Handling(enum.Flag):
    ATTRIBUTE = enum.auto()  # x.y, x.y = z
    GET = enum.auto()  # x.get(y), x.items()
    ITEMS = enum.auto()  # x[y], y in x, for y in x, len(x)
    CALL = enum.auto()  # x(y)
    CHANGE = enum.auto()  # x[y] = z, x.append(y)
    OTHER = enum.auto()  # it may pass the value on, or keep it


ONLY_READS = Handling.GET | Handling.ITEMS


@functools.lru_cache(4096)
def handling_in(code: CodeType) -> dict[str, Handling]:
    """By name. A name that it never loads has none."""
    found: dict[str, Handling] = defaultdict(lambda: Handling(0))
    for inner in nested_codes(code):
        ops = [op for op in dis.get_instructions(inner) if op.opname != "EXTENDED_ARG"]
        outlives_the_call = inner is not code or inner.co_flags & RESUMABLE
        for n, op in enumerate(ops):
            is_a_load = any(load in op.opname for load in _LOADS)
            for name, handling in _loaded_by(ops, n) if is_a_load else ():
                found[name] |= handling
                if outlives_the_call and inner.co_name not in _COMPREHENSIONS:
                    found[name] |= Handling.OTHER
        if not {"eval", "exec", "locals", "super", "vars"}.isdisjoint(inner.co_names):
            found.update(dict.fromkeys(code.co_varnames + code.co_freevars, Handling.OTHER))
            break
    return found


def _loaded_by(ops: list[dis.Instruction], n: int) -> list[tuple[str, Handling]]:
    if type(names := ops[n].argval) is str:
        return [(names, _by_what_follows(ops, n) or _by_its_expression(ops, n))]
    # From Python 3.13 one instruction may do the work of two, and has the first one's position.
    second = [(names[1], _by_what_follows(ops, n) or Handling.OTHER)]
    return second if "STORE" in ops[n].opname else [(names[0], _by_its_expression(ops, n)), *second]


def _by_what_follows(ops: list[dis.Instruction], n: int) -> Handling | None:
    after = ops[n + 1 + (ops[n + 1].opname == "COPY")]  # as in `x.y += z`
    if after.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        if after.argval in CHANGE_CONTENTS:
            return Handling.CHANGE
        return Handling.GET if after.argval in _READ_A_CONTAINER else Handling.ATTRIBUTE
    if after.opname in ("CONTAINS_OP", "GET_ITER"):
        return Handling.ITEMS
    first = n
    while ops[first].opname == "LOAD_ATTR":
        first -= 1
    callee = ops[first - 1]
    is_read = callee.opname == "LOAD_GLOBAL" and callee.argval in _ONLY_READ
    is_read = is_read and "CALL" in after.opname and _parent(ops, first - 1) is after
    return Handling.ITEMS if is_read else None


def _by_its_expression(ops: list[dis.Instruction], n: int) -> Handling:
    if (parent := _parent(ops, n)) is None:
        return Handling.OTHER
    if parent.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or parent.argrepr == "[]":
        return Handling.ITEMS
    if parent.opname in ("COPY", "STORE_SUBSCR", "DELETE_SUBSCR"):  # `x[y] += z` has the first
        return Handling.CHANGE
    return Handling.CALL if "CALL" in parent.opname or "KW_" in parent.opname else Handling.OTHER


def _parent(ops: list[dis.Instruction], n: int) -> dis.Instruction | None:
    """The operation of the next larger expression that begins where instruction `n`'s does."""
    here = ops[n].positions
    for op in ops[n + 1 : n + _LONGEST]:
        at = op.positions
        if here and at and at != here and at[::2] == here[::2]:  # the line and the column
            return op
    return None
