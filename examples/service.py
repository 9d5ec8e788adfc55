"""Embeds text with MiniLM, and searches an index that grows while queries run.

    pip install ".[service]"
    uvicorn --app-dir examples service:app
    curl localhost:8000/documents --json '{"text": "Cats sleep all day"}'
    curl localhost:8000/search --json '{"text": "a tired pet"}'

Run as a script, it tries itself out with a number of clients. A quick run: python service.py 4
"""

import asyncio
import gc
import json
import os
import socket
import sys
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from operator import attrgetter

import anyio
import numpy as np
import torch
import transformers
import uvicorn
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

import aiogpu
from aiogpu import xp

MODEL, WIDTH, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 384, 256
CONCURRENCY = 2  # batches at once, which bounds the device's memory
BACKLOG = 1024  # requests
CAPACITY = 100_000  # documents
TIMEOUT = 30  # seconds
STATUSES = {ClientDisconnect: 400, ValidationError: 422, asyncio.QueueFull: 503, TimeoutError: 504}


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.bert = transformers.AutoModel.from_pretrained(MODEL)
        on_gpu = aiogpu.backend() == "cuda" and torch.cuda.is_available()
        self.to("cuda" if on_gpu else "cpu").eval()

    def tokenize(self, texts):
        options = {"padding": True, "truncation": True, "max_length": TOKENS}
        return self.tokenizer(texts, return_tensors="pt", **options)

    @torch.inference_mode()
    def forward(self, texts):
        if sys.platform == "linux" and self.bert.device.type == "cpu":
            os.nice(max(10 - os.nice(0), 0))  # this thread only, so that the loop gets a core first
        tokens = self.tokenize(texts).to(self.bert.device)
        words = self.bert(**tokens).last_hidden_state
        return torch.nn.functional.normalize((words * tokens.attention_mask[..., None]).sum(1))

    # A batch is padded to its longest text, so only texts of about one length share it.
    @aiogpu.batch(concurrency=CONCURRENCY, backlog=BACKLOG, key=lambda t: len(t).bit_length())
    async def embed(self, texts):
        # Even on a GPU the model's Python takes milliseconds, which the loop cannot spare.
        return await aiogpu.download(await aiogpu.to_thread(self, texts))


class Index:
    """It needs no lock: a search sees exactly the documents that were added before it."""

    def __init__(self):
        self.texts = []
        self.vectors = xp.empty((CAPACITY, WIDTH), "f")

    def add(self, text, vector):
        if (row := len(self.texts)) == CAPACITY:
            raise HTTPException(507, f"the index is full, with {CAPACITY} documents")
        aiogpu.upload(vector, out=self.vectors[row])
        self.texts.append(text)
        return row

    @aiogpu.batch(concurrency=CONCURRENCY, backlog=BACKLOG)
    async def search(self, queries):
        """The five nearest documents of each, with their scores."""
        if not self.texts:
            return [[]] * len(queries)
        x = await aiogpu.upload(np.stack(queries))
        found = await aiogpu.to_thread(nearest, x, self.vectors[: len(self.texts)], 5)
        return [
            [(self.texts[row], float(score)) for row, score in zip(*hits, strict=True)]
            for hits in zip(*await aiogpu.download(found), strict=True)
        ]


def nearest(queries, vectors, count):
    scores = queries @ vectors.T
    rows = xp.argsort(-scores, axis=1)[:, :count]
    return rows, xp.take_along_axis(scores, rows, axis=1)


class Body(BaseModel):
    text: str = Field(max_length=10_000)


def post(path, answer):
    """A route that embeds the request's text, and replies with `answer(state, text, vector)`."""

    async def endpoint(request):
        text, state = Body.model_validate_json(await request.body()).text, request.state
        with anyio.fail_after(TIMEOUT):
            reply = await answer(state, text, await state.encoder.embed(text))
        return Response(to_json(reply), media_type="application/json")

    return Route(path, endpoint, methods=["POST"], max_body_size=1 << 17)


async def embed(state, text, vector):
    return vector.tolist()


async def add(state, text, vector):
    return state.index.add(text, vector)


async def search(state, text, vector):
    return await state.index.search(vector)


async def health(request):
    fault = aiogpu.stats()[0].fault
    return PlainTextResponse(fault or "ok", 503 if fault else 200)


async def metrics(request):
    """In Prometheus's format."""
    names = {
        "launches_in_flight": "in_flight",
        "launches_finished_total": "finished",
        "waiting_tasks": "waiting",
        "memory_in_use_bytes": "memory.in_use",
    }
    devices = aiogpu.stats()
    return PlainTextResponse(
        "".join(
            f'aiogpu_{name}{{device="{each.device}"}} {attrgetter(field)(each)}\n'
            for name, field in names.items()
            for each in devices
        )
    )


async def refuse(request, error):
    return PlainTextResponse(str(error) or f"no result in {TIMEOUT} s", STATUSES[type(error)])


@asynccontextmanager
async def lifespan(app):
    """uvicorn answers the open requests before it stops, and an idle batcher has no task."""
    aiogpu.install()
    torch.set_num_threads(max(os.cpu_count() // CONCURRENCY, 1))
    encoder = Encoder()
    await encoder.embed("This loads the kernels.")
    gc.freeze()  # or each full collection walks PyTorch's objects, and stalls the loop for 0.2 s
    yield {"encoder": encoder, "index": Index()}


app = Starlette(
    routes=[
        post("/embed", embed),
        post("/documents", add),
        post("/search", search),
        Route("/health", health),
        Route("/metrics", metrics),
    ],
    exception_handlers=dict.fromkeys(STATUSES, refuse),
    lifespan=lifespan,
)


async def try_out(clients):
    def ask(path, text):
        with closing(HTTPConnection(*listener.getsockname(), timeout=300)) as connection:
            connection.request("POST", path, json.dumps({"text": text}))
            return json.load(connection.getresponse())

    def client(number):
        ask("/documents", text := f"Order {number} has left the warehouse")
        best, score = ask("/search", text)[0]
        assert best == text and score > 0.999, (text, best, score)

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    async with anyio.create_task_group() as serving:
        serving.start_soon(server.serve, [listener])
        await anyio.to_thread.run_sync(ask, "/documents", "Cats sleep all day")
        async with anyio.create_task_group() as group:
            for number in range(clients):
                group.start_soon(anyio.to_thread.run_sync, client, number)
        (best, _), *_ = await anyio.to_thread.run_sync(ask, "/search", "a tired pet")
        server.should_exit = True
    assert best == "Cats sleep all day", best
    print(f"{clients} clients found their documents on the {aiogpu.backend()} backend")


if __name__ == "__main__":
    aiogpu.run(try_out(int(sys.argv[1]) if sys.argv[1:] else 40))
