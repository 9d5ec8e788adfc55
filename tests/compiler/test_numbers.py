"""Numbers have the types that Python and NumPy give them, and nothing is undefined."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import lang
from tests.helpers import run_kernel

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

HBAR, MASS = 1.054571817e-34, 9.1093837e-31
MULTIPLIER = 6364136223846793005


async def test_an_index_that_overflows_wraps_and_stays_inside(xp):
    @aiogpu.kernel
    def scatter(table):
        lang.atomic_add(table, (lang.index() * MULTIPLIER) % table.size, 1)

    padded = xp.zeros(300, int)
    scatter(padded[100:197], ndrange=50)
    expected = np.bincount(100 + np.arange(50) * MULTIPLIER % 97, minlength=300)
    assert_array_equal(await aiogpu.download(padded), expected)


async def test_a_divisor_that_wraps_to_zero():
    @aiogpu.kernel
    def divide(out, a, b):
        out[0], out[1] = a // (b * b), out[1] // (out[2] * out[2])

    (out,) = await run_kernel(divide, np.array([9, 9, 2**32]), 7, 2**32, ndrange=1)
    assert out.tolist() == [0, 0, 2**32]


def hashes(seed):
    x = np.uint32(seed)
    for _ in range(3):
        x ^= x << 13
        x ^= x >> 17
        x ^= x << 5
    state = x * 747796405 + 2891336453
    word = ((state >> ((state >> 28) + 4)) ^ state) * 277803737
    return x, (word >> 22) ^ word


async def test_xorshift_and_pcg_keep_their_width():
    @aiogpu.kernel
    def tabulate(out):
        out[lang.index()] = hashes(lang.index() + 1)

    (out,) = await run_kernel(tabulate, np.zeros((40, 2), np.uint64), ndrange=40)
    with np.errstate(over="ignore"):
        assert_array_equal(out, [hashes(n + 1) for n in range(40)])


async def test_a_later_assignment_does_not_change_an_earlier_value():
    @aiogpu.kernel
    def reuse(out, ids, floats):
        v = ids[0]
        out[0] = v
        v = floats[0]
        floats[0] = v

    out, *_ = await run_kernel(reuse, np.zeros(1, int), np.array([123456789]), np.ones(1, "f"))
    assert out[0] == 123456789


async def test_pythons_floats_are_float64_until_they_meet_an_element():
    @aiogpu.kernel
    def mix(x, start, now):
        x[0] = HBAR * HBAR / (2 * MASS) * 1e30
        x[1] = now - start
        x[2] = (x[2] * 0.5 + 1e-9) - x[2] * 0.5

    (x,) = await run_kernel(mix, np.ones(3, "f"), 1.7e9, 1.7e9 + 0.25, ndrange=1)
    assert_array_equal(x, np.array([HBAR * HBAR / (2 * MASS) * 1e30, 0.25, 0], "f"))


async def test_bitwise_atomics_and_sums_of_halves():
    @aiogpu.kernel
    def flags(bits, halves):
        bit = np.uint32(1) << lang.index() % 20
        lang.atomic_or(bits, 0, bit)
        lang.atomic_and(bits, 1, ~bit)
        lang.atomic_xor(bits, 2, bit)
        lang.atomic_add(halves, 1, 0.5)

    start = np.array([0, 2**32 - 1, 0], "I")
    bits, halves = await run_kernel(flags, start, np.zeros(3, "e"), ndrange=1010)
    assert bits.tolist() == [2**20 - 1, 2**32 - 2**20, 2**10 - 1]
    assert halves.tolist() == [0, 505, 0]


@aiogpu.kernel
def compact(out, x):
    i = lang.index()
    if x[i] < 0:
        return
    out[i] = lang.group_scan(x[i]), lang.group_sum(1), lang.group_min(x[i])


@pytest.mark.parametrize(("dtype", "group"), [("i", 100), ("f", 64)])
async def test_scans_and_reductions_leave_out_the_items_that_have_returned(dtype, group):
    x = np.random.default_rng(0).integers(-20, 60, 350).astype(dtype)
    x[group : 2 * group] = -1
    out, _ = await run_kernel(compact, np.zeros((350, 3), dtype), x, ndrange=350, group=group)
    for start in range(0, 350, group):
        part, got = x[start : start + group], out[start : start + group]
        kept = part[part >= 0]
        expected = [(total, len(kept), kept.min()) for total in kept.cumsum()]
        assert got[part >= 0].tolist() == list(map(list, expected))
        assert not got[part < 0].any()
