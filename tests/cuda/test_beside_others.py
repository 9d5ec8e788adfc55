"""The backend beside other users of CUDA: their captures, their streams and their devices."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from aiogpu.testing import Latch
from tests import softgpu
from tests.helpers import old_array, promptly, read, small_job, turns

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]


@contextlib.contextmanager
def global_capture(runtime):
    """Another thread captures as PyTorch does, by calls that no hook sees."""
    stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    begun, over, graphs = threading.Event(), threading.Event(), []

    def capture():
        runtime.streamBeginCapture(stream, runtime.streamCaptureModeGlobal)
        begun.set()
        over.wait()
        graphs.append(runtime.streamEndCapture(stream))  # raises if it was spoilt

    (thread := threading.Thread(target=capture)).start()
    begun.wait()
    try:
        yield
    finally:
        over.set()
        thread.join()
    runtime.graphDestroy(graphs.pop())
    runtime.streamDestroy(stream)


async def test_a_task_waits_while_another_thread_captures(xp):
    async def waiter():
        latches.append(Latch())
        await latches[0]

    latches = []
    task = asyncio.create_task(waiter())
    await turns()
    with global_capture(xp.cuda.runtime):
        await asyncio.sleep(0.01)
        latches[0].release()
        await promptly(task)
    await small_job()


async def test_tasks_and_threads_work_while_another_thread_captures(xp):
    large = np.ones(1 << 20)  # which threads stage
    with global_capture(xp.cuda.runtime):
        await asyncio.gather(small_job(), small_job())
        x = await aiogpu.upload(large)
        assert (await aiogpu.download(x, out=np.empty_like(large))).all()
        assert await aiogpu.to_thread(lambda: xp.full(4, 2.0).get()[0]) == 2
        assert await asyncio.to_thread(lambda: xp.full(4, 3.0).get()[0]) == 3


@pytest.mark.softgpu
@pytest.mark.devices(2)
@pytest.mark.parametrize("device", [0, 1])
async def test_four_tasks_call_a_new_kernel_together(xp, device):
    @aiogpu.kernel
    def count(x):
        x[lang.index()] += 1

    async def job(x):
        await count(x)
        return await read(x)

    with aiogpu.device(device):
        arrays = [await old_array() for _ in range(4)]
        with softgpu.loading_held():
            tasks = [asyncio.create_task(job(x)) for x in arrays]
            await turns()
        assert await asyncio.gather(*tasks) == [1] * 4


@pytest.mark.softgpu
@pytest.mark.devices(2)
@pytest.mark.parametrize(("memory_on", "stream_on"), [(0, 0), (0, 1), (1, 1), (1, 0)])
async def test_a_foreign_array_and_its_stream_may_be_on_any_device(xp, memory_on, stream_on):
    from aiogpu._cuda.transfers.pieces import memcpyAsync  # which no hook sees

    runtime, ones = xp.cuda.runtime, aiogpu.empty_pinned(4)
    ones[:] = 1
    with xp.cuda.Device(memory_on):
        memory = xp.cuda.Memory(32)
    with xp.cuda.Device(stream_on):
        theirs = xp.cuda.Stream(non_blocking=True)
    interface = {"shape": (4,), "typestr": "<f8", "data": (memory.ptr, False), "version": 3}
    foreign = SimpleNamespace(__cuda_array_interface__=interface | {"stream": theirs.ptr})
    with softgpu.lazy():
        memcpyAsync(memory.ptr, ones.ctypes.data, 32, runtime.memcpyDefault, theirs.ptr)
        x = xp.asarray(foreign)
        assert not theirs.done
        task = asyncio.create_task(read(x))
        await turns()
    assert await task == 1
    assert xp.cuda.Device().id == 0


async def test_a_trace_has_the_launch_of_a_task_that_has_just_returned(xp):
    x = await old_array()

    async def job():
        aiogpu.launch(x.fill, 1.0)

    with aiogpu.trace() as trace:
        for n in range(1, 40):
            await asyncio.create_task(job())
            assert sum(span.kind == "launch" for span in trace.spans) == n
