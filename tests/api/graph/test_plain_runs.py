"""What a replay could not do again runs as plain code, exactly once a call, and warns once."""

import asyncio
import io
import itertools
import logging
import random
import time
import types

import numpy as np
import pytest

import aiogpu
from aiogpu import lang
from tests.api.graph.both_ways import plain


def calling(make):
    """A program whose function changes an array and a counter, and then calls `make(xp)`'s."""

    async def program(graph, xp):
        @graph
        async def step(x, self):
            x += 1
            self.calls += 1
            return x * use(x)

        use, x, self = make(xp), xp.zeros(2), types.SimpleNamespace(calls=0)
        for _ in range(4):
            yield await step(x, self), x, self.calls

    return program


def drawing(rng):
    return lambda x: rng.random()


def seeded(module):
    module.seed(1)
    return lambda x: module.random()


def writing(file):
    return lambda x: (print("step", file=file), len(file.getvalue()))[1]


def counting(host):
    return lambda x: host.__iadd__(1)[0]


test_numpys_generator = plain("rng.random")(calling(lambda xp: drawing(np.random.default_rng(1))))
test_numpys_global_generator = plain("random")(calling(lambda xp: seeded(np.random)))
test_pythons_generator = plain("random")(calling(lambda xp: seeded(random)))
test_the_devices_generator = plain("random")(calling(lambda xp: seeded(xp.random)))
test_printing = plain("print")(calling(lambda xp: writing(io.StringIO())))
test_a_host_array = plain("changes the host array host")(calling(lambda xp: counting(np.zeros(1))))
test_reading_a_value = plain("on the host")(calling(lambda xp: lambda x: float(x[0])))
test_a_mask = plain("on the host")(calling(lambda xp: lambda x: x[x > 0].sum()))


@plain("time.perf_counter")
async def test_the_clock(graph, xp):
    @graph
    async def step(x):
        return x + time.perf_counter()  # here

    x = xp.zeros(1)
    times = [float((await step(x))[0]) for _ in range(4)]
    yield len(set(times))


@plain("counter")
async def test_an_iterator(graph, xp):
    counter = itertools.count()

    @graph
    async def step(x):
        return x + next(counter)  # here

    for _ in range(4):
        yield await step(xp.zeros(1))


@plain("logger.debug")
async def test_logging(graph, xp):
    logger = logging.getLogger("its solver")

    @graph
    async def step(x):
        logger.debug("step")  # here
        return x + 1

    yield await step(xp.zeros(1))


@plain("assigns to __class__")
async def test_changing_an_objects_class(graph, xp):
    class Even:
        k = 2.0

    class Odd:
        k = 3.0

    @graph
    async def step(x, phase):
        phase.__class__ = Odd if type(phase) is Even else Even  # here
        return x * phase.k

    phase = Even()
    for _ in range(3):
        yield await step(xp.ones(1), phase), phase.k


@plain("a keeps changing")
async def test_a_number_that_sets_a_shape(graph, xp):
    @graph
    async def step(a):
        return xp.ones(a)

    for a in range(12):
        yield await step(a)


@plain("it sleeps")
async def test_sleeping(graph, xp):
    @graph
    async def step(x):
        x += 1
        await asyncio.sleep(0.001)

    await step(x := xp.zeros(1))
    yield x


@plain("event")
async def test_waiting_for_another_task(graph, xp):
    @graph
    async def step(x, event):
        await event.wait()
        return x + 1

    asyncio.get_running_loop().call_soon((event := asyncio.Event()).set)
    yield await step(xp.zeros(1), event)


@plain("makes a function")
async def test_a_result_that_cannot_be_made_again(graph, xp):
    @graph
    async def step(x):
        y = x + 1
        return lambda: y

    yield [(await step(xp.full(1, n)))() for n in range(3)]


@plain("on the host")
async def test_handlers_do_not_see_the_capture_fail(graph, xp):
    @graph
    async def step(x, log):
        try:
            return float(x[0])
        except BaseException:
            log.append("failed")
        finally:
            log.append("done")

    yield await step(xp.ones(1), log := []), log


@plain("catches KernelError")
async def test_catching_a_kernels_error(graph, xp):
    @aiogpu.kernel
    def pick(y, x, at):
        y[lang.index()] = x[at]

    @graph
    async def step(y, x, at):
        try:
            await pick(y, x, at)
        except aiogpu.KernelError:
            y.fill(-1)

    y, x = xp.zeros(1), xp.arange(3.0)
    for at in (1, 7, 2):
        await step(y, x, at)
        yield y


@plain("shape of x")
async def test_assigning_to_a_shape(graph, xp):
    @graph
    async def step(x):
        x.shape = (*x.shape, 1)

    if aiogpu.backend() == "cpu":
        pytest.skip("its arrays' shapes are read-only")
    await step(x := xp.zeros(2))
    yield x


async def test_pytorch(installed):
    torch = pytest.importorskip("torch")

    async def program(graph, xp):
        @graph
        async def step(x, weights):
            return x * weights.sum().item()

        for n in range(3):
            yield await step(xp.ones(2), torch.full((2,), float(n)))

    await plain("Tensor")(program)(installed)


async def test_the_users_error_is_their_own(installed, xp):
    class CameraError(RuntimeError):
        pass

    @aiogpu.graph
    async def step(x, self):
        x += 1
        self.calls += 1
        if self.broken:
            raise CameraError("frame capture failed")

    x, self = xp.zeros(1), types.SimpleNamespace(calls=0, broken=True)
    for _ in range(3):
        with pytest.raises(CameraError, match=r"^frame capture failed$") as caught:
            await step(x, self)
        assert caught.value.__context__ is None
    self.broken = False
    await step(x, self)
    assert float(x[0]) == self.calls == 4
    assert step.stats.replays == (aiogpu.backend() == "cuda")
