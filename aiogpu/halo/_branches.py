"""What a kernel's branches mean for a grid, and a check for the accesses that they hide."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from aiogpu._compiler import ir, log
from aiogpu._errors import KernelError
from aiogpu.halo._partition import Part

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_COLOURS = {"remainder", "bitwise_and"}
_STRAYED = -1 << 63  # in the log, where no check's number gives it


class Stray(NamedTuple):
    """The reads or the writes of one argument, which may leave their item's cell along an axis."""

    position: int
    write: bool
    axis: int
    reach: tuple[int, ...] = ()  # how far below and above they may go, if at all


class Branches(NamedTuple):
    chooses: bool
    """Whether items may do different things, as those of a red-black sweep do."""
    stores: set[str]
    """The arrays in which some store may be skipped."""
    are_local: bool
    """Whether it compares its index with constants or sizes alone, as `0 < i` does.

    That tells an item where it is in its rank's array, and not in the grid.
    """
    pick_a_plane: bool
    """Whether it tests its index for equality, as a boundary condition does."""
    guards: set[tuple[int, int]]
    """The axes and sides of the array whose ends it skips, as with `0 < i < len(u) - 1`."""


def branches_of(program: ir.Program) -> Branches:
    if Branches not in program.built:
        branches = [s for s in ir.walk(program.body) if isinstance(s, ir.If) and not _is_a_check(s)]
        leaves_early = any(isinstance(s, ir.Leave) for s in ir.walk([*branches]))
        stores = ir.written(program.body if leaves_early else [*branches])
        tests = list(_tests_of_the_index(program, branches))
        are_local = any(all(value is not None for value in sources) for sources in tests)
        names = [{value.name for value in some if isinstance(value, ir.Op)} for some in tests]
        picks = any("equal" in some and not some & _COLOURS for some in names)
        guards = {guard for sources in tests for guard in _guards(sources)}
        program.built[Branches] = Branches(bool(branches), stores, are_local, picks, guards)
    return program.built[Branches]  # type: ignore[no-any-return]


def _guards(sources: list[Any]) -> list[tuple[int, int]]:
    """A test against a size alone, such as `i < len(u)`, skips no cell. Nor does a bounds check."""
    queries = [value for value in sources if isinstance(value, ir.Query)]
    is_upper = any(query.kind != "index" for query in queries)
    names = {value.name for value in sources if isinstance(value, ir.Op)}
    is_a_bound = sources[0].args[0].dtype.kind == "u"
    if None in sources or is_a_bound or (is_upper and not names & {"add", "subtract"}):
        return []
    return [(query.axis, int(is_upper)) for query in queries if query.kind == "index"]


def _is_a_check(branch: ir.If) -> bool:
    return not branch.body and log.WORDS.name in ir.written(branch.orelse)


def _tests_of_the_index(program: ir.Program, branches: list[ir.If]) -> Iterator[list[Any]]:
    """Each comes with all that it is computed from."""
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
            if any(isinstance(value, ir.Query) and value.kind == "index" for value in found):
                yield found


_checked: WeakKeyDictionary[ir.Plan, dict[object, ir.Plan]] = WeakKeyDictionary()


def checked(plan: ir.Plan, part: Part, strays: frozenset[Stray], message: str) -> ir.Plan:
    """A plan that fails where one of these goes too far, other than beside a wall."""
    known, key = _checked.setdefault(plan, {}), (part, strays)
    if (found := known.get((key, message))) is not None:
        return found
    program, read = plan.program, plan.read_log
    if key not in program.built:
        parameters = [*program.parameters[: len(plan.layouts)], log.WORDS]
        body = _with_checks(program, part, strays)
        program.built[key] = replace(program, parameters=parameters, body=body, built={})

    def read_log(words: ir.HostArray) -> None:
        if words[0] == _STRAYED:
            raise KernelError(message)
        read(words)

    words = max(plan.log_words, log.HEADER)
    found = ir.Plan(program.built[key], plan.ranges, plan.layouts, plan.boxes, words, read_log)
    return known.setdefault((key, message), found)


def _with_checks(program: ir.Program, part: Part, strays: frozenset[Stray]) -> ir.Block:
    report = ir.Store(ir.Element(log.WORDS, (ir.integer(0),)), ir.integer(_STRAYED))
    treats_seams_as_walls = branches_of(program).are_local  # and the exchange puts that right

    def is_allowed(axis: int, index: ir.Expr, write: bool) -> ir.Expr:
        cells, test = part.cells[axis], ir.Op("equal", (index, ir.Query("index", axis)), ir.BOOL)
        for side, name, edge in ((0, "less", cells[0]), (1, "greater", cells[-1])):
            is_a_wall = part.neighbour(axis, side) is None
            if is_a_wall or treats_seams_as_walls:
                depth = int(is_a_wall) if write else part.axes[axis].width + 1
                limit = ir.integer(edge - depth if side else edge + depth)
                test = ir.Op("bitwise_or", (test, ir.Op(name, (index, limit), ir.BOOL)), ir.BOOL)
        return test

    def is_in_reach(axis: int, index: ir.Expr, below: int, above: int) -> ir.Expr:
        cells, item = part.cells[axis], ir.Query("index", axis)
        test = _is_in(ir.Op("subtract", (index, item), ir.INT), range(-below, above + 1))
        depth = part.axes[axis].width + 1
        for side, edge in enumerate((cells.start, cells.stop)):
            if part.neighbour(axis, side) is None:  # where a stencil may be one-sided
                is_beside = _is_in(item, range(edge - depth, edge + depth))
                is_near = _is_in(index, range(edge - 2 * depth, edge + 2 * depth))
                both = ir.Op("bitwise_and", (is_beside, is_near), ir.BOOL)
                test = ir.Op("bitwise_or", (test, both), ir.BOOL)
        return test

    def rewrite(block: ir.Block) -> ir.Block:
        rewritten: ir.Block = []
        for statement in block:
            if isinstance(statement, ir.Load | ir.Store | ir.Atomic):
                array, indices = statement.element
                for position, write, axis, reach in sorted(strays):
                    is_the_one = program.parameters[position].name == array.name
                    if is_the_one and write != isinstance(statement, ir.Load):
                        at = axis, indices[axis]
                        test = is_in_reach(*at, *reach) if reach else is_allowed(*at, write)
                        rewritten.append(ir.If(test, [], [report]))
            rewritten.append(ir.map_blocks(statement, rewrite))
        return rewritten

    return rewrite(program.body)


def _is_in(value: ir.Expr, numbers: range) -> ir.Expr:
    from_start = ir.Op("greater_equal", (value, ir.integer(numbers.start)), ir.BOOL)
    before_stop = ir.Op("less", (value, ir.integer(numbers.stop)), ir.BOOL)
    return ir.Op("bitwise_and", (from_start, before_stop), ir.BOOL)
