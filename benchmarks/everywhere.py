"""Times every feature in each place where it is used: python benchmarks/everywhere.py [word]"""

import asyncio
import json
import socket
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import uvicorn
import uvloop
from fastapi import FastAPI
from features import FEATURES, SIZES, measure
from harness import plain

import aiogpu

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from tests.integrations.kernel_client import notebook  # noqa: E402

NAMES = [name for name in FEATURES if any(word in name for word in sys.argv[1:] or [""])]


def in_a_notebook():
    with notebook(PYTHONPATH=":".join(sys.path)) as cells:
        cells.run("import aiogpu, features")
        reply = cells.run(f"print(await features.measure({NAMES}))")
    assert reply.error is None, reply.error
    return json.loads(reply.text)


async def in_a_service():
    def ask():
        connection = HTTPConnection(*listener.getsockname())
        connection.request("GET", "/")
        return json.load(connection.getresponse())

    app = FastAPI()

    @app.get("/")
    async def handler():
        return await measure(NAMES)

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    serving = asyncio.create_task(server.serve([listener]))
    times = await asyncio.to_thread(ask)
    server.should_exit = True
    await serving
    return times


blocking_xp = aiogpu.xp if aiogpu.backend() == "cuda" else np
columns = {
    "Script": aiogpu.run(measure(NAMES)),
    "uvloop": aiogpu.run(measure(NAMES), loop_factory=uvloop.new_event_loop),
    "Notebook": in_a_notebook(),
    "Service": uvloop.run(in_a_service()),
    "Blocking": plain(lambda: measure(NAMES, blocking_xp)),
}
print(f"{'µs':<28}", *(f"{place:>10}" for place in columns))
labels = (f"{name}, {size:,}" for name in NAMES for size in SIZES)
for label, *times in zip(labels, *columns.values(), strict=True):
    print(f"{label:<28}", *(f"{seconds * 1e6:10,.1f}" for seconds in times))
