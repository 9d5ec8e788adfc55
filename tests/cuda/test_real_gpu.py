"""Streams, graphs, memory pools and PyTorch, as only a real GPU shows them in full."""

import asyncio

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, each, old_array, promptly, python, read, turns

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]

IN_PLACE = """
x.fill(0); x.fill(2); x.__iadd__(1); cp.copyto(x, o); x.__setitem__(..., o); cp.matmul(o, o, out=x)
o.sum(0, out=row); twice(o, x); total(o, row, axis=0); x.get(); float(cell); cp.asnumpy(x)
cell.item(); x.set(host); x.sort(); o.dot(o, out=x); cp.cuda.get_current_stream().synchronize()
x.tolist(); str(cell)
"""


async def test_work_that_makes_no_array_lands_on_the_tasks_stream(xp):
    """On the default stream it would wait for the latch."""
    x = xp.ones((64, 64))
    names = {"cp": xp, "x": x, "o": x.copy(), "row": x[0], "cell": x[0, 0], "host": x.get()}
    names["twice"] = xp.ElementwiseKernel("T a", "T b", "b = 2 * a", "twice")
    names["total"] = xp.ReductionKernel("T a", "T b", "a", "a + b", "b = a", "0", "total")
    stuck = []

    async def hog():
        latches.append(Latch(0.5))
        await asyncio.gather(latches[0], return_exceptions=True)

    async def work(operation):
        eval(operation, names)
        await aiogpu.synchronize()

    for operation in each(IN_PLACE):
        await asyncio.create_task(work(operation))
        latches = []
        task = asyncio.create_task(hog())
        await turns()
        await asyncio.create_task(work(operation))
        stuck += [operation] * latches[0].done()
        latches[0].release()
        await task
    assert stuck == []


async def test_a_new_process_makes_streams_beside_a_long_kernel():
    program = """
        import asyncio, aiogpu
        from aiogpu.testing import Latch, delay

        async def hog():
            global latch
            await (latch := Latch(5))

        async def job():
            await delay(0.001)

        async def main():
            task = asyncio.create_task(hog())
            await asyncio.gather(*(job() for _ in range(120)))
            print(latch.done())
            latch.release()

        aiogpu.run(main())
    """
    assert python(program, AIOGPU_BACKEND="cuda").stdout == "False\n"


async def test_the_global_generator_repeats_no_numbers(xp):
    async def draw():
        return await aiogpu.download(xp.random.rand(1 << 18))

    await draw()
    delay(SLOW)
    numbers = np.concatenate(await asyncio.gather(*(draw() for _ in range(8))))
    assert np.unique(numbers).size > 0.999 * numbers.size


async def test_the_user_can_capture_a_graph(xp):
    x, stream = await old_array(), xp.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        x += x * 2.0 + 1.0
        graph = stream.end_capture()
    for _ in range(2):
        aiogpu.launch(graph.launch)
    assert await read(x) == 4


@pytest.mark.parametrize(
    "kind", ["managed", pytest.param("async", marks=pytest.mark.hardware("stream-ordered pools"))]
)
async def test_managed_memory_and_the_drivers_pool(xp, kind):
    cuda = xp.cuda
    pool = cuda.MemoryPool(cuda.malloc_managed) if kind == "managed" else cuda.MemoryAsyncPool()
    with cuda.using_allocator(pool.malloc):
        x = xp.full(1 << 20, 2.0)
    assert await read(x + x) == 4


async def test_arrays_go_both_ways_with_no_wait_on_the_host(xp):
    torch = pytest.importorskip("torch")
    x, tensor = await old_array(), torch.zeros(4, dtype=torch.float64, device="cuda")
    other = torch.cuda.Stream()
    tensor.add_(0.0), tensor + 1.0, torch.cuda.synchronize()  # loads the kernels

    class Produced:
        @property
        def __cuda_array_interface__(self):
            return {**tensor.__cuda_array_interface__, "version": 3, "stream": other.cuda_stream}

    for convert in (lambda: xp.asarray(Produced()), lambda: xp.from_dlpack(tensor)):
        x.fill(0.0), tensor.zero_(), torch.cuda.synchronize()
        with Latch() as latch:
            x.fill(1.0)
            assert x.__cuda_array_interface__["stream"] == aiogpu.current_stream().ptr
            with torch.cuda.stream(other):
                tensor.add_(torch.from_dlpack(x))
                back = convert()
            result = back + 1.0
            assert not latch.done()
        assert await read(result) == 2


async def test_streams_go_both_ways(xp):
    torch = pytest.importorskip("torch")
    assert aiogpu.current_stream().__cuda_stream__() == (0, aiogpu.current_stream().ptr)
    x, theirs = await old_array(), torch.cuda.Stream()
    with Latch() as latch:
        x.fill(1.0)
        with xp.cuda.Stream.from_external(theirs):
            y = x + 1.0
        assert not latch.done()
    assert await read(y) == 2


async def test_triton_runs_on_the_tasks_stream(xp):
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    globals()["tl"] = pytest.importorskip("triton.language")

    @triton.jit
    def increment(pointer):
        at = pointer + tl.arange(0, 4)  # noqa: F821
        tl.store(at, tl.load(at) + 1)  # noqa: F821

    x, latches = await old_array(), []
    torch.cuda.init()
    tensor = torch.from_dlpack(x)
    await aiogpu.launch(increment[(1,)], tensor)

    async def hog():
        latches.append(Latch())

    task = asyncio.create_task(hog())
    await turns()
    delay(SLOW)
    x.fill(5.0)
    await promptly(aiogpu.launch(increment[(1,)], tensor))
    assert not latches[0].done()
    latches[0].release()
    await task
    assert await read(x) == 6


async def test_pytorch_runs_on_the_tasks_stream(xp):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(64, 64).cuda().double().requires_grad_(False)
    x, latches = await old_array((64, 64)), []
    tensor = torch.from_dlpack(x)
    expected = model(tensor + 1)
    await aiogpu.launch(model, tensor)

    async def hog():
        latches.append(Latch())

    async def infer():
        await aiogpu.launch(model, tensor)
        await turns()
        delay(SLOW)
        x.fill(1.0)
        return await aiogpu.launch(model, tensor)

    await asyncio.create_task(infer())
    x.fill(0.0)
    task = asyncio.create_task(hog())
    result = await promptly(asyncio.create_task(infer()))
    assert not latches[0].done()
    latches[0].release()
    await task
    assert torch.equal(result, expected)
    stream = await aiogpu.to_thread(lambda: torch.cuda.current_stream().cuda_stream)
    assert stream == aiogpu.current_stream().ptr
