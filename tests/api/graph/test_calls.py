"""`@aiogpu.graph`."""

import asyncio
import concurrent.futures
import cProfile
import gc
import importlib
import pstats
import signal
import sys
import threading
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from aiogpu._api.graph import graph as graphs
from aiogpu.testing import Latch
from tests import softgpu
from tests.helpers import cancel, fill_slowly, old_array, promptly, read, small_job, turns

pytestmark = pytest.mark.usefixtures("installed")


@aiogpu.kernel
def advance(x, dt):
    x[lang.index()] += dt


def captured(function, times):
    """Whether every call was a replay, of no more than this many captures."""
    stats = function.stats
    return aiogpu.backend() == "cpu" or (stats.captures <= times and not stats.plain_runs)


async def chain(x):
    for _ in range(5):
        x = await aiogpu.launch(lambda a: a * 2.0 + 1.0, x)
    return x


async def test_new_arguments_are_used_and_results_stay_valid(xp):
    @aiogpu.graph
    async def tree(xs, *, name):
        ys = await asyncio.gather(*map(chain, xs))
        return {name: (ys, sum(ys).sum(), xs[0]), "nothing": None}

    inputs = [[xp.full(100, float(n + k)) for k in range(3)] for n in range(4)]
    results = [await tree(xs, name="out") for xs in inputs]
    for n, result in enumerate(results):
        ys, total, first = result["out"]
        assert [await read(y) for y in ys] == [32 * (n + k) + 31 for k in range(3)]
        assert await read(total) == 100 * (96 * n + 189)
        assert first is inputs[n][0] and result["nothing"] is None
    assert captured(tree, 2)
    assert await read((await tree([xp.zeros(7)], name="other"))["other"][0][0]) == 31


async def test_changes_in_place_reach_the_callers_arrays(xp):
    @aiogpu.graph
    async def bump(a, b):
        a += 1
        b *= 2
        return a.T[::2]

    whole = xp.zeros((4, 6), np.int8)
    expected = np.zeros((4, 6), np.int8)
    for views in (
        lambda w: (w, w),
        lambda w: (w[:, ::2], w[:, 1::2]),
        lambda w: (w[1:].T, w[0, 1:4]),
        lambda w: (w[:3], w[2:]),
    ) * 2:
        result = await bump(*views(whole))
        np.testing.assert_array_equal(
            await aiogpu.download(result), await bump.__wrapped__(*views(expected))
        )
        np.testing.assert_array_equal(await aiogpu.download(whole), expected)


async def test_numbers_that_feed_kernels_change_without_a_new_capture(xp):
    @aiogpu.graph
    async def step(x, z, dt, n):
        advance(x, dt)
        advance(x, -n * dt / 2 + 1)
        advance(z, 1j * dt)
        return dt * 2

    x, z = xp.zeros(4, "f"), xp.zeros(4, complex)
    assert [await step(x, z, dt, n) for dt, n in ((0.5, 4), (2.0, 1), (8.0, 0))] == [1, 4, 16]
    assert (await read(x), await read(z)) == (0.5 + 2 + 9, 10.5j)
    assert captured(step, 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x, a: x * a,
        lambda xp, x, a: xp.multiply(x, a),
        lambda xp, x, a: x.copy().__imul__(a),
        lambda xp, x, a: x * (2.0 if a > 2 else a),
        lambda xp, x, a: xp.full(4, a) * x,
        lambda xp, x, a: x * float(np.sqrt(a * a)),
        lambda xp, x, a: sum(x for _ in range(int(a))),
    ],
)
async def test_other_uses_of_a_number_are_never_frozen(xp, use):
    @aiogpu.graph
    async def scale(x, a):
        return use(xp, x, a)

    for a in (1.0, 2.0, 3.0, 1.0):
        assert await read(await scale(xp.ones(4), a)) == use(np, np.ones(4), a)[0]


async def test_the_cache_is_bounded(xp, monkeypatch):
    monkeypatch.setattr(graphs, "CACHE", 3)

    @aiogpu.graph
    async def scale(x, a):
        return x * a

    x, used = xp.ones(1 << 18), []
    for a in range(12):
        assert await read(await scale(x, float(a))) == a
        used.append(aiogpu.memory().in_use)
    assert used[-1] <= used[4]


async def test_concurrent_calls(xp):
    tree = aiogpu.graph(chain)

    async def call(n):
        x = await old_array(1000)
        fill_slowly(x, float(n))
        return await read(await tree(x))

    assert await asyncio.gather(*map(call, range(12))) == [32 * n + 31 for n in range(12)]
    assert captured(tree, 2)


async def test_hand_offs_between_its_tasks_become_edges(xp):
    @aiogpu.graph
    async def pipeline(x):
        queue, cache = asyncio.Queue(), {}

        async def produce():
            y = x.copy()
            for _ in range(50):
                y += 1.0
            cache["y"] = y * 2.0
            await queue.put(y)

        async def consume():
            return await queue.get() + 1.0

        async def peek():
            while not cache:
                await turns(1)
            return await chain_graph(cache["y"])

        async with asyncio.TaskGroup() as group:
            with aiogpu.priority("high"):
                tasks = [group.create_task(coro) for coro in (consume(), peek(), produce())]
        return tasks[0].result(), tasks[1].result()

    chain_graph = aiogpu.graph(chain)
    for n in range(3):
        assert [await read(y) for y in await pipeline(xp.full(64, float(n)))] == [
            n + 51,
            64 * (n + 50) + 31,
        ]


@pytest.mark.backends("cpu", "cuda")
async def test_what_it_uses_outlives_other_graphs_and_trimming(xp):
    def make(value):
        held = [xp.full(1009, value, complex)]

        @aiogpu.graph
        async def transform(x):
            return xp.fft.ifft(xp.fft.fft(x + held[0]) * 2.0).real.round()

        return transform, held

    (first, _), (second, _), x = make(1), make(2), xp.zeros(1009, complex)
    assert [await read(await graph(x)) for graph in (first, second)] == [2, 4]
    del first, _
    if aiogpu.backend() == "cuda":
        xp.fft.config.get_plan_cache().clear()
        gc.collect()
        xp.get_default_memory_pool().free_all_blocks()
    others = [xp.full(1009, 7, complex) for _ in range(20)]
    assert await read(await second(x)) == 4
    assert [await read(array) for array in others] == [7] * 20


async def test_a_rebound_variable_is_seen_and_a_new_array_is_waited_for(xp):
    @aiogpu.graph
    async def shifted(x):
        return x + weights

    x = await old_array()
    for value in (1.0, 2.0):
        weights = xp.empty(4)
        fill_slowly(weights, value)
        assert await read(await shifted(x)) == value


async def test_a_replay_in_a_loop_waits_for_another_tasks_write(xp):
    @aiogpu.graph
    async def double(x):
        return 2 * x

    async def write():
        fill_slowly(x, 3)
        queued.set_result(None)

    x, queued = await old_array(), concurrent.futures.Future()
    for _ in range(3):
        await double(x)
    (thread := threading.Thread(target=aiogpu.run, args=[write()])).start()
    queued.result()
    assert await read(await double(x)) == 6 and captured(double, 1)
    thread.join()


async def test_attributes_of_self_are_seen_and_assigned(xp):
    class Solver:
        @aiogpu.graph
        async def scaled(self):
            return self.u * self.dt

        @aiogpu.graph
        async def step(self):
            self.u = self.u + 1.0

    solver = Solver()
    solver.u = await old_array()
    for steps, solver.dt in enumerate((2.0, 2.0, 3.0), 1):
        await solver.step()
        assert await read(await solver.scaled()) == steps * solver.dt
    solver.dt = 5.0
    assert await read(await solver.scaled()) == 15


async def test_an_argument_that_it_also_reaches_by_name(xp):
    @aiogpu.graph
    async def bump(x):
        x += 1.0
        return weights * 1.0

    weights, other = await old_array(), await old_array()
    assert [await read(await bump(x)) for x in (other, weights, weights, other)] == [0, 1, 2, 2]


@pytest.mark.filterwarnings("ignore:The graph slow runs")
async def test_other_tasks_run_on_during_a_capture(xp):
    done = []

    @aiogpu.graph
    async def slow(x):
        while not done:
            await turns(1)
        return x + 1.0

    async def other():
        await turns()
        await small_job()
        await asyncio.to_thread(lambda: xp.ones(3).get())
        # Planning this size waits for the whole device.
        assert await read(xp.fft.fft(xp.ones(1013, complex))[:1]) == pytest.approx(1013)
        done.append(True)

    result, _ = await promptly(asyncio.gather(slow(await old_array()), other()))
    assert await read(result) == 1


@pytest.mark.backends("cuda")
async def test_a_function_that_always_interrupts_its_capture_runs_once_without_one(xp):
    @aiogpu.graph
    async def impatient(x):
        x += 1.0
        xp.cuda.Device().synchronize()
        x += 1.0

    with pytest.warns(RuntimeWarning, match="plain code"):
        await impatient(x := await old_array())
    assert await read(x) == 2


async def test_kernels_print_and_fail_at_each_replay(xp, capsys):
    @aiogpu.kernel
    def peek(x, at):
        print(x[at])

    @aiogpu.graph
    async def show(x, at):
        peek(x, at, ndrange=1)

    x = xp.arange(3)
    await show(x, 1)
    with pytest.raises(aiogpu.KernelError, match="index 5 is out of bounds"):
        await show(x, 5)
    await show(x, 2)
    assert capsys.readouterr().out == "1\n0\n2\n"


async def downloads(x):
    await aiogpu.download(x)  # here


async def uploads(x):
    await aiogpu.upload([1.0])  # here


async def threads(x):
    await aiogpu.to_thread(int)  # here


async def latches(x):
    Latch()  # here


@pytest.mark.parametrize("child", [downloads, uploads, threads, latches])
async def test_what_cannot_be_captured_is_named(xp, child):
    async def later(x):
        await asyncio.sleep(0)  # early Python 3.12 mishandles a group's task that fails eagerly
        await child(x)

    @aiogpu.graph
    async def tree(x):
        async with asyncio.TaskGroup() as group:
            group.create_task(chain(x))
            group.create_task(later(x))

    x, before = xp.ones((4, 4)), asyncio.all_tasks()
    with pytest.raises(aiogpu.AiogpuError, match="The graph tree cannot capture") as caught:
        await tree(x)
    assert str(caught.value).endswith("# here")
    assert asyncio.all_tasks() == before
    assert await read(await aiogpu.graph(chain)(x * 4)) == 159


async def test_a_refusal_cannot_be_caught_inside_the_function(xp):
    @aiogpu.graph
    async def forgiving(x):
        await asyncio.gather(downloads(x), return_exceptions=True)

    with pytest.raises(aiogpu.AiogpuError, match="The graph forgiving cannot capture") as caught:
        await forgiving(xp.ones(2))
    assert str(caught.value).endswith("# here")


def test_it_decorates_only_async_functions():
    with pytest.raises(TypeError, match="async def"):
        aiogpu.graph(len)


@pytest.mark.parametrize("own_kernel", [False, True])
async def test_dropped_objects_are_freed(xp, own_kernel):
    class Solver:
        def __init__(self):
            self.u, self.dt = xp.zeros(4), 1.0

            def add(u, dt):
                u[lang.index()] += dt * self.dt

            self.advance = aiogpu.kernel(add) if own_kernel else advance

        @aiogpu.graph
        async def step(self):
            self.advance(self.u, 1.0)
            self.u = self.u + self.dt

    alive = weakref.WeakSet()
    for _ in range(3 if own_kernel else 300):
        alive.add(solver := Solver())
        await solver.step()
    assert await read(solver.u) == 2
    del solver
    gc.collect()
    assert not alive and captured(Solver.step, 3)


@pytest.mark.backends("cuda")
async def test_only_arrays_that_change_places_are_copied(xp, monkeypatch):
    @aiogpu.graph
    async def add(y, x):
        y += x

    async def copied(y, x):
        moves.clear()
        await add(y, x)
        return [nbytes for words in moves for nbytes in words[2::3]]

    from aiogpu._cuda.graphs import copies

    moves, move = [], copies.move
    monkeypatch.setattr(copies, "move", lambda *args: (moves.append(args[-1]), move(*args)))
    x, y = xp.ones(1), xp.zeros(4)
    assert [await copied(y, x) for _ in range(2)] == [[], []]
    assert await copied(y, xp.ones(1)) == [8]
    assert await copied(xp.zeros(4), xp.ones(1)) == [32, 8, 32]
    x, y = xp.ones(1), xp.zeros(4)
    assert [await copied(y, x) for _ in range(3)][1:] == [[], []]
    assert await read(y) == 3


@pytest.mark.backends("cuda")
async def test_capturing_takes_calls_in_proportion_to_the_tasks(xp):
    async def child(x):
        return x * 2.0

    async def calls_to_capture(tasks):
        @aiogpu.graph
        async def tree(xs):
            return await asyncio.gather(*map(child, xs))

        xs, profile = [xp.ones(4) for _ in range(tasks)], cProfile.Profile()
        with profile:
            await tree(xs)
        return pstats.Stats(profile).total_calls

    await calls_to_capture(2)
    assert await calls_to_capture(400) < 4.2 * await calls_to_capture(100)


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_older_captures_give_way_when_memory_is_full(xp):
    @aiogpu.graph
    async def total(n):
        return xp.empty((8 << 20) + n, np.int8)[:4].fill(n)

    with softgpu.free_memory(30 << 20):
        for n in range(6):
            await total(n)
    assert not total.stats.plain_runs


async def test_the_memory_of_a_loop_does_not_grow_with_its_length(xp):
    @aiogpu.graph
    async def relax(x):
        for _ in range(30):
            x = x * 2.0 + 1.0
        return x

    x = xp.zeros(1024)
    before = aiogpu.memory().in_use
    await relax(x)
    assert aiogpu.memory().in_use - before <= 4 * x.nbytes


async def test_a_cancelled_call_leaves_the_function_usable(xp):
    @aiogpu.graph
    async def bump(x):
        x += 1.0

    await bump(x := await old_array())
    with Latch():
        task = asyncio.create_task(bump(x))
        await turns()
        await promptly(cancel(task))
    await bump(x)
    assert task.cancelled() and await read(x) == 3


async def test_a_debuggers_trace_function_sees_the_capture_and_stays(xp):
    @aiogpu.graph
    async def scale(x, factors):
        y = x * factors[0]
        return y + factors[1]

    def trace(frame, event, arg):
        if event == "line" and frame.f_code is scale.__wrapped__.__code__:
            lines.add(frame.f_lineno)
        return trace

    lines, before = set(), sys.gettrace()
    sys.settrace(trace)
    try:
        results = [await scale(xp.ones(2), [n, 1.0]) for n in (2.0, 3.0, 4.0)]
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
    assert [await read(y) for y in results] == [3, 4, 5] and len(lines) == 2 and captured(scale, 2)


async def test_a_task_factory_and_a_signals_handler_are_not_the_functions(xp):
    def factory(loop, coro, **options):
        signal.raise_signal(signal.SIGINT)
        return asyncio.Task(coro, loop=loop, **options)

    @aiogpu.graph
    async def tree(x):
        return await asyncio.gather(chain(x), chain(x))

    signals, loop = [], asyncio.get_running_loop()
    before = signal.signal(signal.SIGINT, lambda *_: signals.append(1))
    loop.set_task_factory(factory)
    try:
        results = await tree(xp.zeros(2))
    finally:
        loop.set_task_factory(None)
        signal.signal(signal.SIGINT, before)
    assert [await read(y) for y in results] == [31, 31] and signals and captured(tree, 1)


async def test_a_module_that_has_the_name_of_one_of_pythons(xp, tmp_path, monkeypatch):
    (tmp_path / "wave.py").write_text("SPEED = 1.0\nasync def step(u):\n    return u * SPEED\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "wave", None)  # so that ours is taken out again
    del sys.modules["wave"]
    wave = importlib.import_module("wave")
    step = aiogpu.graph(wave.step)
    assert [await read(await step(xp.ones(2))) for wave.SPEED in (1.0, 2.0, 3.0)] == [1, 2, 3]
    assert captured(step, 2)
