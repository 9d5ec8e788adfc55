"""Loads examples/service.py on loopback, beside the same service without aiogpu.

    pip install ".[service,benchmarks]"
    python benchmarks/serving.py real|equal|trivial [aiogpu batched litserve to_thread blocking]

`real` is MiniLM, on texts of 4 to 48 words. `equal` is the same on texts of 16 words, where no
batch has padding to save. With `trivial`, the model does next to nothing.
"""

import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import uvloop
from harness import now, row

CLIENTS, SECONDS = 64, 8
WAYS = ("aiogpu", "batched", "litserve", "to_thread", "blocking")


def request(line, body=b""):
    head = f"{line} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def requests(model):
    chance, words = random.Random(0), ["blue", "ship", "road", "late", "with", "song", "open"]
    lengths = [16 if model == "equal" else round(4 * 12 ** chance.random()) for _ in range(1000)]
    texts = [" ".join(chance.choices(words, k=length)) for length in lengths]
    return [request("POST /embed", json.dumps({"text": text}).encode()) for text in texts]


async def client(port, choices, seconds, pause=0):
    """The time that each request took."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    times, end = [], now() + seconds
    with contextlib.closing(writer):
        while (start := now()) < end:
            writer.write(random.choice(choices))
            head = await reader.readuntil(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200"):
                raise ConnectionError(head)
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            times.append(now() - start)
            if pause:
                await asyncio.sleep(pause)
    return times


def check_health(port):
    return uvloop.run(client(port, [request("GET /health")], SECONDS, pause=0.007))


async def load(model, way, port, server, checker):
    def busy():
        family = [server, *server.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)

    choices = requests(model)
    async with asyncio.timeout(120):
        while server.poll() is None:
            with contextlib.suppress(ConnectionError):  # it is still starting
                await client(port, [request("GET /health")], 0.1)
                break
            await asyncio.sleep(0.2)
        await asyncio.gather(*(client(port, choices, 1) for _ in range(CLIENTS)))
        start, before = now(), busy()
        health, *others = await asyncio.gather(
            asyncio.wrap_future(checker.submit(check_health, port)),
            *(client(port, choices, SECONDS) for _ in range(CLIENTS)),
        )
    times = np.concatenate(others)
    median, worst = np.percentile(health, (50, 99)) * 1e3
    row(
        f"Service, {model}, {way}",
        f"{len(times) / (now() - start):.0f}/s",
        f"p99 {np.percentile(times, 99) * 1e3:.0f} ms",
        f"{(busy() - before) / len(times) * 1e3:.2f} ms of CPU each",
        f"health check: median {median:.1f} ms, p99 {worst:.1f} ms",
    )


def measure(model, way, checker):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    script = os.path.join(os.path.dirname(__file__), "servers.py")
    # Without -P, transformers would take our kernels.py for a package of its own.
    command = [sys.executable, "-P", script, model, way, str(port)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            uvloop.run(load(model, way, port, server, checker))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()


def main(model="real", *ways):
    if model not in ("real", "equal", "trivial") or not set(ways) <= set(WAYS):
        sys.exit(__doc__)
    # In a process of its own, or the health check would also time the clients' busy loop.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as checker:
        checker.submit(now).result()
        for way in ways or WAYS:
            measure(model, way, checker)


if __name__ == "__main__":
    main(*sys.argv[1:])
