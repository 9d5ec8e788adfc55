"""What a kernel's branches mean for a grid, and a check for the writes that they hide."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiogpu._compiler import ir, log
from aiogpu._errors import KernelError
from aiogpu.halo._partition import Part

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_STRAYED = -1 << 63  # in the log, where no check's number gives it


class Branches(NamedTuple):
    chooses: bool
    """Whether items may do different things, as those of a red-black sweep do."""
    stores: set[str]
    """The arrays in which some store may be skipped."""
    are_local: bool
    """Whether it compares its index with constants or sizes alone, as `0 < i` does.

    That tells an item where it is in its rank's array, and not in the grid.
    """


def branches_of(program: ir.Program) -> Branches:
    if Branches not in program.built:
        branches = [s for s in ir.walk(program.body) if isinstance(s, ir.If) and not _is_a_check(s)]
        leaves_early = any(isinstance(s, ir.Leave) for s in ir.walk([*branches]))
        stores = ir.written(program.body if leaves_early else [*branches])
        program.built[Branches] = Branches(bool(branches), stores, _are_local(program, branches))
    return program.built[Branches]  # type: ignore[no-any-return]


def _is_a_check(branch: ir.If) -> bool:
    return not branch.body and log.WORDS.name in ir.written(branch.orelse)


def _are_local(program: ir.Program, branches: list[ir.If]) -> bool:
    values: dict[ir.Var, list[ir.Expr | None]] = {}
    for statement in ir.walk(program.body):
        if target := ir.target(statement):
            value = statement.value if isinstance(statement, ir.Assign) else None
            values.setdefault(target, []).append(value)

    def sources(*pending: ir.Expr) -> Iterator[Any]:
        """Its operations and queries, and None for each number that it loads or is given."""
        left: list[Any] = list(pending)
        seen = set()
        while left:
            yield (value := left.pop())
            if isinstance(value, ir.Op):
                left += value.args
            elif isinstance(value, ir.Var) and value not in seen:
                seen.add(value)
                left += values.get(value, [None])

    for test in sources(*(branch.test for branch in branches)):
        if isinstance(test, ir.Op) and test.name in _COMPARISONS:
            found = list(sources(test))
            has_index = any(isinstance(v, ir.Query) and v.kind == "index" for v in found)
            if has_index and not any(value is None for value in found):
                return True
    return False


def checked(plan: ir.Plan, part: Part, axes: dict[int, set[int]], message: str) -> ir.Plan:
    """A plan that fails where an item writes another's cell, other than on a wall or behind it.

    `axes` has the axes to check, for the position of each argument.
    """
    program, sets_all_halos = plan.program, branches_of(plan.program).are_local
    names = {program.parameters[position].name: some for position, some in axes.items()}
    report = ir.Store(ir.Element(log.WORDS, (ir.integer(0),)), ir.integer(_STRAYED))

    def is_allowed(axis: int, index: ir.Expr) -> ir.Expr:
        cells, test = part.cells[axis], ir.Op("equal", (index, ir.Query("index", axis)), ir.BOOL)
        for side, name, edge in ((0, "less", cells[0]), (1, "greater", cells[-1])):
            is_a_wall = part.neighbour(axis, side) is None
            if is_a_wall or sets_all_halos:  # the exchange overwrites those at seams
                limit = ir.integer(edge + is_a_wall * (-1 if side else 1))
                test = ir.Op("bitwise_or", (test, ir.Op(name, (index, limit), ir.BOOL)), ir.BOOL)
        return test

    def rewrite(block: ir.Block) -> ir.Block:
        rewritten: ir.Block = []
        for statement in block:
            if isinstance(statement, ir.Store | ir.Atomic):
                array, indices = statement.element
                tests = (is_allowed(n, indices[n]) for n in sorted(names.get(array.name, ())))
                rewritten += [ir.If(test, [], [report]) for test in tests]
            rewritten.append(ir.map_blocks(statement, rewrite))
        return rewritten

    def read_log(words: ir.HostArray) -> None:
        if words[0] == _STRAYED:
            raise KernelError(message)
        read(words)

    read = plan.read_log
    parameters = [*program.parameters[: len(plan.layouts)], log.WORDS]
    key = "checked", part.axes, part.rank, *((n, *sorted(some)) for n, some in axes.items())
    if key not in program.built:
        body = rewrite(program.body)
        program.built[key] = dataclasses.replace(
            program, parameters=parameters, body=body, built={}
        )
    words = max(plan.log_words, log.HEADER)
    return ir.Plan(program.built[key], plan.ranges, plan.layouts, plan.boxes, words, read_log)
