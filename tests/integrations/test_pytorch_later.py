"""A launched function sees what it would have seen at once, however a tensor is reached."""

import asyncio
import contextvars
import functools
import queue
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch
from tests.helpers import PATIENCE, SLOW, turns

torch = pytest.importorskip("torch")
from tests.integrations.test_pytorch import (  # noqa: E402
    Calling,
    Increment,
    on_the_cpu,
    start,
    ways,
)

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.one_loop,
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
]
launch = aiogpu.launch
SCALE = 1


def scale():
    return SCALE


class Settings:
    shift = 0

    def __init__(self):
        self.factor, self.served = 1, 0


class Model(torch.nn.Module):
    """It reads something of every kind, after a pause."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Dropout(0.5))
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.settings, self.options = Settings(), {"gain": 1, "other": 0}
        self.terms, self.host = [1], np.ones(1000)
        self.began = threading.Event()

    def forward(self, x):
        self.began.set()
        time.sleep(SLOW)
        factor = self.settings.factor * self.options["gain"] * sum(self.terms) * self.host[501]
        y = self.layers(x * self.weight) * factor * scale() + self.settings.shift
        return y.tolist(), y.requires_grad


# Each takes the model, its input, and the NumPy array under that.
WAIT = {
    "mode": lambda model, x, _: model.eval(),
    "layer": lambda model, x, _: model.layers.__setitem__(0, torch.nn.Tanh()),
    "new layer": lambda model, x, _: model.layers.insert(0, torch.nn.Tanh()),
    "layer's option": lambda model, x, _: setattr(model.layers[1], "p", 0.0),
    "hook": lambda model, x, _: model.layers.register_forward_hook(lambda *a: a[2] * 3),
    "requires_grad": lambda model, x, _: setattr(model.weight, "requires_grad", False),
    "seed": lambda *_: torch.manual_seed(5),
    "draw": lambda *_: torch.rand(3),
    "tensor": lambda model, x, _: x[:4].mul_(2),
}
FAIL = {
    "attribute": lambda model, x, _: setattr(model.settings, "factor", 2),
    "class's attribute": lambda model, x, _: setattr(model.settings, "shift", 2),
    "item": lambda model, x, _: model.options.update(gain=2),
    "list": lambda model, x, _: model.terms.append(1),
    "NumPy": lambda model, x, _: model.host.put(501, 2),
    "NumPy under a tensor": lambda model, x, host: host.fill(2),
    "global": lambda *_: globals().update(SCALE=2),
}


@pytest.fixture
def case(monkeypatch):
    """A model, its input, the array under that, and what the call should give."""
    monkeypatch.setitem(globals(), "SCALE", 1)
    model, host = Model(), np.ones(8, "f")
    x = torch.from_numpy(host)
    torch.manual_seed(0)
    right = (torch.nn.functional.dropout(x).tolist(), True)
    torch.manual_seed(0)
    return model, x, host, right


async def under_way(model, *args):
    task = start(launch, model, *args)
    await asyncio.to_thread(model.began.wait, PATIENCE)
    return task


@on_the_cpu
@pytest.mark.parametrize("change", WAIT | FAIL)
async def test_a_change_by_its_own_task_comes_after_it(change, case):
    model, x, host, right = case
    queued = launch(model, x)
    (WAIT | FAIL)[change](model, x, host)
    assert await queued == right


@on_the_cpu
@pytest.mark.parametrize("change", WAIT)
async def test_another_tasks_change_waits_for_it(change, case):
    model, x, host, right = case
    task = await under_way(model, x)
    WAIT[change](model, x, host)
    assert await task == right


@on_the_cpu
@pytest.mark.parametrize("change", FAIL)
async def test_a_change_that_cannot_wait_fails_it(change, case):
    model, x, host, _ = case
    task = await under_way(model, x)
    FAIL[change](model, x, host)
    with pytest.raises(aiogpu.KernelError, match="await the launch first"):
        await task


@on_the_cpu
async def test_what_it_does_not_use_may_change_without_a_wait(case):
    model, x, _, right = case
    go = threading.Event()
    model.register_forward_hook(lambda *_: go.wait(PATIENCE) and None)
    task = await under_way(model, x)
    model.settings.served += 1
    model.options["other"] = 1
    model.train()
    assert torch.nn.Tanh().eval()(x * model.weight).shape == (8,)
    go.set()
    assert await asyncio.wait_for(task, PATIENCE / 2) == right


@on_the_cpu
async def test_launches_that_change_objects_keep_their_order():
    def add(n):
        time.sleep(SLOW / (n + 1))
        log.append(model(n))
        state.last = n

    model, log, state = torch.nn.Identity(), [], SimpleNamespace(last=None)
    adding = [start(launch, add, n) for n in range(3)]
    assert await start(launch, lambda: model((len(log), state.last))) == (3, 2)
    await asyncio.gather(*adding)
    assert log == [0, 1, 2]


@on_the_cpu
async def test_a_mode_is_set_after_a_launch_that_sets_it():
    model = torch.nn.Dropout().eval()
    task = start(launch, lambda: time.sleep(SLOW) or model.train())
    await turns()
    model.eval()
    assert not (await task).training


@on_the_cpu
async def test_launches_draw_in_their_order():
    def draw(pause):
        time.sleep(pause)
        return model(torch.rand(1)).item()

    model = torch.nn.Identity()
    torch.manual_seed(0)
    right = [draw(0), draw(0)]
    torch.manual_seed(0)
    assert await asyncio.gather(start(launch, draw, SLOW), start(launch, draw, 0)) == right


@on_the_cpu
async def test_the_usual_ways_to_await_it_leave_the_loop_free():
    model = Calling(threading.get_ident)

    def returned():
        with torch.no_grad():
            return launch(model)

    with torch.inference_mode():
        named = launch(model)
    async with asyncio.timeout(PATIENCE):
        threads = [await named]
    first = launch(model)
    second = aiogpu.launch(model)
    threads += await asyncio.gather(first, second)
    threads += [await returned(), await asyncio.wait_for(launch(model), timeout=PATIENCE)]
    threads += await asyncio.gather(*[launch(model) for _ in range(2)])
    threads += await asyncio.gather(*(launch(model) for _ in range(2)))
    launches = [launch(model) for _ in range(2)]
    await asyncio.wait(launches)
    threads += [each.result() for each in launches]
    threads += [each async for each in aiogpu.map(lambda _: model(), [0])]
    first = launch(model)
    second = launch(model)
    one = await first
    threads += [await second, one]
    launches = []
    for _ in range(2):
        launches.append(launch(model))
    threads += await asyncio.gather(*launches)
    assert [thread == threading.get_ident() for thread in threads] == [False] * 16


def times_one(x):
    return x * 1


async def in_a_new_thread(read, x):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(read(x)))
    thread.start()
    await asyncio.to_thread(thread.join)
    return seen[0]


async def here(read, x):
    return read(x)


@on_the_cpu
@pytest.mark.parametrize(
    ("where", "compiled"),
    [
        (here, torch.jit.script),
        (here, lambda _: torch.jit.script(torch.nn.ReLU())),
        (here, functools.partial(torch.compile, backend="eager")),
        (asyncio.to_thread, None),
        (anyio.to_thread.run_sync, None),
        (in_a_new_thread, None),
    ],
)
async def test_other_threads_and_compiled_code_follow_a_launch(where, compiled):
    read, x = compiled(times_one) if compiled else times_one, torch.zeros(4)
    view = x[:]
    read(view)
    task = start(launch, Increment(), x)
    await turns()
    assert not task.done()
    assert (await where(read, view)).sum() == 4
    await task


@on_the_cpu
async def test_a_module_that_sets_attributes_still_compiles_whole():
    class Counter(torch.nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    counter = Counter()
    counter.register_buffer("total", torch.zeros(1))
    await launch(counter, torch.ones(1))  # which hooks PyTorch
    compiled = torch.compile(counter, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == 2 and await launch(compiled, torch.ones(1)) == 3


@on_the_cpu
async def test_a_launch_that_writes_is_ahead_of_a_thread_that_was_running_already():
    x, go, seen = torch.zeros(4), threading.Event(), []
    thread = threading.Thread(target=lambda: go.wait(PATIENCE) and seen.append(x.sum()))
    thread.start()
    await asyncio.sleep(SLOW)
    task = start(launch, Increment(), x)
    await turns()
    go.set()
    await asyncio.gather(task, asyncio.to_thread(thread.join))
    assert seen == [4]


@on_the_cpu
async def test_such_a_threads_write_fails_a_reader(case):
    model, x, *_ = case
    x, go = x.clone(), threading.Event()
    thread = threading.Thread(target=lambda: go.wait(PATIENCE) and x.add_(1))
    thread.start()

    def let_it_write(*_):
        go.set()
        while thread.is_alive():  # a launch that joins a thread would run at once
            time.sleep(0.001)

    model.register_forward_pre_hook(let_it_write)
    with pytest.raises(aiogpu.KernelError, match="changed in place"):
        await launch(model, x)


@on_the_cpu
async def test_a_launch_may_use_threads_and_torchscript_itself():
    def forward(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(scripted, x).result(PATIENCE)
        thread = threading.Thread(target=scripted, args=[x], daemon=True)
        thread.start()
        thread.join(PATIENCE)
        torch.manual_seed(0)
        return thread.is_alive()

    scripted = torch.jit.script(times_one)
    aiogpu.testing.delay(SLOW)
    assert await launch(Calling(forward), torch.ones(1)) is False


@on_the_cpu
async def test_a_search_that_is_cut_short_loses_no_device_array(xp):
    async def fill():
        with Latch():
            rows[-1].fill(1)
            await asyncio.sleep(SLOW)

    rows, model = [xp.zeros(1) for _ in range(3000)], torch.nn.Identity()
    filling = asyncio.create_task(fill())
    await turns()
    assert (await aiogpu.download(await launch(lambda: model(rows[-1] * 1)))).tolist() == [1]
    await filling


class Link:
    def __init__(self, inner):
        self._inner = inner

    @property
    def tensor(self):
        return self._inner.tensor if isinstance(self._inner, Link) else self._inner

    def __getitem__(self, name):
        return getattr(self, "_" + name)


def deep(x):
    link = functools.reduce(lambda inner, _: Link(inner), range(9), x)
    return lambda: link.tensor


def queued(x):
    items = queue.SimpleQueue()
    items.put(x)
    return items.get


def cached(x):
    box = [x]
    get = functools.cache(lambda: box.pop())
    get()
    return get


def in_context(x):
    variable = contextvars.ContextVar("x")
    variable.set(x)
    return variable.get


def boxed(x):
    box = np.empty(1, object)
    box[0] = x
    return lambda: box[0]


HIDDEN = {
    "deep": deep,
    "computed name": lambda x: functools.partial(Link(x).__getitem__, "inner"),
    "long list": lambda x: lambda items=[0] * 5000 + [x]: items[-1],
    "queue": queued,
    "cache": cached,
    "weak reference": weakref.ref,
    "generator": lambda x: (item for item in [x]).__next__,
    "context variable": in_context,
    "array of objects": boxed,
    "module's attribute": lambda x: Calling(lambda: x),
}


@ways
@pytest.mark.parametrize("route", HIDDEN)
async def test_a_tensor_is_ordered_however_it_is_reached(way, route):
    def write(get):
        time.sleep(SLOW)
        get().add_(1)

    x = torch.zeros(1 << 15)
    writing, reading = HIDDEN[route](x), HIDDEN[route](x)
    calls = (write, writing), (torch.sum, x), (Increment(), x), (lambda: reading().sum(),)
    seen = await asyncio.gather(*(start(way, *call) for call in calls))
    assert (seen[1], seen[3]) == (len(x), 2 * len(x))
