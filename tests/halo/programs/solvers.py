"""Random solvers give the same result on one rank and on all, or are refused on both."""

import inspect
import os
import random
import warnings
from collections import Counter

import numpy as np
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu._mpi.world import MPI
from aiogpu.halo import Grid
from tests.halo.programs import whole_of

SHAPE = (24, 18)
PROGRAMS = int(os.environ.get("HALO_CASES", "0")) or {"cpu": 12, "cuda": 3}[aiogpu.backend()]
HOSTS = np.random.default_rng(0).integers(0, 99, (3, *SHAPE)).astype(float)


@aiogpu.kernel
def cross(new, old):
    i, j = lang.index()
    new[i, j] = (old[i - 1, j] + old[i + 1, j] - old[i, j - 1] + old[i, j + 1]) / 4


@aiogpu.kernel
def corners(new, old):
    i, j = lang.index()
    new[i, j] = (old[i - 1, j + 1] - old[i + 1, j - 1]) / 2


@aiogpu.kernel
def guarded(new, old):
    i, j = lang.index()
    if 0 < i < new.shape[0] - 1 and 0 < j < new.shape[1] - 1:
        new[i, j] = old[i + 1, j] - old[i, j - 1]


@aiogpu.kernel
def inject(u):
    u[lang.index()] += 8


def moved(box, *shifts):
    return tuple(slice(s.start + d, s.stop + d) for s, d in zip(box, shifts, strict=True))


def by_views(box, new, old):
    new[box] = (old[moved(box, 1, 0)] - old[moved(box, 0, -1)]) / 2


def by_rolling(box, new, old):
    new[box] = xp.roll(old, 1, 0)[box]


def by_kernel(box, new, old):
    corners(new, old, ndrange=box)


def by_both(box, new, old, third):
    cross(new, old, ndrange=box)
    new[box] += third[moved(box, -1, 1)]


def in_two_stages(box, new, old, third):
    third[box] = old[box] / 2
    cross(new, third, ndrange=box)


def in_place(box, new, old):
    by_views(box, new, old)
    old[box] = new[box]


@aiogpu.graph
async def in_a_graph(new, old, box):
    cross(new, old, ndrange=box)


class Solver:
    """Each async method is one move of a program."""

    def __init__(self, grid, rng):
        self.grid, self.rng = grid, rng

    def exchange(self, field):
        return {"exchange": [field] * (self.rng.random() < 0.6)}

    def point(self):
        return self.grid.region([self.rng.choice([0, 4, n // 3, n // 2, n - 1]) for n in SHAPE])

    async def kernel_step(self, a, b, c):
        await self.grid.step(self.rng.choice([cross, corners]), a, b, **self.exchange(a))

    async def function_step(self, a, b, c):
        fn = self.rng.choice([by_views, by_rolling, by_kernel, in_place, by_both, in_two_stages])
        await self.grid.step(fn, *(a, b, c)[: fn.__code__.co_argcount - 1], **self.exchange(a))

    async def unnamed_step(self, a, b, c):
        hidden, fn = [[a, b]], self.rng.choice([by_views, by_kernel])
        await self.grid.step(lambda box: fn(box, *hidden[0]), **self.exchange(a))

    async def outside(self, a, b, c):
        self.rng.choice([by_views, by_rolling, by_kernel])(self.grid.owned, a, b)

    async def over_the_whole_array(self, a, b, c):
        if self.grid.width == (1, 1):
            guarded(a, b)

    async def graph(self, a, b, c):
        await in_a_graph(a, b, self.grid.owned)

    async def update(self, a, b, c):
        await self.grid.update(a, walls=self.rng.choice([None, 3, "mirror"]))

    async def add(self, a, b, c):
        a += b / 2

    async def assign(self, a, b, c):
        a[...] = b

    async def replace(self, a, b, c):
        return self.rng.choice([b.copy, lambda: b - c, lambda: xp.zeros_like(b)])()

    async def set_the_interior(self, a, b, c):
        self.grid.interior(a)[...] = self.grid.interior(b) / 2

    async def source(self, a, b, c):
        if self.rng.random() < 0.5:
            a[self.point()] += 8
        else:
            inject(a, ndrange=self.point())

    async def set_ghost_cells(self, a, b, c):
        axis, side, has_ends = (self.rng.randrange(2) for _ in range(3))
        if not self.grid.periodic[axis]:
            within = None if has_ends else self.grid.owned
            a[self.grid.boundary(axis, side, within)] = self.rng.randrange(99)


MOVES = list(filter(inspect.iscoroutinefunction, vars(Solver).values()))


async def run(seed, comm, is_careful=False):
    """What became of each move: the fields that it left, or that it was refused."""
    rng = random.Random(seed)
    periodic = [rng.random() < 0.4 for _ in SHAPE]
    parts = rng.choice([(None, 1), (1, None), None])
    grid = Grid(SHAPE, periodic=periodic, width=rng.choice([1, 1, 2]), parts=parts, comm=comm)
    solver, fields, record = Solver(grid, rng), [], []
    for _ in range(14):
        fields = fields or [await grid.scatter(host) for host in HOSTS]
        move, order, refusal = rng.choice(MOVES), rng.sample(range(3), 3), ""
        try:
            if (new := await move(solver, *(fields[n] for n in order))) is not None:
                fields[order[0]] = new
        except ValueError as error:
            assert "reads the neighbours" in str(error), error
            refusal = str(error)
        if refusal := max(await mpi.allgather(refusal, comm=comm)):
            fields = []
        elif is_careful:
            await grid.update(*fields)
        record.append((move.__name__, refusal, fields and await whole_of(grid, fields[order[0]])))
    return record


async def check_random_solvers():
    warnings.filterwarnings("ignore", "The graph in_a_graph runs at the speed of plain code")
    outcomes = Counter()
    for seed in range(PROGRAMS):
        alone, together = await run(seed, MPI and MPI.COMM_SELF), await run(seed, None)
        for n, ((move, refusal, ours), (_, other, theirs)) in enumerate(
            zip(alone, together, strict=True)
        ):
            story = f"seed {seed}: {[name for name, *_ in alone[: n + 1]]}\n{refusal}{other}"
            assert bool(refusal) == bool(other), story
            assert_array_equal(ours, theirs, story)
            outcomes[move, bool(refusal)] += 1
    refused = sum(count for (_, is_refused), count in outcomes.items() if is_refused)
    assert 0 < refused < outcomes.total() / 4, outcomes


async def check_a_solver_that_updates_its_fields_is_not_refused():
    for seed in range(PROGRAMS // 3):
        for move, refusal, _ in await run(seed, None, is_careful=True):
            assert not refusal or "in the same step" in refusal, (seed, move, refusal)
