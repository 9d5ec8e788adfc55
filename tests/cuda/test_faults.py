"""A device fault raises in every waiter and in later calls."""

import asyncio

import numpy as np
import pytest

import aiogpu
from aiogpu import DeviceError
from aiogpu.testing import Latch
from tests import softgpu
from tests.helpers import fill_slowly, old_array, promptly, python, read, small_job, turns


# CuPy's destructor raises for a stream that could not be made.
@pytest.mark.filterwarnings("ignore:.*Stream.__del__:pytest.PytestUnraisableExceptionWarning")
@pytest.mark.softgpu
@pytest.mark.backends("cuda")
def test_reaches_every_waiter_and_later_calls(set_fault, loop_factory):
    reached_the_end = []

    async def main():
        await fault_with_waiters(set_fault)
        reached_the_end.append(True)
        await aiogpu.synchronize()

    with pytest.raises(DeviceError):
        aiogpu.run(main(), loop_factory=loop_factory)
    assert reached_the_end


async def fault_with_waiters(set_fault):
    x = await old_array(1 << 18)
    finished = aiogpu.launch(int, 3)
    await finished

    def culprit():
        pass

    async def stalled(wait):
        Latch()
        await wait()

    waits = [
        lambda: aiogpu.launch(culprit),
        aiogpu.synchronize,
        lambda: aiogpu.download(x, out=np.empty(x.shape)),
        lambda: aiogpu.upload(np.ones(1 << 20)),
        lambda: turns(1),  # then the task's end waits
    ]
    tasks = [asyncio.create_task(stalled(wait)) for wait in waits]
    await turns()
    set_fault()
    errors = await promptly(asyncio.gather(*tasks, return_exceptions=True))

    assert [type(error) for error in errors] == [DeviceError] * len(waits)
    assert "cudaErrorIllegalAddress" in str(errors[0])
    in_flight = str(errors[0]).split("In flight: ")[1].split(".")[0]
    assert set(in_flight.split(", ")) == {"Latch", "culprit", "download", "upload"}
    for call in (lambda: aiogpu.launch(int), aiogpu.synchronize, lambda: aiogpu.download(x)):
        with pytest.raises(DeviceError):
            call()
    assert await finished == 3
    assert await asyncio.gather(*(asyncio.sleep(0.001, n) for n in range(9))) == list(range(9))


@pytest.mark.gpu
def test_a_real_fault_and_a_quiet_exit():
    result = python(
        """
        import asyncio, aiogpu
        from aiogpu import xp

        crash = xp.RawKernel('extern "C" __global__ void crash() { *(int*)8 = 1; }', "crash")
        kept = [xp.ones(10), xp.fft.fft(xp.ones(1000, complex)), xp.random.rand(4)]

        async def bystander():
            x = xp.ones(1 << 20) @ xp.ones(1 << 20)
            await aiogpu.testing.delay(2)

        async def culprit():
            await aiogpu.launch(crash, (1,), (1,), ())

        async def main():
            crash.compile()
            await aiogpu.testing.delay(0)
            xp.ones(1 << 20) @ xp.ones(1 << 20)
            tasks = [bystander(), bystander(), culprit()]
            print([type(e).__name__ for e in await asyncio.gather(*tasks, return_exceptions=True)])
            aiogpu.launch(xp.ones, 3)

        aiogpu.run(main())
        """,
        AIOGPU_BACKEND="cuda",
    )
    assert result.stdout.strip() == str(["DeviceError"] * 3)
    assert result.stderr.count("Traceback") == 1, result.stderr
    assert "aiogpu.DeviceError" in result.stderr
    assert "crash" in result.stderr.splitlines()[-1]
    assert result.returncode == 1


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
@pytest.mark.usefixtures("installed")
class TestErrorsThatPass:
    async def test_no_memory_for_a_stream(self):
        with aiogpu.priority("high"):
            with softgpu.failing("cudaStreamCreateWithPriority"), pytest.raises(MemoryError):
                await asyncio.create_task(small_job())
            await small_job()

    async def test_no_memory_for_an_event(self, backend):
        x = await old_array()
        with softgpu.failing("cudaEventCreateWithFlags"):
            backend.context.spare_events[0].clear()
            fill_slowly(x)
            assert await asyncio.create_task(read(x)) == 1
        await small_job()
