"""An inference service with dynamic batching, cached weights, timeouts and bounded memory.

Serve it with `uvicorn --app-dir examples service:app`. Run as a script, it tries itself out.

The argument is the model's width. A quick run: python service.py 64
"""

import asyncio
import functools
import socket
import sys
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from typing import Literal

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from threadpoolctl import threadpool_limits

import aiogpu
from aiogpu import xp

WIDTH, LAYERS = (16_384, 16) if aiogpu.backend() == "cuda" else (2048, 8)
if __name__ == "__main__" and sys.argv[1:]:
    WIDTH = int(sys.argv[1])
BATCH = 8  # requests, at most
WORKERS = 2  # for each model. Each has one batch on the device, which bounds the memory
BACKLOG = 1024  # requests
TIMEOUT = 5  # seconds
Model = Literal["small", "large"]


@functools.cache
def weights(model):
    """A new array is ready wherever it is first used, so a plain cache is safe."""
    scale = 1 if model == "small" else 2
    return xp.roll(xp.eye(WIDTH, dtype="f"), 1, axis=1) * scale


def layer(x, matrix):
    return xp.tanh(x @ matrix)


async def infer(model, batch):
    x = await aiogpu.upload(batch)
    for _ in range(LAYERS):
        x = await aiogpu.launch(layer, x, weights(model))  # the loop serves others in between
    return await aiogpu.download(x)


async def work(model, queue):
    """Whatever arrives while the device is busy makes the next batch."""
    while True:
        requests = [await queue.get()]
        requests += [queue.get_nowait() for _ in range(min(queue.qsize(), BATCH - 1))]
        requests = [(row, reply) for row, reply in requests if not reply.done()]  # not timed out
        if not requests:
            continue
        # One shape for every batch, since loading a kernel for a new one would stall the loop.
        batch = np.zeros((BATCH, WIDTH), "f")
        batch[: len(requests)] = [row for row, _ in requests]
        try:
            results = await infer(model, batch)
        except (MemoryError, aiogpu.AiogpuError) as error:
            results = [HTTPException(500, str(error))] * len(requests)
        for (_, reply), result in zip(requests, results, strict=False):
            if not reply.done():
                (reply.set_exception if isinstance(result, Exception) else reply.set_result)(result)


@asynccontextmanager
async def lifespan(app):
    aiogpu.install()
    threadpool_limits(1)  # on the CPU the workers fill the cores, and BLAS would crowd out the loop
    await infer("small", np.zeros((BATCH, WIDTH), "f"))  # loads the kernels
    queues = {model: asyncio.Queue(BACKLOG) for model in Model.__args__}
    async with asyncio.TaskGroup() as group:
        workers = [group.create_task(work(*each)) for each in [*queues.items()] * WORKERS]
        yield {"queues": queues}
        for worker in workers:
            worker.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/predict/{model}")
async def predict(model: Model, request: Request):
    """The body and the reply are `WIDTH` float32 values."""
    if len(body := await request.body()) != 4 * WIDTH:
        raise HTTPException(422, f"send {WIDTH} float32 values")
    reply = asyncio.get_running_loop().create_future()
    try:
        request.state.queues[model].put_nowait((np.frombuffer(body, "f"), reply))
        async with asyncio.timeout(TIMEOUT):
            return Response((await reply).tobytes())
    except asyncio.QueueFull:
        raise HTTPException(503, "too many requests are waiting") from None
    except TimeoutError:
        raise HTTPException(504, f"no result in {TIMEOUT} s") from None


@app.get("/health")
async def health():
    return "ok"


async def try_out():
    def ask(row):
        with closing(HTTPConnection(*listener.getsockname())) as connection:
            connection.request("POST", "/predict/small", row.tobytes())
            return np.frombuffer(connection.getresponse().read(), "f")

    rows = expected = np.random.default_rng(0).normal(size=(40, WIDTH)).astype("f")
    for _ in range(LAYERS):
        expected = np.tanh(np.roll(expected, 1, axis=1))

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    serving = asyncio.create_task(server.serve([listener]))
    answers = await asyncio.gather(*(asyncio.to_thread(ask, row) for row in rows))
    server.should_exit = True
    await serving
    np.testing.assert_allclose(answers, expected, atol=1e-3)
    print(f"answered {len(answers)} requests on the {aiogpu.backend()} backend")


if __name__ == "__main__":
    aiogpu.run(try_out())
