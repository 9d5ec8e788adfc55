"""Ctrl-C, a signal handler or a finalizer may come at any call inside aiogpu. Each is tried."""

import asyncio
import contextlib
import itertools
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import aiogpu
from aiogpu import launch
from aiogpu.testing import delay
from tests.helpers import old_array, promptly, python, read

pytestmark = pytest.mark.one_loop

PACKAGE = str(Path(aiogpu.__file__).parent)


@contextlib.contextmanager
def at_call(number, act):
    """Call `act` where Python would run a signal handler. Gives a list that shows if it did."""
    calls, acted = itertools.count(), []

    def profile(frame, event, function):
        ours = event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE)
        begins_a_block = getattr(function, "__name__", None) == "__enter__"  # Python's own matter
        if ours and not begins_a_block and next(calls) >= number and not is_finalizing(frame):
            sys.setprofile(None)
            acted.append(True)
            act()

    sys.setprofile(profile)
    try:
        yield acted
    finally:
        sys.setprofile(None)


def is_finalizing(frame):
    return any(caller.f_code.co_name == "__del__" for caller, _ in traceback.walk_stack(frame))


def interrupt():
    raise KeyboardInterrupt


async def add_slowly(x):
    delay(0.001)
    x += 1.0


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # of half-made blocks
async def test_work_goes_on_in_order_after_ctrl_c(xp, installed):
    async def cell(number):
        with contextlib.suppress(KeyboardInterrupt), at_call(number, interrupt) as acted:
            x[1:] = (x * 2.0)[:-1]
            launch(xp.add, x, 1.0, out=x)
            aiogpu.download(x)
            aiogpu.upload(np.ones(4), out=x)
        x.fill(0.0)
        return acted

    x = await old_array()
    for number in itertools.count():
        _, acted = await promptly(asyncio.gather(add_slowly(x), cell(number)))
        await promptly(asyncio.gather(add_slowly(x), asyncio.to_thread(x.__iadd__, 1.0)))
        assert await promptly(read(x)) == 2
        if not acted:
            break
    assert number > 100


@pytest.mark.backends("cpu")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_thread_that_does_its_own_large_operations_too(xp):
    x = xp.zeros(1 << 17)
    for number in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), at_call(number, interrupt) as acted:
            x += 1.0
            x.get()
        x.fill(number)
        assert aiogpu.run(promptly(read(x))) == number
        if not acted:
            break
    assert number > 20


@pytest.mark.backends("cpu")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
async def test_a_kernel_that_threads_share_runs_whole_or_not_at_all(xp, installed, monkeypatch):
    @aiogpu.kernel
    def increment(x):
        x[aiogpu.lang.index()] += 1

    monkeypatch.setattr("aiogpu._cpu.kernels.is_brief", lambda plan: True)
    x = xp.zeros(1 << 20)
    for number in itertools.count():
        x.fill(0.0)
        await promptly(aiogpu.synchronize())
        await promptly(increment(x))
        with contextlib.suppress(KeyboardInterrupt), at_call(number, interrupt) as acted:
            increment(x)
        with contextlib.suppress(KeyboardInterrupt):
            await promptly(aiogpu.synchronize())
        assert await read(x) in (1, 2)
        if not acted:
            break
    assert number > 40


async def test_a_signal_handlers_work_is_in_order(xp, installed):
    async def count():
        await launch(xp.add, x, 1.0, out=x)
        x + 1.0

    x = await old_array()
    for number in itertools.count():
        x.fill(0.0)
        with at_call(number, lambda: x.__iadd__(100.0)) as acted:
            await asyncio.gather(add_slowly(x), count(), add_slowly(x))
        assert await read(x) == 3 + 100 * len(acted)
        if not acted:
            break
    assert number > 100


@pytest.mark.backends("cpu")
def test_a_signal_handler_may_take_memory_while_its_thread_does():
    code = """
        import faulthandler, itertools
        from aiogpu import xp
        from tests.runtime.test_interruptions import at_call

        faulthandler.dump_traceback_later(20, exit=True)
        x = xp.ones(1 << 15)
        for number in itertools.count():
            results = []
            with at_call(number, lambda: results.append(x * 5)) as acted:
                y = x * 2 + 1
            assert (y == 3).all() and all((result == 5).all() for result in results)
            if not acted:
                break
        assert number > 20
    """
    done = python(code, AIOGPU_BACKEND="cpu")
    assert done.returncode == 0, done.stderr


@pytest.mark.backends("cpu")
def test_a_signal_handler_that_comes_during_the_start_is_refused():
    code = """
        import faulthandler, aiogpu
        from aiogpu import _startup

        faulthandler.dump_traceback_later(20, exit=True)
        _startup.choose = aiogpu.backend
        aiogpu.backend()
    """
    assert "while it was starting" in python(code).stderr
