"""Seeded random programs give the same with `@graph` as without it."""

import os
import random
import textwrap
import types

import pytest

import aiogpu
from aiogpu import lang
from aiogpu._api.graph import holders, writes
from aiogpu._runtime.script import Script
from tests.api.graph.both_ways import compare

SEEDS = range(int(os.environ.get("AIOGPU_GRAPH_SEEDS", "16")))
PHYSICS = types.SimpleNamespace()

NUMBERS = [
    *("RATE", "RATES[1]", "TABLE['k']", "self.k", "self.params.time.dt", "Solver.shared"),
    *("self.slotted.k", "self.doubled", "state['k']", "self.stack[-1]", "PHYSICS.g", "cell"),
]
ONLY_READ = ["k", "named_by_a_helper()", "self.method()", "getattr(self, 'k')", "VARIABLE.get()"]
FLAGS = ["self.flag", "FLAG", "state['flag']"]
ARRAYS = ["self.a", "self.b", "state['u']", "FIELD", "self.levels[0]", "self.levels[1]", "x", "y"]
VIEWS = ["", "", "", "[::-1]", "[:]"]

PROGRAM = """
import asyncio, contextvars, math, types
VARIABLE = contextvars.ContextVar("variable", default=1.0)

def named_by_a_helper():
    return RATE

class Slotted:
    __slots__ = ("k",)

async def program(graph, xp):
    global RATE, RATES, TABLE, FLAG, FIELD, Solver
    RATE, RATES, TABLE, FLAG, FIELD = 0.5, [1.0, 2.0], {{"k": 3}}, True, xp.ones(4)
    cell, PHYSICS.g = 1.5, 0.25
    VARIABLE.set(1.0)

    class Solver:
        shared = 2.0

        def __init__(self):
            self.k, self._half, self.flag, self.stack, self.log = 1, 0.5, False, [1.0], []
            self.a, self.b = xp.zeros(4), xp.arange(4.0)
            self.levels = list(xp.ones((2, 4)))
            self.params = types.SimpleNamespace(time=types.SimpleNamespace(dt=0.125))
            self.slotted = Slotted()
            self.slotted.k = 4.0

        @property
        def doubled(self):
            return self._half * 2

        @doubled.setter
        def doubled(self, value):
            self._half = value / 2

        def method(self):
            return self.params.time.dt

        def helper(self, state, x, y, k):
            {declarations}
{helper}

        async def child(self, state, x, y, k):
            {declarations}
{child}

        @graph
        async def step(self, state, x, y, k):
            {declarations}
{step}

    self, other = Solver(), Solver()
    state, x, y, k = {{"u": xp.ones(4), "k": 2.0, "flag": None}}, xp.zeros(4), xp.ones(4), 1.0
    results = []
{calls}
    yield results, self.log, other.log, other.a, other.b, other.k
"""
CALL = f"""results.append(await self.step(state, x, y, k))
yield results[-1], {", ".join(NUMBERS + FLAGS + ARRAYS)}
yield [a is b for a in (self.a, x, *results[-1]) for b in ({", ".join(ARRAYS)}) if a is not k]
"""


@aiogpu.kernel
def advance(u, k):
    u[lang.index()] += k + PHYSICS.g


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        # A few of each, so that the statements meet.
        self.numbers = self.random.sample(NUMBERS, 3)
        self.readable = self.numbers + self.random.sample(ONLY_READ, 2)
        self.arrays = self.random.sample(ARRAYS, 4)

    def constant(self):
        return self.pick(["0.5", "-1.0", "2", "0.25", "3.0", "1", "0.0"])

    def number(self):
        a, b = self.pick(self.readable), self.pick([*self.readable, self.constant()])
        return self.pick([a, a, f"({a} + {b})", f"({a} * 0.5)", f"math.cos({a})", f"min({a}, {b})"])

    def array(self):
        return self.pick(self.arrays) + self.pick(VIEWS)

    def condition(self):
        flag, number = self.pick(FLAGS), self.number()
        return self.pick([flag, f"{flag} is True", f"{number} > 1", f"type({number}) is int"])

    def statement(self, calls):
        a, b = self.random.sample(self.arrays, 2)
        number, flag = self.pick(self.numbers), self.pick(FLAGS)
        return self.pick(
            [
                f"{a} = {self.array()} * 0.5 + {self.number()}",
                f"{a} = {self.array()} - {self.array()}",
                f"{a} = {self.array()}",
                f"{a} += {self.number()}",
                f"{a}[1:] = {self.array()}[1:] * 0.5",
                f"{a}[int({self.number()}) % 4] = {self.number()}",
                f"{a}[0] = {b}[round({self.number()}) % 4] + 1.0",
                f"{a}, {b} = {b}, {a}",
                f"advance({a}, float({self.number()}))",
                f"{number} = {self.pick([self.number(), self.constant()])}",
                f"{number} += 0.25",
                f"{flag} = not {flag}",
                f"self.log.append({self.pick([self.number(), self.array()])})",
                f"if {self.condition()}:\n    {a} = {a} + 1.0\nelse:\n    {b} *= 0.5",
                *calls,
            ]
        )

    def block(self, count, *calls):
        return [self.statement(calls) for _ in range(count)]

    def change(self):
        a, b = self.random.sample(self.arrays, 2)
        return self.pick(
            [
                *[f"{self.pick([*self.numbers, 'k', 'RATE'])} = {self.constant()}"] * 3,
                f"self.params.time = types.SimpleNamespace(dt={self.constant()})",
                f"VARIABLE.set({self.constant()})",
                f"{self.pick(FLAGS)} = {self.pick([True, False, 1, None])}",
                f"{a} = xp.full(4, float({self.constant()}))",
                f"{a} = {b}{self.pick(VIEWS)}",
                f"{a} += 1.0",
                "results[-1][0][...] = 7.0",
                "self, other = other, self",
                "PHYSICS.g += 0.5",
                *["pass"] * 2,
            ]
        )

    def program(self):
        helper, child = "self.helper(state, x, y, k)", "self.child(state, x, y, k)"
        step = self.block(5, helper, f"await {child}", f"await asyncio.gather({child}, {child})")
        returned = f"return {self.array()}, {self.array()} * 1.0, {self.array()}"
        parts = {
            "helper": self.block(2),
            "child": [*self.block(1, helper), "await asyncio.sleep(0)", *self.block(1)],
            "step": [*step, f"self.log.append({self.number()})", returned],
        }
        calls = "".join(f"{CALL}{self.change()}\n" for _ in range(16))
        return PROGRAM.format(
            declarations="global RATE, FLAG, FIELD; nonlocal cell",
            calls=textwrap.indent(calls, " " * 4),
            **{name: textwrap.indent("\n".join(part), " " * 12) for name, part in parts.items()},
        )


async def run(seed):
    names = {"__name__": "its_program", "PHYSICS": PHYSICS, "advance": advance}
    exec(source := Writer(seed).program(), names)
    try:
        return await compare(names["program"])
    except Exception as error:
        error.add_note(f"Seed {seed}: {source}")
        raise


async def test_random_programs(installed):
    runs = [await run(seed) for seed in (SEEDS if aiogpu.backend() == "cuda" else SEEDS[:4])]
    for warning in (warning for _, caught in runs for warning in caught):
        assert "keeps changing" in str(warning.message)
    if aiogpu.backend() == "cuda":
        replays, captures = (
            sum(getattr(s, name) for s, _ in runs) for name in ("replays", "captures")
        )
        assert replays > 14 * len(runs) and captures < 0.7 * replays


@pytest.mark.backends("cuda")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Script, "require_value"),
        (writes.Writes, "redo"),
        (holders.Holder, "restore"),
    ],
)
async def test_they_differ_without_any_one_rule(installed, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *args: None)
    with pytest.raises((AssertionError, TypeError)):
        for seed in SEEDS:
            await run(seed)
