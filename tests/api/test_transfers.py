"""`upload`, `download` and `empty_pinned`."""

import asyncio
import itertools

import numpy as np
import pytest

import aiogpu
from aiogpu import download, empty_pinned, launch, synchronize, upload
from aiogpu.testing import Latch, delay
from tests import softgpu
from tests.helpers import SLOW, cancel, fill_slowly, old_array, promptly, read, small_job, turns

pytestmark = pytest.mark.usefixtures("installed")

LARGE = 700_001  # float64 elements: several pieces for the threads
MEDIUM = 300_001  # several pieces for the loop itself, on a GPU
SIZES = [4, MEDIUM, LARGE]
DTYPES = [*"?bBhHiIqQefdFD"]


def pinned(array):
    copy = empty_pinned(array.shape, array.dtype)
    copy[...] = array
    return copy


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "contiguous": lambda a: a,
    "transposed": lambda a: a.T,
    "permuted": lambda a: a.transpose(1, 0, 2),
    "strided": lambda a: a[:, ::2, 1:],
    "reversed": lambda a: a[::-1, :, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "read-only": read_only,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "0-d": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
    "pinned": pinned,
    "pinned, transposed": lambda a: pinned(a).T,
    "pinned, strided": lambda a: pinned(a)[:, ::2],
}


def sample(width, dtype=float):
    return (np.arange(2 * 3 * width).reshape(2, 3, width) % 101).astype(dtype)


async def check_round_trip(host):
    x = await upload(host)
    back = await download(x)
    assert type(back) is np.ndarray
    assert back.flags.writeable and back.flags.c_contiguous
    assert back.dtype == x.dtype == np.asarray(host).dtype.newbyteorder("=")
    np.testing.assert_array_equal(back, host)
    assert back.shape == np.shape(host)


@pytest.mark.parametrize("width", [5, 50_001, 300_001])
async def test_every_layout(width):
    for layout in LAYOUTS.values():
        await check_round_trip(layout(sample(width)))


async def test_every_dtype_in_either_byte_order():
    for dtype, order in itertools.product(DTYPES, "<>"):
        await check_round_trip(sample(5, np.dtype(dtype).newbyteorder(order)))


async def test_lists_scalars_and_records():
    records = np.array([(1, 2.5), (3, 4.5)], [("id", ">i4"), ("mass", "<f4")])
    for host in ([[1, 2], [3, 4]], [], (1.5, 2), 3, np.float32(2), records):
        await check_round_trip(host)


@pytest.mark.parametrize("size", SIZES)
async def test_a_memory_mapped_file(size, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(size, dtype=float))
    x = await upload(np.load(tmp_path / "a.npy", mmap_mode="r"))
    out = np.lib.format.open_memmap(tmp_path / "b.npy", "w+", float, (size,))
    assert await download(x, out=out) is out
    np.testing.assert_array_equal(out, np.arange(size))


@pytest.mark.parametrize("width", [5, 50_001, 100_001])
async def test_every_layout_of_out(width, xp):
    views = [lambda a: a, lambda a: a.T, lambda a: a[:, ::2, 1:]]
    for on_host, on_device in itertools.product(views, repeat=2):
        shape = on_device(sample(width)).shape
        values = np.random.default_rng(0).random(shape)
        out = on_device(xp.zeros((2, 3, width)))
        assert await upload(values, out=out) is out
        for make in (np.zeros, empty_pinned, lambda shape: np.zeros(shape, ">f8")):
            padded = (shape[0], 2 * shape[1], shape[2] + 1)
            target = on_host(make([shape, shape[::-1], padded][views.index(on_host)]))
            assert await download(out, out=target) is target
            np.testing.assert_array_equal(target, values)


@pytest.mark.parametrize("make", [np.zeros, empty_pinned])
@pytest.mark.parametrize("size", [4, 100_000, 400_000])
async def test_records_that_the_host_lays_out_otherwise(xp, size, make):
    fields = [("id", "i2"), ("at", "f4", (3,))]
    packed, aligned = np.dtype(fields), np.dtype(fields, align=True)
    swapped = np.dtype([("id", "i2"), ("at", ">f4", (3,))])
    for ours, devices in ((packed, aligned), (aligned, packed), (swapped, packed)):
        host, back = make(size, ours), make(size, ours)
        host["id"], host["at"] = np.arange(size) % 101, (1, 2, 3)
        for x in (await upload(host), await upload(host, out=xp.empty(size, devices))):
            assert (await download(x) == host).all()
            assert (await download(x, out=back) == host).all()
            back[...] = 0


@pytest.mark.parametrize("make", [np.zeros, empty_pinned])
@pytest.mark.parametrize("size", [4, 300_000, 900_000])
async def test_a_download_to_some_fields_leaves_the_others(size, make):
    table = make(size, [("id", "i4"), ("x", "f4")])
    table[...] = 1, 2
    x = await upload(table[["x"]])
    table[...] = 3, 0
    await download(x, out=table[["x"]])
    assert np.unique(table).tolist() == [(3, 2)]


@pytest.mark.parametrize("make", [np.zeros, empty_pinned])
@pytest.mark.parametrize("size", [(), (4,), (2, 50_000)])
async def test_an_upload_or_a_copy_to_some_fields_leaves_the_others(size, make):
    host = make(size, [("id", "i1"), ("x", "f4"), ("y", "f8")])
    host[...] = 1, 2, 3
    table = await upload(host)
    host[...] = 4, 5, 6
    await upload(host[["id", "y"]].T, out=table[["id", "y"]].T)
    assert np.unique(await download(table)).tolist() == [(4, 2, 6)]
    host[...] = 7, 8, 9
    await aiogpu.copy((await upload(host))[["x"]], out=table[["x"]])
    assert np.unique(await download(table)).tolist() == [(4, 8, 6)]


async def test_a_copy_between_records_that_are_padded_differently(xp):
    fields = [("id", "i1"), ("at", [("n", "i2"), ("x", "f8")], (2,))]
    host = np.zeros(5, fields)
    host["id"], host["at"]["n"], host["at"]["x"] = range(5), (1, 2), (3, 4)
    aligned = await aiogpu.copy(await upload(host), out=xp.empty(5, np.dtype(fields, align=True)))
    await aiogpu.copy(aligned[:-1], out=aligned[1:])
    assert (await download(aligned) == host[[0, 0, 1, 2, 3]]).all()


@pytest.mark.backends("cuda")
async def test_a_copy_does_not_swap_a_records_bytes(xp):
    little, big = (xp.empty(3, np.dtype([("x", kind)])) for kind in ("<f4", ">f4"))
    with pytest.raises(TypeError, match="cannot swap"):
        aiogpu.copy(little, out=big)


@pytest.mark.parametrize("size", [6, 400_000])
async def test_records_that_cupys_kernels_refuse(size):
    host = np.zeros((size, 2), [("id", "i1"), ("at", "f4", (3,))])
    host["at"] = np.arange(host.size * 3).reshape(size, 2, 3)
    x = await upload(host)
    for view in (lambda a: a.T, lambda a: a[::2]):
        assert (await download(view(x)) == view(host)).all()
        assert (await download(await aiogpu.copy(view(x))) == view(host)).all()
    await upload(host[:, 1], out=x[:, 0])
    assert (await download(x) == host[:, 1:]).all()


async def test_a_list_takes_the_dtype_of_out(xp):
    out = await upload([1, 2], out=xp.zeros(2, np.float32))
    assert (await download(out)).tolist() == [1.0, 2.0]
    with pytest.raises(TypeError, match="needs dtype float64"):
        upload([1.5, 2], out=xp.zeros(2, np.int32))
    with pytest.raises(OverflowError):
        upload([1, 300], out=xp.zeros(2, np.uint8))


@pytest.mark.parametrize("host", [np.asarray, pinned])
@pytest.mark.parametrize("size", SIZES)
class TestStreamOrder:
    @pytest.mark.parametrize("busy", [False, True])
    async def test_work_after_an_upload_sees_it(self, size, host, busy):
        x = await old_array(size)
        alias, values = x[...], host(np.full(size, 2.0))
        if busy:
            fill_slowly(x)
        upload(values, out=x)
        alias += 1.0
        assert await read(x) == 3

    async def test_a_child_sees_an_upload(self, size, host):
        x, values = await old_array(size), host(np.full(size, 2.0))
        fill_slowly(x)
        upload(values, out=x)
        assert await asyncio.create_task(read(x)) == 2

    async def test_work_before_an_upload_does_not_see_it(self, size, host):
        x, values = await old_array(size), host(np.full(size, 2.0))
        delay(SLOW)
        before = launch(x.copy)
        await upload(values, out=x)
        assert await read(await before) == 0

    async def test_a_download_does_not_see_later_work(self, size, host):
        x, out = await old_array(size), host(np.zeros(size))
        fill_slowly(x)
        fresh = download(x)
        download(x, out=out)
        launch(x.fill, 2.0)
        await synchronize()
        assert (fresh.result() == 1).all() and (out == 1).all()

    async def test_through_one_host_buffer(self, size, host):
        x, y, buffer = await old_array(size), await old_array(size), host(np.zeros(size))
        fill_slowly(x)
        download(x, out=buffer)
        upload(buffer[::-1], out=y)
        launch(x.fill, 2.0)
        download(x, out=buffer)
        assert await read(y) == 1
        assert (buffer == 2).all()

    async def test_the_loop_runs_on_behind_a_stalled_stream(self, size, host):
        x, values, out = await old_array(size), host(np.ones(size)), host(np.zeros(size))

        async def stalled():
            latches.append(Latch())
            return await asyncio.gather(upload(values), upload(values, out=x), download(x, out=out))

        latches = []
        task = asyncio.create_task(stalled())
        await asyncio.sleep(SLOW)
        await promptly(small_job())
        assert not latches[0].done()
        latches[0].release()
        await task
        assert (out == 1).all()

    async def test_a_cancelled_transfer_keeps_its_buffers(self, size, host):
        x = await old_array(size)

        async def abandoned():
            delay(SLOW)
            await upload(host(np.full(size, 2.0)), out=x)

        task = asyncio.create_task(abandoned())
        await turns()
        await cancel(task)
        litter = [host(np.full(size, 9.0)) for _ in range(3)]
        assert await read(x) == 2
        assert all((array == 9).all() for array in litter)


@pytest.mark.parametrize("brief", [True, False])
async def test_a_small_download_to_out_on_an_idle_stream(monkeypatch, brief):
    """It is first tried in the hope that it ends at once."""
    x, out = await upload(np.arange(4.0)), np.zeros(8)

    def spin(event):
        return brief and not event.block()

    monkeypatch.setattr(type(synchronize().event), "spin_until_done", spin)
    download(x, out=out[::2])
    await synchronize()
    assert out.tolist() == [0, 0, 1, 0, 2, 0, 3, 0]


async def test_tasks_upload_into_parts_of_one_array():
    whole = await old_array((4, LARGE))

    async def part(row):
        await upload(np.full(LARGE, float(row)), out=whole[row])

    await asyncio.gather(*map(part, range(4)))
    assert [await read(whole[row]) for row in range(4)] == [0, 1, 2, 3]


async def test_results_do_not_share_memory():
    host = np.zeros(LARGE)
    x = await upload(host)
    host[:] = 5
    kept = []
    for _ in range(4):
        kept.append((await download(x))[10:])
        x += 1.0
    assert [set(np.unique(array)) for array in kept] == [{0}, {1}, {2}, {3}]


@pytest.mark.softgpu
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("size", [4, 30_000, MEDIUM, LARGE])
async def test_copies_use_pinned_memory_and_never_the_default_stream(size):
    """Pageable memory would block the loop, and the default stream would hold up every task."""

    async def round_trip(step):
        x = await upload(np.ones(size)[::step])
        x += 1.0
        await aiogpu.launch(x.fill, 3.0)
        assert (await download(x) == 3).all()
        assert (await download(x, out=np.empty(size)[::step]) == 3).all()

    before = softgpu.pageable_copies(), softgpu.default_stream_calls()
    await asyncio.gather(round_trip(1), round_trip(2))
    assert (softgpu.pageable_copies(), softgpu.default_stream_calls()) == before


@pytest.mark.backends("cuda")
class TestPinnedMemoryIsBounded:
    async def test_by_downloads_that_are_kept(self, backend):
        pool = backend.transfers.results
        pool.limit = 16 << 20
        x = await old_array(LARGE)
        kept = []
        for value in range(8):
            x.fill(float(value))
            kept.append(await download(x))
        assert pool.reserved == pool.limit
        assert [array.min() + array.max() for array in kept] == list(range(0, 16, 2))
        kept.clear()
        aiogpu.memory()  # frees what was dropped
        assert pool.lease(pool.limit, grow=False) is not None

    async def test_behind_a_stalled_stream(self, backend):
        pool = backend.transfers.staging
        pool.limit = 4 << 20

        async def other():
            for value in range(40):
                assert await read(await upload(np.full(30_000, float(value)))) == value

        task = asyncio.create_task(other())
        with Latch():
            stalled = [upload(np.full(30_000, float(value))) for value in range(20)]
            await promptly(task)
        assert pool.reserved == pool.limit
        assert [await read(await queued) for queued in stalled] == list(range(20))


@pytest.mark.parametrize(
    ("call", "error", "hint"),
    [
        (lambda x: upload(x), TypeError, "on the device already"),
        (lambda x: upload(["a"]), TypeError, "dtype <U1"),
        (lambda x: upload(None), TypeError, "dtype object"),
        (lambda x: upload(np.zeros(2, "M8[s]")), TypeError, "datetime64"),
        (lambda x: upload([[1], [2, 3]]), ValueError, "inhomogeneous"),
        (lambda x: upload(np.ma.masked_equal([1, 2], 1)), TypeError, "lose the mask"),
        (lambda x: upload(np.zeros(4), out=np.zeros(4)), TypeError, "takes a device array"),
        (lambda x: upload(np.zeros(3), out=x), ValueError, r"needs shape \(3,\)"),
        (lambda x: upload(np.zeros(4, "f"), out=x), TypeError, "needs dtype float32"),
        (lambda x: download(np.zeros(4)), TypeError, "on the host already"),
        (lambda x: download([1]), TypeError, "not a list"),
        (lambda x: download(x, out=x), TypeError, "takes a NumPy array"),
        (lambda x: download(x, out=np.zeros(5)), ValueError, r"needs shape \(4,\)"),
        (lambda x: download(x, out=np.zeros(4, "i")), TypeError, "needs dtype float64"),
        (lambda x: download(x, out=read_only(np.zeros(4))), ValueError, "read-only"),
        (lambda x: empty_pinned(-1), ValueError, "0 or more"),
        (lambda x: empty_pinned(2, object), TypeError, "dtype object"),
    ],
)
async def test_bad_input_queues_nothing(backend, call, error, hint):
    x = await old_array()
    before = [stream.seq for stream in backend.streams]
    with pytest.raises(error, match=hint):
        call(x)
    assert [stream.seq for stream in backend.streams] == before


async def test_downloading_a_launch_says_to_await_it(xp):
    with pytest.raises(TypeError, match="await it first"):
        aiogpu.download(launch(xp.zeros, 4))
