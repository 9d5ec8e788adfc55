"""A line current radiating on a 2-D Yee grid, on any number of ranks: mpiexec -n 4 python fdtd.py

Units have c, the permittivity and the cell size at 1. Ez lies on the nodes, Hx half a cell
further in y, and Hy half a cell further in x.

The argument is the number of cells along a side. A quick run: python fdtd.py 96
"""

import math
import sys

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

import aiogpu
from aiogpu import lang, mpi, xp
from aiogpu.halo import Grid

N = int(sys.argv[1]) if sys.argv[1:] else 240
LAYER, DT = N // 12, 0.5
PERIOD = N // 4  # steps, so the grid is eight wavelengths wide
OMEGA = 2 * math.pi / (PERIOD * DT)
STEPS, MEASURED = 20 * PERIOD, 4 * PERIOD
LOW, HIGH = 7 * N // 24, 17 * N // 24  # the monitor is a square around the source


def absorb(value, change, position):
    """One step of a field in Berenger's matched layer, whose loss grows towards the edge."""
    depth = max(LAYER - position, position - (N - 1 - LAYER), 0) / LAYER
    loss = 8 / LAYER * DT * depth**3
    return ((1 - loss) * value + DT * change) / (1 + loss)


@aiogpu.kernel
def advance_h(hx, hy, ez, x0, y0):
    i, j = lang.index()
    hx[i, j] = absorb(hx[i, j], ez[i, j] - ez[i, j + 1], y0 + j + 0.5)
    hy[i, j] = absorb(hy[i, j], ez[i + 1, j] - ez[i, j], x0 + i + 0.5)


@aiogpu.kernel
def advance_e(ez, ezx, hx, hy, x0, y0):
    i, j = lang.index()
    ezy = absorb(ez[i, j] - ezx[i, j], hx[i, j - 1] - hx[i, j], y0 + j)
    ezx[i, j] = absorb(ezx[i, j], hy[i, j] - hy[i - 1, j], x0 + i)
    ez[i, j] = ezx[i, j] + ezy


@aiogpu.kernel
def drive(ez, current):
    ez[lang.index()] -= DT * current


@aiogpu.kernel
def add_flux(ez, h, total, di, dj, sign):
    i, j = lang.index()
    lang.atomic_add(total, 0, sign * h[i, j] * (ez[i, j] + ez[i + di, j + dj]) / 2)


async def main():
    grid = Grid((N, N))
    ez, ezx, hx, hy = (grid.zeros() for _ in range(4))
    flux, side = xp.zeros(1), range(LOW + 1, HIGH + 1)

    def electric(box, time):
        """The source must be in the field before the field is sent."""
        advance_e(ez, ezx, hx, hy, *grid.offset, ndrange=box)
        current = math.sin(OMEGA * time) * (1 - math.exp(-((OMEGA * time / 12) ** 2)))
        drive(ez, current, ndrange=grid.region((N // 2, N // 2), within=box))

    for step in trange(STEPS, disable=grid.rank > 0):
        await grid.step(advance_h, hx, hy, ez, *grid.offset, exchange=[hx, hy])
        await grid.step(electric, (step + 0.5) * DT, exchange=[ez])
        if step >= STEPS - MEASURED:
            for edge, outward in ((LOW, -1), (HIGH, 1)):
                add_flux(ez, hy, flux, 1, 0, -outward, ndrange=grid.region((edge, side)))
                add_flux(ez, hx, flux, 0, 1, outward, ndrange=grid.region((side, edge)))

    (power,) = await aiogpu.download(await mpi.allreduce(flux)) / MEASURED
    field = await grid.gather(ez)
    if grid.rank == 0:
        figure = Figure()
        axes = figure.subplots()
        figure.colorbar(axes.imshow(field, cmap="RdBu_r", vmin=-0.03, vmax=0.03), label="Ez")
        axes.plot([LOW, HIGH, HIGH, LOW, LOW], [LOW, LOW, HIGH, HIGH, LOW], "k--")
        axes.set(title="The field, and the flux monitor", xlabel="y", ylabel="x")
        figure.savefig("fdtd.png")
        exact = OMEGA / 8  # what a line current of amplitude 1 radiates
        print(f"{grid}: radiated power {power:.5f}, exactly {exact:.5f}; saved fdtd.png")
        np.testing.assert_allclose(power, exact, rtol=max(0.02, 250 / N**2))


aiogpu.run(main())
