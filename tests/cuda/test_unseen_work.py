"""Work whose memory no hook sees is in order, and costs overlap only where it must."""

import asyncio
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import aiogpu
from aiogpu._runtime import unseen
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW, fill_slowly, old_array, promptly, python, read, small_job, turns

pytestmark = [
    pytest.mark.usefixtures("installed", "nothing_has_escaped"),
    pytest.mark.backends("cuda"),
]

SOURCE = """struct Ends { const double* source; double* target; };
extern "C" __global__ void move(const double* a, double* b) { b[threadIdx.x] = a[threadIdx.x]; }
extern "C" __global__ void by_struct(const Ends* e) { e->target[threadIdx.x] = *e->source; }"""
BY_TABLE = 'extern "C" __global__ void k(double* const* t) { t[1][threadIdx.x] = t[0][0]; }'


@pytest.fixture
def nothing_has_escaped(backend):
    unseen.start(older_arrays=False)


@pytest.fixture
def foreign_copy(xp):
    """Another library's kernel launch, which passes no hook."""
    function = xp.RawKernel(SOURCE, "move").kernel

    def copy(source, target, stream):
        words = (ctypes.c_size_t * 2)(source, target)
        start = ctypes.addressof(words)
        pointers = (ctypes.c_size_t * 2)(start, start + 8)
        geometry = (1, 1, 1, 4, 1, 1, 0)
        xp.cuda.driver.launchKernel(function.ptr, *geometry, stream, ctypes.addressof(pointers), 0)

    return copy


@pytest.fixture
def ways(xp, foreign_copy):
    """Each takes two addresses at set-up, and returns a coroutine function that copies."""
    from cupy_backends.cuda.libs import cublas

    def on_a_lent_stream(stream_of, around=lambda call: call()):
        def prepare(source, target):
            async def copy():
                stream = stream_of()
                await turns(2)  # so that the step shows nothing
                delay(SLOW)
                around(lambda: foreign_copy(source, target, stream))

            return copy

        return prepare

    def plain(make):
        def prepare(source, target):
            call = make(source, target)

            async def copy():
                await turns(2)
                delay(SLOW)
                call()

            return copy

        return prepare

    def table_for(kernel):
        def make(*addresses):
            table = xp.array(addresses, np.uint64)
            return lambda: kernel((1,), (4,), (table,))

        return plain(make)

    def by_cublas(source, target):
        one, zero = np.ones(1), np.zeros(1)
        term = lambda factor: (factor.ctypes.data, source, 4)  # noqa: E731
        return lambda: cublas.dgeam(
            xp.cuda.device.get_cublas_handle(), 0, 0, 4, 1, *term(one), *term(zero), target, 4
        )

    def by_the_runtime(source, target):
        runtime, stream = xp.cuda.runtime, xp.cuda.Stream(non_blocking=True)
        kind = runtime.memcpyDefault
        return lambda: runtime.memcpy2DAsync(target, 32, source, 32, 32, 1, kind, stream.ptr)

    def by_elementwise(*addresses):
        table = xp.array(addresses, np.uint64)
        code = "((double*)t[1])[i] = *(double*)t[0]"
        return lambda: xp.ElementwiseKernel("raw uint64 t", "", code, "by_table")(table, size=4)

    def in_a_with_block(source, target):
        stream = xp.cuda.Stream(non_blocking=True)
        ptr = stream.ptr

        async def copy():
            with stream:
                await turns(2)
                delay(SLOW)
                foreign_copy(source, target, ptr)

        return copy

    def after_a_scope(call):
        with aiogpu.priority("high"):
            xp.zeros(1)
        call()

    def in_a_graph(*addresses):
        table, kernel = xp.array(addresses, np.uint64), xp.RawKernel(BY_TABLE, "k")

        @aiogpu.graph
        async def replayed(table):
            kernel((1,), (4,), (table,))

        async def copy():
            await turns(2)
            delay(SLOW)
            await replayed(table)

        return copy

    ours = lambda: aiogpu.current_stream().ptr  # noqa: E731
    return {
        "current_stream": on_a_lent_stream(ours),
        "get_current_stream": on_a_lent_stream(lambda: xp.cuda.get_current_stream().ptr),
        "__cuda_stream__": on_a_lent_stream(lambda: aiogpu.current_stream().__cuda_stream__()[1]),
        "a launch": on_a_lent_stream(ours, aiogpu.launch),
        "after a scope": on_a_lent_stream(ours, after_a_scope),
        "the user's stream": in_a_with_block,
        "cuBLAS": plain(by_cublas),
        "a stream that is only named": plain(by_the_runtime),
        "a table": table_for(xp.RawKernel(BY_TABLE, "k")),
        "a struct": table_for(xp.RawKernel(SOURCE, "by_struct")),
        "no source": table_for(xp.RawKernel(BY_TABLE, "k").kernel),
        "ElementwiseKernel": plain(by_elementwise),
        "a graph": in_a_graph,
    }


async def later(count, call, *args):
    await turns(count)
    return call(*args)


async def test_it_is_in_order_with_other_tasks_in_both_directions(xp, ways):
    for name, prepare in ways.items():
        x, y, z = [await old_array() for _ in range(3)]
        first, second = prepare(x.data.ptr, y.data.ptr), prepare(y.data.ptr, z.data.ptr)
        for _ in range(3):  # loads the kernels, and captures the graphs
            for copy in (first, second):
                await asyncio.create_task(copy())
        *_, seen, _ = await asyncio.gather(
            later(1, fill_slowly, x), first(), second(), later(4, z.copy), later(4, x.fill, 2.0)
        )
        assert await read(seen) == 1, name


@pytest.mark.softgpu
@pytest.mark.racy
async def test_without_the_rule_it_would_race(xp, ways, monkeypatch):
    monkeypatch.setattr(unseen._Device, "before_unseen_work", lambda *_: ())
    x, y = xp.ones(4), await old_array()
    copy = ways["current_stream"](x.data.ptr, y.data.ptr)
    await aiogpu.synchronize()
    _, seen = await asyncio.gather(copy(), later(4, y.copy))
    assert await read(seen) == 0


@pytest.mark.parametrize("take", ["__dlpack__", "__cuda_array_interface__"])
async def test_a_views_address_gives_away_all_of_its_block(xp, foreign_copy, take):
    x, y = await old_array(8), await old_array()
    start = x._aiogpu_data.ptr

    async def lender():
        x[:1].__dlpack__() if take == "__dlpack__" else getattr(x[:1], take)
        foreign_copy(start + 32, y.data.ptr, aiogpu.current_stream().ptr)

    await asyncio.gather(later(0, fill_slowly, x[4:]), lender())
    assert await read(y) == 1


@pytest.mark.parametrize("kind", ["const double**", "Kept*"])
async def test_an_address_that_only_a_kernel_has_taken(xp, kind):
    module = xp.RawModule(
        code=f"""typedef struct {{ const double* p; }} Kept; extern "C" {{
        __global__ void keep({kind} t, const double* x) {{ *(const double**)t = x; }}
        __global__ void use({kind} t, double* y) {{ y[threadIdx.x] = **(const double**)t; }} }}"""
    )
    keep, use = (partial(module.get_function(name), (1,), (4,)) for name in ("keep", "use"))
    table, x, y = xp.zeros(1), await old_array(), await old_array()
    keep((table, x)), use((table, y))
    await asyncio.gather(later(0, fill_slowly, x), later(0, use, (table, y)))
    assert await read(y) == 1


async def test_in_a_thread(xp, foreign_copy):
    x, y = await old_array(), await old_array()
    ends = x.data.ptr, y.data.ptr
    await aiogpu.synchronize()

    def copy():
        stream = xp.cuda.get_current_stream().ptr
        foreign_copy(*ends, stream)

    with ThreadPoolExecutor(1) as pool:
        for value in (1.0, 2.0):
            delay(SLOW)
            x.fill(value)
            pool.submit(copy).result()
            x.fill(0.0)
            assert await read(y) == value


async def test_a_stream_that_was_lent_in_to_thread(xp, foreign_copy):
    x, y = await old_array(), await old_array()
    ends = x.data.ptr, y.data.ptr

    async def lender():
        stream = await aiogpu.to_thread(lambda: aiogpu.current_stream().ptr)
        go.append(True)
        while go:
            await turns(1)
        await aiogpu.to_thread(foreign_copy, *ends, stream)

    go = []
    task = asyncio.create_task(lender())
    while not go:
        await turns(1)
    fill_slowly(x)
    go.clear()
    await task
    assert await read(y) == 1


@pytest.mark.gpu
def test_an_array_that_was_wrapped_before_the_backend_started():
    program = """
        import asyncio, aiogpu, cupy, numpy as np
        x = cupy.zeros(1)
        table = cupy.array([x.data.ptr], np.uint64)
        add = cupy.RawKernel('extern "C" __global__ void k(double* const* t) { **t += 1; }', "k")
        async def count():
            for _ in range(5):
                add((1,), (1,), (table,))
                await asyncio.sleep(0)
        async def main():
            await asyncio.gather(count(), count(), count())
            print(x.item())
        aiogpu.run(main())"""
    assert python(program, AIOGPU_BACKEND="cuda").stdout == "15.0\n"


async def test_a_steps_cost_does_not_grow_with_the_escaped_arrays(xp):
    async def calls_beside(count):
        arrays, calls = [xp.empty(1) for _ in range(count)], []
        assert all(array.data.ptr for array in arrays) and aiogpu.current_stream().ptr
        await aiogpu.synchronize()
        await turns()
        sys.setprofile(lambda *event: calls.append(None))
        await turns()
        sys.setprofile(None)
        return len(calls)

    assert await calls_beside(500) < 1.2 * await calls_beside(1)


class TestOverlap:
    """Each runs beside a task that has lent its stream, and whose work does not end."""

    @pytest.fixture
    def stall(self):
        latches = []

        async def lender():
            aiogpu.current_stream().ptr  # noqa: B018
            latches.append(Latch(60))

        async def start():
            tasks.append(asyncio.create_task(lender()))
            await turns()

        tasks = []
        yield start
        for latch in latches:
            latch.release()

    @staticmethod
    async def lend_and_work():
        aiogpu.current_stream().ptr  # noqa: B018
        await small_job()

    async def test_lenders_with_no_array_at_stake(self, xp, stall):
        x = await old_array()
        xp.linalg.norm(x), x.copy().data.ptr  # CuPy's own business, and an array that is gone
        await aiogpu.synchronize()
        await stall()
        await promptly(asyncio.create_task(self.lend_and_work()))

    async def test_work_on_other_arrays(self, xp, stall):
        x, y, where = await old_array(), await old_array(), xp.arange(4)
        kernel = xp.RawKernel(SOURCE, "move")  # its module has a struct of pointers

        async def job():
            stream = aiogpu.current_stream()
            stream.wait_event(stream.record()), repr(stream), stream.done, {stream}
            kernel((1,), (4,), (y[where][[0, 1, 2, 3]] @ xp.eye(4), y))
            await aiogpu.download(y)

        await asyncio.create_task(job())
        x.data.ptr  # noqa: B018
        await aiogpu.synchronize()
        await stall()
        await promptly(asyncio.create_task(job()))

    async def test_seen_work_on_escaped_arrays(self, xp):
        x, y = await old_array(), await old_array()
        assert x.data.ptr != y.data.ptr
        await asyncio.create_task(self.lend_and_work())
        await aiogpu.synchronize()
        latches = []
        hog = asyncio.create_task(later(0, lambda: latches.append(Latch()) or x.fill(1.0)))
        await turns()
        await promptly(asyncio.create_task(read(y)))
        latches[0].release()
        await hog

    @pytest.mark.devices(2)
    async def test_lenders_on_two_devices(self, xp, stall):
        with aiogpu.device(1):
            await small_job()
            y = await old_array()
            y.data.ptr  # noqa: B018
        x = await old_array()
        x.data.ptr  # noqa: B018
        await aiogpu.synchronize()
        await stall()
        with aiogpu.device(1):
            await promptly(asyncio.create_task(self.lend_and_work()))


async def test_a_kernel_may_go_past_its_view(xp):
    x, y = await old_array(8), await old_array()
    move = xp.RawKernel(SOURCE, "move")
    move((1,), (4,), (x, y))
    await asyncio.gather(later(0, fill_slowly, x[5:]), later(0, move, (1,), (4,), (x[4:5], y)))
    assert (await aiogpu.download(y)).tolist() == [0, 1, 1, 1]


async def test_kernels_that_keep_to_their_views_overlap(xp):
    x, ones, latches = await old_array(8), xp.ones(4), []
    move = partial(xp.RawKernel(SOURCE, "move"), (1,), (4,))
    await aiogpu.launch(move, (ones, x))
    hog = asyncio.create_task(later(0, lambda: latches.append(Latch()) or move((ones, x[:4]))))
    await turns()
    await promptly(asyncio.create_task(later(0, move, (ones, x[4:]))))
    latches[0].release()
    await hog


@pytest.mark.gpu
def test_the_host_waits_before_it_uses_unified_memory():
    """These are the calls that `memoryview(x)` makes, on a machine where it works."""
    program = """
        import asyncio, ctypes, aiogpu, cupy
        from aiogpu.testing import delay
        cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
        async def write(x):
            delay(0.1)
            x.fill(1.0)
        async def main(*arrays):
            for x in (*arrays, cupy.zeros(1)):
                x.fill(0.0), await delay(0)
                data = x._aiogpu_data
                task = asyncio.create_task(write(x))
                await asyncio.sleep(0)
                assert data.mem.identity == "ManagedMemory"
                aiogpu.current_stream().synchronize()
                print(ctypes.c_double.from_address(data.ptr).value)
                await task
        aiogpu.run(main(cupy.zeros(1)))"""
    result = python(program, AIOGPU_BACKEND="cuda", CUPY_ENABLE_UMP="1")
    assert result.stdout.split() == ["1.0", "1.0"], result.stderr
