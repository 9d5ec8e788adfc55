"""Branches and loops: what each name stands for where their paths meet."""

import functools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence

from aiogpu._compiler import ir
from aiogpu._compiler.frontend.builder import Builder, DeadEnd, Edge
from aiogpu._compiler.frontend.slots import Copies, Moves, Slot, can_copy, identical, perform
from aiogpu._compiler.frontend.values import UNBOUND, Mixed, Value, views_in
from aiogpu._compiler.ir import Block, Const, Expr, Var
from aiogpu._compiler.source import Refusal

_PASSES = 12  # over a loop's body, for its variables' types to settle
_ALIASED = "it was made in an earlier turn of a loop, and has two names: give each a .copy()"


def choose(k: Builder, test: Expr, then: Callable[[], Value], orelse: Callable[[], Value]) -> Value:
    """Lower an `if`. Only the branch that is taken runs."""
    if isinstance(test, Const):
        return then() if test.value else orelse()
    k.emit(statement := ir.If(test, [], []))
    return fork(k, [(statement.body, then), (statement.orelse, orelse)])


def fork(k: Builder, branches: Iterable[tuple[Block, Callable[[], Value]]]) -> Value:
    """Lower the branches, of which an item runs exactly one, into their blocks."""
    frame, before, since, edges = k.frame, k.frame.names, k.clock, []
    for block, branch in branches:
        frame.names = dict(before)
        with k.into(block):
            value = branch()
            edges.append(Edge(block, frame.names, value))
    return join(k, edges, since)


def each(k: Builder, function: Callable[..., Value], *values: Value) -> Value:
    """Lower a call once for each type that its arguments may have.

    If only some of those are refused, the launch fails when an item comes with one of them.
    """
    mixed = next((value for value in values if isinstance(value, Mixed)), None)
    if mixed is None:
        return function(*values)
    line, refusals = k.line, []

    def branch(option: Value) -> Value:
        exits = len(k.exits)
        try:
            return each(k, function, *(option if value is mixed else value for value in values))
        except Refusal as refusal:
            refusals.append((refusal, k.line))
            del k.exits[exits:], k.block[:]
            k.fail(str(refusal))
        finally:
            k.line = line

    block, branches = k.block, []
    for test, option in mixed.options[:-1]:
        block.append(statement := ir.If(test, [], []))
        branches.append((statement.body, functools.partial(branch, option)))
        block = statement.orelse
    try:
        return fork(k, [*branches, (block, functools.partial(branch, mixed.options[-1][1]))])
    except DeadEnd:
        if len(refusals) < len(mixed.options):
            raise
        refusal, k.line = refusals[0]
        raise refusal from None


def scope(k: Builder, body: Callable[[str], Value]) -> list[Edge]:
    """Lower a block that can be left by the label that it is given. Returns the ways out."""
    k.emit(statement := ir.Scope(k.name("past"), []))
    first = len(k.exits)
    with k.into(statement.body):
        k.leave(statement.label, body(statement.label))
    exits = k.exits[first:]
    k.exits[first:] = [(label, edge) for label, edge in exits if label != statement.label]
    return [edge for label, edge in exits if label == statement.label]


def join(k: Builder, edges: Sequence[Edge], since: int) -> Value:
    """Bind each name to what it is on any of the paths. Their values were made after `since`."""
    if not edges:
        raise DeadEnd
    k.frame.names = dict(edges[0].names)
    columns = {
        name: [edge.names.get(name, UNBOUND) for edge in edges]
        for name in dict.fromkeys(
            name for edge in edges[1:] for name in (*edges[0].names, *edge.names)
        )
    }
    columns[""] = [edge.value for edge in edges]
    slots = {
        name: Slot(k)
        for name, column in columns.items()
        if not all(identical(column[0], other) for other in column[1:])
    }
    if not slots:
        return edges[0].value
    copies = []
    for edge in edges:
        # What an expression gives may also be an operand that is waiting for it, unless it is new.
        waiting = [view for view in views_in(edge.value) if _birth(k, view.array.name) <= since]
        copies.append(_copies(k, [*edge.names.values(), edge.value, *waiting]))
    for name, slot in slots.items():
        for value, copied in zip(columns[name], copies, strict=True):
            slot.admit(value, copied)
    for edge, copied in zip(edges, copies, strict=True):
        with k.into(edge.block):
            for target, value in _move(k, slots, {**edge.names, "": edge.value}, copied).items():
                if isinstance(target, Var):
                    k.sources[target] = (*k.sources.get(target, ()), value)
    values = {name: slot.value() for name, slot in slots.items()}
    result = values.pop("", edges[0].value)
    k.frame.names.update(values)
    return result


def loop(
    k: Builder, counter: Var | None, trips: Expr, body: Callable[[str], None], kept: Container[str]
) -> None:
    """Lower a loop's body again and again, until each name's type at its top has settled.

    A name that the loop is the first to set is carried from turn to turn only if it has to be, or
    is among `kept`. The body is given the label that `continue` leaves.
    """
    frame, before, start = k.frame, k.frame.names, k.clock
    exits, shared, entering = len(k.exits), k.shared_arrays, _copies(k, before.values())
    slots: dict[str, Slot] = {}
    for _ in range(_PASSES):
        del k.exits[exits:]
        k.shared_arrays = shared
        top = before | {name: slot.value() for name, slot in slots.items()}
        frame.names, statement = dict(top), ir.Loop(counter, trips, [])
        k.loop_depth += 1
        try:
            with k.into(statement.body):
                edges = scope(k, body)
        finally:
            k.loop_depth -= 1
        grown = False
        for name, value in (item for edge in edges for item in edge.names.items()):
            wanted = name in before or name in kept or name in frame.unsure
            if wanted and name not in slots and not identical(value, top.get(name, UNBOUND)):
                slots[name], grown = Slot(k), True
                slots[name].admit(before.get(name, UNBOUND), entering)
        living = [[v for n, v in e.names.items() if n in before or n in slots] for e in edges]
        copies = [_copies(k, values, start) for values in living]
        for edge, copied in zip(edges, copies, strict=True):
            for name, slot in slots.items():
                grown |= slot.admit(edge.names.get(name, UNBOUND), copied, repeats=True)
        if not grown:
            break
    else:
        raise Refusal(
            "a variable has a new type in each turn of this loop, as a growing tuple does"
        )
    _move(k, slots, before, entering)
    for edge, copied in zip(edges, copies, strict=True):
        with k.into(edge.block):
            _move(k, slots, edge.names, copied)
    k.emit(statement)
    frame.names = top


def _move(k: Builder, slots: dict[str, Slot], names: dict[str, Value], copies: Copies) -> Moves:
    moves: Moves = {}
    for name, slot in slots.items():
        slot.move(names.get(name, UNBOUND), copies, moves)
    perform(k, moves)
    return moves


def _birth(k: Builder, array: str) -> int:
    return k.births[array][0] if array in k.births else 0


def _copies(k: Builder, values: Iterable[Value], loop_start: int | None = None) -> Copies:
    """A vector that has just one name can be copied without anyone noticing.

    One that was made inside a loop has to be, since the next turn makes another in its place.
    """
    views = [view for value in values for view in views_in(value) if view.array.space == "private"]
    counts, copies = Counter(view.array.name for view in views), {}
    for view in views:
        name = view.array.name
        if loop_start is not None and _birth(k, name) > loop_start:
            copies[name] = _ALIASED * (counts[name] > 1)
        elif counts[name] == 1 and _birth(k, name) > k.frame.born and can_copy(view):
            copies[name] = ""
    return copies
