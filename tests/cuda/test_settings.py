"""A setting that CuPy keeps for each thread stays in the task that made it."""

import asyncio
import contextlib

import numpy as np
import pytest

import aiogpu
from tests.helpers import turns

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]


async def in_force(block, is_on):
    """Whether a task that holds `block` has it on, and one beside it, and the first afterwards."""

    async def holder():
        with block:
            await turns(4)
            inside = is_on()
        return inside, is_on()

    async def bystander():
        await turns(2)
        return is_on()

    (inside, after), beside = await asyncio.gather(holder(), bystander())
    return inside, beside, after


ONLY_INSIDE = (True, False, False)


def raises(kind, call, *args):
    with contextlib.suppress(kind):
        call(*args)
        return False
    return True


async def test_a_plan(xp):
    from cupyx.scipy import fftpack

    plan, other_size = fftpack.get_fft_plan(xp.ones(8, complex)), xp.ones(12, complex)
    assert await in_force(plan, lambda: raises(ValueError, xp.fft.fft, other_size)) == ONLY_INSIDE


async def test_an_allocator(xp):
    pool = xp.cuda.MemoryPool()

    def is_on():
        before = pool.used_bytes()
        arrays.append(xp.empty(1000))
        return pool.used_bytes() > before

    arrays = []
    assert await in_force(xp.cuda.using_allocator(pool.malloc), is_on) == ONLY_INSIDE


async def test_errstate(xp):
    import cupyx

    def is_on():
        return raises(np.linalg.LinAlgError, xp.linalg.cholesky, xp.asarray(-np.eye(2)))

    assert await in_force(cupyx.errstate(linalg="raise"), is_on) == ONLY_INSIDE


@pytest.mark.filterwarnings("ignore:.*allow_synchronize")
async def test_forbidding_waits(xp):
    import cupyx

    def is_on():
        return raises(cupyx.DeviceSynchronized, xp.zeros(1).get)

    assert await in_force(cupyx.allow_synchronize(False), is_on) == ONLY_INSIDE


async def test_a_memory_hook(xp):
    class Hook(xp.cuda.MemoryHook):
        def malloc_preprocess(self, **details):
            seen.append(details)

    def is_on():
        seen.clear()
        arrays.append(xp.empty(1000))
        return bool(seen)

    seen, arrays = [], []
    assert await in_force(Hook(), is_on) == ONLY_INSIDE


@pytest.fixture
def callbacks(xp, monkeypatch):
    """Makes blocks whose code is never run, so any cuFFT will do."""
    monkeypatch.setattr(xp.cuda.cufft, "getVersion", lambda: 12000)
    return lambda **data: xp.fft.config.set_cufft_callbacks(
        cb_load=b"code", cb_load_name="load", cb_ver="jit", **data
    )


async def test_fft_callbacks(xp, callbacks):
    def is_on():
        if xp.fft.config.get_current_callback_manager() is not None:
            return True
        assert xp.fft.fft(xp.ones(4, complex)).get()[0] == 4
        return False

    assert await in_force(callbacks(), is_on) == ONLY_INSIDE


async def test_the_same_fft_callback_with_other_data(xp, callbacks):
    async def job(data):
        with callbacks(cb_load_data=data):
            await turns()
            return xp.fft.config.get_current_callback_manager().cb_load_data

    pointers = [xp.zeros(4).data for _ in range(3)]
    assert await asyncio.gather(*map(job, pointers)) == pointers


async def test_a_child_and_a_thread_of_the_task_inherit_a_setting():
    import cupyx

    async def child():
        return cupyx.geterr()

    with cupyx.errstate(linalg="raise"):
        found = [await asyncio.create_task(child()), await aiogpu.to_thread(cupyx.geterr)]
    assert [errors["linalg"] for errors in found] == ["raise", "raise"]
