"""PyTorch's tensors on a GPU.

PyTorch does not run on softgpu. There, a tensor that only describes a CuPy array stands in, and
kernels that aiogpu cannot see do its work, on the stream that PyTorch was given.
"""

import asyncio
import contextlib
import ctypes
import threading
from types import SimpleNamespace

import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests import softgpu
from tests.helpers import SLOW, promptly, turns

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]
ways = pytest.mark.parametrize("way", [aiogpu.launch, aiogpu.to_thread])
current = threading.local()


class StandIn(torch.Tensor):
    is_cuda, is_cpu = True, False

    def data_ptr(self):
        return self.memory.ptr

    def copy_(self, source):
        driver = ctypes.CDLL("libcuda.so.1")
        words = self.data_ptr(), source.data_ptr(), self.nbytes, 3, current.stream
        assert driver.cudaMemcpyAsync(*map(ctypes.c_size_t, words)) == 0
        torch.autograd.graph.increment_version(self)
        return self

    def tolist(self):
        host = (ctypes.c_float * len(self))()
        words = ctypes.addressof(host), self.data_ptr(), self.nbytes, 2
        assert ctypes.CDLL("libcuda.so.1").cudaMemcpy(*map(ctypes.c_size_t, words)) == 0
        return list(host)


@pytest.fixture
def full(xp, monkeypatch):
    if not softgpu.active():
        return lambda value: torch.full((4,), value, device="cuda")

    @contextlib.contextmanager
    def stream(chosen):
        current.stream = chosen.ptr
        yield
        del current.stream

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda ptr, _: SimpleNamespace(ptr=ptr))
    monkeypatch.setattr(torch.cuda, "stream", stream)

    def make(value):
        tensor = torch.Tensor._make_subclass(StandIn, torch.empty(4))
        tensor.memory = xp.cuda.Memory(16)
        host = (ctypes.c_float * 4)(*[value] * 4)
        xp.cuda.runtime.memcpy(tensor.memory.ptr, ctypes.addressof(host), 16, 1)
        return tensor

    return make


def assign(target, source):
    target.copy_(source)


async def behind_a_delay(way, *args):
    delay(SLOW)
    await way(*args)


async def at_once(way, *args):
    await way(*args)


@ways
async def test_a_read_follows_a_write_and_a_write_a_read(way, full):
    x, one, two, seen = map(full, (0.0, 1.0, 2.0, 0.0))
    await asyncio.gather(
        behind_a_delay(way, assign, x, one),
        at_once(way, lambda: assign(seen, x)),
        at_once(way, x.copy_, two),
    )
    assert (seen.tolist(), x.tolist()) == ([1] * 4, [2] * 4)


@ways
async def test_a_tensor_that_the_search_misses(way, full):
    x, one, two, seen = map(full, (0.0, 1.0, 2.0, 0.0))
    items = [0] * 5000 + [x]
    await asyncio.gather(
        behind_a_delay(way, lambda: assign(items[-1], one)),
        at_once(way, assign, seen, x),
        at_once(way, lambda: assign(items[-1], two)),
    )
    assert (seen.tolist(), x.tolist()) == ([1] * 4, [2] * 4)


async def test_a_result_that_is_handed_over_without_a_wake_up(full):
    one, seen, cache = full(1.0), full(0.0), {}
    fresh = iter([full(0.0)])  # out of reach, as new memory is

    async def make():
        delay(SLOW)
        cache["x"] = aiogpu.launch(lambda: next(fresh).copy_(one)).value

    async def use():
        await aiogpu.launch(assign, seen, cache["x"])

    await asyncio.gather(make(), use())
    assert seen.tolist() == [1] * 4


async def test_readers_of_a_model_overlap(full):
    class Model(torch.nn.Module):
        def forward(self, out):
            return assign(out, self.weight)

    model, latches = Model(), []
    model.weight = full(1.0)
    first, second = full(0.0), full(0.0)
    await aiogpu.launch(model.eval(), first)

    async def held():
        latches.append(Latch())
        await aiogpu.launch(model, first)

    task = asyncio.create_task(held())
    await turns()
    await promptly(aiogpu.launch(model, second))
    assert not latches[0].done()
    latches[0].release()
    await task
    assert first.tolist() == second.tolist() == [1] * 4


@ways
async def test_a_module_that_replaces_its_state(way, full):
    class Model(torch.nn.Module):
        def forward(self, x):
            self.h, before = fresh().copy_(x), self.h
            return fresh().copy_(before)

    def fresh():
        return ctypes.cast(ids.pop(), ctypes.py_object).value

    async def call(x, pause):
        delay(pause)
        return await way(model, x)

    spare = [full(0.0) for _ in range(6)]
    ids = list(map(id, spare))  # out of reach, as new memory is
    model = Model().eval()
    model.h = full(0.0)
    await way(model, full(1.0))
    results = await asyncio.gather(call(full(2.0), SLOW), call(full(3.0), 0))
    assert [each.tolist() for each in results] == [[1] * 4, [2] * 4]
