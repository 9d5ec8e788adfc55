"""What the tests share."""

import asyncio
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import aiogpu
from aiogpu.testing import delay

ROOT = Path(__file__).parent.parent
SLOW = 0.03  # seconds. Too short a time could only let a broken test pass, never fail a good one
PATIENCE = 5  # seconds, for what must not wait for a latch


def each(table):
    """The expressions of a table, which semicolons and line ends separate."""
    return [item.strip() for item in table.replace("\n", ";").split(";") if item.strip()]


def load_kernels(xp):
    """A GPU waits for every stream when it first meets a kernel, which would hide races."""
    for shape in (4, (4, 4)):
        x = xp.full(shape, 1.0)
        x.fill(2.0)
        x += 1.0
        x[...] = x + x * 2.0 + 1.0
        xp.add(x, 1.0, out=x)
        x.T.get(), x[::2].copy(), x.T.copy(), xp.zeros(shape)
        x[::2] = x[1::2].copy()

    async def spin():
        await delay(0)

    if aiogpu.backend() == "cuda":
        aiogpu.run(spin())


async def old_array(size=4):
    """Zeros that are finished."""
    x = aiogpu.xp.zeros(size)
    await aiogpu.synchronize()
    return x


def fill_slowly(x, value=1.0):
    delay(SLOW)
    return aiogpu.launch(x.fill, value)


async def read(x):
    """The value that fills the array."""
    (value,) = np.unique(await aiogpu.download(x))
    return value


async def promptly(awaitable):
    async with asyncio.timeout(PATIENCE):
        return await awaitable


async def small_job():
    assert await read(await aiogpu.launch(aiogpu.xp.full, 4, 7.0)) == 7


async def turns(count=5):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])


def python(code, **env):
    """Run a program in a new process."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **env},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=100,
    )


def copy_kernel():
    source = """extern "C" __global__ void copy(double* a, double* b) {
        b[threadIdx.x] = a[threadIdx.x];
    }"""
    return aiogpu.xp.RawKernel(source, "copy")


async def run_kernel(kernel, *args, **options):
    """Launch on copies of the host arrays among `args`, and return what becomes of them."""
    given = [await aiogpu.upload(a) if isinstance(a, np.ndarray) else a for a in args]
    await kernel(*given, **options)
    return [await aiogpu.download(a) for a in given if isinstance(a, aiogpu.xp.ndarray)]
