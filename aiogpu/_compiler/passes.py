"""Tidies what the front end has built, and answers questions about it."""

import math
from collections import defaultdict

from aiogpu._compiler import ir
from aiogpu._compiler.ir import Assign, Block, Const, If, Leave, Load, Loop, Scope, Store, Var


def tidy(body: Block) -> Block:
    return without_dead_code(_flattened(_in_registers(body)))


def _in_registers(body: Block) -> Block:
    """Turn each private array that has only constant indices into variables."""
    forms: dict[str, ir.Array] = {}  # a view may take an array for another type
    in_memory = {
        s.element.array.name
        for s in ir.accesses(body)
        if s.element.array.space != "private"
        or forms.setdefault(s.element.array.name, s.element.array) != s.element.array
        or not all(isinstance(index, Const) for index in s.element.indices)
    }

    def convert(statement: ir.Stmt) -> ir.Stmt:
        if not isinstance(statement, Load | Store) or statement.element.array.name in in_memory:
            return ir.map_blocks(statement, lambda block: list(map(convert, block)))
        array, indices = statement.element
        place = "".join(f"_{index[0]}" for index in indices).replace("-", "m")
        register = Var(f"{array.name}_at{place}", array.dtype)
        if isinstance(statement, Load):
            return Assign(statement.target, register)
        return Assign(register, statement.value)

    return list(map(convert, body))


def _flattened(block: Block, ending: frozenset[str] = frozenset()) -> Block:
    """Drop the jumps that go nowhere, and start each scope where it can first be left.

    `ending` has the labels of the scopes that end where this block does.
    """
    result: Block = []
    for statement in block:
        labels = ending if statement is block[-1] else frozenset()
        if isinstance(statement, Scope):
            body = _flattened(statement.body, labels | {statement.label})
            leave = Leave(statement.label)
            first = next((n for n, s in enumerate(body) if leave in ir.walk([s])), len(body))
            result += body[:first]
            if body[first:]:
                result.append(Scope(statement.label, body[first:]))
        elif isinstance(statement, If):
            body, orelse = _flattened(statement.body, labels), _flattened(statement.orelse, labels)
            # What runs whenever the item gets past this needs no condition.
            if body and isinstance(body[-1], Leave):
                result += [If(statement.test, body, []), *orelse]
            elif orelse and isinstance(orelse[-1], Leave):
                result += [If(statement.test, [], orelse), *body]
            else:
                result.append(If(statement.test, body, orelse))
        elif not (isinstance(statement, Leave) and statement.label in labels):
            result.append(ir.map_blocks(statement, _flattened))
    return result


def without_dead_code(body: Block) -> Block:
    needs: dict[object, list[object]] = defaultdict(list)  # by variable, or by a statement's id
    pending: list[object] = []

    def note(block: Block, around: int) -> None:
        for statement in block:
            needs[id(statement)] += [*ir.reads(statement), around]
            if isinstance(statement, Assign | Load):
                needs[statement.target].append(id(statement))
            elif isinstance(statement, If):
                note(statement.body + statement.orelse, id(statement))
            elif isinstance(statement, Loop | Scope):
                note(statement.body, id(statement))
            else:
                pending.append(id(statement))

    def keep(block: Block) -> Block:
        return [ir.map_blocks(statement, keep) for statement in block if id(statement) in needed]

    note(body, 0)
    needed: set[object] = set()
    while pending:
        if (key := pending.pop()) not in needed:
            needed.add(key)
            pending += needs[key]
    return keep(body)


def longest_run(block: Block) -> float:
    """The most statements that an item can run. It is infinite if a loop's length is not known."""
    total = 0.0
    for statement in block:
        inner = longest_run(getattr(statement, "body", []) + getattr(statement, "orelse", []))
        if isinstance(statement, Loop):
            trips = statement.trips
            if not (statement.counter and isinstance(trips, Const)):
                return math.inf
            inner = (inner + 1) * max(trips.value, 1)
        total += 1 + inner
    return total


def tallies(body: Block) -> set[str]:
    """The arguments that are only added to, by atomics whose result nobody reads."""
    read = {leaf for statement in ir.walk(body) for leaf in ir.reads(statement)}
    names: set[str] = set()
    others: set[str] = set()
    for s in ir.accesses(body):
        adds = isinstance(s, ir.Atomic) and s.op == "add" and s.target not in read
        (names if adds and s.element.array.space == "argument" else others).add(
            s.element.array.name
        )
    return names - others


def read_before_set(block: Block, done: set[Var]) -> set[Var]:
    """The variables whose earlier values a block may need. Adds those it surely sets to `done`."""
    needed: set[Var] = set()
    for statement in block:
        needed.update(v for v in ir.reads(statement) if isinstance(v, Var) and v not in done)
        if isinstance(statement, If):
            a, b = set(done), set(done)
            needed |= read_before_set(statement.body, a) | read_before_set(statement.orelse, b)
            done |= a & b
        elif isinstance(statement, Loop | Scope):
            needed |= read_before_set(
                statement.body, done | {*filter(None, [ir.target(statement)])}
            )
        elif variable := ir.target(statement):
            done.add(variable)
    return needed
