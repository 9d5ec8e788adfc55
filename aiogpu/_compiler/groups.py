"""Cuts a kernel at its barriers.

What decides whether a barrier is reached must be the same for a whole group. That part is kept
outside `Items`: the CPU runs it once for each group, and on a GPU items that have stopped, or lie
past the end of the range, run it too.
"""

from aiogpu._compiler import ir
from aiogpu._compiler.ir import STOP, Barrier, Block, If, Items, Leave, Load, Loop, Scope, Stmt, Var


def check(body: Block) -> None:
    """Refuse a barrier that only some items may reach."""
    if _has_barriers(body):
        _Divergence(body).check()


def _has_barriers(body: Block) -> bool:
    return any(isinstance(statement, Barrier) for statement in ir.walk(body))


def split(body: Block) -> Block:
    if not _has_barriers(body):
        return [Items(body)]
    return _with_votes(_Splitter(body).cut(body), last=True)


class _Divergence:
    """Finds the variables and scopes that may differ between the items of a group."""

    def __init__(self, body: Block) -> None:
        self._body = body
        self._varying: set[Var | str] = set()  # variables, and scopes by label
        self._written = ir.written(body)

    def check(self) -> None:
        known = -1
        while known != len(self._varying):
            known = len(self._varying)
            self._visit(self._body, False, frozenset(), frozenset())

    def _varies(self, statement: Stmt) -> bool:
        if isinstance(statement, ir.Atomic) or (
            isinstance(statement, Load) and statement.element.array.name in self._written
        ):
            return True
        if isinstance(statement, Scope):
            return statement.label in self._varying
        return any(
            leaf in self._varying or getattr(leaf, "kind", "") in ("index", "local")
            for leaf in ir.reads(statement)
        )

    def _visit(
        self, block: Block, some: bool, scopes: frozenset[str], parted: frozenset[str]
    ) -> None:
        """`some`: only some items may get here.

        We are inside `scopes`, and the items may have parted ways since they entered `parted`.
        """
        for statement in block:
            varies = self._varies(statement)
            if isinstance(statement, Barrier):
                if some:
                    raise statement.line.error(
                        "only some items of a group may reach this barrier: a condition or a loop "
                        "around it depends on the item, or on memory that items write"
                    )
                varies = statement.op == "scan"
            if (some or varies) and (target := ir.target(statement)):
                self._varying.add(target)
            if isinstance(statement, If | Loop | Scope):
                entered = {statement.label} if isinstance(statement, Scope) else set()
                inner = statement.body + getattr(statement, "orelse", [])
                self._visit(inner, some or varies, scopes | entered, scopes if varies else parted)
            elif isinstance(statement, Leave) and statement.label in parted:
                self._varying.add(statement.label)


class _Splitter:
    def __init__(self, body: Block) -> None:
        self._needed: set[object] = set()  # the variables and scopes that steer a whole group
        known = -1
        while known != len(self._needed):
            known = len(self._needed)
            self.cut(body)

    def cut(self, block: Block) -> Block:
        result: Block = []
        for statement in block:
            if any(map(self._steers, ir.walk([statement]))):
                if isinstance(statement, Scope):
                    self._needed.add(statement.label)
                elif not isinstance(statement, Barrier):
                    self._needed.update(ir.reads(statement))
                result.append(ir.map_blocks(statement, self.cut))
            elif result and isinstance(result[-1], Items):
                result[-1].body.append(statement)
            else:
                result.append(Items([statement]))
        return result

    def _steers(self, statement: Stmt) -> bool:
        if isinstance(statement, Leave):
            return statement is not STOP and statement.label in self._needed
        return isinstance(statement, Barrier) or ir.target(statement) in self._needed


def _with_votes(block: Block, last: bool = False) -> Block:
    """A group with no items left must end: its loops and loads were written for those items."""
    result: Block = []
    for statement in block:
        if isinstance(statement, Items):
            result.append(statement)
            if ir.stops(statement.body) and not (last and statement is block[-1]):
                result.append(ir.Vote())
        elif not (_only_waits(statement) and result and isinstance(result[-1], ir.Vote)):
            result.append(ir.map_blocks(statement, _with_votes))
    return result


def _only_waits(statement: Stmt) -> bool:
    return isinstance(statement, Barrier) and statement.target is None
