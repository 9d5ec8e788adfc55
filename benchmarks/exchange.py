"""How much of a halo exchange is hidden: mpiexec -n 2 python benchmarks/exchange.py

Each rank has a periodic cube. A single rank sends all its faces, edges and corners to itself,
as it would to a neighbour on its node. The smallest steps show the host's part, in one piece and
cut into slabs as large grids are. With `--host` they are all that runs.
"""

import statistics
import sys
from unittest import mock

from harness import now, row, us
from kernels import diffuse

import aiogpu
from aiogpu import mpi
from aiogpu._mpi.requests import Trade
from aiogpu.halo import Grid, _channel, _stepping

GPU = aiogpu.backend() == "cuda"
ROUNDS = 9
_stepping.SHORTCUT_TO_SELF = mpi.size() > 1


def slow_link(seconds):
    """Make the messages of a step arrive this long after they were sent."""

    class SlowTrade(Trade):
        def __init__(self, *args):
            super().__init__(*args)
            self.due = now() + seconds

        def advance(self):
            return super().advance() and now() >= self.due

    _channel.Trade = SlowTrade


async def seconds(step, count):
    await mpi.barrier()
    start = now()
    for _ in range(count):
        await step()
    await mpi.barrier()
    return (now() - start) / count


async def measure(n, count, fields=1, with_latency=False, note=""):
    ranks = mpi.size()
    grid = Grid(((n - 2) * ranks, n - 2, n - 2), periodic=True, parts=(ranks, 1, 1))
    args = grid.zeros() + 1, grid.zeros() + 1, grid.zeros() + 1, 0.1
    exchanged = [args[0], *(grid.zeros() for _ in range(fields - 1))]

    async def compute():
        diffuse(*args, ndrange=grid.owned)

    async def in_turn():
        await compute()
        await grid.update(*exchanged)

    async def hidden():
        await grid.step(diffuse, *args, exchange=exchanged)

    steps = compute, in_turn, hidden
    for step in steps:
        await seconds(step, 3)
    if with_latency:
        times = [await seconds(compute, count) for _ in range(5)]
        slow_link(await mpi.broadcast(statistics.median(times)))
    rounds = [[await seconds(step, count) for step in steps] for _ in range(ROUNDS)]
    alone, serial, overlapped = map(statistics.median, zip(*rounds, strict=True))
    _channel.Trade = Trade
    if mpi.rank() == 0:
        row(
            f"Step of {n}³{f', {fields} fields' * (fields > 1)}{note}",
            us(overlapped),
            f"{alone / overlapped:.0%} of the speed of computation alone ({us(alone)})",
            f"{serial / overlapped:.2f}x in turn",
        )


async def main():
    for fields in (1, 8):
        await measure(8, 50, fields)
        with mock.patch.dict(_stepping.WORTH_HIDING, cpu=0, cuda=0):
            await measure(10, 50, fields, note=", cut")
    if "--host" in sys.argv:
        return
    for n in (256, 384, 512, 768, 1024) if GPU else (256,):
        await measure(n, 20 if GPU else 8)
    if not GPU:
        await measure(256, 8, with_latency=True, note=", slow link")


aiogpu.run(main())
