"""The CPU backend against `asyncio.to_thread` around NumPy."""

import asyncio
import os

import numpy as np
from harness import compare, now, rate, row, seconds_each, us

import aiogpu


def hardware():
    return f"CPU backend, {os.cpu_count()} cores"


def in_tasks(tasks, each, prepare):
    """Calls a second, where `prepare()` gives each task its awaitable call."""

    async def one(call):
        for _ in range(each):
            await call()

    async def main():
        calls = [prepare() for _ in range(tasks)]
        await asyncio.gather(*(call() for call in calls))
        start = now()
        await asyncio.gather(*map(one, calls))
        return tasks * each / (now() - start)

    return main


def ways(size, wrap=lambda function: function):
    def launched():
        x, sin = aiogpu.xp.ones(size), wrap(aiogpu.xp.sin)
        return lambda: aiogpu.launch(sin, x)

    def threaded():
        x, sin = np.ones(size), wrap(np.sin)
        return lambda: asyncio.to_thread(sin, x)

    def inline():
        async def call(x=np.ones(size)):  # noqa: B008
            np.sin(x)

        return call

    return launched, threaded, inline


def awaited_calls():
    kinds = {"xp.sin": ways(16), "a Python function": ways(16, lambda sin: lambda x: sin(x))}
    for name, (launched, threaded, _) in kinds.items():
        for tasks in (1, 64):
            mine, peer = compare(*(in_tasks(tasks, 6400 // tasks, w) for w in (launched, threaded)))
            row(
                f"Awaited calls of {name}, {tasks} tasks",
                rate(mine),
                f"{mine / peer:.2f}x to_thread",
            )


def large_operations():
    tasks = os.cpu_count()
    mine, peer, serial = compare(*(in_tasks(tasks, 8, way) for way in ways(2_000_000)))
    ratios = f"{mine / serial:.2f}x serial NumPy", f"{mine / peer:.2f}x to_thread"
    row(f"sin of 2M elements, {tasks} tasks", f"{mine:.0f}/s", *ratios)


def plain_code_in_tasks():
    """A stencil in slices, with no launch."""

    def diffusing(namespace, finished):
        def prepare():
            u = namespace().ones((1500, 1500))

            async def step():
                around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
                u[1:-1, 1:-1] += 0.1 * (around - 4 * u[1:-1, 1:-1])
                await finished()

            return step

        return in_tasks(os.cpu_count(), 10, prepare)

    mine, peer = compare(
        diffusing(lambda: aiogpu.xp, aiogpu.synchronize),
        diffusing(lambda: np, lambda: asyncio.sleep(0)),
    )
    row(
        f"Plain stencil of 1,500², {os.cpu_count()} tasks",
        f"{mine:.0f}/s",
        f"{mine / peer:.2f}x NumPy",
    )


def plain_operation():
    def adding(namespace):
        async def main():
            x = namespace().ones(1024)

            async def add():
                x + x

            return await seconds_each(add, 20_000)

        return main

    mine, peer = compare(adding(lambda: aiogpu.xp), adding(lambda: np))
    row("Plain x + y on 1,024 elements", us(mine), f"NumPy {us(peer)}")


BENCHMARKS = [awaited_calls, large_operations, plain_code_in_tasks, plain_operation]
