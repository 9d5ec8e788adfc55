"""Decides on the host which of a kernel's checks a launch needs, and writes those out."""

from typing import NamedTuple

from aiogpu._compiler import ir, log
from aiogpu._compiler.ir import BOOL, INT, UINT, Block, Check, Const, Expr, If, Op, Var, integer
from aiogpu._compiler.spans import Span, Spans

_FAILED = Var("failed", BOOL)  # whether this item has gone out of bounds


class Unsure(NamedTuple):
    """What the spans leave open, by number."""

    checks: tuple[int, ...] = ()
    indices: tuple[int, ...] = ()


_SURE = Unsure()


class Checks:
    def __init__(self, body: Block, spans: Spans, check_bounds: bool) -> None:
        self._body, self._check_bounds = body, check_bounds
        self.all = [statement for statement in ir.walk(body) if isinstance(statement, Check)]
        self._limits = [(spans.place(c.value), c.low, spans.place(c.stop)) for c in self.all]
        self._indices = list(
            dict.fromkeys(p for s in ir.accesses(body) for p in _bounded(s.element))
        )
        self._sizes = [(spans.place(index), 0, spans.place(size)) for index, size in self._indices]

    def unsure(self, spans: list[Span]) -> Unsure:
        if not (left := _open(self._limits, spans)):
            return _SURE
        checks = tuple(n for n in left if self._check_bounds or self.all[n].always)
        if all(self.all[number].stops for number in checks):
            return Unsure(checks)
        return Unsure(checks, tuple(_open(self._sizes, spans)))

    def stop(self, spans: list[Span], number: int) -> int:
        return spans[self._limits[number][2]][1]

    def written_out(self, unsure: Unsure) -> Block:
        numbers = {id(self.all[number]): number for number in unsure.checks}
        guarded = {self._indices[number] for number in unsure.indices}
        goes_on = not all(self.all[number].stops for number in unsure.checks)

        def rewrite(block: Block) -> Block:
            return [new for statement in block for new in replace(statement)]

        def replace(statement: ir.Stmt) -> Block:
            if isinstance(statement, Check):
                if id(statement) not in numbers:
                    return []
                report: Block = [_report(statement.value, numbers[id(statement)])]
                if statement.stops:  # a first failure may well be the cause of this one
                    report = [If(_FAILED, [], report), ir.STOP] if goes_on else [*report, ir.STOP]
                else:
                    report.append(ir.Assign(_FAILED, ir.TRUE))
                return [If(_inside(statement.value, statement.low, statement.stop), [], report)]
            if isinstance(statement, ir.Load | ir.Store | ir.Atomic):
                target, block = ir.target(statement), [statement]
                for index, size in filter(guarded.__contains__, _bounded(statement.element)):
                    zero: Block = [ir.Assign(target, Const(0, target.dtype))] if target else []
                    block = [If(_inside(index, 0, size), list(block), zero)]  # type: ignore[list-item]
                return list(block)
            statement = ir.map_blocks(statement, rewrite)
            if isinstance(statement, ir.Loop) and not statement.counter and goes_on:
                # A load that is out of bounds gives zero, so the loop might wait for ever.
                statement.body.insert(0, If(_FAILED, [ir.STOP], []))
            return [statement]

        return [ir.Assign(_FAILED, ir.FALSE), *rewrite(self._body)]


def _bounded(element: ir.Element) -> list[tuple[Expr, Expr]]:
    if element.array.space == "log":
        return []
    return list(zip(element.indices, element.array.shape, strict=True))


def _open(limits: list[tuple[int, int, int]], spans: list[Span]) -> list[int]:
    return [
        number
        for number, (value, low, stop) in enumerate(limits)
        if spans[value][0] < low or spans[value][1] >= spans[stop][0]
    ]


def _inside(value: Expr, low: int, stop: Expr) -> Expr:
    ends = (Op("subtract", (end, integer(low)), INT) if low else end for end in (value, stop))
    return Op("less", tuple(Op("cast", (end,), UINT) for end in ends), BOOL)


def _report(value: Expr, number: int) -> ir.Store:
    # One plain store: a million items may fail at once, and atomics would queue on the bus.
    for name, operand in (
        ("minimum", log.SHOWN),
        ("maximum", -log.SHOWN),
        ("multiply", 2**log.CHECK_BITS),
        ("add", number + 1),
    ):
        value = Op(name, (value, integer(operand)), INT)
    return ir.Store(ir.Element(log.WORDS, (integer(0),)), value)
