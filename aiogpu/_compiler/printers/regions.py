"""What an item must keep from one loop over a group's items to the next, on the CPU."""

from aiogpu._compiler import ir
from aiogpu._compiler.passes import read_before_set


class Regions:
    def __init__(self, body: ir.Block) -> None:
        statements = list(ir.walk(body))
        regions = [statement.body for statement in statements if isinstance(statement, ir.Items)]
        barriers = [statement for statement in statements if isinstance(statement, ir.Barrier)]
        self.votes = any(isinstance(statement, ir.Vote) for statement in statements)
        self.several = bool(barriers) or self.votes
        written = {ir.target(statement) for region in regions for statement in ir.walk(region)}
        needed = {variable for region in regions for variable in read_before_set(region, set())}
        kept = (written & needed) | {barrier.value for barrier in barriers}
        kept |= {barrier.target for barrier in barriers if barrier.op == "scan"}
        self.kept = [
            variable for variable in ir.variables(body) if variable in kept and self.several
        ]

    def moves(self, region: ir.Items) -> tuple[list[ir.Var], list[ir.Var]]:
        """The variables to fetch before an item runs a region, and those to put back after it."""
        surely_set: set[ir.Var] = set()
        needed = read_before_set(region.body, surely_set)
        written = set(map(ir.target, ir.walk(region.body)))
        return (
            [v for v in self.kept if v in needed or (v in written and v not in surely_set)],
            [v for v in self.kept if v in written],
        )
