"""How much of a halo exchange is hidden: python benchmarks/exchange.py

One periodic rank sends all its faces, edges and corners to itself, through the host and MPI.
"""

import statistics

from harness import now, row, us
from kernels import diffuse

import aiogpu
from aiogpu._mpi import requests
from aiogpu.halo import Grid, _stepping

GPU = aiogpu.backend() == "cuda"
_stepping.SHORTCUT_TO_SELF = False


send, pending = requests.send, requests.Request.pending


def slow_link(seconds):
    """Make the messages of a step arrive this long after the last was sent."""
    due = [0.0]

    def sending(*args):
        due[0] = now() + seconds
        return send(*args)

    requests.send = sending
    requests.Request.pending = lambda r: pending(r) or (r._receives and now() < due[0])


async def measure(n, steps, with_latency=False):
    grid = Grid((n - 2,) * 3, periodic=True)
    args = grid.zeros(), grid.zeros(), grid.zeros(), 0.1

    async def compute():
        diffuse(*args, ndrange=grid.owned)

    async def in_turn():
        await compute()
        await grid.update(args[0])

    async def hidden():
        await grid.step(diffuse, *args, exchange=args[:1])

    async def seconds(step):
        times = []
        for _ in range(6):
            start = now()
            for _ in range(steps):
                await step()
            await aiogpu.synchronize()
            times.append((now() - start) / steps)
        return statistics.median(times[1:])

    alone = await seconds(compute)
    if with_latency:
        slow_link(alone)
    serial, overlapped = await seconds(in_turn), await seconds(hidden)
    requests.send, requests.Request.pending = send, pending
    ratios = (
        f"{alone / overlapped:.0%} of computation alone ({us(alone)})",
        f"{serial / overlapped:.2f}x in turn",
    )
    row(f"Step of {n}³{', slow link' * with_latency}", us(overlapped), *ratios)


async def main():
    for n in (8, 256, 384, 512, 768, 1024) if GPU else (8, 256):
        await measure(n, 20 if GPU else 5)
    if not GPU:
        for n in (256, 512):
            await measure(n, 3, with_latency=True)


aiogpu.run(main())
