"""examples/service.py, with the real model. It needs the `service` extra."""

import asyncio
import runpy
import socket
import threading

import aiohttp
import numpy as np
import pytest
import uvicorn

from tests.helpers import PATIENCE, ROOT, promptly

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]


@pytest.fixture
async def service(installed, monkeypatch):
    """The example's globals, with a `client`, and a function to call `before` each batch."""
    monkeypatch.setattr("gc.freeze", int)
    names = runpy.run_path(str(ROOT / "examples/service.py"))["health"].__globals__
    names.update(before=lambda texts: None, CAPACITY=16)
    tokenize = names["Encoder"].tokenize
    names["Encoder"].tokenize = lambda self, texts: names["before"](texts) or tokenize(self, texts)
    listener = socket.create_server(("127.0.0.1", 0))
    server = names["server"] = uvicorn.Server(
        uvicorn.Config(names["app"], log_config=None, ws="none")
    )
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with asyncio.TaskGroup() as group, aiohttp.ClientSession(address) as names["client"]:
        group.create_task(server.serve([listener]))
        yield names
        server.should_exit = True


async def ask(service, path, text=None):
    """The reply, or its status if that is an error."""
    headers = {"connection": "close"}  # as uvicorn does after an error
    request = {"method": "GET"} if text is None else {"method": "POST", "json": {"text": text}}
    async with service["client"].request(url=path, headers=headers, **request) as reply:
        if not reply.ok:
            return reply.status
        return await (reply.text() if text is None else reply.json())


@pytest.mark.backends("cpu")
async def test_a_batch_gives_what_the_model_gives_for_each_text_alone(service):
    texts = ["one", "a b c", "The cat sat", "It is a b c d e", "", "long " * 1000]
    vectors = await asyncio.gather(*(ask(service, "/embed", text) for text in texts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(service["MODEL"])
    bert = transformers.AutoModel.from_pretrained(service["MODEL"])
    for text, vector in zip(texts, vectors, strict=True):
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=256)
        mean = bert(**tokens).last_hidden_state[0].mean(0).detach().numpy()
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)


async def test_the_index_grows_while_queries_run(service):
    async def add_and_find(number):
        await ask(service, "/documents", text := f"Parcel {number} is late")
        assert (await ask(service, "/search", text))[0] == [text, pytest.approx(1, abs=1e-4)]

    assert await ask(service, "/search", "nothing yet") == []
    await asyncio.gather(*map(add_and_find, range(16)))
    assert await ask(service, "/documents", "one too many") == 507
    assert 'aiogpu_launches_in_flight{device="0"} 0\n' in await ask(service, "/metrics")


@pytest.mark.backends("cpu")
async def test_trouble_stays_with_its_requests(service, caplog):
    def before(texts):
        if texts == ["fails"]:
            raise ValueError("the model's")
        if texts == ["slow"]:
            began.release(), go.acquire(timeout=PATIENCE)

    service["before"], began, go = before, threading.Semaphore(0), threading.Semaphore(0)
    assert await ask(service, "/embed", "fails") == 500
    for text in (7, "\ud800", "x" * 10_001):
        assert await ask(service, "/embed", text) == 422
    assert await ask(service, "/embed", "x" * 200_000) == 413
    service["TIMEOUT"] = 0.2
    assert await ask(service, "/embed", "slow") == 504
    service["TIMEOUT"] = 30
    assert len(await ask(service, "/embed", "later")) == 384
    assert await ask(service, "/health") == "ok"

    last = asyncio.create_task(ask(service, "/embed", "slow"))
    await asyncio.to_thread(lambda: began.acquire() and began.acquire(timeout=PATIENCE))
    service["server"].should_exit = True
    await asyncio.sleep(0.2)
    go.release(2)
    assert len(await promptly(last)) == 384
    assert "the model's" in caplog.text
    caplog.clear()


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_health_tells_of_a_fault(service, set_fault):
    assert await ask(service, "/health") == "ok"
    set_fault()
    assert await ask(service, "/health") == 503
