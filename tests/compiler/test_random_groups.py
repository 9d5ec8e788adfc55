"""Random kernels with barriers, reductions and early returns, beside a generator for each item."""

import functools
import os
import random
import types

import numpy as np
import pytest

import aiogpu
from tests.compiler.programs import define
from tests.helpers import run_kernel

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

SEEDS = 5 * int(os.environ.get("AIOGPU_TEST_KERNELS", 1))
GROUP, ITEMS = 5, 23
START = """def kernel(out, x):
    i, me, g = lang.index(), lang.local_index(), lang.group_index()
    s = lang.shared(5, int)
    a, b, vector, items = x[i], 1, np.zeros(2, int), [0, 0]"""


def block(chance, depth, in_loop=False):
    """`MEET(...)` is a call at which the group's items meet."""
    pick, lines = chance.choice, []

    def value():
        names = ["a", "b", "x[i]", "me", "g", "3", "vector[1]", "items[0]"]
        return f"({pick(names)} {pick('+-*')} {pick(names)}) % 17"

    def inner(loop):
        return [f"    {line}" for line in block(chance, depth - 1, loop)]

    for _ in range(chance.randint(2, 4)):
        name, at, n = pick("ab"), pick(["0", "1", "me % 2"]), f"n{depth}"
        meeting = f"MEET(lang.group_{pick(['sum', 'min', 'max', 'scan'])}({value()}))"
        barrier = "MEET(lang.barrier())"
        choices = [
            [f"{name} = {meeting}"],
            [f"vector[{at}] += {value()}", f"items[{at}] = {value()}"],
            [f"if {value()} == 0:", "    out[i] = a + b", "    return"],
            [f"if {value()} > 8:", f"    {name} = {value()}"],
            [f"s[me] = {value()}", barrier, f"{name} = s[(me + 1) % 5]", barrier],
        ]
        if depth:
            test, leave = f"MEET(lang.group_max({value()})) > 12", ["    break"] * in_loop
            choices += [
                ["for _ in range(g % 3 + 1):", *inner(True)],
                [f"if {test}:", *inner(in_loop), *pick([leave, []])],
                [f"{n} = 0", f"while ({n} := {n} + 1) < 3:", *inner(True)],
            ]
        lines += pick(choices)
    return lines


def run_group(text, g, out, x):
    shared, items = np.zeros(GROUP, int), []
    for me in range(min(GROUP, ITEMS - g * GROUP)):
        lang = types.SimpleNamespace(
            index=functools.partial(int, g * GROUP + me),
            local_index=functools.partial(int, me),
            group_index=lambda: g,
            shared=lambda *_: shared,
            barrier=lambda: (lambda values, _: None, 0),
            group_sum=lambda v: (lambda values, _: sum(values), v),
            group_min=lambda v: (lambda values, _: min(values), v),
            group_max=lambda v: (lambda values, _: max(values), v),
            group_scan=lambda v: (lambda values, n: sum(values[: n + 1]), v),
        )
        items.append(define(text, lang=lang)["kernel"](out, x))
    answers = dict.fromkeys(items)
    while answers:
        waiting = {item: item.send(answer) for item, answer in answers.items()}
        waiting = {item: meeting for item, meeting in waiting.items() if meeting}
        values = [value for _, value in waiting.values()]
        answers = {item: meet[0](values, n) for n, (item, meet) in enumerate(waiting.items())}


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_a_group_gives_what_its_items_give_in_step(seed):
    end = ["out[i] = a + 20 * b + vector.sum() + items[1]", "return"]
    text = "\n    ".join([START, *block(random.Random(seed), 2), *end])
    x, expected = np.random.default_rng(seed).integers(0, 99, ITEMS), np.full(ITEMS, -1)
    for g in range(-(-ITEMS // GROUP)):
        run_group(text.replace("MEET(", "(yield ").replace("return", "yield"), g, expected, x)
    kernel = aiogpu.kernel(define(text.replace("MEET(", "("))["kernel"])
    out, _ = await run_kernel(kernel, np.full(ITEMS, -1), x, group=GROUP)
    assert out.tolist() == expected.tolist(), text
