"""The servers that serving.py loads: python -P benchmarks/servers.py MODEL WAY PORT

All have the example's model, batches of up to 32, and, but for LitServe, the example's app.
"""

import asyncio
import gc
import logging
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import batched
import litserve
import torch
import transformers
import uvicorn

import aiogpu

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import service

MODEL, WAY, PORT = sys.argv[1:]
BATCH = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
transformers.logging.set_verbosity(logging.ERROR)
transformers.logging.disable_progress_bar()


class Trivial(service.Encoder):
    def __init__(self):
        torch.nn.Module.__init__(self)

    def forward(self, texts):
        return torch.tensor([[len(text)] * 4 for text in texts], device=DEVICE) * 2.0

    # It pads nothing, so its batches need no key.
    embed = aiogpu.batch(backlog=service.BACKLOG)(service.Encoder.embed.__wrapped__)


if MODEL == "trivial":
    service.Encoder = Trivial


def infer(encoder, texts):
    return list(encoder(texts).cpu().numpy())


def share_the_cores(workers):
    torch.set_num_threads(max(os.cpu_count() // workers, 1))


class ByHand:
    """Whatever arrives while the model is busy makes the next batch."""

    def __init__(self, encoder):
        self.encoder, self.queue = encoder, asyncio.Queue()
        workers = service.CONCURRENCY if WAY == "to_thread" else 1
        self.tasks = [asyncio.create_task(self.work()) for _ in range(workers)]
        share_the_cores(workers)

    async def embed(self, text):
        self.queue.put_nowait((text, reply := asyncio.get_running_loop().create_future()))
        return await reply

    async def work(self):
        while True:
            items = [await self.queue.get()]
            items += [self.queue.get_nowait() for _ in range(min(self.queue.qsize(), BATCH - 1))]
            call = infer, self.encoder, [text for text, _ in items]
            vectors = await asyncio.to_thread(*call) if WAY == "to_thread" else infer(*call[1:])
            for (_, reply), vector in zip(items, vectors, strict=True):
                reply.set_result(vector)


class Batched:
    def __init__(self, encoder):
        self.embed = batched.aio.dynamically(lambda texts: infer(encoder, texts), batch_size=BATCH)


class Lit(litserve.LitAPI):
    def setup(self, device):
        share_the_cores(service.CONCURRENCY)
        self.encoder = service.Encoder()
        gc.freeze()

    def decode_request(self, request):
        return request["text"]

    def predict(self, texts):
        return infer(self.encoder, texts)

    def encode_response(self, vector):
        return vector.tolist()


@asynccontextmanager
async def without_aiogpu(app):
    encoder = (Batched if WAY == "batched" else ByHand)(service.Encoder())
    gc.freeze()
    yield {"encoder": encoder}


if __name__ == "__main__":
    where = {"host": "127.0.0.1", "port": int(PORT), "log_level": "error"}
    if WAY == "litserve":
        api = Lit(max_batch_size=BATCH, batch_timeout=0.002, api_path="/embed")
        server = litserve.LitServer(api, workers_per_device=service.CONCURRENCY, fast_queue=True)
        server.run(num_api_servers=1, generate_client_file=False, **where)
    else:
        if WAY != "aiogpu":
            service.app.router.lifespan_context = without_aiogpu
        uvicorn.run(service.app, **where)
