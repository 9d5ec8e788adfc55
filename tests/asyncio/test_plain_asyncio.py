"""With aiogpu on, asyncio and anyio take the same calls, and say the same things, as without."""

import asyncio
import contextlib
import logging
import time

import anyio
import pytest

import aiogpu
from aiogpu.testing import Latch, delay, fail
from tests.helpers import SLOW, promptly, python, small_job, turns

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.backends("cpu")
def test_classes_are_changed_only_while_a_loop_has_lent_a_stream():
    result = python("""
        import asyncio, sys, anyio, anyio._backends._asyncio, anyio.streams.memory

        def everything():
            modules = [m for n, m in sys.modules.items() if n.startswith(("asyncio", "anyio"))]
            owners = modules + [v for m in modules for v in vars(m).values() if isinstance(v, type)]
            named = [(id(o), k, v) for o in owners for k, v in vars(o).items() if callable(v)]
            return {(o, k): (id(v), id(getattr(v, "__code__", 0))) for o, k, v in named}

        before = everything()
        import aiogpu

        def changed():
            now = everything()
            return [key[1] for key in before if before[key] != now.get(key)]

        async def main():
            await aiogpu.launch(aiogpu.xp.zeros, 4)
            print(changed())
            aiogpu.current_stream()
            print("put_nowait" in changed())

        aiogpu.run(main())
        print(changed())
    """)
    assert result.stdout.split() == ["[]", "True", "[]"], result.stderr


async def test_calls_by_keyword_and_unhashable_primitives():
    class Unhashable(asyncio.Event):
        __hash__ = None

    delay(SLOW)
    loop, event = asyncio.get_running_loop(), Unhashable()
    loop.call_later(delay=0, callback=event.set)
    await promptly(event.wait())
    loop.call_soon(callback=event.clear).cancel()
    loop.call_soon_threadsafe(callback=event.clear).cancel()
    await loop.create_task(coro=turns(), name="named")
    limiter = anyio.CapacityLimiter(1)
    await limiter.acquire_on_behalf_of(borrower=loop)
    limiter.release_on_behalf_of(borrower=loop)
    assert event.is_set()


def test_a_callback_that_launches_and_stops_its_loop(loop_factory):
    loop = loop_factory()
    loop.call_soon(lambda: (delay(0), loop.stop()))
    loop.run_forever()
    asyncio.run(small_job())
    loop.close()


async def test_one_coroutine_given_to_two_tasks():
    aiogpu.install()
    coro = asyncio.sleep(0.001, "done")
    tasks = asyncio.create_task(coro), asyncio.create_task(coro)
    results = await promptly(asyncio.gather(*tasks, return_exceptions=True))
    assert sorted(type(result).__name__ for result in results) == ["RuntimeError", "str"]


@pytest.mark.one_loop
async def test_messages_name_the_users_code(caplog):
    def my_callback():
        raise KeyError

    async def my_coroutine():
        time.sleep(0.02)
        await asyncio.sleep(0)

    loop = asyncio.get_running_loop()
    with Latch():
        loop.set_debug(True)
        loop.slow_callback_duration = 0.01
        loop.call_soon(my_callback)
        with pytest.raises(TypeError, match="coroutines cannot be used"):
            loop.call_soon(my_coroutine)
        await asyncio.create_task(my_coroutine())
        loop.set_debug(False)
    messages = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    caplog.clear()
    (failed,) = [m for m in messages if m.startswith("Exception in callback")]
    (slow,) = [m for m in messages if m.startswith("Executing") and "my_coroutine()" in m]
    assert f"my_callback() at {__file__}" in failed
    for message in (failed.partition("source_traceback")[0], slow):
        assert "_asyncio/" not in message and "finishing" not in message


async def test_a_factorys_task_shows_the_users_coroutine():
    aiogpu.install()
    loop = asyncio.get_running_loop()
    loop.set_task_factory(lambda loop, coro, **options: asyncio.Task(coro, loop=loop, **options))
    task = asyncio.create_task(asyncio.sleep(0.01))
    await turns()
    assert "coro=<sleep() running at" in repr(task) and "aiogpu" not in repr(task.get_stack())
    await task


class TestAFactoryThatWrapsTheCoroutine:
    @pytest.fixture(autouse=True)
    async def factory(self, backend):
        def make(loop, coro, **options):
            async def traced():
                return await coro

            return asyncio.Task(traced(), loop=loop, **options)

        aiogpu.install()
        asyncio.get_running_loop().set_task_factory(make)

    async def test_the_child_finishes_its_work(self):
        async def child():
            return [delay(SLOW)]

        assert (await asyncio.create_task(child()))[0].done()

    async def test_the_child_raises_its_error(self):
        async def child():
            fail(KeyError())

        with pytest.raises(KeyError):
            await asyncio.create_task(child())


@pytest.mark.usefixtures("installed")
class TestCancelledWhileItsWorkDrains:
    @pytest.fixture
    def returned(self):
        async def child():
            latches.append(Latch())
            return "item"

        latches = []
        yield child
        for latch in latches:
            latch.release()

    @pytest.mark.parametrize("how", ["wait_for", "timeout", "anyio", "two deep"])
    async def test_a_timeout_delivers_the_result(self, returned, how):
        async def parent():
            return await asyncio.create_task(returned())

        task = asyncio.create_task(parent() if how == "two deep" else returned())
        if how == "timeout":
            async with asyncio.timeout(SLOW):
                result = await task
        elif how == "anyio":
            with anyio.move_on_after(SLOW):
                result = await task
        else:
            result = await asyncio.wait_for(task, SLOW)
        await turns()  # no cancellation is left over
        assert result == "item"

    @pytest.mark.parametrize("how", ["wait_for", "timeout"])
    @pytest.mark.parametrize("return_exceptions", [False, True])
    async def test_a_timeout_delivers_a_gather_of_them(self, returned, how, return_exceptions):
        async def parent():
            return await asyncio.gather(returned())

        twice = asyncio.create_task(returned())
        children = [twice, asyncio.gather(returned(), returned()), parent(), twice]
        results = asyncio.gather(*children, asyncio.sleep(0), return_exceptions=return_exceptions)
        await turns()
        if how == "timeout":
            async with asyncio.timeout(SLOW):
                results = await results
        else:
            results = await asyncio.wait_for(results, SLOW)
        await turns()
        assert results == ["item", ["item", "item"], ["item"], "item", None]

    @pytest.mark.parametrize("order", [1, -1])
    @pytest.mark.parametrize("swallows", [False, True])
    async def test_a_gather_with_a_running_child_times_out(self, returned, swallows, order):
        async def running():
            with contextlib.suppress(*[asyncio.CancelledError] * swallows):
                await asyncio.Future()

        children = [running(), returned()][::order]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*children, return_exceptions=True), SLOW)

    async def test_a_gathers_joiner_gets_the_results_and_is_then_cancelled(self, returned):
        async def parent():
            while True:
                got.extend(await asyncio.gather(returned(), returned()))

        got = []
        task = asyncio.create_task(parent())
        await turns()
        task.cancel()
        await promptly(asyncio.wait([task]))
        assert task.cancelled() and got == ["item", "item"]

    async def test_its_joiner_gets_the_result_and_is_then_cancelled(self, returned):
        async def parent():
            while True:
                got.append(await asyncio.create_task(returned()))

        got = []
        task = asyncio.create_task(parent())
        await turns()
        task.cancel()
        await promptly(asyncio.wait([task]))
        assert task.cancelled() and got == ["item"]


@pytest.mark.devices(2)
@pytest.mark.usefixtures("installed")
class TestScopesInGenerators:
    SCOPES = {  # noqa: RUF012
        "device": (lambda: aiogpu.device(1), lambda: aiogpu.xp.zeros(4).device.id == 1),
        "priority": (lambda: aiogpu.priority("high"), lambda: is_high(aiogpu.current_stream())),
    }

    @pytest.mark.parametrize("stepper", [lambda step: step, asyncio.ensure_future])
    @pytest.mark.parametrize("scope", SCOPES)
    async def test_stay_in_an_async_generator(self, scope, stepper):
        opened, inside = self.SCOPES[scope]

        async def child():
            return inside()

        async def values():
            with opened():
                for _ in range(2):
                    yield inside(), await asyncio.create_task(child()), inside()
            yield (not inside(),)

        generator = values()
        while seen := await stepper(anext(generator, None)):
            assert all(seen)
            assert not inside() and not await asyncio.create_task(child())

    @pytest.mark.parametrize("scope", SCOPES)
    async def test_stay_in_a_plain_generator_that_is_abandoned(self, scope):
        opened, inside = self.SCOPES[scope]

        def values():
            with opened():
                while True:
                    yield inside()

        generator = values()
        assert (next(generator), inside(), next(generator)) == (True, False, True)
        del generator
        assert not inside()

    @pytest.mark.parametrize("scope", SCOPES)
    async def test_reach_the_body_of_a_context_manager(self, scope):
        opened, inside = self.SCOPES[scope]

        @contextlib.asynccontextmanager
        async def manager():
            with contextlib.ExitStack() as stack:
                stack.enter_context(opened())
                yield

        async with manager():
            await turns()
            assert inside()
        assert not inside()


def is_high(stream):
    return stream.place.priority == "high" if hasattr(stream, "place") else stream.priority < 0
