"""Tensors in host memory are ordered as arrays are, and PyTorch's modes reach the threads."""

import asyncio
import functools
import gc
import threading
import time
import weakref
from dataclasses import dataclass

import pytest

import aiogpu
from aiogpu.testing import Latch
from tests.helpers import PATIENCE, SLOW, cancel, promptly, turns

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]
on_the_cpu = pytest.mark.backends("cpu")
ways = pytest.mark.parametrize("way", [aiogpu.launch, aiogpu.to_thread])
SHARED = None


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(4))
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Increment(torch.nn.Module):
    def forward(self, x):
        time.sleep(SLOW)
        x += 1


def step(x):
    time.sleep(SLOW)
    x.add_(1)


def start(way, *args):
    async def call():
        return await way(*args)

    return asyncio.create_task(call())


@ways
@pytest.mark.parametrize(
    "mode",
    [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu", torch.bfloat16),
        functools.partial(torch.device, "meta"),
    ],
)
async def test_the_callers_modes_hold(way, mode):
    def look():
        y = linear(x)
        return y.requires_grad, y.is_inference(), y.dtype, torch.empty(1).device

    linear, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    plain = look()
    with mode():
        assert await way(Calling(look)) == await way(look) == look()
    assert await way(look) == plain


@on_the_cpu
@pytest.mark.parametrize("default", [None, "cpu"])
async def test_a_default_device_ends_with_its_block(default):
    model = Calling(lambda: torch.empty(1).is_meta)
    torch.set_default_device(default)
    try:
        with torch.device("meta"):
            queued = aiogpu.launch(model)
        was_meta = await queued
        assert was_meta and not torch.empty(1).is_meta
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("fn", [step, Increment()])
@pytest.mark.parametrize(
    "read", [lambda x: x * 1, lambda x: x.numpy(), lambda x: x.tolist(), lambda x: torch.cat([x])]
)
async def test_plain_code_follows_a_launch(fn, read):
    x = torch.zeros(4)
    view = x[:]
    aiogpu.launch(fn, x)
    assert list(read(view)) == [1] * 4
    await aiogpu.synchronize()
    await turns()
    assert not torch._C._len_torch_function_stack()


async def test_plain_code_does_not_change_what_a_launch_has_yet_to_read():
    model, x = Calling(lambda x: time.sleep(SLOW) or x + model.weight), torch.zeros(4)
    y = aiogpu.launch(model, x)
    model.weight.data += 1
    x += 1
    assert (await y).sum() == 0


@on_the_cpu
async def test_an_awaited_launch_does_not_hold_up_the_loop():
    model, x, large = torch.nn.Identity(), torch.zeros(4), torch.zeros(256, 256)

    async def held(latches, *args):
        latches.append(Latch())
        await aiogpu.launch(*args)

    latches, calls = [], [(model, x), (lambda: model(x),), (lambda: large.add_(1),)]
    tasks = [asyncio.create_task(held(latches, *call)) for call in calls]
    await turns()
    assert large.shape == (256, 256) and (torch.ones(4) * 2).sum() == 8
    assert not any(latch.done() for latch in latches) and not any(task.done() for task in tasks)
    for latch in latches:
        latch.release()
    assert large.sum() == large.numel()
    await asyncio.gather(*tasks)


async def test_a_closure_sees_the_variables_of_its_launch():
    model, launches = torch.nn.Identity(), []
    aiogpu.testing.delay(SLOW)
    for n in range(3):
        launches.append(aiogpu.launch(lambda: model(n)))  # noqa: B023
    assert await asyncio.gather(*launches) == [0, 1, 2]
    aiogpu.testing.delay(SLOW)
    launches = await asyncio.gather(*(aiogpu.launch(lambda: model(n)) for n in range(3)))  # noqa: B023
    assert launches == [0, 1, 2]


@on_the_cpu
async def test_a_launch_sees_its_containers_as_they_were_and_may_still_fill_them():
    rows, named, made = [torch.ones(1 << 15)], {"x": torch.ones(1 << 15)}, [torch.ones(1 << 15)]
    with Latch():
        stacked = aiogpu.launch(torch.stack, rows)
        first = aiogpu.launch(lambda named: named["x"][0], named=named)
        for _ in range(2):
            aiogpu.launch(lambda made: made.append(made[-1] + 1), made)
        rows.clear()
        named["x"] = torch.zeros(1)
    assert len(await stacked) == await first == 1
    await aiogpu.synchronize()
    assert [x[0] for x in made] == [1, 2, 3]


@aiogpu.kernel
def touch(x):
    x[0] = 1


@on_the_cpu
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: touch(x, ndrange=1),
        lambda x: aiogpu.copy(x),
        lambda x, synchronize=aiogpu.synchronize: synchronize(),
        lambda x: aiogpu.current_stream(),
        lambda x: aiogpu.testing.delay(0),
        lambda x: asyncio.get_running_loop(),
    ],
)
async def test_a_function_that_calls_aiogpu_runs_on_the_loop(fn):
    def call(x):
        fn(x)
        return threading.get_ident()

    assert await aiogpu.launch(call, torch.zeros(1 << 15)) == threading.get_ident()


@on_the_cpu
async def test_a_layer_may_call_a_kernel():
    class Touch(torch.nn.Module):
        def forward(self, x):
            touch(x, ndrange=1)
            return x + 1

    assert await aiogpu.launch(torch.nn.Sequential(Touch()), torch.zeros(1)) == 2
    await aiogpu.launch(Calling(lambda x: touch(x, ndrange=1)), torch.zeros(1))


@on_the_cpu
async def test_array_code_does_not_keep_a_function_on_the_loop():
    def call(x):
        aiogpu.xp.sum(aiogpu.xp.ones(1))
        return threading.get_ident()

    assert await aiogpu.launch(call, torch.zeros(1 << 15)) != threading.get_ident()


@on_the_cpu
async def test_map_gives_a_modules_method_tensors(xp):
    results = aiogpu.map(Calling(torch.is_tensor).forward, [xp.ones(1)])
    assert [result async for result in results] == [True]


@dataclass(slots=True)
class Holder:
    x: object

    def read(self):
        return self.x * 1


def read_the_global():
    return SHARED * 1


READS = {
    "argument": lambda x: (torch.clone, x),
    "containers": lambda x: (lambda given: given["a"][0][0] * 1, {"a": [(x,)]}),
    "closure": lambda x: (lambda: x * 1,),
    "default": lambda x: (lambda x=x: x * 1,),
    "method": lambda x: (Holder(x).read,),
    "tensor's method": lambda x: (x.clone,),
    "partial": lambda x: (functools.partial(torch.mul, x), 1),
    "global": lambda x: (torch.no_grad()(lambda: read_the_global()),),
    "view": lambda x: (torch.clone, x.view(2, 2).T),
}


@ways
@pytest.mark.parametrize("first", [aiogpu.launch, aiogpu.to_thread])
@pytest.mark.parametrize("route", READS)
async def test_a_read_follows_another_tasks_write(first, way, route, monkeypatch):
    x = torch.zeros(4)
    monkeypatch.setitem(globals(), "SHARED", x)
    read = READS[route](x)
    began, model = threading.Event(), Increment()
    model.register_forward_pre_hook(lambda *_: began.set())
    writer = start(first, model, x)
    if first is not way:
        await asyncio.to_thread(began.wait, PATIENCE)  # a thread's work counts from its start
    seen = await start(way, *read)
    await writer
    assert seen.sum() == 4


@on_the_cpu
@ways
async def test_inference_on_one_model_overlaps(way):
    together = threading.Barrier(2, timeout=PATIENCE)
    model, x = Calling(lambda x: together.wait() * 0 + x), torch.zeros(4)
    await asyncio.gather(start(way, model, x), start(way, model, x))

    @torch.inference_mode()
    def infer(x):
        return model(x)

    await asyncio.gather(start(way, infer, x), asyncio.to_thread(together.wait))  # seen to read
    await asyncio.gather(start(way, infer, x), start(way, infer, x))


@ways
@pytest.mark.parametrize("change", ["optimizer", "data", "augmented", "state_dict"])
async def test_a_change_of_the_model_keeps_its_place(way, change):
    def forward():
        before = model.weight.sum().item()
        time.sleep(SLOW)
        return before, model.weight.sum().item()

    model = Calling(forward)
    model.weight.grad = -torch.ones(4)

    def data():
        model.weight.data += 1

    @torch.no_grad()
    def augmented(weight=model.weight):
        weight += 1

    update = {
        "optimizer": torch.optim.SGD(model.parameters(), lr=1).step,
        "data": data,
        "augmented": augmented,
        "state_dict": lambda: model.load_state_dict({"weight": model.weight + 1}),
    }[change]
    for n in (0, 4):
        before, _, after = await asyncio.gather(*(start(way, fn) for fn in (model, update, model)))
        assert (before, after) == ((n, n), (n + 4, n + 4))


@ways
async def test_a_training_module_writes_its_buffers(way):
    model, x = torch.nn.BatchNorm1d(64, momentum=None), torch.ones(2000, 64)
    model.register_forward_pre_hook(lambda *_: inside.append(1) or time.sleep(SLOW))
    model.register_forward_hook(lambda *_: crowds.append(len(inside)) or inside.clear())
    inside, crowds = [], []
    await asyncio.gather(*(start(way, model, x) for _ in range(3)))
    assert crowds == [1, 1, 1]


@on_the_cpu
async def test_a_write_that_nothing_foretold_is_an_error_and_then_ordered():
    @torch.no_grad()
    def sometimes(amount):
        time.sleep(SLOW)
        if amount:
            weight = model.weight
            weight += amount
        return model.weight.sum()

    model = Calling(None)
    await aiogpu.launch(sometimes, 0)
    with pytest.raises(aiogpu.KernelError, match="changed in place"):
        await asyncio.gather(*(tasks := [start(aiogpu.launch, sometimes, n) for n in (1, 0)]))
    await asyncio.gather(*tasks, return_exceptions=True)
    assert await asyncio.gather(*(start(aiogpu.launch, sometimes, n) for n in (1, 0))) == [8, 8]


async def test_a_cancelled_call_keeps_the_others_in_order():
    x, go = torch.zeros(4), threading.Event()
    began = threading.Event()
    first = start(aiogpu.to_thread, lambda: (began.set(), go.wait(PATIENCE), x.add_(1)))
    await asyncio.to_thread(began.wait, PATIENCE)
    second, third = start(aiogpu.to_thread, x.add_, 10), start(aiogpu.to_thread, x.clone)
    await turns()
    await cancel(first), await cancel(second)
    await asyncio.sleep(SLOW)
    go.set()
    assert (await promptly(third)).tolist() == [1] * 4


async def test_the_loop_never_waits_for_a_call_that_has_no_thread_yet():
    x = torch.zeros(4)
    waiting = start(aiogpu.to_thread, step, x)
    await asyncio.sleep(0)
    aiogpu.launch(Increment(), x)
    assert x.sum() >= 4
    await waiting
    assert x.sum() == 8


async def test_a_launch_inside_a_launch():
    x = torch.zeros(4)
    await aiogpu.launch(lambda: aiogpu.launch(step, x))
    assert x.sum() == 4


@ways
async def test_nothing_is_kept(way):
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    kept = list(map(weakref.ref, (model, x, await way(model, x))))
    del model, x
    await way(int), await turns()
    gc.collect()
    assert [ref() for ref in kept] == [None] * 3


@ways
async def test_tensors_without_strides(way):
    for x in (torch.eye(2).to_sparse(), torch.empty(0), torch.empty(2, device="meta")):
        assert (await way(torch.clone, x)).shape == x.shape
