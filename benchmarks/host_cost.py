"""What the host spends, as a ratio to plain CuPy: python benchmarks/host_cost.py [word ...]

Run it on a GPU, or with SOFTGPU_TIMING=1 on softgpu. Each figure is the best of many short rounds.
"""

import asyncio
import gc
import inspect
import itertools
import sys

import cupy as cp
import numpy as np
from harness import now, ours, plain, row, us

import aiogpu
from aiogpu import lang

EMPTY = cp.RawKernel('extern "C" __global__ void empty() {}', "empty")
ADD = cp.RawKernel(
    """extern "C" __global__ void add(double* z, const double* x, const double* y) {
        int i = blockIdx.x * 256 + threadIdx.x;
        z[i] = x[i] + y[i];
    }""",
    "add",
)
CASES = []


def case(name, peer, goal, count, each=1):
    """The function makes the call to time, for aiogpu or, given a stream, for the peer."""
    return lambda make: CASES.append((name, peer, goal, count, each, make)) or make


@case("Launch and await", "the blocking call", 1.2, 100)
def launch_and_await(stream):
    async def awaiting():
        await aiogpu.launch(EMPTY, (1,), (1,), ())

    async def blocking():
        EMPTY((1,), (1,), ())
        stream.synchronize()

    return blocking if stream else awaiting


@case("64 tasks that await kernels", "sleep(0) polling", 1.25, 1, each=64 * 30)
def many_tasks(stream):
    async def awaiting(_):
        for _ in range(30):
            await aiogpu.launch(EMPTY, (1,), (1,), ())

    async def polling(own):
        event = cp.cuda.Event(disable_timing=True)
        for _ in range(30):
            EMPTY((1,), (1,), (), stream=own)
            event.record(own)
            while not event.done:
                await asyncio.sleep(0)

    streams = [cp.cuda.Stream() for _ in range(64)]
    return lambda: asyncio.gather(*map(polling if stream else awaiting, streams))


@case("x + y", "plain CuPy", 1.25, 200)
def operator(stream):
    x, y = cp.ones(1024), cp.ones(1024)
    return lambda: x + y


@case("x + y, one in each step", "plain CuPy", 1.6, 1, each=400)
def operator_in_each_step(stream):
    async def stepping():
        for _ in range(50):
            x + y
            await asyncio.sleep(0)

    x, y = cp.ones(1024), cp.ones(1024)
    return lambda: asyncio.gather(*(stepping() for _ in range(8)))


@case("A stencil in slices", "plain CuPy", 1.5, 50)
def slices(stream):
    def relax():
        u[1:-1] = 0.5 * (u[:-2] + u[2:])

    u = cp.ones(1024)
    return relax


@case("A view", "plain CuPy", 1.5, 1000)
def view(stream):
    x = cp.ones(1024)
    return lambda: x[1:]


@aiogpu.kernel
def add(z, x, y):
    i = lang.index()
    z[i] = x[i] + y[i]


@aiogpu.kernel
def look_up(z, x, where):
    i = lang.index()
    z[i] = x[where[i]]


def kernel_launch(kernel, dtype):
    def make(stream):
        z, x, y = cp.ones(1024), cp.ones(1024), cp.ones(1024, dtype)
        return (lambda: ADD((4,), (256,), (z, x, y))) if stream else lambda: [kernel(z, x, y)]

    return make


case("A kernel's launch", "RawKernel", 1.4, 100)(kernel_launch(add, float))
case("The same with a bounds check", "RawKernel", 1.5, 100)(kernel_launch(look_up, int))


@case("The same with a new shape each time", "RawKernel", 3, 100)
def new_shapes(stream):
    def launch():
        z, x, y = next(arrays)
        return [ADD((4,), (256,), (z, x, y)) if stream else add(z, x, y)]

    arrays = itertools.cycle([[cp.ones(n) for _ in range(3)] for n in range(1024, 4024)])
    return launch


def upload(size, to_out):
    def make(stream):
        async def awaiting():
            await aiogpu.upload(host, out)

        async def blocking():
            out.set(host) if to_out else cp.asarray(host)
            stream.synchronize()

        host, out = np.ones(size), cp.ones(size) if to_out else None
        return blocking if stream else awaiting

    return make


def download(size, to_out):
    def make(stream):
        async def call():
            return x.get(out=out) if stream else await aiogpu.download(x, out)

        x, out = cp.ones(size), np.ones(size) if to_out else None
        return call

    return make


for label, kib, calls in (("4 KiB", 4, 100), ("256 KiB", 256, 20), ("4 MiB", 4096, 3)):
    case(f"Upload {label}", "asarray", 1.1, calls)(upload(128 * kib, False))
    case(f"Upload {label} to out=", "set", 1.1, calls)(upload(128 * kib, True))
    case(f"Download {label}", "get", 1.1, calls)(download(128 * kib, False))
    case(f"Download {label} to out=", "get(out=)", 1.1, calls)(download(128 * kib, True))


def chains(count, length, by_hand):
    def chain(x):
        for _ in range(length):
            x = x * 1.01
        return x

    async def branch(field):
        return chain(field)

    @aiogpu.graph
    async def tree(fields):
        return await asyncio.gather(*map(branch, fields))

    def make(stream):
        fields = [cp.ones(1024) for _ in range(count)]
        if not stream:
            return lambda: tree(fields)
        if not by_hand:
            return lambda: (list(map(chain, fields)), stream.synchronize())
        with cp.cuda.Stream(non_blocking=True) as capturing:
            list(map(chain, fields))
            capturing.synchronize()
            capturing.begin_capture()
            results = list(map(chain, fields))
            graph = capturing.end_capture()
        return lambda: (graph.launch(stream), stream.synchronize(), results)

    return make


case("Graph of 8 x 25", "eager CuPy", 1 / 25, 5)(chains(8, 25, by_hand=False))
case("Graph of 8 x 25, again", "a one-stream graph by hand", 1 / 3, 5)(chains(8, 25, by_hand=True))
case("Graph of 3 x 7", "a one-stream graph by hand", 1.0, 30)(chains(3, 7, by_hand=True))


def many_fields(advance):
    def make(stream):
        state = {name: [cp.ones(1024) for _ in range(64)] for name in ("old", "new")}

        async def step():
            advance(state)

        async def eager():
            advance(state)
            stream.synchronize()

        return eager if stream else aiogpu.graph(step)

    return make


@case("Graph of 64 fields that are replaced", "eager CuPy", 0.5, 5)
@many_fields
def replace_fields(state):
    state["old"] = [u + 0.1 * u for u in state["old"]]


@case("Graph of 64 fields that are swapped", "eager CuPy", 0.5, 5)
@many_fields
def swap_fields(state):
    for old, new in zip(state["old"], state["new"], strict=True):
        cp.add(old, 0.1 * old, out=new)
    state["old"], state["new"] = state["new"], state["old"]


@case("50,000 tasks with no array work", "asyncio", 1.5, 1, each=50_000)
def idle_tasks(stream):
    gc.collect()
    return lambda: asyncio.gather(*(asyncio.sleep(0) for _ in range(50_000)))


async def best(call, count, seconds=0.4):
    if awaits := inspect.isawaitable(first := call()):
        await first
    times, deadline = [], now() + seconds
    while len(times) < 3 or now() < deadline:
        start = now()
        for _ in range(count):
            if awaits:
                await call()
            else:
                call()
        times.append((now() - start) / count)
        cp.cuda.get_current_stream().synchronize()
    return min(times)


def measure(make, count):
    async def mine():
        call = make(None)
        await best(call, 1, 0)  # compiles
        await aiogpu.synchronize()
        return await best(call, count)

    async def peer():
        with cp.cuda.Stream() as stream:
            return await best(make(stream), count)

    return [
        min(times) for times in zip(*((ours(mine), plain(peer)) for _ in range(2)), strict=True)
    ]


if __name__ == "__main__":
    words = [word.lower() for word in sys.argv[1:] if not word.startswith("-")]
    for name, peer, goal, count, each, make in CASES:
        if not words or any(word in name.lower() for word in words):
            mine, theirs = measure(make, count)
            ratio = mine / theirs
            verdict = f"goal {goal:.2f}" + ", MISSED" * (ratio > goal)
            row(name, us(mine / each), f"{ratio:.3f}x {peer}", verdict)
