"""Graphs hold matrix products, FFTs, filters, and the tasks of asyncio and anyio."""

import asyncio

import anyio
import pytest

import aiogpu
from tests.api.graph.both_ways import replayed


def matrix(xp, n, dtype=float):
    return ((xp.arange(16) * 3 + n) % 7).reshape(4, 4).astype(dtype)


@replayed(captures=6)
async def test_products(graph, xp):
    @graph
    async def products(a, b):
        batch = xp.stack([a, b])
        return (
            (a @ b, a.T @ b[:, 0], xp.matmul(batch, batch), xp.dot(a, b), a.dot(b.T)),
            (xp.einsum("ij,jk->ik", a, b), xp.einsum("bij,bjk->bik", batch, batch)),
            (xp.vdot(a, b), xp.linalg.norm(a[0] * 0 + 1), xp.tensordot(a, b, 1)),
        )

    for dtype in "dfD":
        for n in range(3):
            yield await products(matrix(xp, n, dtype), matrix(xp, n + 1, dtype))


@replayed
async def test_products_on_branches_that_overlap(graph, xp):
    async def layer(x, weights):
        return xp.maximum(x @ weights, 0.0) @ weights

    @graph
    async def heads(x, weights):
        return await asyncio.gather(*(layer(x, each) for each in weights))

    weights = [matrix(xp, n) for n in range(3)]
    for n in range(4):
        yield await heads(matrix(xp, n), weights), weights[0] @ weights[1]


@replayed
async def test_ffts_of_new_sizes(graph, xp):
    async def smooth(x, dt):
        return xp.fft.irfft(xp.fft.rfft(x) * dt, len(x))

    @graph
    async def step(x, y, dt):
        both = await asyncio.gather(smooth(x, dt), smooth(x + 1, dt), smooth(x[1:], dt))
        return both, xp.fft.ifft2(xp.fft.fft2(y)).real

    for n in range(4):
        yield await step(xp.arange(14.0) + n, matrix(xp, n), n + 0.5)
        if aiogpu.backend() == "cuda":  # the graph keeps its own plans
            xp.fft.config.get_plan_cache().clear()


@replayed
async def test_filters_that_upload_their_weights(graph, xp):
    @graph
    async def blur(x):
        ndimage = aiogpu.scipy.ndimage
        return ndimage.gaussian_filter(x, 1.0), ndimage.laplace(x), xp.pad(x, 1), xp.gradient(x)

    for n in range(3):
        yield await blur(matrix(xp, n))


@replayed
async def test_copies_launches_and_map(graph, xp):
    async def double(x):
        return await aiogpu.launch(xp.multiply, x, 2.0)

    @graph
    async def step(x):
        y = await aiogpu.copy(x)
        y, _ = await asyncio.gather(aiogpu.launch(xp.add, y, 1.0), aiogpu.launch(xp.add, y, x))
        await asyncio.wait([aiogpu.launch(xp.add, y, 1.0, y), aiogpu.launch(xp.add, x, x)])
        await aiogpu.synchronize()
        return [z async for z in aiogpu.map(double, [x, y, y + 1])]

    for n in range(3):
        yield await step(matrix(xp, n))


@pytest.mark.every_loop
@replayed
async def test_task_groups_locks_and_timeouts(graph, xp):
    @graph
    async def step(x):
        lock, results = asyncio.Lock(), []

        async def child(n):
            async with lock:
                await asyncio.sleep(0)
                results.append(x * n)

        async with asyncio.timeout(60), asyncio.TaskGroup() as group:
            group.create_task(child(1.0))
            group.create_task(child(2.0))
        async with anyio.create_task_group() as group:
            group.start_soon(child, 3.0)
        await asyncio.wait_for(child(4.0), 60)
        return results

    for n in range(3):
        yield await step(matrix(xp, n))


@pytest.mark.devices(2)
@replayed(captures=4)
async def test_on_each_device(graph, xp):
    async def child(x):
        return x @ x

    @graph
    async def step(x, dt):
        return await asyncio.gather(child(x * dt), child(x))

    for n in range(6):
        with aiogpu.device(n % 2):
            async with asyncio.timeout(30):
                results = await step(matrix(xp, n), n + 0.5)
            yield results, [result.device.id for result in results]
