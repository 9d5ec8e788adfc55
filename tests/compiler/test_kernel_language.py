"""What kernels compute."""

import cmath
import itertools
import linecache
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiogpu
from aiogpu import lang
from tests.helpers import run_kernel

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

TILE = 8
NEIGHBOURS = ((0, 1), (1, 0), (0, -1), (-1, 0))
rng = np.random.default_rng(0)


@aiogpu.kernel
def saxpy(y, a, x):
    i = lang.index()
    y[i] += a * x[i]


@pytest.mark.parametrize(("dtype", "a"), [("f", 2.5), ("D", 1 + 2j), ("i", 3), ("d", np.True_)])
async def test_saxpy(dtype, a):
    x = np.arange(1000).astype(dtype)
    y, _ = await run_kernel(saxpy, np.ones_like(x), a, x)
    assert_array_equal(y, 1 + a * x)


@aiogpu.kernel
def positions(out):
    i, j, k = lang.index()
    found = lang.local_index() + lang.group_index() + lang.group_size() + lang.ndrange()
    for n, value in enumerate(found):
        out[i, j, k, n] = value


async def test_indices_under_ranges():
    ranges, group = (range(1, 4), range(5), range(2, 9)), (2, 2, 4)
    (out,) = await run_kernel(positions, np.full((4, 6, 9, 12), -1), ndrange=ranges, group=group)
    expected = np.full_like(out, -1)
    for index in itertools.product(*ranges):
        whole, local = np.divmod(np.subtract(index, (1, 0, 2)), group)
        expected[index] = (*local, *whole, *group, 3, 5, 7)
    assert_array_equal(out, expected)


@aiogpu.kernel
def count(visits):
    visits[lang.index()] += 1


@pytest.mark.parametrize(
    "shape",
    [(1,), (70_001,), (3, 1000), (1000, 3), (300, 1, 1), (5, 7, 130), (70_000, 256), (0, 3)],
)
async def test_each_item_runs_once(shape):
    (visits,) = await run_kernel(count, np.zeros(shape, np.int8))
    assert (visits == 1).all()


async def test_an_empty_range_launches_nothing():
    for ndrange in (0, range(3, 1)):
        assert not (await run_kernel(count, np.zeros(4, np.int8), ndrange=ndrange))[0].any()


async def test_strided_views(xp):
    x = await aiogpu.upload(np.zeros((6, 8), np.int8))
    expected = np.zeros((6, 8))
    for view in (lambda a: a.T, lambda a: a[::2, 1:], lambda a: a[::-1, ::-3], lambda a: a[:, 2]):
        count(view(x))
        view(expected)[...] += 1
    assert_array_equal(await aiogpu.download(x), expected)


@aiogpu.kernel
def matmul(c, a, b):
    i, j = lang.index()
    row, column = lang.local_index()
    left, right = lang.shared((TILE, TILE), a.dtype), lang.shared(lang.group_size(), b.dtype)
    total = 0
    for start in range(0, a.shape[1], TILE):
        left[row, column] = a[i, start + column] if i < len(a) and start + column < len(b) else 0
        right[row, column] = b[start + row, j] if start + row < len(b) and j < b.shape[1] else 0
        lang.barrier()
        for k in range(TILE):
            total += left[row, k] * right[k, column]
        lang.barrier()
    if i < c.shape[0] and j < c.shape[1]:
        c[i, j] = total


async def test_shared_memory_and_barriers_in_a_loop():
    a, b = rng.random((13, 21)), rng.random((21, 10))
    c, *_ = await run_kernel(matmul, np.zeros((13, 10)), a, b, ndrange=(16, 16), group=(TILE, TILE))
    assert_allclose(c, a @ b)


@aiogpu.kernel
def tree_sum(x, sums):
    me, partial = lang.local_index(), lang.shared(lang.group_size(), float)
    partial[me] = x[lang.index()]
    half = lang.group_size() // 2
    while half:
        lang.barrier()
        if me < half:
            partial[me] += partial[me + half]
        half //= 2
    if me == 0:
        sums[lang.group_index()] = partial[0]


async def test_masked_items_reach_barriers_and_shared_memory_starts_as_zeros():
    x = rng.random(600)
    _, sums = await run_kernel(tree_sum, x, np.zeros(3))
    assert_allclose(sums, np.add.reduceat(x, [0, 256, 512]))


@aiogpu.kernel
def statistics(x, out):
    i = lang.index()
    mine = lang.private(2, x.dtype)
    mine[i % 2] += x[i]
    value = mine[0] + mine[1]
    out[i, 0] = lang.group_sum(value)
    out[i, 1] = lang.group_min(value)
    out[i, 2] = value - lang.group_max(value)
    while lang.group_max(abs(value)) > 1:
        value /= 2
        out[i, 3] += 1


@pytest.mark.parametrize(("dtype", "group"), [("f", 64), ("l", 50), ("d", 7)])
async def test_group_reductions(dtype, group):
    x = rng.integers(-99, -1, 150).astype(dtype)
    _, out = await run_kernel(statistics, x, np.zeros((150, 4), dtype), group=group)
    for start in range(0, 150, group):
        part, got = x[start : start + group], out[start : start + group]
        halvings = math.ceil(math.log2(-part.min()))
        assert_array_equal(got, [[part.sum(), part.min(), v - part.max(), halvings] for v in part])


@aiogpu.kernel
def atomics(x, cells, olds):
    i = lang.index()
    local = lang.shared(2, cells.dtype)
    lang.atomic_add(local, 0, x[i])
    lang.atomic_max(local, 1, x[i])
    lang.atomic_min(cells, 2, x[i])
    olds[0, i] = lang.atomic_exchange(cells, 3, x[i])
    olds[1, i] = lang.atomic_cas(cells, 4, 500, x[i])
    lang.barrier()
    if lang.local_index() == 0:
        lang.atomic_add(cells, 0, local[0])
        lang.atomic_max(cells, 1, local[1])


@pytest.mark.parametrize("dtype", "iLfd")
async def test_atomics(dtype):
    x = rng.integers(1, 400, 20_000).astype(dtype)
    _, cells, olds = await run_kernel(
        atomics, x, np.array([0, 0, 500, 500, 500], dtype), np.zeros((2, len(x)), dtype)
    )
    assert cells[:3].tolist() == [x.sum(), x.max(), x.min()]
    assert sorted([*olds[0], cells[3]]) == sorted([*x, 500])
    assert x[olds[1] == 500].tolist() == [cells[4]]


@aiogpu.kernel
def tally(counts, sums, seen, same, x):
    i = lang.index()
    lang.atomic_add(counts, (x[i] // 4, x[i] % 4), 1)
    lang.atomic_add(sums, x[i], 0.5)
    seen[i] = same[x[i] // 4, x[i] % 4]


@pytest.mark.parametrize("items", [10, 50_000])
@pytest.mark.parametrize("passed_twice", [False, True])
async def test_sums_whose_old_values_go_unread(xp, items, passed_twice):
    host = rng.integers(0, 12, items)
    counts, sums, seen = xp.ones((4, 3), "i").T, xp.ones(12), xp.zeros(items, "i")
    same = counts if passed_twice else xp.zeros((3, 4), "i")
    for _ in range(2):
        await tally(counts, sums, seen, same, await aiogpu.upload(host), ndrange=items)
    expected = np.bincount(host, minlength=12)
    assert (await aiogpu.download(counts)).ravel().tolist() == (1 + 2 * expected).tolist()
    assert (await aiogpu.download(sums)).tolist() == (1 + expected).tolist()
    if passed_twice and aiogpu.backend() == "cpu":  # an item sees its own addition
        assert ((await aiogpu.download(seen)) > 1 + expected[host]).all()


def clamp(value, low=0, high=9):
    if value < low:
        return low
    return high if value > high else value


def first_factor(n):
    for a in range(2, n):
        for b in range(a, 1, -1):
            if a * b == n:
                return b, a
    return 1, n


def collatz(n):
    steps = 0
    while True:
        if n <= 1:
            return steps
        n = 3 * n + 1 if n & 1 else n >> 1
        steps += 1


def control_flow(n):
    a, b = first_factor(n)
    a, b = b, a
    total = clamp(n - 20, high=4) + 10 * collatz(n) + 1000 * (3 < a <= 2 * b != 10)
    for k in range(n, -3, -(1 + n % 3)):
        if k % 2 or not k:
            continue
        if k == 8:
            break
        total += k
    for dx, dy in NEIGHBOURS:
        total += clamp(dx * a + dy * b)
    return total + (n % 4 and a) + (n % 5 or b) + math.gcd(n, 12) + divmod(n, 7)[1] + 2**b


@aiogpu.kernel
def tabulate(out):
    n = lang.index()
    if n == 13:
        return
    out[n] = control_flow(n)


async def test_control_flow_is_pythons():
    (out,) = await run_kernel(tabulate, np.zeros(40, int))
    assert out.tolist() == [control_flow(n) * (n != 13) for n in range(40)]


def real_functions(x):
    return (
        *(math.sin(x), math.cos(x), math.tan(x), math.asin(x), math.acos(x), math.atan(x)),
        *(
            math.sinh(x),
            math.cosh(x),
            math.tanh(x),
            math.asinh(x),
            math.acosh(x + 1),
            math.atanh(x),
        ),
        *(math.exp(x), math.exp2(x), math.expm1(x), math.log(x), math.log(x, 3), math.log2(x)),
        *(math.log10(x), math.log1p(x), math.sqrt(x), math.cbrt(-x), math.erf(x), math.erfc(x)),
        *(math.gamma(x), math.lgamma(x), math.atan2(x, -2), math.hypot(x, 2, 3), math.pow(2, x)),
        *(math.floor(-9 * x), math.ceil(9 * x), math.trunc(-9 * x), round(9 * x), int(-9 * x)),
        *(math.fmod(-9 * x, 2), math.copysign(2, -x), math.fabs(-x), math.degrees(x), x**-2, x**x),
        *(math.radians(x), math.isnan(x), math.isinf(x * math.inf), math.isfinite(x), math.pi * x),
        *(abs(-x), min(x, 0.5, 1), max((x, 0.5)), float(x > 0.5), bool(x), round(2.5 + 0 * x)),
    )


def complex_functions(z):
    return (
        *(
            z * z - 1j,
            1 / z,
            z / 2,
            z / (z + 1),
            z**3,
            z**-1,
            z**z,
            2**z,
            -z,
            abs(z),
            z.conjugate(),
        ),
        *(cmath.exp(z), cmath.log(z), cmath.sqrt(z), cmath.sqrt(-z), cmath.sin(z), cmath.cos(z)),
        *(cmath.phase(z), cmath.rect(2, z.real), complex(z.imag, z.real), z == z + 0, z != 1),
    )


@aiogpu.kernel
def apply_all(x, out):
    i = lang.index()
    functions = complex_functions if x.dtype == np.complex128 else real_functions
    for n, value in enumerate(functions(x[i])):
        out[i, n] = value


@pytest.mark.parametrize("dtype", "fdD")
async def test_functions_match_pythons(dtype):
    x = (rng.uniform(0.05, 0.95, 20) + (1j * rng.normal(size=20) if dtype == "D" else 0)).astype(
        dtype
    )
    expected = np.array(
        [(complex_functions if dtype == "D" else real_functions)(v.item()) for v in x]
    )
    _, out = await run_kernel(apply_all, x, np.zeros(expected.shape, dtype))
    assert_allclose(out, expected, rtol=2e-5 if dtype == "f" else 1e-12)


@aiogpu.kernel
def at_the_edges(z, out):
    i = lang.index()
    v = z[i]
    values = cmath.exp(v), cmath.log(v), cmath.sqrt(v), cmath.sin(v), cmath.cos(v), (1 + 2j) / v
    for n, value in enumerate(values):
        out[i, n] = value


@pytest.mark.parametrize("dtype", "FD")
async def test_complex_functions_of_zeros_and_huge_and_infinite_numbers(dtype):
    huge = float(np.finfo(dtype).max)
    parts = np.outer([1, -1], [0, 1.5, math.log(huge) + 0.3, 0.9 * huge, math.inf]).ravel()
    z = np.array([complex(real, imag) for real in parts for imag in parts], dtype)
    with np.errstate(all="ignore"):
        expected = np.stack(
            [*(f(z) for f in (np.exp, np.log, np.sqrt, np.sin, np.cos)), (1 + 2j) / z], 1
        )
    _, out = await run_kernel(at_the_edges, z, np.zeros_like(expected))
    defined = ~np.isnan(expected)
    for part in (np.real, np.imag):
        assert_allclose(part(out)[defined], part(expected)[defined], rtol=1e-4, atol=1e-30)


@aiogpu.kernel
def divisions(a, b, out):
    i, j = lang.index()
    out[i, j, 0], out[i, j, 1] = a[i] // b[j], a[i] % b[j]


@pytest.mark.parametrize(
    "values",
    [
        np.array([-(2**63), -7, -1, 0, 1, 2, 7, 2**63 - 1]),
        np.array([0, 1, 7, 2**64 - 1], np.uint64),
        np.array([-np.inf, -7.5, -0.1, -0.0, 0.1, 1, 2, 7.5, 1e9, np.inf, np.nan]),
    ],
    ids=["int", "unsigned", "float"],
)
async def test_floor_division_and_remainder(values):
    n = len(values)
    *_, out = await run_kernel(
        divisions, values, values, np.zeros((n, n, 2), values.dtype), ndrange=(n, n)
    )
    with np.errstate(all="ignore"):
        assert_array_equal(out, np.stack(np.divmod(values[:, None], values), -1))


@pytest.mark.backends("cpu", "cuda")
async def test_arrays_past_two_billion_elements(xp):
    x = xp.zeros(2**31 + 10, np.int8)  # the CPU's pages are never touched
    await count(x, ndrange=range(2**31 - 2, 2**31 + 3))
    await count(x.reshape(2, -1), ndrange=(range(1, 2), range(2**30 + 4, 2**30 + 5)))
    assert (await aiogpu.download(x[2**31 - 3 :])).tolist() == [0, *[1] * 5, *[0] * 6, 1]


async def test_print(capsys):
    @aiogpu.kernel
    def talk(x):
        i = lang.index()
        if i == 1:
            lang.print('"%s\\n"; */', (i, -i), x[i], x[i].real / 4, i > 0)
            print(np.uint64(-i))

    await run_kernel(talk, np.array([0, 1 + 2j]))
    assert capsys.readouterr().out == f'"%s\\n"; */ (1, -1) (1+2j) 0.25 True\n{2**64 - 1}\n'


async def test_too_much_print_is_cut_short(capsys):
    @aiogpu.kernel
    def chatter():
        print(lang.index(), 1.5 + 0 * lang.index())

    await chatter(ndrange=100_000)
    *lines, last = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == 8192 // 3 and all(line.endswith(" 1.5") for line in lines)
    assert "left out" in last


async def test_defaults_closures_and_constants_that_change(monkeypatch):
    offset = 1

    @aiogpu.kernel
    def fill(int, größe=100):
        int[lang.index()] = TILE + offset + größe + int[-1] * 0

    assert (await run_kernel(fill, np.zeros(1, "l")))[0] == 109
    offset = 2
    assert (await run_kernel(fill, np.zeros(1, "l"), 200))[0] == 210
    monkeypatch.setitem(globals(), "TILE", 30)
    assert (await run_kernel(fill, np.zeros(1, "l")))[0] == 132


async def test_a_kernel_from_a_notebook_cell(monkeypatch):
    """IPython keeps a cell's source only in `linecache`."""
    cell = "two = lambda: 2\n@aiogpu.kernel\ndef double(a):\n    a[lang.index()] *= two()\n"
    monkeypatch.setitem(
        linecache.cache, "<cell-1>", (len(cell), None, cell.splitlines(True), "<cell-1>")
    )
    names = {"aiogpu": aiogpu, "lang": lang, "__name__": "__notebook__"}
    exec(compile(cell, "<cell-1>", "exec"), names)
    assert (await run_kernel(names["double"], np.ones(2)))[0].tolist() == [2, 2]


@aiogpu.kernel
def angles(degrees, radians):
    i = lang.index()
    degrees[i], radians[i] = math.degrees(degrees[i]), math.radians(radians[i])


@pytest.mark.parametrize("dtype", "fd")
async def test_angles_that_are_not_finite(dtype):
    x = np.array([np.inf, -np.inf, np.nan, -1], dtype)
    assert_allclose(await run_kernel(angles, x, x), [np.degrees(x), np.radians(x)], rtol=1e-6)
