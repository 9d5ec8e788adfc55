"""Real servers on loopback: requests overlap, are right, and survive clients that leave."""

import asyncio
import contextlib
import socket

import aiohttp
import fastapi
import pytest
import uvicorn
from aiohttp import web

import aiogpu
from aiogpu.testing import Latch
from tests.helpers import fill_slowly, promptly, read


class Service:
    """Multiplies by lazily made weights. Requests for a negative number stall on the device."""

    def __init__(self):
        self.cache, self.latches, self.ended = {}, [], []
        self.stalled = asyncio.Semaphore(0)

    async def handle(self, number):
        try:
            if not self.cache:
                self.cache["weights"] = aiogpu.xp.empty(4)
                fill_slowly(self.cache["weights"], 3.0)
            if number < 0:
                self.latches.append(Latch(60))
                self.stalled.release()
            product = aiogpu.launch(aiogpu.xp.multiply, self.cache["weights"], float(number))
            return {"value": float(await read(await product))}
        finally:
            self.ended.append(number)


@contextlib.asynccontextmanager
async def with_aiohttp(service, listener):
    async def handler(request):
        return web.json_response(await service.handle(int(request.match_info["number"])))

    app = web.Application()
    app.router.add_get("/{number}", handler)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def with_fastapi(service, listener):
    app = fastapi.FastAPI()

    @app.get("/{number}")
    async def handler(number: int):
        return await service.handle(number)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving


@pytest.mark.parametrize("server", [with_aiohttp, with_fastapi])
async def test_requests(server, backend):
    service = Service()
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"

    # Nothing installs aiogpu: the first handler's first call does.
    async with server(service, listener), aiohttp.ClientSession(address) as client:

        async def get(number):
            async with client.get(f"/{number}") as response:
                return (await response.json())["value"]

        async def check_others():
            values = await promptly(asyncio.gather(*map(get, range(20))))
            assert values == [3 * number for number in range(20)]

        try:
            await check_others()
            patient, *leavers = (asyncio.create_task(get(-number)) for number in range(1, 6))
            for _ in range(5):
                await promptly(service.stalled.acquire())
            await check_others()
            for leaver in leavers:
                leaver.cancel()
            await asyncio.sleep(0.05)
            await check_others()
            assert not patient.done()
        finally:
            for latch in service.latches:
                latch.release()
        assert await patient == -3
    assert sorted(service.ended) == sorted([*range(-5, 0), *[*range(20)] * 3])
