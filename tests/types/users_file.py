"""A user's program, which CI checks with mypy and with pyright. It is never run.

Both report an ignore that is not needed, so each one here is a mistake that they must catch.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=error

import asyncio
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu import Array, Launch, xp


def scale(x: Array, factor: float = 1.0) -> Array:
    return xp.tanh(x * factor) @ x.T.astype(xp.float32)


@aiogpu.batch(max_size=8, max_wait=0.001)
async def lengths(texts: list[str]) -> list[int | Exception]:
    return [len(text) or ValueError() for text in texts]


class Model:
    @aiogpu.batch
    async def score(self, rows: list[Array]) -> list[float]:
        return [float(row.sum()) for row in rows]


async def right(unknown: object) -> None:
    x = assert_type(await aiogpu.upload(np.ones((2, 2))), Array)
    first = assert_type(aiogpu.launch(scale, x, factor=2.0), Launch[Array])
    second = assert_type(aiogpu.launch(scale, x, after=first), Launch[Array])
    done, _ = await asyncio.wait([first, second], timeout=1)
    assert_type(done.pop().result(), Array)
    await asyncio.wait([first, aiogpu.download(x), aiogpu.synchronize()])
    await asyncio.gather(first, asyncio.wait_for(second, 1))
    assert_type(await aiogpu.download(xp.fft.fft(x).real), NDArray[Any])
    assert_type(await aiogpu.to_thread(scale, xp.zeros(4)), Array)
    assert_type(await lengths("text"), int)
    assert_type(await Model().score(x), float)
    assert_type([y async for y in aiogpu.map(scale, [x])], list[Array])
    assert_type(aiogpu.stats()[0].in_flight, int)
    assert_type(aiogpu.__version__.upper(), str)
    stream: xp.cuda.Stream = xp.cuda.Stream()
    raw: xp.RawKernel = xp.RawKernel("", "name")
    raw((1,), (1,), (x,), stream=stream)
    generator: xp.random.Generator = xp.random.default_rng()
    real: xp.ndarray = generator.random(4, dtype=xp.double)
    assert_type(real.ndim, int)
    if isinstance(unknown, aiogpu.Array):
        assert_type(unknown.shape, tuple[int, ...])
    async with aiogpu.Budget(1 << 20).reserve(x.nbytes):
        with aiogpu.device("least_busy"):
            x[0] += (await aiogpu.upload({"ids": [1, 2]}))["ids"]


async def wrong(x: Array) -> None:
    aiogpu.launch(scale, "text")  # type: ignore
    aiogpu.launch(scale, x, factr=2.0)  # type: ignore
    aiogpu.launch(scale)  # type: ignore
    aiogpu.uplaod([1.0])  # type: ignore
    print(aiogpu.uplaod)  # type: ignore
    xp.zerso(4)  # type: ignore
    xp.linalg.nrom(x)  # type: ignore
    x.reshap(4)  # type: ignore
    aiogpu.device("fastest")  # type: ignore
    await aiogpu.to_thread(scale, 1)  # type: ignore
    await lengths(["text"])  # type: ignore
    await Model().score("text")  # type: ignore
