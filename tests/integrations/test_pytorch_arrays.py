"""Tensors in transfers and kernels, and device arrays in modules."""

import asyncio
import time

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, turns

torch = pytest.importorskip("torch")
from tests.integrations.test_pytorch import Increment, on_the_cpu, start, ways  # noqa: E402

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]


@aiogpu.kernel
def double(x):
    x[aiogpu.lang.index()] *= 2


async def test_transfers_take_tensors():
    plain = torch.arange(6.0).reshape(2, 3)
    for tensor in (plain, plain.T, plain[0, 1], plain[:0], plain > 1, torch.nn.Parameter(plain)):
        expected = tensor.detach().numpy()
        for x in (await aiogpu.upload(tensor), await aiogpu.copy(tensor), tensor):
            np.testing.assert_array_equal(await aiogpu.download(x), expected, strict=True)
    out = torch.zeros(2, 3)
    assert await aiogpu.download(await aiogpu.upload(plain), out=out) is out and out.equal(plain)


async def test_what_dlpack_cannot_carry():
    for tensor in (torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="dense, with a dtype that NumPy has"):
            aiogpu.upload(tensor)
    with pytest.raises(TypeError, match="resolve_conj"):
        aiogpu.download(torch.ones(2, dtype=torch.cfloat).conj())


@pytest.mark.parametrize("transfer", [aiogpu.upload, aiogpu.download, aiogpu.copy])
async def test_a_transfer_keeps_its_place_among_a_tensors_uses(transfer):
    x = torch.zeros(4)
    aiogpu.launch(Increment(), x)
    seen = transfer(x)
    x += 10
    assert (await seen).tolist() == [1] * 4


async def test_plain_code_follows_a_download_into_a_tensor(xp):
    x, out = xp.ones(4, "f"), torch.zeros(4)
    delay(SLOW)
    queued = aiogpu.download(x, out=out)
    if aiogpu.backend() == "cuda":
        await queued  # host memory belongs to the transfer until then
    assert out.sum() == 4


async def test_autograd_hears_of_a_write(xp):
    ways = [lambda x: aiogpu.download(xp.zeros(2, "f"), out=x)]
    if aiogpu.backend() == "cpu":
        ways += [double, lambda x: aiogpu.upload(np.zeros(2, "f"), out=x)]
    for write in ways:
        weights, x = torch.ones(2, requires_grad=True), torch.ones(2)
        loss = (weights * x).sum()
        await aiogpu.download(x)
        loss.backward(retain_graph=True)
        await write(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_the_cpu
async def test_autograd_hears_of_it_after_the_calls_before_it():
    weights, x = torch.ones(1 << 15, requires_grad=True), torch.ones(1 << 15)
    await double(x)

    def gradient(x):
        loss = (weights * x).sum()
        time.sleep(2 * SLOW)
        return torch.autograd.grad(loss, weights)[0]

    training = start(aiogpu.launch, gradient, x)
    await asyncio.sleep(SLOW)
    await double(x)
    assert (await training == 2).all() and (x == 4).all()


@on_the_cpu
async def test_a_kernel_keeps_its_place_too():
    x = torch.zeros(4)
    aiogpu.launch(Increment(), x)
    double(x)
    aiogpu.launch(Increment(), x)
    double(x)
    assert x.tolist() == [6] * 4


@on_the_cpu
async def test_nothing_blocks_behind_a_module():
    x = torch.ones(4)
    await double(x)

    async def later():
        await aiogpu.launch(Increment(), x)

    with Latch() as latch:
        both = asyncio.create_task(later())
        await turns()
        double(x)
        seen = aiogpu.download({"x": x})
        assert not latch.done()
    await both
    assert (await seen)["x"].tolist() == [6] * 4


@on_the_cpu
@ways
async def test_a_module_takes_device_arrays(way):
    model = torch.nn.Bilinear(2, 2, 1)
    given = {"input1": torch.ones(3, 2), "input2": torch.rand(3, 2)}
    x = await aiogpu.upload(given)
    np.testing.assert_allclose(
        await aiogpu.download(await way(model, **x)), model(**given).detach()
    )
    assert (await way(model.forward, **x)).shape == (3, 1)
    await way(Increment(), x["input1"])
    assert (await aiogpu.download(x))["input1"].sum() == 12


@on_the_cpu
async def test_map_launches_a_module_or_a_function_of_one():
    model, items = torch.nn.Tanh(), [torch.full((2,), float(n)) for n in range(3)]

    async def coroutine(x):
        return await asyncio.sleep(0, model(x))

    for fn in (model, torch.tanh, lambda x: model(x), lambda x: coroutine(x)):
        results = [y async for y in aiogpu.map(fn, items)]
        assert torch.stack(results).equal(model(torch.stack(items)))
