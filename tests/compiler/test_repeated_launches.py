"""Launches that are like an earlier one, which take a shortcut on a GPU."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import aiogpu
from aiogpu import KernelError, download, lang, upload
from aiogpu._runtime.current import current
from aiogpu._runtime.footprints import uses_of
from aiogpu.testing import Latch, delay
from tests import softgpu
from tests.helpers import SLOW, old_array, promptly, read

pytestmark = pytest.mark.usefixtures("installed")

OFFSET = 0


@aiogpu.kernel
def add(target, source, amount):
    i = lang.index()
    target[i] = source[i] + amount + OFFSET


@aiogpu.kernel
def gather(out, x, indices):
    i = lang.index()
    out[i] = x[indices[i]]


@pytest.fixture(autouse=True)
def fresh_kernels(monkeypatch):
    """A kernel's way of launching depends on its earlier launches."""
    for name in ("add", "gather"):
        monkeypatch.setitem(globals(), name, aiogpu.kernel(globals()[name].__wrapped__))


async def repeat(kernel, *args, **options):
    for _ in range(5):
        await kernel(*args, **options)


async def test_each_difference_from_the_last_launch_counts(xp, monkeypatch):
    host = np.arange(8.0)
    x = await upload(host)
    for view, amount, options in [
        (lambda a: a[4:], 2, {}),
        (lambda a: a[::2], 1, {}),
        (lambda a: a[:5], 1, {}),
        (lambda a: a[:4].view(np.int64), 1, {}),
        (lambda a: a[:4], 0.5, {}),
        (lambda a: a[:4], 2**63, {}),
        (lambda a: a[:4], np.True_, {}),
        (lambda a: a[:4], 1, {"ndrange": 3}),
    ]:
        out, expected = xp.zeros(4), np.zeros(4)
        await repeat(add, xp.zeros(4), x[:4], 1)
        for _ in range(5):
            add(out, view(x), amount, **options)
        count = options.get("ndrange", 4)
        expected[:count] = view(host)[:count] + amount
        assert (await download(out)).tolist() == expected.tolist()
    monkeypatch.setitem(globals(), "OFFSET", 10)
    add(out, x[:4], 1, ndrange=3)
    assert (await download(out)).tolist() == [11, 12, 13, 0]


@aiogpu.kernel
def smooth(out, x, shift):
    i, j = lang.index()
    out[i, j] = x[i, j - 1] + x[i // 2, j + 1] + shift


@pytest.mark.backends("cuda")
async def test_new_shapes_need_no_plan_and_are_ordered_as_planned_ones(xp, monkeypatch):
    rng, host = np.random.default_rng(0), np.arange(1200.0).reshape(20, 60)
    x, used = await upload(host), []
    await smooth(xp.zeros((4, 4)), x, 0, ndrange=(4, range(1, 4)))
    await smooth(xp.zeros((4, 4)), x, 0, ndrange=(range(0, 4, 2), range(1, 4)))
    state = type(current.state)
    begin = state.begin
    monkeypatch.setattr(state, "begin", lambda s, uses: used.append(list(uses)) or begin(s, uses))
    planned = 0
    for n in range(60):
        rows, columns = rng.integers(6, 20), rng.integers(6, 60)
        ranges = range(n % 3, rows, 1 + (n > 30)), range(rng.integers(1, 4), columns - 1)
        out, part = xp.zeros((rows, columns)), x[:rows, 60 - columns :]
        plans = len(smooth._plans)
        smooth(out, part, shift=n, ndrange=ranges)
        planned += len(smooth._plans) - plans
        got = used[-1]
        entry, _, addresses, blocks = smooth._plan(current.state, (out, part, n), {}, ranges, None)
        assert got == uses_of(entry.footprints, addresses, blocks)
        i, j = np.ix_(*ranges)
        expected, near = np.zeros(out.shape), host[:rows, 60 - columns :]
        expected[i, j] = near[i, j - 1] + near[i // 2, j + 1] + n
        assert (await download(out) == expected).all()
    assert planned < 10
    with pytest.raises(KernelError, match="index 7 is out of bounds"):
        await smooth(xp.zeros((9, 7)), x[:9, :7], 0, ndrange=(range(0, 9, 2), range(1, 7)))


async def test_a_failure_names_the_size_of_its_own_launch(xp):
    for n in range(1, 12):
        with pytest.raises(KernelError, match=f"index {n} is out of .* size {n}\n"):
            await gather(xp.zeros(n), xp.zeros(n), xp.full(n, n))


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
async def test_brief_kernels_share_an_event(xp):
    x, y, indices = await old_array(), await old_array(), xp.zeros(4, int)
    await repeat(add, y, y, 0)
    await repeat(gather, y, x, indices)
    before = softgpu.calls("cudaEventRecord")
    for _ in range(20):
        add(x, y, 1)
        add(y, x, 1)
    kept = [gather(y, x, indices) for _ in range(20)]
    await aiogpu.synchronize()
    assert len(set(kept)) == 20 and all(launch.done() for launch in kept)
    assert softgpu.calls("cudaEventRecord") - before <= 3
    assert await read(y) == 39


async def test_a_launch_that_is_kept_waits_for_nothing_later(xp):
    x, y, busy = await old_array(), await old_array(), await old_array()
    await repeat(add, x, x, 0)

    async def hold(latches):
        latches.append(Latch())
        add(busy, busy, 1)

    for later in (lambda: add(y, busy, 1), lambda: y + busy):
        holder = asyncio.create_task(hold(latches := []))
        await asyncio.sleep(0)
        with latches[0]:
            first = add(x, x, 1)
            add(x, x, 0)
            later()
            await promptly(first)
        await holder
    assert await read(x) == 2


async def test_other_tasks_and_threads_follow_an_open_launch():
    x, y = await old_array(), await old_array()
    await repeat(add, x, x, 0)

    async def copy():
        await asyncio.sleep(0)  # an eager task would come first
        add(y, x, 0)

    other = asyncio.create_task(copy())
    delay(SLOW)
    add(x, x, 1)
    add(x, x, 1)
    await other
    assert await read(y) == 2
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        delay(SLOW)
        add(x, x, 1)
        pool.submit(lambda: add(y, x, 0).wait()).result()
    assert await read(y) == 3


async def test_a_failure_reaches_its_own_launch_and_spoils_only_its_own_output(xp):
    x, good, bad = xp.ones(4), xp.zeros(4, int), xp.full(4, 9)
    fine, spoilt = await old_array(), await old_array()
    await repeat(gather, fine, x, good)
    launches = [gather(fine, x, indices) for indices in [good, bad, good] * 50]
    errors = await asyncio.gather(*launches, return_exceptions=True)
    assert [type(error) for error in errors] == [type(None), KernelError, type(None)] * 50

    gather(fine, x, good)
    gather(spoilt, x, good)
    gather(spoilt, x, bad)
    assert await read(fine) == 1
    with pytest.raises(KernelError, match="index 9"):
        await download(spoilt)
    await repeat(gather, fine, x, good)


async def test_a_failure_that_another_thread_asks_about_early_is_not_lost(xp):
    out, x, good, bad = await old_array(), xp.ones(4), xp.zeros(4, int), xp.full(4, 9)
    await repeat(gather, out, x, good)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        gather(out, x, good)
        pool.submit(lambda: add(x, out, 0).wait()).result()
        gather(out, x, bad)
    with pytest.raises(KernelError, match="index 9"):
        await aiogpu.synchronize()


async def test_a_task_and_its_thread_launch_on_one_stream_at_once(xp):
    def count(x, amount):
        for _ in range(300):
            add(x, x, amount)

    x, y = await old_array(), await old_array()
    await repeat(add, x, x, 0)
    thread = asyncio.ensure_future(aiogpu.to_thread(count, x, 1))
    await asyncio.sleep(0)
    count(y, 2)
    await thread
    assert [await read(x), await read(y)] == [300, 600]
