"""A grid's steps, where there is one rank."""

import numpy as np

import aiogpu
from aiogpu import lang
from tests.api.graph.both_ways import replayed

HOST = np.arange(30.0).reshape(5, 6) ** 2 % 11


@aiogpu.kernel
def diffuse(new, old, dt):
    i, j = lang.index()
    new[i, j] = old[i, j] + dt * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])


@replayed(captures=4)
async def test_steps_whose_time_step_and_walls_change(graph, xp):
    class Solver:
        @graph
        async def step(self):
            walls = {(1, 0): self.dt * 2, (1, 1): "mirror"}
            await grid.step(diffuse, self.new, self.old, self.dt, exchange=[self.new], walls=walls)
            self.old, self.new = self.new, self.old

    grid, solver = aiogpu.halo.Grid(HOST.shape, periodic=(True, False)), Solver()
    solver.old, solver.new = await grid.scatter(HOST), grid.zeros()
    for n in range(12):
        solver.dt = 1 / (8 + n)
        await solver.step()
        yield solver.old


@replayed(captures=4)
async def test_halos_that_steps_leave_out_of_date(graph, xp):
    @graph
    async def step(new, old):
        await grid.step(diffuse, new, old, 0.125)

    grid = aiogpu.halo.Grid(HOST.shape, periodic=True)
    a, b = await grid.scatter(HOST), grid.zeros()
    for n in range(8):
        await step(b, a)
        await grid.step(diffuse, a, b, 0.0625, exchange=[a] if n % 3 else [])
        yield grid.interior(a)


@replayed(captures=3)
async def test_a_field_that_is_new_at_each_step(graph, xp):
    @graph
    async def step(old):
        new = xp.empty_like(old)
        await grid.step(diffuse, new, old, 0.125, exchange=[new])
        return new

    grid = aiogpu.halo.Grid(HOST.shape, periodic=True)
    u = await grid.scatter(HOST)
    for _ in range(6):
        yield (u := await step(u))
