"""`launch`, `Launch` and `synchronize`."""

import asyncio
import contextvars
import gc
import weakref

import numpy as np
import pytest

import aiogpu
from aiogpu import launch, synchronize
from aiogpu.testing import Latch, delay, fail
from tests.helpers import SLOW, cancel, fill_slowly, old_array, promptly, read, turns

pytestmark = pytest.mark.usefixtures("installed")


async def test_await_gives_the_return_value(xp):
    x = await launch(xp.full, 4, fill_value=3.0)
    assert isinstance(x, xp.ndarray)
    assert await read(await launch(lambda a, *, fn: a * fn, x, fn=2.0)) == 6


async def test_is_pending_until_the_device_is_done():
    with Latch():
        queued = launch(lambda: 5)
        await turns()
        assert not queued.done()
        assert "pending" in repr(queued)
        for ask in (queued.result, queued.exception):
            with pytest.raises(asyncio.InvalidStateError):
                ask()
    assert [await queued, await queued, queued.result(), queued.exception()] == [5, 5, 5, None]
    assert repr(queued) == "<Launch <lambda> done>"


async def test_does_not_wait_for_later_work():
    first = launch(int)
    with Latch() as latch:
        await promptly(first)
        assert not latch.done()


async def test_works_with_asyncios_combinators():
    def three():
        delay(SLOW / 10)
        return [launch(int, n) for n in range(3)]

    assert await asyncio.gather(*three()) == [0, 1, 2]
    assert sorted([await next_ for next_ in asyncio.as_completed(three())]) == [0, 1, 2]
    done, pending = await asyncio.wait(three())
    assert (sorted(queued.result() for queued in done), pending) == ([0, 1, 2], set())
    assert await asyncio.wait_for(three()[2], 5) == 2
    assert await asyncio.shield(three()[1]) == 1


async def test_wait_times_out_or_returns_the_first():
    first = launch(int)
    with Latch() as latch:
        both = [first, latch]
        assert await asyncio.wait(both, return_when="FIRST_COMPLETED") == ({first}, {latch})
        assert await asyncio.wait([latch], timeout=0.001) == (set(), {latch})


async def test_done_callbacks_run_in_order_in_their_context():
    name = contextvars.ContextVar("name")
    name.set("caller")
    calls = []
    with Latch() as latch:
        latch.add_done_callback(lambda done: calls.append((done, name.get())))
        latch.add_done_callback(calls.append)
        latch.add_done_callback(lambda done: calls.append("last"))
        assert latch.remove_done_callback(calls.append) == 1
        name.set("later")
        await turns()
        assert calls == []
    await latch
    await asyncio.sleep(SLOW)
    assert calls == [(latch, "caller"), "last"]


async def test_one_awaiters_timeout_leaves_the_others():
    with Latch() as latch:
        patient = asyncio.ensure_future(latch)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(latch, 0.001)
        assert not patient.done()
    assert await patient is None


async def test_cancelling_is_prompt_and_later_work_queues_behind():
    x = await old_array()
    latches = []

    async def worker():
        latches.append(Latch())
        launch(x.fill, 1.0)
        try:
            await synchronize()
        except asyncio.CancelledError as error:
            assert error.args == ("why",)
            assert not latches[0].done()
            copy = aiogpu.download(x)
            latches[0].release()
            return await copy

    task = asyncio.create_task(worker())
    await turns()
    task.cancel("why")
    assert (await promptly(task) == 1).all()


async def test_timeouts_behind_a_long_kernel_do_not_pile_up():
    poller = asyncio.get_running_loop()._aiogpu.poller
    with Latch() as latch:
        first = asyncio.ensure_future(latch)
        for _ in range(1500):
            task = asyncio.ensure_future(latch)
            await turns(1)
            await cancel(task)
        assert poller.size() < 600
    await first


async def test_after_waits_on_the_device_for_another_task(xp):
    x = await old_array()
    shared = {}

    async def write():
        shared["latch"] = Latch()
        shared["written"] = launch(x.fill, 1.0)

    writer = asyncio.create_task(write())
    await turns()
    copy = launch(x.copy, after=shared["written"])
    await asyncio.sleep(SLOW)
    assert not copy.done()
    shared["latch"].release()
    assert await read(await copy) == 1
    await writer


async def test_synchronize_covers_plain_array_code():
    x = await old_array()
    filled = fill_slowly(x)
    x += 1.0
    assert await synchronize() is None
    assert filled.done()
    assert await read(x) == 2


async def test_awaits_that_never_suspend_still_let_the_loop_turn():
    flag = []
    done = launch(int)
    await done
    asyncio.get_running_loop().call_later(0.001, flag.append, 1)
    while not flag:
        await done
    assert flag == [1]


async def test_a_finished_launch_keeps_no_argument_alive(xp):
    x = xp.zeros(4)
    reference = weakref.ref(x)
    gc.disable()
    try:
        queued = launch(lambda a: None, x)
        await queued
        del x
        assert reference() is None
    finally:
        gc.enable()


async def test_from_a_plain_callback():
    x = await old_array()
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    loop.call_soon(lambda: future.set_result(fill_slowly(x)))
    await future
    assert await read(x) == 1


class TestErrors:
    async def test_reach_every_awaiter_and_nobody_else(self):
        queued = launch(lambda: 1 / 0)
        errors = await asyncio.gather(queued, asyncio.ensure_future(queued), return_exceptions=True)
        assert [type(error) for error in errors] == [ZeroDivisionError] * 2
        assert queued.exception() is errors[0]
        assert "failed" in repr(queued)
        await synchronize()

    async def test_unawaited_ones_come_from_synchronize_in_order(self):
        fail(KeyError("first"))
        fail(ValueError)
        with pytest.raises(KeyError, match="first"):
            await synchronize()
        with pytest.raises(ValueError):
            await synchronize()
        await synchronize()

    async def test_synchronize_leaves_later_ones(self):
        before = synchronize()
        later = fail(KeyError())
        await asyncio.wait([later])
        await before
        assert isinstance(later.exception(), KeyError)

    async def test_an_unawaited_one_fails_its_own_task(self):
        async def careless():
            delay(SLOW)
            fail(KeyError("lost?"))

        async def careful():
            return await launch(int, 3)

        bad, good = await asyncio.gather(careless(), careful(), return_exceptions=True)
        assert (type(bad), good) == (KeyError, 3)

    async def test_are_logged_if_the_task_cannot_raise_them(self, caplog):
        queued = []

        async def doomed():
            delay(SLOW)
            queued.append(fail(KeyError("second")))
            raise ValueError("first")

        with pytest.raises(ValueError):
            await asyncio.create_task(doomed())
        await asyncio.wait(queued)
        assert [type(record.exc_info[1]) for record in caplog.records] == [KeyError]
        caplog.clear()

    async def test_are_logged_if_the_last_awaiter_gives_up(self, caplog):
        queued = []

        async def owner():
            queued.extend([Latch(), fail(KeyError())])
            await asyncio.sleep(60)

        task = asyncio.create_task(owner())
        await turns()
        awaiter = asyncio.ensure_future(queued[1])
        await turns()
        await cancel(task)
        assert not caplog.records
        await cancel(awaiter)
        queued[0].release()
        await asyncio.wait(queued)
        assert len(caplog.records) == 1
        caplog.clear()

    async def test_a_host_array_is_a_type_error(self, xp):
        with pytest.raises(TypeError, match=r"Unsupported type <class 'numpy\.ndarray'>"):
            await launch(xp.add, xp.zeros(4), np.zeros(4))

    async def test_a_latch_times_out(self):
        with pytest.raises(aiogpu.KernelError, match=r"not released within 0\.01 s"):
            await Latch(timeout=0.01)

    async def test_an_async_function_is_refused(self):
        with pytest.raises(TypeError, match="await turns"):
            await launch(turns)

    @pytest.mark.parametrize(
        ("call", "error", "hint"),
        [
            (lambda: launch(3), TypeError, r"launch\(f, x\)"),
            (lambda: launch(print, after=[3]), TypeError, "takes launches"),
            (lambda: launch(print, after=asyncio.current_task()), TypeError, "takes launches"),
            (lambda: delay(-1), ValueError, "duration"),
            (lambda: Latch(float("nan")), ValueError, "duration"),
            (lambda: fail("text"), TypeError, "takes an exception"),
            (lambda: aiogpu.priority("urgent"), ValueError, r"priority\('high'\)"),
            (lambda: aiogpu.device(99), ValueError, r"device\(0\)"),
            (lambda: aiogpu.device(-1), ValueError, r"device\(0\)"),
            (lambda: aiogpu.device("cuda:0"), TypeError, r"device\(0\)"),
        ],
    )
    async def test_bad_input_queues_nothing(self, backend, call, error, hint):
        before = [stream.seq for stream in backend.streams]
        with pytest.raises(error, match=hint):
            call()
        assert [stream.seq for stream in backend.streams] == before


async def test_the_pending_launches_of_a_wait_can_be_told_to_cancel():
    with Latch() as latch:
        _, pending = await asyncio.wait([latch], timeout=0)
        assert [queued.cancel() for queued in pending] == [False]
    assert await latch is None


async def test_wait_blocks_a_thread_and_is_refused_on_a_loop():
    with Latch():
        queued = launch(int, 3)
        with pytest.raises(aiogpu.AiogpuError, match="await launch"):
            queued.wait()
        waiting = asyncio.ensure_future(asyncio.to_thread(queued.wait))
        await asyncio.sleep(0.01)
        assert not waiting.done()
    assert await waiting == 3
