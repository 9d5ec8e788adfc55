"""A server's handlers may change its state while a launch of theirs runs in a thread."""

import asyncio
import dataclasses
import functools
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

import aiogpu
from tests.helpers import PATIENCE, SLOW

torch = pytest.importorskip("torch")
from aiogpu._integrations.pytorch.handling import Handling, handling_in  # noqa: E402
from tests.integrations.test_pytorch import on_the_cpu, start  # noqa: E402

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]
launch = aiogpu.launch
CACHE = {}


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.began, self.go = threading.Event(), threading.Event()

    def forward(self):
        self.began.set()
        self.go.wait(PATIENCE)

    async def during(self, change, *call):
        task = start(launch, *call)
        await asyncio.to_thread(self.began.wait, PATIENCE)
        assert not task.done()
        change()
        self.go.set()
        return await task


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def look_up(key):
    return CACHE.get(key)


@dataclasses.dataclass
class Service:
    model: Gate
    settings: SimpleNamespace
    cache: dict
    labels: list
    latencies: list
    requests: int = 0
    calls: int = 0

    @property
    def size(self):
        return len(self.labels)

    def read(self, key):
        return self.requests, self.settings.heat, self.cache[key], self.size, look_up(key)

    def __call__(self, key):
        self.model()
        self.calls += 1
        return self.read(key)

    @torch.inference_mode()
    @decorated
    def predict(self, key):
        self.model()
        self.calls += 1
        return self.read(key)

    def change(self):
        self.model = None
        self.requests += 1
        self.settings.heat = self.cache["k"] = CACHE["k"] = 2
        self.labels.append("b")
        self.latencies.append(1)


@pytest.fixture
def service():
    CACHE.clear()
    return Service(Gate(), SimpleNamespace(heat=1), {"k": 1}, ["a"], [])


CALLS = {
    "method": lambda service: (service.predict, "k"),
    "object": lambda service: (service, "k"),
    "argument": lambda service: (Service.predict, service, "k"),
    "partial": lambda service: (functools.partial(service.predict, key="k"),),
    "lambda": lambda service: (lambda: service.predict("k"),),
}


@on_the_cpu
@pytest.mark.parametrize("call", CALLS)
async def test_it_sees_the_state_as_it_was_at_the_launch(call, service):
    assert await service.model.during(service.change, *CALLS[call](service)) == (0, 1, 1, 1, None)
    assert (service.calls, service.requests) == (1, 1)


@on_the_cpu
async def test_each_request_has_its_own_setting_though_they_take_turns(service):
    async def handle(n):
        service.requests = service.settings.heat = service.cache["k"] = n
        return (await launch(service.predict, "k"))[:3]

    service.model.go.set()
    assert await asyncio.gather(*map(handle, range(4))) == [(n, n, n) for n in range(4)]
    assert service.calls == 4


@on_the_cpu
async def test_so_it_does_in_a_map(service):
    async def first():
        return await anext(aiogpu.map(service.predict, ["k"]))

    gate, task = service.model, asyncio.create_task(first())
    await asyncio.to_thread(gate.began.wait, PATIENCE)
    service.change()
    gate.go.set()
    assert await task == (0, 1, 1, 1, None)


@on_the_cpu
async def test_what_it_keeps_or_returns_is_the_real_thing(service):
    def keep(service, labels):
        gate()
        return service, labels, lambda: cache["k"]

    gate, cache = service.model, {"k": 1}
    gate.go.set()
    kept = await launch(keep, service, service.labels)
    cache["k"] = 2
    assert kept[0] is service and kept[1] is service.labels and kept[2]() == 2


@on_the_cpu
async def test_a_change_still_fails_code_that_had_the_real_object():
    class Passing:
        heat = 1

        def predict(self):
            gate()
            return self.read()

        def read(self):
            return heat_of(self)

    def heat_of(settings):
        return settings.heat

    gate, passing = Gate(), Passing()
    with pytest.raises(aiogpu.KernelError, match="'heat' was changed"):
        await gate.during(lambda: setattr(passing, "heat", 2), passing.predict)


@on_the_cpu
async def test_a_failure_that_a_change_has_caused_names_the_change():
    gate, texts = Gate(), ["a"]
    with pytest.raises(aiogpu.KernelError, match="a list was changed"):
        await gate.during(texts.clear, lambda: gate() or next(iter(texts)).upper())


@on_the_cpu
async def test_a_nested_cache_may_grow_but_not_change_an_answer():
    def predict(key):
        state["model"]()
        return state["cache"][key]

    def change():
        state["cache"][2] = state["metrics"]["requests"] = 2

    state = {"model": Gate(), "cache": {1: 1}, "metrics": {"requests": 0}}
    assert await state["model"].during(change, predict, 1) == 1
    state["model"] = Gate()
    with pytest.raises(aiogpu.KernelError, match="a dict was changed"):
        await state["model"].during(lambda: state["cache"].update({1: 2}), predict, 1)


@on_the_cpu
async def test_no_count_is_lost_that_both_sides_keep():
    class Counting(torch.nn.Module):
        def forward(self):
            model()
            self.events += 1
            metrics["events"] += 1

    async def handle():
        counting.events += 1
        metrics["events"] += 1
        await launch(counting)

    model, counting, metrics = torch.nn.Sequential, Counting(), Counter()
    counting.events = 0
    await asyncio.gather(*(handle() for _ in range(4)))
    assert (counting.events, metrics["events"]) == (8, 8)


@on_the_cpu
@pytest.mark.parametrize("where", ["module", "tensor", "everywhere"])
async def test_it_sees_what_its_hooks_have_stored(where):
    def explain(x):
        model(x).sum().backward()
        return seen.hook

    model, seen = torch.nn.Linear(1, 1), SimpleNamespace(hook=None)
    register = {
        "module": model.register_full_backward_hook,
        "tensor": model.weight.register_hook,
        "everywhere": torch.nn.modules.module.register_module_forward_hook,
    }[where]

    def hook(*_):
        seen.hook = where

    with register(hook):
        assert await launch(explain, torch.ones(1, requires_grad=True)) == where


@on_the_cpu
async def test_it_sees_what_a_thread_that_it_waits_for_has_stored():
    def ask():
        model(asked.set())
        answered.wait(PATIENCE)
        return state.answer

    def answer():
        asked.wait(PATIENCE)
        state.answer = 1
        answered.set()

    asked, answered, model = threading.Event(), threading.Event(), torch.nn.Identity()
    state, thread = SimpleNamespace(answer=None), threading.Thread(target=answer)
    thread.start()
    await asyncio.sleep(SLOW)
    assert await launch(ask) == 1
    thread.join()


@pytest.mark.parametrize(
    ("line", "handling"),
    [
        ("x.y += 1; x.z = x.f(1)", "ATTRIBUTE"),
        ("return x.get(y)", "GET"),
        ("return x[y + 1], y in x, len(x), y.x[1:], len(y.x)", "ITEMS"),
        ("for z in x: pass", "ITEMS"),
        ("x(y); y.x(z=1)[0]", "CALL"),
        ("x[y] = 1; x[y] += 1; del x[y]; x.append(1); x.extendleft(y)", "CHANGE"),
        ("return x", "OTHER"),
        ("y[x], y(x), x is y, x in y, max(x, y), x + y", "OTHER"),
        ("return super().f()", "OTHER"),
    ],
)
def test_the_handling_of_a_name(line, handling):
    exec(f"def f(x, y):\n    {line}", scope := {})
    assert handling_in(scope["f"].__code__)["x"] is Handling[handling]
