"""CuPy's whole range of operations, graphs and PyTorch."""

import asyncio

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, old_array, promptly, python, read, turns

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]

OPERATIONS = """
x + 1; o * x; o < x; -x; cp.sin(x); x.sum(); cp.sum(x, 0); cp.mean(x); cp.var(x); cp.argmax(x)
x @ o; o @ x; cp.matmul(o, x); x.dot(o); o.dot(x); cp.dot(o, x); cp.einsum("ij,jk", o, x)
cp.tensordot(o, x); cp.inner(o, x); cp.outer(o[0], x); cp.kron(o[:2, :2], x); cp.trace(x)
cp.fft.fft(x); cp.fft.rfft2(x); fft.fft2(x); ndimage.gaussian_filter(x, 1); cp.linalg.norm(x)
1 - x; x[::2] + 0; x.view() + 0; x.reshape(16, -1) + 0; cp.linalg.cholesky(x + 128 * cp.eye(64))
x.copy(); cp.copy(x); cp.array(x); cp.array([o, x]); cp.asarray(x, "f"); x.astype("f"); x.T + 1
cp.asfortranarray(x); cp.ascontiguousarray(x) + 0; cp.ascontiguousarray(x, "f"); copy.deepcopy(x)
x[2:] + 1; x[rows]; cp.take(x, rows); cp.reshape(x, -1) + 0; cp.ravel(x) + 0; cp.transpose(x) + 0
cp.broadcast_to(x, (2, 64, 64)) + 0; cp.broadcast_arrays(o[0], x)[1] + 0; cp.squeeze(x) + 0
cp.moveaxis(x, 0, 1) + 0; cp.rollaxis(x, 1) + 0; cp.expand_dims(x, 0) + 0; cp.flip(x) + 0
cp.concatenate([o, x]); cp.concatenate([o] * 9 + [x]); cp.stack([o, x]); cp.vstack((o, x))
cp.split(x, 2)[1] + 0; cp.tile(x, 2); cp.repeat(x, 2); cp.roll(x, 1); cp.pad(x, 1); cp.diag(x) + 0
cp.sort(x); cp.argsort(x); cp.cumsum(x); cp.median(x); cp.unique(x); cp.histogram(x)[0]
cp.where(o > 0.5, x, o); cp.clip(x, 0, 9); o.clip(x, 9); cp.nonzero(x > 1.5)[0]; cp.diff(x)
cp.asarray(x.get()); cp.asarray(cp.asnumpy(x)); cp.asarray(x.tolist()); cp.from_dlpack(x) + 0
into(lambda y: y.__setitem__(..., x)); into(lambda y: cp.copyto(y, x))
into(lambda y: y.put(rows, x)); into(lambda y: y.__setitem__(o < 9, x.ravel()))
into(lambda y: y.__setitem__(cp.arange(64), x)); into(lambda y: y.__iadd__(x))
into(lambda y: cp.add.at(y, cp.arange(64), x)); twice(x); total(x)
into(lambda y: raw((1,), (64,), (x, y))); into(lambda y: raw.kernel((1,), (64,), (x, y)))
fused(o, x); o.ravel()[i]; o.take(i); cp.take(o, i); o[i, i]; into(lambda y: y.__setitem__(i, 1))
cp.bincount(i); cp.searchsorted(cp.arange(64), i); cp.choose(i, o); o[mask]; cp.compress(mask, o, 0)
(cp.add(o, o, out=x), x)[1]; (o.sum(0, out=i), i)[1]; (cp.matmul(o, o, out=x), x)[1]
(o.take(cp.arange(64), 0, out=x), x)[1]; (cp.cumsum(o, 0, out=x), x)[1]; (o.dot(o, out=x), x)[1]
(cp.concatenate([o[:32], o[32:]], out=x), x)[1]; (cp.copyto(x, o), x)[1]; (o.argmax(0, out=i), i)[1]
"""
SOLVERS = """
cp.linalg.solve(o + 64 * cp.eye(64), x); cp.linalg.svd(x, compute_uv=False); cp.linalg.qr(x)[1]
"""


@pytest.mark.one_loop
@pytest.mark.timeout(400)  # it compiles over a hundred kernels
@pytest.mark.parametrize(
    "operations",
    [OPERATIONS, pytest.param(SOLVERS, marks=pytest.mark.hardware("most of cuSOLVER"))],
    ids=["arrays", "solvers"],
)
async def test_every_operation_waits_for_a_new_array(xp, operations):
    import copy

    from cupyx.scipy import fft, ndimage

    def into(write):
        write(y := xp.zeros((64, 64)))
        return y

    source = 'extern "C" __global__ void c(double*a, double*b) { b[threadIdx.x] = a[threadIdx.x]; }'
    names = {
        "cp": xp,
        "copy": copy,
        "fft": fft,
        "ndimage": ndimage,
        "into": into,
        "o": xp.random.rand(64, 64),
        "rows": xp.arange(8),
        "raw": xp.RawKernel(source, "c"),
        "twice": xp.ElementwiseKernel("T a", "T b", "b = 2 * a", "twice"),
        "total": xp.ReductionKernel("T a", "T b", "a", "a + b", "b = a", "0", "total"),
        "fused": xp.fuse(kernel_name="fused")(lambda a, b: a * b + 1),
    }
    wrong = []
    for operation in (part.strip() for line in operations.splitlines() for part in line.split(";")):
        if not operation:
            continue
        inputs = {"x": xp.random.rand(64, 64) + 1, "i": xp.random.permutation(64)}
        inputs["mask"] = inputs["i"] > 31
        expected = eval(operation, names | {name: a.copy() for name, a in inputs.items()}).get()
        box = {}

        async def make(box=box, inputs=inputs):
            await turns()
            new = {name: xp.zeros_like(array) for name, array in inputs.items()}
            delay(0.005)
            for name, array in inputs.items():
                new[name][...] = array
            box.update(new)

        async def use(box=box, operation=operation):
            while not box:
                await turns(1)
            return eval(operation, names | box)

        _, result = await asyncio.gather(make(), use())
        if result.shape != expected.shape or not np.allclose(result.get(), expected):
            wrong.append(operation)
    assert wrong == []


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

    for operation in IN_PLACE.strip().replace("\n", "; ").split("; "):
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
