"""A call that changes a module in any way keeps its place among that module's calls."""

import asyncio
import copy
import dataclasses
import queue
import threading
import time
from types import SimpleNamespace

import pytest

import aiogpu
from tests.helpers import PATIENCE, SLOW

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.integrations.test_pytorch import Calling, on_the_cpu, start, ways  # noqa: E402

nn = torch.nn
pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.one_loop,
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
]


class Pause(nn.Module):
    def forward(self, x):
        time.sleep(SLOW / 4)
        return x


class Recurrent(nn.Module):
    """It has no parameters, so nothing but the module itself can order its calls."""

    def __init__(self):
        super().__init__()
        self.pause, self.h = Pause(), torch.zeros(1)

    def forward(self, x):
        self.h = self.pause(self.h) * 2 + x
        return self.h


class WithABuffer(Recurrent):
    def __init__(self):
        super().__init__()
        del self.h
        self.register_buffer("h", torch.zeros(1))


class Lazy(Recurrent):
    def forward(self, x):
        return self.remember(x)

    def remember(me, x):
        me.last = me.pause(getattr(me, "last", 0)) * 2 + x
        return me.last


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.pause, self.cache = Pause(), []

    def forward(self, x):
        self.cache.append(x)
        return sum(self.pause(self.cache))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = torch.zeros(1)

    def forward(self, x):
        h = self.h
        for _ in range(2000):
            h = h + 0
        self.h = h * 2 + x
        return self.h


@ways
@pytest.mark.parametrize("kind", [Recurrent, WithABuffer, Lazy, Caching, Scripted])
async def test_a_module_with_a_state(way, kind):
    plain, xs = kind().eval(), torch.arange(1.0, 5).split(1)
    model = torch.jit.script(kind().eval()) if kind is Scripted else copy.deepcopy(plain)
    for _ in range(2):
        got = await asyncio.gather(*(start(way, model, x.clone()) for x in xs))
        assert got == [plain(x) for x in xs]


def in_training(model, x):
    model.train()
    y = model(x)
    model.eval()
    return y


def with_other_weights(model, x):
    return torch.func.functional_call(model, {"2.weight": torch.zeros(64, 64)}, x)


def with_a_hook(model, x):
    with model[2].register_forward_hook(lambda *_: x * 0):
        return model(x)


def with_another_layer(model, x):
    layer, model.head = model.head, nn.Tanh()
    y = model(x)
    model.head = layer
    return y


@ways
@pytest.mark.parametrize(
    "change", [in_training, with_other_weights, with_a_hook, with_another_layer]
)
async def test_a_change_that_is_undone_before_the_call_ends(way, change):
    model = nn.Sequential(Pause(), nn.Dropout(), nn.Linear(64, 64), nn.Identity(), Pause())
    model.head, model.tail = nn.Identity(), Pause()
    x = torch.ones(64)
    plain = model.eval().requires_grad_(False)(x)

    async def read():
        await asyncio.sleep(SLOW / 8)
        return await way(model, x)

    for _ in range(3):
        changed, got = await asyncio.gather(start(way, change, model, x), read())
        assert torch.equal(got, plain) and not torch.equal(changed, plain)


@ways
async def test_a_hook_that_keeps_a_layers_output(way):
    def extract(x):
        model(x)
        return kept["first"]

    model, kept, xs = nn.Sequential(Pause(), Pause()).eval(), {}, list(torch.arange(3.0))
    model[0].register_forward_hook(lambda module, args, y: kept.update(first=y))
    for _ in range(2):
        assert await asyncio.gather(*(start(way, extract, x) for x in xs)) == xs


@ways
async def test_a_stock_module_whose_settings_say_that_it_changes(way):
    model = nn.Sequential(Pause(), nn.Embedding(8, 4, max_norm=0.5)).eval()
    rows = await asyncio.gather(*(start(way, model, torch.arange(8)) for _ in range(2)))
    assert all(each.norm(dim=1).max() <= 0.501 for each in rows)


@on_the_cpu
@ways
async def test_a_replacement_that_nothing_foretold_is_an_error_and_then_ordered(way):
    def grow(module, args):
        replace = getattr(module, "_".join(("register", "parameter")))  # hidden, as a library's is
        replace("weight", nn.Parameter(module.weight + 1))

    model, x = nn.Sequential(Pause(), nn.Linear(1, 1, bias=False), Pause()).eval(), torch.ones(1)
    model[1].register_forward_pre_hook(grow)
    results = await asyncio.gather(*(start(way, model, x) for _ in "ab"), return_exceptions=True)
    assert any(isinstance(result, aiogpu.KernelError) for result in results)
    first, second = await asyncio.gather(*(start(way, model, x) for _ in "ab"))
    assert second.item() == pytest.approx(first.item() + 1)


@ways
@pytest.mark.parametrize("change", ["convert", "reload", "unhook", "hidden"])
async def test_a_change_follows_the_calls_before_it_each_time(way, change):
    model = nn.Sequential(Pause(), nn.Linear(2, 2)).eval().requires_grad_(False)
    for n in range(3):
        x = torch.ones(2, dtype=model[1].weight.dtype)
        handle = model[1].register_forward_hook(lambda module, args, y: y + 1)
        call = {
            "convert": (model.to, (torch.double, torch.float)[n % 2]),
            "reload": (nn.utils.vector_to_parameters, torch.rand(6), list(model.parameters())),
            "unhook": (handle.remove,),
            "hidden": (lambda dtype: model.to(dtype), (torch.double, torch.float)[n % 2]),
        }[change]
        expected = model(x)
        got, _ = await asyncio.gather(start(way, model, x), start(way, *call))
        assert torch.equal(got, expected)


async def overlap(*calls):
    """Each waits for all the others, which times out if they take turns."""
    together = threading.Barrier(len(calls), timeout=PATIENCE)
    await asyncio.gather(*(aiogpu.to_thread(*call, together.wait) for call in calls))


class WithLocals(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(2, 2)

    def forward(self, wait):
        features, out = [], SimpleNamespace()
        features.append(self.features(torch.rand(2, generator=torch.Generator().manual_seed(1))))
        out.y = wait()
        return features, out


async def test_local_objects_and_generators_are_no_change():
    model = WithLocals().eval()
    await overlap((model,), (model,))


async def test_models_that_share_a_loss_train_at_once():
    def train(model, wait):
        wait()
        loss(model(torch.ones(2)), torch.ones(2)).backward()

    loss = nn.MSELoss()
    await overlap((train, nn.Linear(2, 2)), (train, nn.Linear(2, 2)))


async def test_calls_overlap_again_after_plain_code_has_changed_their_model():
    class Waiting(Calling):
        def forward(self, wait):
            return wait(), wait()

    model, meeting = Waiting(None).eval(), threading.Barrier(2, timeout=PATIENCE)
    task = start(aiogpu.to_thread, model, meeting.wait)
    await asyncio.to_thread(meeting.wait)
    model.load_state_dict({"weight": torch.ones(4)})
    await asyncio.to_thread(meeting.wait)
    await task
    await overlap((model,))
    await overlap((model,), (model,))


@ways
async def test_a_module_without_a_hash(way):
    @dataclasses.dataclass
    class Scale(nn.Module):
        factor: int

        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return x * self.factor

    assert await way(Scale(2), torch.ones(1)) == 2


@ways
async def test_calls_that_set_the_seed_take_turns(way):
    def sample(seed):
        torch.manual_seed(seed)
        return model(torch.rand(1)) + torch.rand(1)

    model = Pause().eval()
    for _ in range(2):
        got = await asyncio.gather(*(start(way, sample, seed) for seed in range(3)))
        assert got == [sample(seed) for seed in range(3)]


async def test_threads_that_share_a_model_may_wait_for_each_other():
    model, items = Calling(abs).eval(), queue.Queue()
    results = await asyncio.gather(
        aiogpu.to_thread(lambda: model(items.get(timeout=PATIENCE))),
        aiogpu.to_thread(lambda: items.put(model(3))),
    )
    assert results == [3, None]


@ways
async def test_a_frozen_script(way):
    model, x = torch.jit.freeze(torch.jit.script(nn.Linear(4, 2).eval())), torch.ones(4)
    assert torch.equal(await way(model, x), model(x))


async def test_a_launch_is_seen_by_what_watches_its_thread():
    model, x, saved = nn.Linear(4, 4), torch.ones(2, 4), []
    with FlopCounterMode(display=False) as counter:
        await aiogpu.launch(model, x)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        await aiogpu.launch(model, x)
    assert counter.get_total_flops() == 64 and saved


@on_the_cpu
@ways
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
async def test_a_module_reads_and_writes_a_reversed_view(way, mode, xp):
    x = xp.arange(6.0).reshape(2, 3)
    with mode():
        y = await way(Calling(lambda t: t.add_(torch.arange(3.0) * 10).clone()), x[:, ::-1])
    assert y.tolist() == [[2, 11, 20], [5, 14, 23]]
    assert x.tolist() == [[20, 11, 2], [23, 14, 5]]


@on_the_cpu
@ways
async def test_a_gradient_is_of_the_array_as_it_was_at_the_call(way, xp):
    model, x = nn.Linear(2, 1, bias=False), xp.ones(2, "f")
    y = await way(model, x)
    x += 4
    y.backward()
    assert model.weight.grad.tolist() == [[1, 1]]


@on_the_cpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
async def test_a_module_changes_its_arguments_as_it_would_tensors(mode, xp):
    def forward(x, out, whole, part, cache):
        out.data.copy_(x.t_()[0])
        whole[0] = 5
        cache.append(part.sum().item())

    x, out, whole, first = xp.arange(4.0).reshape(2, 2), xp.zeros(2), xp.zeros(3), xp.ones(1)
    for part in (whole[:2], xp.full(1, 5.0)):
        with mode():
            await aiogpu.launch(Calling(forward), x, out, whole, part, cache := [first])
        assert (x.tolist(), out.tolist(), whole[0]) == ([[0, 1], [2, 3]], [0, 2], 5)
        assert cache[0] is first and cache[1:] == [5]
