"""What a kernel can be given, and the ranges that it runs over."""

import asyncio
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import download, lang, upload
from tests.helpers import fill_slowly, old_array, read, run_kernel

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]


class Fluid(NamedTuple):
    density: Any
    gravity: tuple


@dataclasses.dataclass
class Scene:
    fluid: Fluid
    dt: float
    mask: Any = None

    def weight(self, i):
        return self.fluid.density[i] * sum(self.fluid.gravity)

    @aiogpu.kernel
    def step(self, out, scale=1, *, shift=0):
        i = lang.index()
        if self.mask is None or self.mask[i]:
            out[i] = scale * self.dt * self.weight(i) + shift


async def test_nested_arguments_keywords_and_none(xp, compilations):
    out, density = xp.zeros(2), await upload([1.0, 2.0])
    for n in range(5):
        Scene(Fluid(density, (n, 0.5)), n / 4).step(out, shift=n, scale=-n)
        assert (await download(out)).tolist() == [-n * n / 4 * d * (n + 0.5) + n for d in (1, 2)]
    assert len(compilations) <= 1
    Scene(Fluid(density, (1, 1)), 1.0, await upload([False, True])).step(out=out)
    assert (await download(out)).tolist() == [-14, 4]


async def test_the_arrays_inside_an_argument_are_ordered():
    async def write():
        Scene(Fluid(density, (1, 1)), 1.0).step(density)

    density = await old_array()
    await write()
    task = asyncio.create_task(write())
    fill_slowly(density)
    await task
    assert await read(density) == 2


@aiogpu.kernel
def apply(out, function):
    out[lang.index()] = function(out[lang.index()])


def affine(a, b, x):
    return a * x + b


async def test_functions_and_what_they_hold(xp, compilations):
    out, table = xp.ones(2), await upload([5.0, 7.0])
    for a in (2.0, 3.0, 4.0):
        apply(out, lambda x, b=1: affine(a, b, x))  # noqa: B023
    assert len(compilations) <= 1
    apply(out, functools.partial(affine, -1, 45))
    apply(out, np.sqrt)
    apply(out, lambda x: x + table[1])
    assert (await download(out)).tolist() == [9, 9]


@aiogpu.kernel
def store(out, seed):
    out[0], out[1], out[2] = seed, seed % 1000, seed >> 60


async def test_python_integers_of_64_bits(xp):
    out = xp.zeros(3, np.uint64)
    for seed in (5, 2**63 - 1, 2**63, 2**64 - 1, 7):
        store(out, seed, ndrange=1)
        assert (await download(out)).tolist() == [seed, seed % 1000, seed >> 60]


@aiogpu.kernel
def drift(particles, copies):
    i = lang.index()
    particle = particles[i]
    particle["position"] += particle["mass"] * np.array([1, 2, 3])
    particles["id"][i] += 1
    copies[i] = particle


@pytest.mark.parametrize("align", [False, True])
async def test_record_arrays(align):
    dtype = np.dtype([("id", "u1"), ("position", "f4", 3), ("mass", "f8")], align=align)
    host = np.array([(n, (n, 0, 1), n / 2) for n in range(5)], dtype)
    expected = np.array([(n + 1, (1.5 * n, n, 1 + 1.5 * n), n / 2) for n in range(5)], dtype)
    for got in await run_kernel(drift, host, np.zeros_like(host)):
        assert_array_equal(got, expected)


@aiogpu.kernel
def count(visits):
    visits[lang.index()] += 1


@pytest.mark.parametrize("shape", [(), (2, 3, 4, 5), (3, 2, 1, 4, 7)])
async def test_ranges_of_no_axes_and_of_many(shape):
    (visits,) = await run_kernel(count, np.zeros(shape, np.int8))
    assert visits.shape == shape and (visits == 1).all()


async def test_ranges_with_steps(xp):
    visits, expected = xp.zeros((7, 9), np.int8), np.zeros((7, 9))
    for i, j in itertools.product((1, 2), repeat=2):
        for _ in range(1 + (i == j)):
            count(visits, ndrange=(range(i, 6, 2), slice(j, 8, 2)))
            expected[i:6:2, j:8:2] += 1
    count(visits, ndrange=(range(6, -1, -3), range(8, 0, -1)))
    expected[::-3, :0:-1] += 1
    assert_array_equal(await download(visits), expected)
