"""Loads examples/service.py on loopback, beside its blocking and `to_thread` versions.

python benchmarks/serving.py [aiogpu] [to_thread] [blocking]
"""

import asyncio
import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import uvicorn
from harness import now, row, runtime

import aiogpu

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import service

CLIENTS, SECONDS = 64, 5


def serve(way, descriptor):
    if way != "aiogpu":
        gpu = aiogpu.backend() == "cuda"
        runtime.replace(None)
        service.xp = xp = sys.modules["cupy"] if gpu else np
        service.aiogpu = SimpleNamespace(install=bool)

        def infer(model, batch):
            with xp.cuda.Stream.ptds if gpu else nullcontext():
                x = xp.asarray(batch)
                for _ in range(service.LAYERS):
                    x = service.layer(x, service.weights(model))
                return x.get() if gpu else x

        async def blocking(*args):
            return infer(*args)

        threaded = lambda *args: asyncio.to_thread(infer, *args)  # noqa: E731
        service.infer = blocking if way == "blocking" else threaded
        if way == "blocking":
            service.threadpool_limits = bool  # it has only BLAS to use the other cores
    server = uvicorn.Server(uvicorn.Config(service.app, log_level="error", loop="uvloop"))
    server.run([socket.socket(fileno=descriptor)])


async def client(address, line, body, seconds, pause=0):
    """The time that each request took."""
    reader, writer = await asyncio.open_connection(*address)
    request = f"{line} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
    times, end = [], now() + seconds
    while (start := now()) < end:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        times.append(now() - start)
        if pause:
            await asyncio.sleep(pause)
    writer.close()
    return times


def check_health(address):
    return asyncio.run(client(address, "GET /health", b"", SECONDS, pause=0.007))


async def load(way, address, checker):
    predict = address, "POST /predict/small", np.ones(service.WIDTH, "f").tobytes()
    await client(*predict, 0.1)  # waits for the server to start
    await asyncio.gather(*(client(*predict, 0.5) for _ in range(CLIENTS)))
    start = now()
    health, *others = await asyncio.gather(
        asyncio.wrap_future(checker.submit(check_health, address)),
        *(client(*predict, SECONDS) for _ in range(CLIENTS)),
    )
    times = np.concatenate(others)
    median, worst = np.percentile(health, (50, 99)) * 1e3
    row(
        f"Service, {way}",
        f"{len(times) / (now() - start):.0f}/s",
        f"p99 {np.percentile(times, 99) * 1e3:.0f} ms",
        f"health check: median {median:.1f} ms, p99 {worst:.1f} ms",
    )


def main():
    # In a process of its own, or the health check would also time the clients' busy loop.
    checker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    checker.submit(now).result()
    for way in sys.argv[1:] or ("aiogpu", "to_thread", "blocking"):
        with socket.create_server(("127.0.0.1", 0), backlog=2 * CLIENTS) as listener:
            command = [sys.executable, __file__, way, str(listener.fileno())]
            with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
                try:
                    asyncio.run(load(way, listener.getsockname(), checker))
                finally:
                    server.kill()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2])) if sys.argv[-1].isdecimal() else main()
