"""Tasks share their FFT plans, and their transforms overlap and are right."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import delay
from tests import softgpu
from tests.helpers import SLOW, turns

pytestmark = [pytest.mark.usefixtures("installed", "route"), pytest.mark.backends("cuda")]

SIGNALS = np.random.default_rng(0).random((20, 48))


@pytest.fixture(params=["native", "nvmath"])
def route(request, xp):
    accelerators = xp._core._accelerator
    if request.param == "nvmath" and not hasattr(accelerators, "ACCELERATOR_NVMATH"):
        pytest.skip("nvmath came with CuPy 14.3")
    before = accelerators.get_routine_accelerators()
    accelerators.set_routine_accelerators(["nvmath"] * (request.param == "nvmath"))
    xp.fft.config.get_plan_cache().clear()
    yield request.param
    accelerators.set_routine_accelerators(before)


def there_and_back(x):
    return aiogpu.xp.fft.irfft(aiogpu.xp.fft.rfft(x))


@pytest.mark.softgpu
async def test_many_tasks_and_threads_make_no_new_plans(xp, route):
    inputs = [await aiogpu.upload(signal) for signal in SIGNALS]
    there_and_back(inputs[0]).get()
    kinds = {type(node.plan).__name__ for _, node in xp.fft.config.get_plan_cache()}
    assert kinds == {"CachedFFT" if route == "nvmath" else "Plan1d"}
    plans = softgpu.plans()

    async def job(x):
        return there_and_back(x)

    with softgpu.lazy():  # so that each task has a stream of its own
        tasks = [asyncio.create_task(job(x)) for x in inputs]
        await turns()
    in_threads = [asyncio.to_thread(there_and_back, x) for x in inputs]
    results = await asyncio.gather(*tasks, *in_threads)
    assert softgpu.plans() == plans
    np.testing.assert_allclose([result.get() for result in results], [*SIGNALS] * 2)


@pytest.mark.softgpu
async def test_a_transform_does_not_wait_for_another_with_the_same_plan(xp):
    x, streams = await aiogpu.upload(SIGNALS[0]), []
    there_and_back(x).get()

    async def job():
        streams.append(aiogpu.current_stream())
        return there_and_back(x)

    with softgpu.lazy():
        tasks = [asyncio.create_task(job()) for _ in range(2)]
        await turns()
        streams[1].synchronize()
        first = streams[0].record()
        await asyncio.sleep(0.01)
        assert not first.done
    await asyncio.wait(tasks)


@pytest.mark.softgpu
async def test_a_graph_with_transforms_of_a_new_size_is_replayed(xp):
    async def branch(x):
        return there_and_back(x * 2)

    @aiogpu.graph
    async def both(x, y):
        return await asyncio.gather(branch(x), branch(y))

    for n in range(3):
        replays, signals = softgpu.replays(), (SIGNALS[n], SIGNALS[n, :36])
        for result, signal in zip(await both(*map(xp.asarray, signals)), signals, strict=True):
            np.testing.assert_allclose(result.get(), 2 * signal)
    assert softgpu.replays() == replays + 1


@pytest.mark.softgpu
async def test_a_thread_plans_and_waits_for_the_device_beside_a_capture(xp, monkeypatch):
    from aiogpu._cuda.graphs.recording import CudaRecording

    @aiogpu.graph
    async def step(x):
        return x * 2 + 1

    def transform():
        xp.cuda.Device().synchronize()
        return there_and_back(x)

    def end_late(recording, end=CudaRecording._end):
        if not transforms:
            transforms.append(thread.submit(transform))
            time.sleep(0.1)
        return end(recording)

    x, transforms = xp.asarray(SIGNALS[0]), []
    monkeypatch.setattr(CudaRecording, "_end", end_late)
    with ThreadPoolExecutor(1) as thread:
        for n in range(3):
            replays = softgpu.replays()
            np.testing.assert_allclose((await step(x + n)).get(), 2 * (SIGNALS[0] + n) + 1)
    assert softgpu.replays() == replays + 1
    np.testing.assert_allclose(transforms[0].result().get(), SIGNALS[0])


async def test_a_plan_that_the_cache_drops_finishes_its_transform(xp):
    x = xp.asarray(SIGNALS[0])
    there_and_back(x).get()
    delay(SLOW)
    y = there_and_back(x)
    xp.fft.config.get_plan_cache().clear()
    np.testing.assert_allclose(await aiogpu.download(y), SIGNALS[0])


@pytest.mark.parametrize("size", [65536, 100003])
async def test_ffts_of_one_shape_overlap(xp, size):
    size = size // 1024 if softgpu.active() else size  # a GPU shows a race only if it is long
    signals = np.random.default_rng(0).random((8, size)).astype(complex)
    inputs = [await aiogpu.upload(signal) for signal in signals]
    await aiogpu.download(xp.fft.fft(inputs[0]))

    async def transform(x):
        return await aiogpu.download(xp.fft.fft(x))

    for _ in range(4):
        delay(SLOW)
        spectra = await asyncio.gather(*map(transform, inputs))
        np.testing.assert_allclose(spectra, np.fft.fft(signals), atol=1e-6)


async def test_a_plan_of_the_users_is_safe_to_share_and_to_keep(xp):
    from cupyx.scipy import fft, fftpack

    shape = (8, 6, 17) if softgpu.active() else (8, 300, 1009)
    signals = np.random.default_rng(0).random(shape).astype(complex)
    inputs = [xp.asarray(signal) for signal in signals]
    plan = fftpack.get_fft_plan(inputs[0], axes=(0, 1))

    async def transform(x):
        return await aiogpu.download(fft.fft2(x, plan=plan))

    for _ in range(3):
        delay(SLOW)
        spectra = await asyncio.gather(*map(transform, inputs))
        np.testing.assert_allclose(spectra, np.fft.fft2(signals), atol=1e-5)
    outside = await asyncio.to_thread(lambda: fft.fft2(inputs[0], plan=plan).get())
    np.testing.assert_allclose(outside, spectra[0])
