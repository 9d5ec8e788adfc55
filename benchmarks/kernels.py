"""Kernels in aiogpu's language, against CUDA C on a GPU and parallel Numba on the CPU."""

import functools
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import compare, now, row, us

import aiogpu
from aiogpu import lang

GPU = aiogpu.backend() == "cuda"
if GPU:
    import cupy as host
    import kernels_in_cuda as peers
else:
    import kernels_in_numba as peers

    host = np

TILE, ROWS, GROUP, PER_ITEM = 32, 8, 256, 32


@aiogpu.kernel
def diffuse(new, old, capacity, dt):
    i, j, k = lang.index()
    here = old[i, j, k]
    around = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
    around += old[i, j, k - 1] + old[i, j, k + 1]
    new[i, j, k] = here + dt * capacity[i, j, k] * (around - 6 * here)


@aiogpu.kernel
def transpose(out, x):
    row, column = lang.local_index()
    i, j = lang.group_index()
    tile = lang.shared((TILE, TILE + 1), x.dtype)
    for r in range(0, TILE, ROWS):
        tile[row + r, column] = x[i * TILE + row + r, j * TILE + column]
    lang.barrier()
    for r in range(0, TILE, ROWS):
        out[j * TILE + row + r, i * TILE + column] = tile[column, row + r]


@aiogpu.kernel
def total(out, x):
    first = lang.group_index() * GROUP * PER_ITEM + lang.local_index()
    mine = 0.0
    for n in range(PER_ITEM):
        mine += x[first + n * GROUP]
    ours = lang.group_sum(mine)
    if lang.local_index() == 0:
        lang.atomic_add(out, 0, ours)


@aiogpu.kernel
def histogram(out, x):
    mine = lang.local_index()
    counts = lang.shared(GROUP, np.int32)
    first = lang.group_index() * GROUP * PER_ITEM + mine
    for n in range(PER_ITEM):
        lang.atomic_add(counts, x[first + n * GROUP], 1)
    lang.barrier()
    lang.atomic_add(out, mine, counts[mine])


@aiogpu.kernel
def gravity(out, p, mass):
    i = lang.index()
    acceleration = np.zeros(3, p.dtype)
    for j in range(len(p)):
        r = p[j] - p[i]
        square = np.dot(r, r) + 0.01
        acceleration += r * (mass[j] / (square * np.sqrt(square)))
    out[i] = acceleration


@aiogpu.kernel
def gravity_in_scalars(out, p, mass):
    i = lang.index()
    ax = ay = az = p.dtype.type(0)
    for j in range(len(p)):
        x, y, z = p[j, 0] - p[i, 0], p[j, 1] - p[i, 1], p[j, 2] - p[i, 2]
        square = x * x + y * y + z * z + 0.01
        pull = mass[j] / (square * np.sqrt(square))
        ax, ay, az = ax + x * pull, ay + y * pull, az + z * pull
    out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


@aiogpu.kernel
def add(z, x, y):
    i = lang.index()
    z[i] = x[i] + y[i]


def with_slices(new, old, capacity, dt):
    inner = (slice(1, -1),) * 3
    here = old[inner]
    around = old[:-2, 1:-1, 1:-1] + old[2:, 1:-1, 1:-1] + old[1:-1, :-2, 1:-1] + old[1:-1, 2:, 1:-1]
    around += old[1:-1, 1:-1, :-2] + old[1:-1, 1:-1, 2:]
    new[inner] = here + dt * capacity[inner] * (around - 6 * here)


def timing(run, make, results, mine=False):
    """Seconds for each of some launches in a row. The first one's result joins `results`."""

    async def finish():
        await aiogpu.synchronize() if mine else peers.finish()

    async def main():
        xp = aiogpu.xp if mine else host
        args = make(xp)
        run(*args)
        await finish()
        results.append(float((args[0].ravel()[::3].astype(float) ** 2).sum()))
        count, seconds = 2, 0
        while seconds < 0.1 and count < 512:
            count, start = 2 * count, now()
            for _ in range(count):
                run(*args)
            await finish()
            seconds = now() - start
        return seconds / count

    return main


def against(make, mine, *others):
    results = []
    runs = timing(mine, make, results, True), *(timing(run, make, results) for run in others)
    seconds = compare(*runs, rounds=3)
    np.testing.assert_allclose(results, results[0], rtol=1e-4)
    return seconds


def pattern(xp, shape, dtype):
    return (xp.arange(np.prod(shape), dtype=np.int32) % 251 * 7 % 256).astype(dtype).reshape(shape)


def kernel_stencil():
    for n in (512, 301) if GPU else (256, 101, 48):
        shape, inner = (n, n, n), (range(1, n - 1),) * 3

        def make(xp, shape=shape):
            return xp.zeros(shape), pattern(xp, shape, float), xp.ones(shape), 0.1

        def run(*args, inner=inner):
            diffuse(*args, ndrange=inner)

        mine, peer, slices = against(make, run, peers.diffuse, with_slices)
        copying = timing(lambda new, old, *_: host.copyto(new, old), make, [])
        _, copy = compare(timing(run, make, [], True), copying, rounds=1)
        ratios = f"{mine / peer:.2f}x the time of {peers.NAME}", f"{slices / mine:.1f}x slices"
        row(
            f"Diffusion step, {n}³ float64", us(mine), *ratios, f"{1.5 * copy / mine:.0%} of a copy"
        )


def kernel_groups():
    side, size = (8192, 1 << 28) if GPU else (4096, 1 << 25)
    in_groups = {"ndrange": size // PER_ITEM, "group": GROUP}
    for name, make, run, peer in (
        (
            f"Tiled transpose, {side}² float32",
            lambda xp: (xp.empty((side, side), "f"), pattern(xp, (side, side), "f")),
            lambda *a: transpose(*a, ndrange=(side // TILE * ROWS, side), group=(ROWS, TILE)),
            peers.transpose,
        ),
        (
            f"Sum of {size >> 20}M float64",
            lambda xp: (xp.zeros(1), pattern(xp, size, float)),
            lambda *a: total(*a, **in_groups),
            peers.total,
        ),
        (
            f"Histogram of {size >> 20}M bytes",
            lambda xp: (xp.zeros(GROUP, "i"), pattern(xp, size, "B")),
            lambda *a: histogram(*a, **in_groups),
            peers.histogram,
        ),
    ):
        mine, theirs = against(make, run, peer)
        row(name, us(mine), f"{mine / theirs:.2f}x the time of {peers.NAME}")


def kernel_nbody():
    n = 65536 if GPU else 2048

    def make(xp):
        return xp.zeros((n, 3), "f"), pattern(xp, (n, 3), "f") / 256, xp.ones(n, "f")

    vectors, scalars = (functools.partial(k, ndrange=n) for k in (gravity, gravity_in_scalars))
    mine, peer = against(make, vectors, peers.gravity)
    in_scalars, _ = against(make, scalars, peers.gravity)
    ratios = f"{mine / peer:.2f}x the time of {peers.NAME}", f"{mine / in_scalars:.2f}x scalars"
    row(f"N-body with vectors, {n} float32", us(mine), *ratios)


FIRST_LAUNCH = """
import time, aiogpu
from aiogpu import lang, xp

{}
arrays = [xp.ones((8, 8, 8)) for _ in range(3)]
start = time.perf_counter()
diffuse(*arrays, 0.1, ndrange=(range(1, 7),) * 3).wait()
print(time.perf_counter() - start)
"""


def kernel_first_launch():
    """In a new process, with an empty cache."""
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "first.py")
            script.write_text(FIRST_LAUNCH.format(inspect.getsource(diffuse)))
            env = os.environ | {"AIOGPU_CACHE_DIR": folder}
            times.append(float(subprocess.check_output([sys.executable, script], env=env)))
    row("First launch of a new kernel", f"{statistics.median(times):.2f} s")


def kernel_launch():
    def host_cost(run, mine=False):
        async def main():
            args, times = [(aiogpu.xp if mine else host).ones(1024, "f") for _ in range(3)], []
            for _ in range(16):
                start = now()
                for _ in range(300):
                    run(*args)
                times.append((now() - start) / 300)
                await aiogpu.synchronize() if mine else peers.finish()
            return statistics.median(times)

        return main

    mine, *theirs = compare(host_cost(add, True), *map(host_cost, peers.ADDS.values()))
    ratios = (f"{mine / t:.2f}x {name}" for name, t in zip(peers.ADDS, theirs, strict=True))
    row("Host cost of a launch with 3 arrays", us(mine), *ratios)


BENCHMARKS = [kernel_launch, kernel_first_launch, kernel_stencil, kernel_groups, kernel_nbody]
