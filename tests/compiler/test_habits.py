"""What people type. Each function runs in a kernel and as plain Python, and the two must agree."""

import dataclasses
import enum
import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import pytest

import aiogpu
from aiogpu import lang

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

ITEMS, MOST = 6, 24
WEIGHTS = np.array([4, 1, 1, 1, 1, 0.25]) / 9
STEPS = ((0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1))
KNOTS = np.linspace(0, 1, 50)
GROUPS = {"numbers": [], "vectors": [], "matrices": [], "objects": []}


class Data(NamedTuple):
    x: Any  # float64
    f: Any  # float32
    h: Any  # float16
    z: Any  # complex128
    k: Any  # indices
    p: Any  # vectors
    m: Any  # matrices
    w: Any  # long rows


def habit(group):
    return GROUPS[group].append


@habit("numbers")
def tables(d, i):
    dx, dy = STEPS[d.k[i]]
    return WEIGHTS[d.k[i]], dx, dy, STEPS.index((dx, dy)), STEPS.count((0, d.k[i]))


@habit("numbers")
def builtins(d, i):
    squares = [n * n * d.x[i] for n in range(4)]
    assert d.x[i] < float("inf")
    return (
        sum(a * b for a, b in zip(squares, reversed(squares), strict=True)),
        *(d.k[i] in (1, 3), d.k[i] not in range(2, 5), pow(d.x[i], 2), pow(3, int(d.k[i]), 7)),
        *(*d.m.shape[1:], np.finfo(d.f.dtype).eps, np.iinfo(np.int16).max),
        min(range(ITEMS), key=lambda n: abs(d.x[n] - d.f[i])),
        functools.reduce(operator.mul, squares[1:]),
        *(math.comb(d.k[i] + 3, 3), math.factorial(d.k[i]), *np.unravel_index(i, (2, 3))),
    )


@habit("numbers")
def bit_casts_and_halves(d, i):
    guess = (np.uint32(0x5F3759DF) - (d.f[i].view(np.uint32) >> 1)).view(np.float32)
    pair = np.array([d.f[i], d.f[0]])
    pair.view(np.uint32)[1] ^= 1 << 31
    return guess, *pair, d.h[i] * d.h[0] + 0.1, np.float16(d.x[i])


@habit("numbers")
def loops_and_cases(d, i):
    total = sum(dx * dy * dy + d.x[i] for dx, dy in itertools.product((-1, 0, 2), repeat=2))
    for a, b in np.ndindex(3, 3):
        total += d.m[i, a, b]
    match d.k[i]:
        case 0 | 1:
            return total, 1
        case 3 if d.x[i] > 0.5:
            return total, 2
        case _:
            return total, 3


@habit("numbers")
def look_ups(d, i):
    x = d.x[i]
    found = np.searchsorted(KNOTS, x), np.searchsorted(KNOTS, KNOTS[i], side="right")
    return *found, np.interp(2 * x - 0.5, KNOTS, d.w[0, :50]), np.polyval([1, 2, 3], x), np.sinc(x)


@habit("vectors")
def arithmetic(d, i):
    r = d.p[i] - d.p[0] + (1, 2, 3)
    a, b, c = r / np.linalg.norm(r)
    r *= np.array([c, b, a])
    return *np.cross(r, d.p[i]), np.dot(r, d.p[1]), *np.clip(r, min=0.5), *np.where(r > 1, r, -r)


@habit("vectors")
def reductions(d, i):
    v = d.w[i, :11]
    norms = np.linalg.norm(v, 1), np.linalg.norm(v, np.inf)
    return *norms, v.sum(), v.std(), v.argmin(), np.median(v), np.ptp(v), np.count_nonzero(v > 0.5)


@habit("vectors")
def rearranging(d, i):
    v = np.append(d.p[i], 1)
    pieces = np.roll(v, i), np.flip(v), np.sort(v), v.cumsum(), np.diff(v), v[[2, 0]]
    return np.concatenate(pieces)


@habit("vectors")
def computed_slices(d, i):
    tail, total = d.w[i, d.k[i] : 97 + i], 0.0
    for value in d.w[i, d.k[i] : d.k[i] + i]:
        total += value
    return *d.w[0, 3 * i : 3 * (i + 1)], total, len(tail), tail[1], tail[-1], tail.sum()


@habit("vectors")
def long_rows(d, i):
    row = d.w[i]
    return row.max(), row.mean(), row.argmax(), row @ d.w[0], np.linalg.norm(row), d.w.sum()


@habit("vectors")
def gathering(d, i):
    a, b, c = d.p[d.k[i // 2 : i // 2 + 3]]
    parts = np.array([d.z[i], d.z[0]])
    parts.real[1] = 3
    return *np.cross(b - a, c - a), d.m.flat[7 * i], *abs(parts)


@habit("matrices")
def products(d, i):
    m, v = d.m[i], d.p[i]
    wide = d.w[i, :6].reshape(2, -1)
    return *(m.T @ m + np.eye(3)) @ v, *wide @ v, *np.outer(v, v)[1], np.trace(m), *np.diag(m)


@habit("matrices")
def axes(d, i):
    m = np.stack([d.p[i], d.p[0]])
    return *m.sum(axis=0), *np.max(m, axis=-1), *m.mean(0), *np.linalg.norm(m, axis=1)


@habit("matrices")
def solving(d, i):
    m = d.m[i]
    return np.linalg.det(m), *np.linalg.solve(m, d.p[i]), *np.linalg.inv(m).flatten()


class Ray(NamedTuple):
    origin: Any
    direction: Any

    def at(self, t):
        return self.origin + t * self.direction


class Surface(enum.IntEnum):
    NONE, MIRROR = range(2)


@dataclasses.dataclass
class Hit:
    t: float = math.inf
    surface: int = Surface.NONE

    @property
    def found(self):
        return self.surface != Surface.NONE


@habit("objects")
def structs(d, i):
    hit, other = Hit(), Hit()
    for n in range(i):
        if d.x[n] < hit.t:
            hit.t, hit.surface = d.x[n], Surface.MIRROR
            other.surface += 1
    return *Ray(d.p[i], d.p[0]).at(hit.t if hit.found else 0), other.surface


@habit("objects")
def lists(d, i):
    sums, counts = [0.0] * 3, [0] * 3
    for n in range(ITEMS):
        sums[(n + d.k[i]) % 3] += d.x[n]
        counts[-1] += n < i
    return sums + counts


@habit("objects")
def nested_functions(d, i):
    scale = 2

    def scaled(value, by=1):
        return scale * value * by

    first, scale = scaled(d.x[i]), 3
    return first, scaled(d.x[i], by=2), *map(lambda v: scaled(v) + 1, d.p[i])  # noqa: C417


@aiogpu.kernel
def tabulate(out, functions, data):
    n, i = lang.index()
    for position, function in enumerate(functions):
        if position == n:
            for m, value in enumerate(function(data, i)):
                out[n, i, m] = value


@pytest.mark.parametrize("group", GROUPS)
async def test_it_gives_what_its_python_gives(xp, group):
    rng, functions = np.random.default_rng(0), tuple(GROUPS[group])
    host = Data(
        *(rng.random(ITEMS).astype(dtype) for dtype in "dfe"),
        rng.random(2 * ITEMS).view(complex),
        rng.permutation(ITEMS),
        *(rng.random((ITEMS, *shape)) for shape in ((3,), (3, 3), (100,))),
    )
    out = xp.zeros((len(functions), ITEMS, MOST))
    data = Data(*[await aiogpu.upload(array) for array in host])
    tabulate(out, functions, data, ndrange=out.shape[:2])
    for function, rows in zip(functions, await aiogpu.download(out), strict=True):
        expected = np.array([function(host, i) for i in range(ITEMS)], float)
        got = rows[:, : expected.shape[1]]
        np.testing.assert_allclose(got, expected, 1e-12, 1e-14, err_msg=function.__name__)


async def test_xp_is_numpy_to_a_kernel(xp):
    @aiogpu.kernel
    def lengths(out, p):
        i = lang.index()
        out[i] = xp.sqrt(xp.dot(p[i], p[i])) * aiogpu.xp.float32(2)

    lengths(out := xp.zeros(2), await aiogpu.upload([[3.0, 4], [5, 12]]))
    assert (await aiogpu.download(out)).tolist() == [10, 26]


async def test_rows_of_each_length(xp):
    @aiogpu.kernel
    def row_sums(out, x):
        out[lang.index()] = x[lang.index()].sum()

    out = xp.zeros(2, "f")
    for length in (70, 20, 3, 100_000):
        x = np.random.default_rng(length).random((2, length), "f")
        row_sums(out, await aiogpu.upload(x))
        np.testing.assert_allclose(await aiogpu.download(out), x.sum(1), 2e-7 * (length > 64))
