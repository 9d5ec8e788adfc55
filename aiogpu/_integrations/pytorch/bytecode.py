"""What a function's bytecode shows before it runs."""

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import NamedTuple

from aiogpu._compiler.codes import RESUMABLE, names_in, nested_codes

_COMPUTE_NAMES = {"__dict__", "attrgetter", "getattr", "globals", "methodcaller", "vars"}
_RUN_TEXT = ("__import__", "eval", "exec")  # built-ins
_STORES = tuple(f"{a}_{b}" for a in ("STORE", "DELETE") for b in ("ATTR", "DEREF", "GLOBAL"))
_STORE_ITEMS = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


class Shown(NamedTuple):
    """It includes the function's lambdas and comprehensions."""

    names: frozenset[str]  # of globals and attributes
    globals: frozenset[str]
    strings: frozenset[str]
    stored: frozenset[str]  # the attributes, globals and nonlocal variables that it assigns
    attributes: frozenset[str]  # the first of those
    of_locals: frozenset[str]  # attributes that it uses only of a result, or a local but `self`
    imports: frozenset[str]
    assigns: bool  # whether it has `x[i] = y`, `x += y` or `out=`
    sets_globals: bool
    computes_names: bool
    runs_text: bool


@functools.lru_cache(4096)
def shown_by(code: CodeType) -> Shown:
    codes, names = list(nested_codes(code)), names_in(code)
    ops = [op for each in codes for op in dis.get_instructions(each)]
    constants = [const for each in codes for const in each.co_consts]
    keywords = {name for const in constants if type(const) is tuple for name in const}
    loaded = frozenset(op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return Shown(
        names,
        loaded,
        frozenset(const for const in constants if type(const) is str),
        frozenset(op.argval for op in ops if op.opname in _STORES),
        frozenset(op.argval for op in ops if op.opname in ("STORE_ATTR", "DELETE_ATTR")),
        _of_locals(ops, ("torch", *code.co_varnames[: min(code.co_argcount, 1)])),
        frozenset(op.argval for op in ops if op.opname == "IMPORT_NAME"),
        any(map(_assigns, ops)) or bool(keywords & {"out", "inplace"}),
        "globals" in loaded or any(op.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for op in ops),
        not _COMPUTE_NAMES.isdisjoint(names),
        "import_module" in names or not loaded.isdisjoint(_RUN_TEXT),
    )


def _of_locals(ops: list[dis.Instruction], shared: tuple[str, ...]) -> frozenset[str]:
    local: dict[str, bool] = {}
    for owner, op in itertools.pairwise(ops):
        if op.opname.endswith(("_ATTR", "_METHOD")):
            name = owner.argval[-1] if type(owner.argval) is tuple else owner.argval
            is_local = "CALL" in owner.opname or ("FAST" in owner.opname and name not in shared)
            local[op.argval] = is_local and local.get(op.argval, True)
    return frozenset(name for name in local if local[name])


def is_updating(frame: FrameType) -> bool:
    """Whether the attribute that this frame is setting is as in `x.y += z`."""
    return _follows_an_update(frame.f_code, frame.f_lasti)


@functools.lru_cache(4096)
def _follows_an_update(code: CodeType, offset: int) -> bool:
    ops = [op for op in dis.get_instructions(code) if op.offset <= offset][-3:]
    return [op.opname for op in ops] == ["BINARY_OP", "SWAP", "STORE_ATTR"]


def awaits_next(frame: FrameType | None) -> bool:
    """Whether the launch that this frame is making is awaited before its task does anything else.

    On the way it may be named, returned, collected, or passed to a call such as `gather`.
    """
    while frame is not None:
        if (verdict := _what_follows(frame.f_code, frame.f_lasti)) is not None:
            return verdict
        frame = frame.f_back
    return False


@functools.lru_cache(4096)
def _what_follows(code: CodeType, offset: int) -> bool | None:
    """None if that is up to the function's caller."""
    ops = list(dis.get_instructions(code))
    places = {op.offset: n for n, op in enumerate(ops)}
    n = sum(op.offset <= offset for op in ops)
    holds, names = True, set()  # whether this statement has a launch, and the variables that do
    # From Python 3.12, a comprehension borrows its function's variables, and puts them back.
    borrowed = {op.argval for op in ops[:n] if op.opname == "LOAD_FAST_AND_CLEAR"}
    while n < len(ops):
        op, n = ops[n], n + 1
        kind, operands = op.opname, op.argval if type(op.argval) is tuple else (op.argval,)
        if kind == "GET_AWAITABLE":
            # It may first enter `async with asyncio.timeout(1):`, or await an earlier launch.
            if op.arg != 1 and (holds or not ops[n - 2].opname.startswith("LOAD_FAST")):
                return holds
            n = places[next(later for later in ops[n:] if later.opname == "SEND").argval]
            n += ops[n].opname == "END_SEND"
            n += ops[n].opname in ("POP_TOP", "STORE_FAST")
            continue
        if kind in ("RETURN_VALUE", "YIELD_VALUE"):
            passes_it_on = code.co_name == "<genexpr>" or not code.co_flags & RESUMABLE
            return None if holds and passes_it_on else False
        if kind.startswith("STORE_FAST") or kind == "STORE_DEREF":
            if operands[0] in borrowed:
                borrowed.remove(operands[0])
                continue
            if not holds:
                return False
            names.add(operands[0])
            holds = "LOAD" in kind and operands[1] in names
        elif kind.startswith("LOAD"):
            holds = holds or any(type(x) is str and x in (*names, "launch") for x in operands)
        elif kind == "JUMP_FORWARD":
            n = places[op.argval]
        elif kind == "JUMP_BACKWARD" and ops[n - 2].opname in ("LIST_APPEND", "MAP_ADD"):
            continue
        elif kind == "POP_TOP" and (collection := _collected_in(ops, n - 1)):
            names.add(collection)
            holds, n = False, n + (ops[n].opname == "JUMP_BACKWARD")
        elif kind in ("POP_TOP", "POP_ITER"):
            if not (_leaves_a_block(ops, n) or ops[n - 2].opname == "END_FOR"):
                return False
        elif kind.startswith(("STORE", "DELETE", "RETURN")) or "JUMP" in kind or _assigns(op):
            return False
    return False


def _collected_in(ops: list[dis.Instruction], n: int) -> str | None:
    """The list, if `n` ends a loop's only statement and that is as `launches.append(...)`."""
    if ops[n + 1].opname != "JUMP_BACKWARD":
        return None
    body = [op for op in ops[:n] if op.offset > ops[n + 1].argval]
    head = ("EXTENDED_ARG", "FOR_ITER", "STORE_FAST", "UNPACK_SEQUENCE")
    body = list(itertools.dropwhile(lambda op: op.opname.startswith(head), body))
    is_one_statement = not any(op.opname.startswith(("POP", "STORE", "DELETE")) for op in body)
    return body[0].argval if is_one_statement and body[1].argval == "append" else None


def _leaves_a_block(ops: list[dis.Instruction], n: int) -> bool:
    """Whether the last thing before `n` was a `with` block's `__exit__(None, None, None)`."""
    loads = [op for op in ops[max(n - 6, 0) : n] if op.opname.startswith("LOAD")]
    return [op.argrepr for op in loads[-3:]] == ["None"] * 3


def _assigns(op: dis.Instruction) -> bool:
    return op.opname in _STORE_ITEMS or (op.opname == "BINARY_OP" and op.argrepr.endswith("="))
