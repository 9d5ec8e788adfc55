"""Each public feature as one awaitable call, beside the blocking code that does the same work.

A feature takes a size and an `xp`, and returns both. `everywhere.py` times them.
"""

import asyncio
import importlib
import statistics

import numpy as np
from harness import now

import aiogpu
from aiogpu import lang

SIZES = 777, 3_000_017  # float64 elements
FEATURES = {}


def feature(function):
    FEATURES[function.__name__] = function


def to_host(x):
    return x.copy() if type(x) is np.ndarray else x.get()


def shift(x):
    return x * 2.0 + 1.0


@aiogpu.kernel
def saxpy(y, a, x):
    i = lang.index()
    y[i] += a * x[i]


@aiogpu.kernel
def smooth(new, old):
    i, j = lang.index()
    new[i, j] = (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]) / 4


async def shifted(x):
    return await aiogpu.launch(shift, x)


@feature
def array_code(n, xp):
    async def call():
        shift(x)
        await aiogpu.synchronize()

    x = xp.ones(n)
    return call, lambda: shift(x)


@feature
def launch_ufunc(n, xp):
    x = xp.ones(n)
    return lambda: aiogpu.launch(xp.sqrt, x), lambda: xp.sqrt(x)


@feature
def launch_function(n, xp):
    x = xp.ones(n)
    return lambda: shifted(x), lambda: shift(x)


@feature
def traced(n, xp):
    async def call():
        with aiogpu.trace() as trace:
            await shifted(x)
        str(trace)

    x = xp.ones(n)
    return call, lambda: shift(x)


@feature
def scopes(n, xp):
    async def call():
        with aiogpu.device(0), aiogpu.priority("high"):
            await shifted(x)

    x = xp.ones(n)
    return call, lambda: shift(x)


@feature
def to_thread(n, xp):
    x = xp.ones(n)
    return lambda: aiogpu.to_thread(shift, x), lambda: shift(x)


@feature
def upload(n, xp):
    host = np.ones(n)
    return lambda: aiogpu.upload(host), lambda: xp.array(host)


@feature
def download(n, xp):
    x = xp.ones(n)
    return lambda: aiogpu.download(x), lambda: to_host(x)


@feature
def pinned(n, xp):
    x = xp.ones(n)
    return lambda: aiogpu.download(x, aiogpu.empty_pinned(n)), lambda: to_host(x)


@feature
def nested(n, xp):
    async def call():
        await aiogpu.download(await aiogpu.upload(host))

    host = {"ids": np.ones(n), "masks": [np.ones(n), np.ones(n)]}
    return call, lambda: [to_host(xp.array(a)) for a in (host["ids"], *host["masks"])]


@feature
def copy(n, xp):
    x = xp.ones(n)
    return lambda: aiogpu.copy(x), x.copy


@feature
def kernel(n, xp):
    x, y = xp.ones(n), xp.ones(n)
    return lambda: saxpy(y, 2.0, x), lambda: y.__iadd__(2.0 * x)


@feature
def gather(n, xp):
    xs = [xp.ones(n) for _ in range(6)]
    return lambda: asyncio.gather(*map(shifted, xs)), lambda: [shift(x) for x in xs]


@feature
def graph(n, xp):
    @aiogpu.graph
    async def tree(xs):
        return await asyncio.gather(*map(shifted, xs))

    xs = [xp.ones(n) for _ in range(6)]
    return lambda: tree(xs), lambda: [shift(x) for x in xs]


@feature
def pipeline(n, xp):
    async def handle(chunk):
        return await aiogpu.download(await shifted(await aiogpu.upload(chunk)))

    async def call():
        return [result async for result in aiogpu.map(handle, chunks)]

    chunks = [np.ones(n)] * 6
    return call, lambda: [to_host(shift(xp.array(chunk))) for chunk in chunks]


@feature
def batch(n, xp):
    @aiogpu.batch(max_size=8, max_wait=0)
    async def shift_rows(rows):
        return await aiogpu.download(shift(await aiogpu.upload(np.stack(rows))))

    rows = [np.ones(n // 8)] * 8
    return (
        lambda: asyncio.gather(*map(shift_rows, rows)),
        lambda: to_host(shift(xp.array(np.stack(rows)))),
    )


@feature
def budget(n, xp):
    async def call():
        async with room.reserve(x.nbytes):
            await shifted(x)

    x, room = xp.ones(n), aiogpu.Budget(1 << 30)
    return call, lambda: shift(x)


@feature
def scipy(n, xp):
    x, package = xp.ones(n), "scipy" if xp is np else "cupyx.scipy"
    return (
        lambda: aiogpu.launch(aiogpu.scipy.ndimage.gaussian_filter, x, 2),
        lambda: importlib.import_module(f"{package}.ndimage").gaussian_filter(x, 2),
    )


@feature
def mpi_message(n, xp):
    x, y, mpi = xp.ones(n), xp.ones(n), aiogpu.mpi
    return lambda: asyncio.gather(mpi.send(x, 0), mpi.recv(y, 0)), lambda: xp.array(to_host(x))


@feature
def mpi_allreduce(n, xp):
    x = xp.ones(n)
    return lambda: aiogpu.mpi.allreduce(x), lambda: xp.array(to_host(x))


@feature
def mpi_barrier(n, xp):
    return aiogpu.mpi.barrier, bool


@feature
def queries(n, xp):
    async def call():
        aiogpu.memory(), aiogpu.stats(), aiogpu.backend(), aiogpu.device_count()

    return call, bool


@feature
def scatter_gather(n, xp):
    async def call():
        grids[:] = grids or [aiogpu.halo.Grid(n, periodic=True)]
        await grids[0].gather(await grids[0].scatter(host))

    host, grids = np.ones(n), []
    return call, lambda: to_host(xp.array(host))


@feature
def grid_sum(n, xp):
    async def call():
        grids[:] = grids or [aiogpu.halo.Grid(n, periodic=True)]
        await grids[0].sum(u)

    u, grids = xp.ones(n + 2), []
    return call, lambda: float(u[1:-1].sum())


@feature
def halo_step(n, xp):
    async def call():
        grids[:] = grids or [aiogpu.halo.Grid((side, side), periodic=True)]
        await grids[0].step(smooth, new, old, exchange=[new])
        await aiogpu.synchronize()

    def with_slices():
        new[1:-1, 1:-1] = (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) / 4
        new[0], new[-1] = new[-2], new[1]
        new[:, 0], new[:, -1] = new[:, -2], new[:, 1]

    side, grids = int(n**0.5), []
    new, old = xp.ones((side + 2, side + 2)), xp.ones((side + 2, side + 2))
    return call, with_slices


async def measure(names, blocking_xp=None):
    """The median seconds of each feature at each size, or with `blocking_xp` of its peer."""

    def blocking(peer):
        async def call():
            peer()
            blocking_xp is np or blocking_xp.cuda.get_current_stream().synchronize()

        return call

    medians = []
    for name in names:
        for n in SIZES:
            call, peer = FEATURES[name](n, blocking_xp or aiogpu.xp)
            call, times = blocking(peer) if blocking_xp else call, []
            await call()  # compiles
            end = now() + 0.15
            while len(times) < 7 or now() < end:
                start = now()
                await call()
                times.append(now() - start)
            medians.append(statistics.median(times))
    return medians
