"""A disc sinks in a box of viscous fluid, on any number of ranks: mpiexec -n 4 python stokes.py

Pressure lies in the cells, and each velocity on the faces that it crosses. The walls are free of
friction. Damped waves in pseudo-time carry the error away. The solver stops half-way, and starts
again from its checkpoint. Units have the viscosity and the cell size at 1.

The argument is the number of cells along a side. A quick run: python stokes.py 8
"""

import asyncio
import sys

import numpy as np
from matplotlib.figure import Figure

import aiogpu
from aiogpu import lang, xp
from aiogpu.halo import Grid

N = int(sys.argv[1]) if sys.argv[1:] else 64
DAMPING, DT_V, DT_P = 1 - 4 / N, 1 / 4.1, 1 / N
STAGGERS = {"p": (0, 0), "vx": (1, 0), "vy": (0, 1), "ax": (1, 0), "ay": (0, 1)}


@aiogpu.kernel
def compress(p, divergence, vx, vy):
    i, j = lang.index()
    divergence[i, j] = vx[i + 1, j] - vx[i, j] + vy[i, j + 1] - vy[i, j]
    p[i, j] -= DT_P * divergence[i, j]


def friction(v, i, j):
    return v[i - 1, j] + v[i + 1, j] + v[i, j - 1] + v[i, j + 1] - 4 * v[i, j]


@aiogpu.kernel
def push_x(ax, vx, p):
    i, j = lang.index()
    ax[i, j] = DAMPING * ax[i, j] + friction(vx, i, j) - (p[i, j] - p[i - 1, j])


@aiogpu.kernel
def push_y(ay, vy, p, weight):
    i, j = lang.index()
    ay[i, j] = DAMPING * ay[i, j] + friction(vy, i, j) - (p[i, j] - p[i, j - 1]) - weight[i, j]


@aiogpu.kernel
def move(v, a):
    v[lang.index()] += DT_V * a[lang.index()]


def disc(i, j):
    """The weight on the face below cell (i, j)."""
    return ((i + 0.5 - 0.4 * N) ** 2 + (j - 0.6 * N) ** 2 < (0.15 * N) ** 2) / N


async def solve(grid, p, vx, vy, ax, ay, *, tolerance):
    """Iterate until the fluid neither accelerates nor compresses. Returns how many times."""
    divergence, weight = grid.zeros(), grid.zeros(stagger=(0, 1))
    grid.interior(weight)[...] = disc(*grid.indices(weight))
    inner, every = slice(1, -1), slice(None)  # nothing flows through the faces on a wall

    def push(box):
        push_x(ax, vx, p, ndrange=grid.region((inner, every), box, field=vx))
        push_y(ay, vy, p, weight, ndrange=grid.region((every, inner), box, field=vy))

    def advance(box):
        move(vx, ax, ndrange=grid.region(..., box, field=vx))
        move(vy, ay, ndrange=grid.region(..., box, field=vy))

    await grid.update(vx, vy, walls="mirror")
    for count in range(N, 200 * N, N):
        for _ in range(N):
            await grid.step(compress, p, divergence, vx, vy, exchange=[p])
            await grid.step(push)
            await grid.step(advance, exchange=[vx, vy], walls="mirror")
        errors = await asyncio.gather(*[grid.max(xp.abs(f)) for f in (divergence, ax, ay)])
        if max(errors) < tolerance:
            return count
    raise RuntimeError(f"the errors are still {errors}")


def with_numpy(count):
    p, vx, vy, ax, ay = (np.zeros(np.add(N, stagger)) for stagger in STAGGERS.values())
    weight = disc(*np.ogrid[:N, 1:N])

    def rub(v):
        v = np.pad(v, 1, "edge")
        return v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:] - 4 * v[1:-1, 1:-1]

    for _ in range(count):
        p -= DT_P * (np.diff(vx, axis=0) + np.diff(vy, axis=1))
        ax[1:-1] = DAMPING * ax[1:-1] + rub(vx)[1:-1] - np.diff(p, axis=0)
        ay[:, 1:-1] = DAMPING * ay[:, 1:-1] + rub(vy)[:, 1:-1] - np.diff(p, axis=1) - weight
        vx += DT_V * ax
        vy += DT_V * ay
    return p, vx, vy


async def main():
    grid = Grid((N, N))
    fields = [grid.zeros(stagger=stagger) for stagger in STAGGERS.values()]
    paths = [f"stokes-{name}.npy" for name in STAGGERS]
    count = await solve(grid, *fields, tolerance=1e-3)
    await asyncio.gather(*map(grid.save, paths, fields))

    fields = [await grid.load(path) for path in paths]  # this could be on other ranks, another day
    count += await solve(grid, *fields, tolerance=1e-7)
    p, vx, vy = [await grid.gather(field) for field in fields[:3]]

    if grid.rank == 0:
        figure = Figure()
        axes = figure.subplots()
        figure.colorbar(axes.imshow(p.T, origin="lower", cmap="RdBu_r"), label="pressure")
        centred = (vx[1:] + vx[:-1]).T / 2, (vy[:, 1:] + vy[:, :-1]).T / 2
        axes.streamplot(np.arange(N), np.arange(N), *centred, color="k", linewidth=0.5)
        axes.set(title="Stokes flow around a sinking disc", xlabel="x", ylabel="y")
        figure.savefig("stokes.png")
        pairs = zip((p, vx, vy), with_numpy(count), strict=True)
        error = max(np.abs(ours - theirs).max() for ours, theirs in pairs)
        print(f"{grid}: {count} iterations, {error:.1e} from NumPy's result; saved stokes.png")
        assert error < 1e-10


aiogpu.run(main())
