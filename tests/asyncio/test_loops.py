"""Starting, installing and stopping: `aiogpu.run`, and plain `asyncio.run`."""

import asyncio
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay, fail
from tests.helpers import (
    PATIENCE,
    SLOW,
    fill_slowly,
    old_array,
    promptly,
    python,
    read,
    small_job,
    turns,
)

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["aiogpu.run", "asyncio.run"])
def run(request, loop_factory):
    def plain(main):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            return runner.run(main)

    if request.param == "asyncio.run":
        return plain
    return lambda main: aiogpu.run(main, loop_factory=loop_factory)


def test_children_overlap_when_one_of_them_makes_the_first_call(run):
    latches = []

    async def stalled():
        latches.append(Latch())
        await latches[0]

    async def quick():
        await promptly(small_job())
        latches[0].release()

    async def main():
        await asyncio.gather(stalled(), quick())
        return "done"

    assert run(main()) == "done"


def test_the_first_step_orders_its_children(run, xp):
    x = xp.zeros(4)

    async def main():
        fill_slowly(x)
        return await asyncio.create_task(read(x))

    assert run(main()) == 1


def test_plain_work_before_the_first_call_is_ordered(run, xp):
    async def main():
        x = xp.zeros(4)
        await turns()
        x += 1.0
        return await read(x)

    assert run(main()) == 1


@pytest.mark.parametrize("pause", [0, 1])
def test_the_main_task_finishes_its_work(run, pause):
    async def main():
        queued = delay(SLOW)
        await turns(pause)
        return [queued]

    assert run(main())[0].done()


@pytest.mark.parametrize("pause", [0, 1])
def test_the_main_task_raises_an_unawaited_error(run, pause):
    async def main():
        delay(SLOW)
        fail(KeyError("lost?"))
        await turns(pause)

    with pytest.raises(KeyError, match="lost"):
        run(main())


def test_a_task_group_that_is_older_than_the_first_call(run, xp):
    x = xp.zeros(4)

    async def first():
        fill_slowly(x)
        raise KeyError

    async def last():
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(60)
        await turns()

    async def main():
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(last())
                group.create_task(first())
        return await read(x)

    assert run(main()) == 1


@pytest.mark.devices(2)
def test_a_device_scope_as_the_first_call(run, xp):
    async def main():
        with aiogpu.device(1):
            first = xp.zeros(4)
            await asyncio.sleep(0.001)
            second = xp.zeros(4)
        return first.device.id, second.device.id, xp.zeros(4).device.id

    assert run(main()) == (1, 1, 0)
    assert xp.zeros(4).device.id == 0


def test_arrays_outlive_loops(run):
    async def abandon(x):
        task = asyncio.create_task(write(x))
        await turns()
        task.cancel()

    async def write(x):
        await fill_slowly(x)

    x = run(old_array())
    run(abandon(x))
    assert run(read(x)) == 1
    run(abandon(x := run(old_array())))
    assert float(x[0]) == 1


def test_run_drains_cancelled_tasks(loop_factory):
    queued = []

    async def background():
        queued.append(delay(SLOW))
        await asyncio.sleep(60)

    async def main():
        queued.append(asyncio.create_task(background()))
        await turns()

    aiogpu.run(main(), loop_factory=loop_factory)
    assert all(item.done() for item in queued)


def test_an_array_dropped_after_its_loop_closed_is_freed(run):
    gc.collect()
    before = aiogpu.memory().in_use
    box = [run(old_array(1 << 18))]
    thread = threading.Thread(target=box.clear)
    thread.start()
    thread.join()
    gc.collect()
    assert aiogpu.memory()[:2] == (before, 0)


def test_loops_in_several_threads(run):
    async def count(start):
        x = await aiogpu.upload([float(start)] * 50_000)
        for _ in range(30):
            x = await aiogpu.launch(lambda a: a + 1.0 + 0.0, x)
        return await read(x)

    async def main(start):
        return await asyncio.gather(count(start), count(-start))

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda start: run(main(start)), range(4)))
    assert results == [[30 + start, 30 - start] for start in range(4)]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_closed_loops_leave_no_streams_or_descriptors(run, backend):
    async def main():
        await delay(0.002)

    run(main())
    before = len(backend.streams), len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        run(main())
    assert (len(backend.streams), len(os.listdir("/proc/self/fd"))) == before


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_task_factory_of_the_users(when, loop_factory):
    made = []

    def factory(loop, coro, **options):
        made.append(asyncio.Task(coro, loop=loop, **options))
        return made[-1]

    async def child(x):
        fill_slowly(x)
        raise KeyError

    async def slow():
        return [delay(SLOW)]

    async def main():
        loop = asyncio.get_running_loop()
        if when == "after":
            aiogpu.install()
        loop.set_task_factory(factory)
        x = await old_array()
        task = asyncio.create_task(child(x))
        await turns()
        with pytest.raises(KeyError):
            await task
        assert (made, loop.get_task_factory()) == ([task], factory)
        return await read(x), (await asyncio.create_task(slow()))[0].done()

    with asyncio.Runner(loop_factory=loop_factory) as runner:
        assert runner.run(main()) == (1, True)


def test_a_loop_that_cannot_be_hooked():
    class Sealed(asyncio.SelectorEventLoop):
        call_soon = property(lambda self: super().call_soon)

    with pytest.raises(aiogpu.AiogpuError, match="cannot see the steps of tasks on a Sealed"):
        aiogpu.run(small_job(), loop_factory=Sealed)


@pytest.mark.parametrize(
    "call",
    [
        aiogpu.install,
        aiogpu.synchronize,
        aiogpu.current_stream,
        lambda: aiogpu.launch(print),
        lambda: aiogpu.upload([1]),
        lambda: aiogpu.priority("high").__enter__(),
    ],
)
def test_no_running_loop(call):
    with pytest.raises(aiogpu.AiogpuError, match=r"aiogpu.run\(main\(\)\)"):
        call()


def test_run_refuses_a_function_and_a_running_loop():
    async def nested():
        aiogpu.run(small_job())

    with pytest.raises(TypeError, match=r"aiogpu.run\(nested\(\)\)"):
        aiogpu.run(nested)
    with pytest.raises(aiogpu.AiogpuError, match=r"await main\(\)"):
        aiogpu.run(nested())


@pytest.mark.backends("cpu")
def test_collecting_a_task_that_a_closed_loop_has_left():
    program = """
        import asyncio, gc, aiogpu

        async def wait(future):
            async with asyncio.timeout(60):  # the last to refer to the task
                await future

        async def main():
            aiogpu.install()
            future = loop.create_future()
            asyncio.create_task(wait(future))
            await asyncio.sleep(0)
            loop.call_soon(future.set_result, None)

        gc.disable()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        loop.close()
        del loop
        aiogpu.run(aiogpu.to_thread(int))
        gc.collect()
    """
    result = python(program, AIOGPU_BACKEND="cpu")
    assert result.returncode == 0 and "Exception ignored" not in result.stderr
    assert "destroyed but it is pending" in result.stderr and "coro=<wait()" in result.stderr


def test_an_upload_that_outlives_its_loop_lets_go_of_its_array():
    async def main():
        latches.append(Latch())
        aiogpu.upload(host)
        raise KeyError

    host, latches = np.ones(600_000), []
    with pytest.raises(KeyError):
        asyncio.run(main())
    assert not host.flags.writeable
    latches.pop().release()
    deadline = time.monotonic() + PATIENCE
    while not host.flags.writeable:
        assert time.monotonic() < deadline
        time.sleep(0.001)
