"""Cuts a kernel at its barriers.

What decides whether a barrier is reached must be the same for a whole group. That part is kept
outside `Items`: the CPU runs it once for each group, and on a GPU masked items run it too.
"""

from collections.abc import Callable
from functools import partial

from aiogpu._compiler import ir
from aiogpu._compiler.ir import Assign, Barrier, Block, If, Items, Jump, Load, Loop, Stmt, Var


def split(body: Block) -> Block:
    body = _without_dead_code(body)
    # A name that was set on only some paths reads as zero, not as what another item left.
    assigned = dict.fromkeys(filter(None, map(ir.target, ir.walk(body))))
    unset = ir.read_before_set(body, set())
    body = [*(Assign(v, ir.Const(0, v.dtype)) for v in assigned if v in unset), *body]
    _Divergence(body).check()
    return _Splitter(body).cut(body, False)


def _without_dead_code(body: Block) -> Block:
    def keep(block: Block) -> Block:
        kept = [s for s in block if not isinstance(s, Assign | Load) or s.target in read]
        return [_map_blocks(statement, keep) for statement in kept]

    while True:
        read = {leaf for statement in ir.walk(body) for leaf in ir.leaves(statement)}
        before, body = body, keep(body)
        if len(list(ir.walk(body))) == len(list(ir.walk(before))):
            return body


def _map_blocks(statement: Stmt, change: Callable[[Block], Block]) -> Stmt:
    if isinstance(statement, If):
        return If(statement.test, change(statement.body), change(statement.orelse))
    if isinstance(statement, Loop):
        return statement._replace(body=change(statement.body))
    return statement


class _Divergence:
    """Finds the variables and loops that may differ between the items of a group."""

    def __init__(self, body: Block) -> None:
        self._body = body
        self._varying: set[Var | int] = set()  # variables, and loops by id
        self._written = ir.written(body)

    def check(self) -> None:
        known = -1
        while known != len(self._varying):
            known = len(self._varying)
            self._visit(self._body, False, None, False)

    def _varies(self, statement: Stmt) -> bool:
        if isinstance(statement, ir.Atomic) or (
            isinstance(statement, Load) and statement.element.array in self._written
        ):
            return True
        return any(
            leaf in self._varying or getattr(leaf, "kind", "") in ("index", "local")
            for leaf in ir.leaves(statement)
        )

    def _visit(self, block: Block, some: bool, loop: Loop | None, some_in_loop: bool) -> None:
        """`some`: only some items may get here. `some_in_loop`: of those that are in the loop."""
        for statement in block:
            varies = self._varies(statement) or id(statement) in self._varying
            if isinstance(statement, Barrier):
                if some:
                    raise statement.where.error(
                        "only some items of a group may reach this barrier: a condition, a loop "
                        "or a return before it depends on the item, or on memory that items write"
                    )
            elif (some or varies) and (target := ir.target(statement)):
                self._varying.add(target)
            if isinstance(statement, If):
                for branch in (statement.body, statement.orelse):
                    self._visit(branch, some or varies, loop, some_in_loop or varies)
            elif isinstance(statement, Loop):
                self._visit(statement.body, some or varies, statement, False)
            elif isinstance(statement, Jump) and some_in_loop:
                self._varying.add(id(loop))


class _Splitter:
    def __init__(self, body: Block) -> None:
        self._needed: set[object] = set()  # the variables that steer a whole group
        known = -1
        while known != len(self._needed):
            known = len(self._needed)
            self.cut(body, False)

    def cut(self, block: Block, in_group_loop: bool) -> Block:
        result: Block = []
        for statement in block:
            if self._steers(statement, in_group_loop):
                if not isinstance(statement, Barrier):
                    self._needed.update(ir.leaves(statement))
                looping = in_group_loop or isinstance(statement, Loop)
                result.append(_map_blocks(statement, partial(self.cut, in_group_loop=looping)))
            elif result and isinstance(result[-1], Items):
                result[-1].body.append(statement)
            else:
                result.append(Items([statement]))
        return result

    def _steers(self, statement: Stmt, in_group_loop: bool) -> bool:
        if isinstance(statement, If):
            return any(self._steers(s, in_group_loop) for s in statement.body + statement.orelse)
        if isinstance(statement, Loop):
            return any(self._steers(s, False) for s in statement.body)
        if isinstance(statement, Jump):
            return in_group_loop
        return isinstance(statement, Barrier) or ir.target(statement) in self._needed
