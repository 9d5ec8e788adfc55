"""Numbers that change at each call."""

import math

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from tests.api.graph.both_ways import compare, replayed

FOLLOWED = [
    lambda xp, x, a: (x * a, a - x, x / (a + 10), x > a, x.copy().__iadd__(a)),
    lambda xp, x, a: (x.astype("f") * a, x.astype("i") * a, x.astype("f") * np.float64(a)),
    lambda xp, x, a: (x * (1j * a), x.astype("b") + round(a), x * np.float32(a)),
    lambda xp, x, a: (xp.maximum(x, a), xp.where(x > 1, a, x), xp.clip(x, -a, a), x.clip(a, 9)),
    lambda xp, x, a: (xp.full(3, a), xp.full_like(x, a), xp.full(3, a, "f"), xp.asarray(a)),
    lambda xp, x, a: ((y := x.copy()).fill(a), y, xp.copyto(z := x.copy(), a), z),
    lambda xp, x, a: (y := x.copy(), y.__setitem__(slice(1, 3), a), y.__setitem__(0, -a)),
    lambda xp, x, a: (x * math.sin(a), x * np.exp(-a), x * xp.cos(a), x * float(abs(a))),
    lambda xp, x, a: (x * max(a, 0.01), x**a, 2.0 ** (x * a), x * divmod(a, 0.5)[1], a * 2),
    lambda xp, x, a: (x * (a * 1j).imag, isinstance(a, float), type(a), np.isscalar(a)),
    lambda xp, x, a: (xp.linspace(-a, a, 3), xp.gradient(x, a), np.clip(x, a, 3)),
    lambda xp, x, a: (x * np.interp(a, (0, 4), np.array([1, 9])), x * np.round(a, decimals=1)),
    lambda xp, x, a: (y := x.copy(), y.__setitem__(y > 3, a), y.__setitem__(xp.arange(2), -a)),
    lambda xp, x, a: (y := xp.ones((4, 2), int), y.__setitem__(x > 2, 2.7), x * a),
]
FROZEN = [
    lambda xp, x, a: (x.reshape(-1, *(1,) * int(a)), a * np.ones(2), np.linspace(0, a, 3)),
    lambda xp, x, a: (xp.roll(x, int(a)), xp.arange(int(a)), x[: int(a)], xp.linspace(0, a, 3)),
    lambda xp, x, a: (x * (2.0 if a > 2 else a), f"{a:.1f}", {a: 1}, [1.0] * int(a)),
    lambda xp, x, a: (x.astype("f") + xp.array([a, 1, 2, 3], "f"), x.dtype.type(a) * x),
    lambda xp, x, a: (y := x.copy(), y[int(a) % 4].__iadd__(1.0), y.__setitem__(y > 1, a)),
    lambda xp, x, a: (x.astype("i") ** int(a), xp.pad(x, 1, constant_values=a), x ** (a - 0.25)),
]


@pytest.mark.parametrize("use", FOLLOWED + FROZEN)
async def test_each_use_of_a_number(installed, use):
    async def program(graph, xp):
        @graph
        async def step(x, a):
            return use(xp, x, a)

        x = xp.arange(1.0, 5.0)
        for a in (1.25, 2.25, 3.75, 0.75, 1.25):
            yield await step(x, a)

    stats, caught = await compare(program)
    if use in FOLLOWED and aiogpu.backend() == "cuda":
        assert [str(warning.message) for warning in caught] == [] and stats.captures == 2


@replayed(captures=4)
async def test_an_adaptive_time_step(graph, xp):
    class Solver:
        t, dt, count = 0.0, 0.5, 0

        @graph
        async def step(self, u):
            u += self.dt * (math.cos(self.t) - u)
            self.t += self.dt
            self.count += 1
            if self.count % 4 == 0:
                u *= 0.5

    solver, u = Solver(), xp.zeros(4)
    for _ in range(20):
        await solver.step(u)
        solver.dt = 0.5 / (1 + float(u[0]) ** 2)
        yield u, round(solver.t, 9)


@replayed(captures=3)
async def test_a_step_number_as_an_index(graph, xp):
    @graph
    async def step(u, wavelet, traces, n):
        u[1] += wavelet[n]
        traces[n] = u
        traces[n, 0] = n
        traces[..., -1, None][-1 - n] = u.sum()
        columns[:, n] = traces[n] + traces[n - 1]

    u, wavelet = xp.zeros(4), xp.arange(12.0)
    traces, columns = xp.zeros((12, 4)), xp.zeros((4, 12), "f")
    for n in range(12):
        await step(u, wavelet, traces, n)
    yield traces, columns


@replayed(captures=3)
async def test_a_window_that_moves(graph, xp):
    @graph
    async def step(data, cache, n):
        batch = data[2 * n : 2 * n + 2]  # the last one is shorter
        cache[..., n : n + 2] = batch.sum(0)[:, None] + data[-n - 2 : -n - 1, 0]
        cache[0, n + 1 : n + 3] = n
        return batch.mean()

    data, cache = xp.arange(45.0).reshape(15, 3), xp.zeros((3, 12), "f")
    for n in range(8):
        yield await step(data, cache, n), cache


@replayed(captures=4)
async def test_a_window_that_is_written_or_returned(graph, xp):
    @graph
    async def step(x, n):
        x[n : n + 2] += 1
        return x[n : n + 3]

    x = xp.zeros(5)
    for n in (0, 1, 2) * 3:
        (await step(x, n)).__imul__(2)
        yield x


@replayed(captures=4)
async def test_a_number_whose_type_alternates(graph, xp):
    @graph
    async def step(x, k):
        return x + k if type(k) is int else x * k

    x = xp.ones(2)
    for n in range(12):
        yield await step(x, n if n % 2 else n / 3)


@replayed(captures=4)
async def test_an_index_whose_view_is_written_or_returned(graph, xp):
    @graph
    async def step(levels, n):
        old, new = levels[n % 2], levels[(n + 1) % 2]
        new += old + n
        old *= 0.5
        return levels[n % 2], old + 0

    levels = xp.ones((2, 4))
    for n in range(8):
        view, copy = await step(levels, n)
        view += 1
        yield levels, copy


@replayed(captures=3)
async def test_numbers_that_only_look_equal(graph, xp):
    @graph
    async def step(x, a):
        return xp.copysign(x, a), x.astype("i") * a

    x = xp.ones(2)
    for a in (0.0, -0.0, 0, 0.0, math.nan, 1, -0.0):
        yield await step(x, a)


@replayed(captures=3)
async def test_kernels_with_random_numbers(graph, xp):
    @aiogpu.kernel
    def kick(x, seed, step):
        i = lang.index()
        x[i] += lang.normal(seed, step, i) + lang.random(seed, step, i)

    class Walk:
        steps = 0

        @graph
        async def advance(self, x):
            for _ in range(2):
                kick(x, 7, self.steps)
                self.steps += 1

    walk, x = Walk(), xp.zeros(8)
    for _ in range(5):
        await walk.advance(x)
        yield x


@pytest.mark.backends("cuda")
@replayed
async def test_cupys_own_kinds_of_kernel(graph, xp):
    axpy = xp.ElementwiseKernel("T a, T x, float32 b", "T y", "y = a * x + b", "its_axpy")
    total = xp.ReductionKernel("T x, T a", "T y", "x * a", "a + b", "y = a", "0", "its_total")
    fused = xp.fuse(kernel_name="its_square")(lambda x: x * x + 1)

    @graph
    async def step(x, a):
        return axpy(a, x, a), total(x, a), fused(x)

    x = xp.arange(4.0)
    for a in (0.5, 1.5, 2.5, 3.5):
        yield await step(x, a)


@pytest.mark.backends("cuda")
@replayed(captures=4)
async def test_a_raw_kernel_has_a_capture_for_each_value(graph, xp):
    code = 'extern "C" __global__ void add(float* x, float a) { x[threadIdx.x] += a; }'
    add = xp.RawKernel(code, "add")

    @graph
    async def step(x, a):
        add((1,), (4,), (x, np.float32(a)))

    x = xp.zeros(4, "f")
    for a in (0.5, 1.5, 2.5) * 2:
        await step(x, a)
        yield x
