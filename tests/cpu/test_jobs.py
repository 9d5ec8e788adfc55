"""What becomes of queued work: its errors, its settings, its bounds, and the program's exit."""

import asyncio
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import aiogpu
from aiogpu import download, launch, synchronize
from aiogpu.testing import Latch
from tests.cpu.test_queued import opened_by_a_wait
from tests.helpers import PATIENCE, each, python

pytestmark = [
    pytest.mark.backends("cpu"),
    pytest.mark.usefixtures("installed"),
    pytest.mark.one_loop,
]


def fail_later():
    """A result whose job fails."""
    with Latch():
        return aiogpu.xp.linalg.inv(aiogpu.xp.zeros((3, 3)))


class TestErrors:
    @pytest.mark.parametrize(
        "need", [download, lambda x: download(x[0] + 1), lambda x: launch(lambda: x.sum())]
    )
    async def test_whoever_needs_the_value_gets_the_error(self, need):
        x = fail_later()
        for _ in range(2):
            with pytest.raises(LinAlgError):
                await need(x)
        await synchronize()

    async def test_blocking_calls_get_it_too(self, xp):
        with Latch():
            shapeless = xp.linalg.eigvals(xp.full((3, 3), np.nan))
        for need in (fail_later().get, lambda: float(fail_later().max()), lambda: shapeless.shape):
            with pytest.raises(LinAlgError):
                need()

    async def test_synchronize_raises_it_once_and_other_arrays_are_good(self, xp):
        with Latch():
            good = xp.ones(2) + 1
            xp.linalg.inv(xp.zeros((3, 3)))
        assert (await download(good)).tolist() == [2, 2]
        with pytest.raises(LinAlgError):
            await synchronize()
        await synchronize()

    async def test_the_end_of_the_task_raises_it(self):
        async def child():
            fail_later()

        with pytest.raises(LinAlgError):
            await asyncio.create_task(child())

    async def test_it_belongs_to_the_launch_that_queued_it(self, xp):
        with Latch():
            failed, good = launch(lambda: xp.linalg.inv(xp.zeros((3, 3))) + 1), launch(xp.ones, 2)
        await good
        with pytest.raises(LinAlgError):
            await failed

    async def test_a_launch_that_nobody_kept_fails_once_with_its_first_error(self, xp):
        def work():
            xp.linalg.inv(xp.zeros((3, 3))) + 1
            xp.zeros(3)[xp.asarray([7])]

        with Latch():
            launch(work)
        with pytest.raises(LinAlgError):
            await synchronize()
        await synchronize()

    async def test_to_thread_raises_it(self, xp):
        x, queued = xp.zeros((3, 3)), threading.Event()
        with Latch() as latch, pytest.raises(LinAlgError):
            await aiogpu.to_thread(lambda: (xp.linalg.inv(x), queued.set(), latch.release()))
        assert queued.is_set()

    async def test_a_failed_write_spoils_its_array_until_the_error_is_seen(self, xp):
        x, index = xp.zeros(3), xp.asarray([7])
        with Latch():
            x[index] = 1
            doubled = x * 2
            x[:] = 5
        with pytest.raises(IndexError):
            doubled.get()
        assert x.tolist() == [5] * 3


class TestSettings:
    async def test_errstate_goes_with_the_job(self, xp):
        x = xp.zeros(3)
        with Latch():
            with np.errstate(divide="ignore"):
                quiet = 1 / x
            with np.errstate(divide="raise"):
                loud = 1 / x
        assert np.isinf(await download(quiet)).all()
        with pytest.raises(FloatingPointError):
            await download(loud)

    async def test_ignored_warnings_stay_ignored(self, xp):
        with Latch(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            y = xp.log(xp.zeros(3))
        assert np.isinf(await download(y)).all()

    async def test_a_job_warns_once_and_its_trials_never(self, xp):
        with pytest.warns(RuntimeWarning, match="Mean of empty slice") as caught:
            with Latch(), np.errstate(all="ignore"):
                xp.zeros((0, 40)).mean(0)
            await synchronize()
        assert len(caught) == 1


@pytest.mark.parametrize("size", [2, 200_000])
async def test_a_launched_function_is_called_at_once(xp, size):
    x = u = xp.zeros(size)

    def step():
        nonlocal u
        u = u + 1

    with Latch():
        sums = [launch(lambda: x + i) for i in range(4)]  # noqa: B023
        for _ in range(5):
            launch(step)
        last = download(u)
    assert [float((await one)[-1]) for one in sums] == [0, 1, 2, 3]
    assert (await last == 5).all()


@aiogpu.kernel
def increment(x):
    x[aiogpu.lang.index()] += 1


@pytest.mark.parametrize(
    "expression",
    each("""
        x + 1; x[1:] * 2; x.__iadd__(1); x.sum(); xp.cumsum(y, out=x); xp.stack([x, y])
        y.__setitem__(..., x); increment(x); download(x); aiogpu.upload(np.ones(4), out=x)
        aiogpu.copy(x); aiogpu.copy(y, out=x); launch(xp.sort, x); launch(xp.cumsum, y, out=x)
        launch(xp.add, y, 1, out=x); launch(x.__iadd__, 1)
    """),
)
async def test_an_arrays_finalizer_runs_where_it_is_dropped(xp, expression):
    x, y, slot = xp.ones(4), xp.ones(4), xp.zeros(4)
    await increment(y)
    weakref.finalize(x, slot.fill, -1)
    with Latch():
        eval(expression, {**globals(), "xp": xp, "x": x, "y": y})
        slot.fill(5)
        before = slot.copy()
        del x
        after = slot.copy()
    assert (before.tolist(), after.tolist()) == ([5] * 4, [-1] * 4)


async def test_a_queued_launch_gives_the_callers_own_arrays(xp):
    x = xp.ones((2, 2))
    with Latch():
        out = x + 1
        ref, filled = weakref.ref(out), launch(xp.cumsum, x, 0, out=out)
        viewed = launch(xp.einsum, "ij->ji", x)
        del out
    assert await filled is ref() and (await viewed).base is x


async def test_a_launched_function_may_use_a_thread_pool(xp):
    x = xp.zeros((4, 100_000))

    def work():
        x.__iadd__(1)
        with ThreadPoolExecutor(2) as pool:
            rows = list(pool.map(lambda row: row * 2, x, timeout=PATIENCE))
            return xp.stack(rows), sum(pool.map(lambda row: float(row[0]), rows, timeout=PATIENCE))

    doubled, total = await launch(work)
    assert total == 8 and (await download(doubled) == 2).all()


async def test_plain_code_in_tasks_overlaps(xp):
    """Each task's job waits, in NumPy's error callback, for the other's."""
    both = threading.Barrier(2, timeout=PATIENCE)

    async def divide():
        with np.errstate(divide="call", call=lambda *_: both.wait()):
            1 / xp.zeros(200_000)

    await asyncio.gather(divide(), divide())


@pytest.mark.parametrize(("size", "least", "most"), [(1, 1000, 1030), (1 << 20, 17, 40)])
async def test_a_producer_that_never_awaits_is_held_back(xp, size, least, most):
    total, count = xp.zeros(()), 0
    with opened_by_a_wait(Latch()) as waits:
        while not waits and count < 2000:
            total += xp.zeros(size)[0]
            count += 1
    assert least <= count <= most


async def test_inputs_from_another_task_count_once_towards_the_bound(xp, monkeypatch):
    async def produce():
        with Latch():
            return [shared + 1 for _ in range(60)]

    monkeypatch.setattr("aiogpu._cpu.streams._MOST_BYTES", 20 * 800)
    shared, count = xp.zeros(100), 0
    with Latch():
        shared += 1  # so that this task has a stream of its own
        producing = asyncio.create_task(produce())
    inputs = await producing
    with opened_by_a_wait(Latch()) as waits:
        while inputs and not waits:
            shared * inputs.pop()
            count += 1
    assert count == 21  # the last one waited


async def test_brief_work_that_has_fallen_behind_runs_at_once_again(xp):
    x, count = xp.zeros(10_000), 0  # so large that NumPy lets go of the GIL
    with Latch() as latch:
        for _ in range(200):
            x.sum()
    latch.event.block()
    while count < 200 and not synchronize().done():
        x.sum()
        count += 1
    assert count < 200


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_views_of_queued_results_do_not_pile_up_and_no_thread_starts_before_work():
    done = python(
        """
        import threading, aiogpu
        from pathlib import Path
        from aiogpu import xp

        def peak():
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        async def main():
            x, before = xp.ones(1 << 18), peak()
            with aiogpu.testing.Latch():
                for _ in range(300):
                    y = (x * 2)[1:]
            await aiogpu.synchronize()
            assert peak() - before < 250 << 10

        xp.sin, xp.random.rand
        assert threading.active_count() == 1
        large = bytearray(8 << 20)  # once malloc has freed this, it keeps smaller buffers
        del large
        aiogpu.run(main())
        """,
        AIOGPU_BACKEND="cpu",
    )
    assert done.returncode == 0, done.stderr


async def test_plain_code_on_memory_that_another_library_shares_is_not_put_off(xp):
    x = xp.zeros(300_000)
    host = np.from_dlpack(x)
    with opened_by_a_wait(Latch()):
        x += 1
        assert host[-1] == 1
    del host
    with opened_by_a_wait(Latch()) as waits:
        x += 1
    assert not waits


@pytest.mark.parametrize("ending", ["sys.exit(0)", "asyncio.create_task(work()); await sleep(0)"])
def test_a_program_ends_cleanly_with_work_in_flight(ending):
    done = python(
        f"""
        import asyncio, sys, aiogpu
        from asyncio import sleep
        from aiogpu import xp

        async def work():
            x = xp.ones((64, 1 << 12), complex)
            for _ in range(50):
                aiogpu.launch(xp.fft.fft, x)
            xp.linalg.inv(xp.zeros((3, 3)))

        async def main():
            if "exit" in {ending!r}:
                await work()
            {ending}

        asyncio.run(main())
        """,
        AIOGPU_BACKEND="cpu",
    )
    assert done.returncode == 0, done.stderr
    assert "Singular matrix" in done.stderr


def test_a_kernel_may_first_be_launched_at_exit():
    done = python(
        """
        import atexit, aiogpu
        from tests.cpu.test_jobs import increment

        x = aiogpu.xp.ones(4)
        atexit.register(lambda: print(increment(x).wait(), x))
        """,
        AIOGPU_BACKEND="cpu",
    )
    assert (done.stdout, done.stderr) == ("None [2. 2. 2. 2.]\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_leaves_work_in_flight_to_its_parent():
    done = python(
        """
        import os, sys, warnings
        from aiogpu import xp
        from aiogpu._runtime.current import current

        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
        release = current.find().prepare().stream.occupy(60, None)
        xp.linalg.inv(xp.zeros((3, 3)))
        if not os.fork():
            sys.exit()
        os.wait()
        print("the child has ended", file=sys.stderr)
        release()
        """,
        AIOGPU_BACKEND="cpu",
    )
    assert done.stderr.startswith("the child has ended") and "Singular matrix" in done.stderr
