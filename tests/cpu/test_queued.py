"""Operations behind unfinished work are queued, keep their order, and give NumPy's results."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest
import scipy

import aiogpu
from aiogpu._cpu import pool
from aiogpu._runtime.observers import observers
from aiogpu.testing import Latch
from tests.cpu.operations import READS, SHAPED_LATER, WAIT, WRITES, WRITES_IN_C_ORDER, operands
from tests.helpers import each, promptly

pytestmark = [
    pytest.mark.backends("cpu"),
    pytest.mark.usefixtures("installed"),
    pytest.mark.one_loop,
]


def evaluate(expression, arrays):
    on_host = isinstance(arrays["x"], np.ndarray)
    modules = {"xp": np, "sp": scipy} if on_host else {"xp": aiogpu.xp, "sp": aiogpu.scipy}
    with np.errstate(all="ignore"):
        return eval(expression, {"np": np, **modules, **arrays})


def on_device(hosts):
    return {name: aiogpu.xp.asarray(host) for name, host in hosts.items()}


def leaves(result):
    if isinstance(result, dict):
        result = list(result.values())
    return [a for b in result for a in leaves(b)] if isinstance(result, tuple | list) else [result]


def check(result, expected, expression):
    for got, wanted in zip(leaves(result), leaves(expected), strict=True):
        if not isinstance(got, aiogpu.xp.ndarray):
            assert not isinstance(wanted, np.ndarray) and got == wanted, expression
            continue
        wanted = np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), expression
        np.testing.assert_allclose(got.get(), wanted, 1e-6, 1e-9, err_msg=expression)


@contextlib.contextmanager
def opened_by_a_wait(latch):
    """Yields a list, which gets an item if the loop's thread blocks."""
    waits = []
    observers.blocking.append(lambda: (waits.append(True), latch.release()))
    try:
        with latch:
            yield waits
    finally:
        observers.blocking.pop()


async def held_back(work):
    """Another task does some work behind a latch. Returns the latch, and that task."""
    latches = []

    async def other():
        latches.append(Latch())
        return work()

    task = asyncio.create_task(other())
    await asyncio.sleep(0)
    return latches[0], task


@pytest.mark.parametrize("layout", "CF")
async def test_results_are_known_before_they_are_computed(layout):
    hosts = operands(layout)
    arrays = on_device(hosts)
    for expression in each(READS):
        with opened_by_a_wait(Latch()) as waits:
            result = evaluate(expression, arrays)
            views = [(leaf.shape, leaf.dtype, leaf.strides) for leaf in leaves(result)]
            views += [leaf.T for leaf in leaves(result) if layout == "F"]
        assert not waits, expression
        check(result, evaluate(expression, hosts), expression)
        for queued, at_once in zip(
            leaves(result), leaves(evaluate(expression, arrays)), strict=True
        ):
            assert queued.flags.c_contiguous == at_once.flags.c_contiguous, expression


@pytest.mark.parametrize("part", [np.s_[0], np.s_[:, :1], np.s_[:, None]])
async def test_a_broadcast_array_gives_the_same_layout_at_once_and_queued(xp, part):
    x = xp.ones((12, 12))[part]
    arrays = {"x": xp.broadcast_to(x, (12,) * max(x.ndim, 2))}
    for expression in each("""
        xp.copy(x); x.astype("f"); xp.array(x); xp.nan_to_num(x); xp.gradient(x, axis=0)
        xp.fft.fftshift(x); xp.roll(x, 1, 0); xp.unwrap(x); xp.linalg.norm(x, axis=0)
    """):
        await aiogpu.synchronize()
        at_once = evaluate(expression, arrays)
        with Latch():
            assert evaluate(expression, arrays).strides == at_once.strides, expression


@pytest.mark.parametrize("has_a_grid", [False, True])
async def test_a_shape_that_depends_on_values_is_waited_for_when_it_is_asked(
    monkeypatch, has_a_grid
):
    monkeypatch.setattr("aiogpu._runtime.watchers.exist", has_a_grid)
    hosts = operands()
    arrays = on_device(hosts)
    for expression in each(SHAPED_LATER):
        with opened_by_a_wait(Latch()) as waits:
            result = evaluate(expression, arrays)
            assert not waits, expression
            check(result, evaluate(expression, hosts), expression)


async def test_a_read_follows_another_tasks_write():
    for expression in each(READS + SHAPED_LATER + WAIT):
        hosts, arrays = operands(seed=1), on_device(operands())
        new = on_device(hosts)
        latch, task = await held_back(lambda: [np.copyto(arrays[n], new[n]) for n in new])  # noqa: B023
        with opened_by_a_wait(latch):
            result = evaluate(expression, arrays)
        check(result, evaluate(expression, hosts), expression)
        await task


async def test_a_write_follows_another_tasks_read():
    hosts = operands()
    for expression in each(READS + SHAPED_LATER):
        arrays = on_device(hosts)
        latch, task = await held_back(lambda: evaluate(expression, arrays))  # noqa: B023
        with latch:
            for array in arrays.values():
                array.fill(0)
        check(await task, evaluate(expression, hosts), expression)


@pytest.mark.parametrize("layout", "CF")
async def test_every_way_to_write_is_known(layout):
    for expression in each(WRITES + (WRITES_IN_C_ORDER if layout == "C" else "")):
        before, after, arrays = operands(layout), operands(layout), on_device(operands(layout))
        expected = evaluate(expression, after)
        assert (after["x"] != before["x"]).any(), expression

        latch, reader = await held_back(arrays["x"].copy)
        with opened_by_a_wait(latch) as waits:
            result = evaluate(expression, arrays)
            assert not waits and not aiogpu.synchronize().done(), expression
        check(await reader, before["x"], expression)
        check((result, arrays["x"]), (expected, after["x"]), expression)
        assert (result is arrays["x"]) == (expected is after["x"]), expression

        arrays = on_device(before)
        latch, writer = await held_back(lambda: evaluate(expression, arrays))  # noqa: B023
        with latch:
            seen = arrays["x"] + 0
        check(seen, after["x"], expression)
        await writer


async def test_readers_overlap():
    arrays = on_device(operands())
    latch, task = await held_back(lambda: [array.sum() for array in arrays.values()])
    with opened_by_a_wait(latch) as waits:
        for expression in each(READS + SHAPED_LATER + WAIT):
            evaluate(expression, arrays)
            await promptly(aiogpu.synchronize())
            assert not waits, expression
    await task


async def test_writers_of_disjoint_views_overlap(xp):
    whole = xp.zeros((21, 28))
    arrays = {**on_device(operands()), "x": whole[:, 1::2]}
    latch, task = await held_back(lambda: whole[:, ::2].fill(7))
    with opened_by_a_wait(latch) as waits:
        for expression in each(WRITES):
            evaluate(expression, arrays)
            await promptly(aiogpu.synchronize())
            assert not waits, expression
    await task
    assert (whole[:, ::2] == 7).all()


async def test_a_launch_of_any_function_never_blocks(xp):
    hosts = operands()
    x, v = xp.asarray(hosts["x"]), xp.asarray(hosts["v"])
    with opened_by_a_wait(Latch()) as waits:
        labels = aiogpu.launch(aiogpu.scipy.ndimage.label, x > 0.5)
        peaks = aiogpu.launch(aiogpu.scipy.signal.find_peaks, x[0], height=v[:14])
        places = aiogpu.launch(x.nonzero)
    assert not waits
    assert (await labels)[1] == scipy.ndimage.label(hosts["x"] > 0.5)[1]
    check(await peaks, scipy.signal.find_peaks(hosts["x"][0], height=hosts["v"][:14]), "peaks")
    check(await places, hosts["x"].nonzero(), "nonzero")


@pytest.mark.parametrize(
    "line",
    """
    x + v; x @ y; x.sum(2); x.reshape(5, -1); xp.add(x, y, out=v); i.__iadd__(0.5); x & y; x[99]
    i.astype("u1") + 300; xp.concatenate([x, v]); xp.linalg.inv(x); x.__setitem__(0, v); x[i, i, i]
    xp.fft.fft(x, axis=3); x.astype("i", casting="safe"); xp.sort(x, kind="?"); xp.dot(x, y)
    xp.broadcast_to(v, (2, 37)).fill(1); xp.einsum("ij,jk", x, y); xp.cumsum(x, 0, out=s)
    """.strip().splitlines(),
)
async def test_wrong_arguments_raise_at_the_call(line):
    hosts = operands()
    arrays = on_device(hosts)
    for expression in each(line):
        with pytest.raises(Exception) as numpys:
            evaluate(expression, hosts)
        with opened_by_a_wait(Latch()) as waits, pytest.raises(numpys.type):
            evaluate(expression, arrays)
        assert not waits, expression


async def test_arguments_are_captured_at_the_call(xp):
    x, host, items = xp.zeros(3), np.arange(3), [1, 2, 3]
    with Latch():
        x.set(host.astype(float))
        results = [
            x + xp.array(items),
            x[host],
            xp.asarray(host),
            xp.roll(x, items),
            xp.stack([x, x])[0],
        ]
        host[:], items[:] = 0, [1]
    assert [r.tolist() for r in results] == [[1, 3, 5], *[[0, 1, 2]] * 4]


async def test_draws_keep_their_order_across_tasks(xp):
    ours, numpys = xp.random.default_rng(5), np.random.default_rng(5)
    latch, task = await held_back(lambda: ours.random((30, 40)))
    with opened_by_a_wait(latch) as waits:
        later = ours.integers(1000, size=50), xp.random.default_rng(ours).random()
        assert later[0].shape == (50,)
    wanted = numpys.random((30, 40)), numpys.integers(1000, size=50), numpys.random()
    check((await task, *later), wanted, "draws")
    assert len(waits) <= 1  # to make the second generator


async def test_the_modules_draws_do_not_share_the_hosts_generator(xp):
    with Latch():
        xp.random.seed(3)
        drawn = xp.random.rand(20)
        np.random.seed(4)
    check(drawn, np.random.RandomState(3).rand(20), "rand")


async def test_large_operations_leave_the_loop_and_reuse_no_memory_that_is_kept(xp):
    host = np.arange(300_000.0)
    x = xp.asarray(host)
    with Latch():
        kept, view = x * 2, (x * 3)[1:]
        results = [kept + 1, view + 1, x * 2 + 1, (x * 2) * (x * 3)]
        downloads = [aiogpu.download(kept), aiogpu.download(x * 4), aiogpu.download(x * 5)]
    first, *others = await asyncio.gather(*downloads)
    first += 1
    for _ in range(4):
        await aiogpu.launch(xp.negative, x)
    check(
        [kept, view, *results],
        [host * 2, host[1:] * 3, host * 2 + 1, host[1:] * 3 + 1, host * 2 + 1, 6 * host**2],
        "",
    )
    np.testing.assert_array_equal(others, [host * 4, host * 5])


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[1:]])
async def test_a_dropped_array_is_not_reused_while_another_job_reads_it(xp, monkeypatch, part):
    reading, overwritten, copy = threading.Event(), threading.Event(), pool.copy

    def slow_copy(*args):
        reading.set()
        overwritten.wait(10)
        return copy(*args)

    arrays = [xp.zeros(100)]
    monkeypatch.setattr(pool, "copy", slow_copy)
    latch, reader = await held_back(lambda: aiogpu.download(part(arrays[0])))
    with Latch():
        total = arrays.pop() + 1
        latch.release()
        assert reading.wait(10)
    await aiogpu.download(total, out=np.empty(100))
    overwritten.set()
    assert not (await (await reader)).any()


async def test_results_of_middling_size_reuse_their_memory(xp):
    host = np.arange(40_000).reshape(200, 200)
    x = xp.asarray(host)
    for expression in each("x.T + x; x > 7; x[:, :1] * x[0]; x / 2; x * np.float32(2)"):
        check(evaluate(expression, {"x": x}), evaluate(expression, {"x": host}), expression)
    result = x + 1
    pool._free.clear()
    del result
    assert pool.idle_bytes() == host.nbytes


async def test_a_download_is_not_taken_for_a_file(xp):
    x = xp.ones(1 << 18)
    host = await aiogpu.download(x)
    with Latch():
        uploaded = aiogpu.upload(host)
        host += 1  # an upload of this size has made its copy, unless it is of a file
    assert ((await uploaded) == 1).all()


async def test_a_row_that_a_callback_keeps_is_a_view_of_its_array(xp):
    x, rows = xp.ones((2, 100)), []
    xp.apply_along_axis(lambda row: rows.append(row) or row.sum(), 1, x)
    with opened_by_a_wait(Latch()) as waits:
        x += 1
        seen = rows[0].copy()
        x = x + 1
    await aiogpu.synchronize()
    assert (seen == 2).all() and (rows[0] == 2).all() and not waits
