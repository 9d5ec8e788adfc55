"""A large upload gives the values of its call, whatever older views of its array there are."""

import asyncio
import contextlib
import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import aiogpu
from aiogpu import upload
from aiogpu._api.host_views import views_in_reach
from aiogpu.testing import Latch
from tests.helpers import read, turns

pytestmark = pytest.mark.usefixtures("installed")

SIZE = 530_000
KEPT = {}


def write_what_is_kept():
    KEPT["view"][5] = 2


class Writer:
    __slots__ = ("view",)

    def __init__(self, view):
        self.view = view

    def __call__(self):
        self.view[5] = 2


def by_a_global(buffer):
    KEPT["view"] = buffer[:]
    return write_what_is_kept


def by_a_generator(buffer):
    def fill(view):
        view[5] = 2
        yield

    return fill(buffer[:]).__next__


def by_a_deep_attribute(buffer):
    ring = SimpleNamespace(slots={"even": [(buffer[::2],)]})
    return lambda: ring.slots["even"][0][0].put(3, 2)


def among_many_objects(buffer):
    many = [SimpleNamespace() for _ in range(20_000)] + [buffer[:]]
    return lambda: many[-1].put(5, 2)


def among_plain_data(buffer):
    records = [{"id": n} for n in range(9000)] + [{"views": [buffer[:]]}]
    return lambda: records[-1]["views"][0].put(5, 2)


LOCKED = [
    lambda buffer: Writer(buffer[3:9]),
    lambda buffer: Writer(buffer.view(np.int64)),
    lambda buffer: Writer(np.asarray(buffer.data)),
    lambda buffer: Writer(np.ma.masked_array(buffer)),
    lambda buffer: Writer(buffer.flat),
    by_a_global,
    by_a_generator,
    by_a_deep_attribute,
    among_plain_data,
]
COPIED = [
    lambda buffer: Writer(buffer.data),
    lambda buffer: Writer((ctypes.c_double * 9).from_buffer(buffer)),
    lambda buffer: Writer(np.lib.stride_tricks.as_strided(buffer, (9,), (8,))),
    among_many_objects,
]


@pytest.mark.parametrize("make", [np.empty, aiogpu.empty_pinned])
async def test_the_tasks_own_write_is_refused_or_comes_too_late(make):
    async def attempt(prepare):
        buffer = make(SIZE)
        buffer[:] = 1
        write, refused = prepare(buffer), False
        with Latch():
            queued = upload(buffer)
            try:
                write()
            except ValueError as error:
                refused = "read-only" in str(error)
        assert await read(await queued) == 1
        with contextlib.suppress(StopIteration):
            write()  # it is writable again
        KEPT.clear()
        return refused

    refusals = [await asyncio.create_task(attempt(prepare)) for prepare in LOCKED + COPIED]
    assert refusals == [True] * len(LOCKED) + [False] * len(COPIED)


async def test_the_memory_under_an_array_is_a_view_too():
    memory = bytearray(8 * SIZE)
    with Latch():
        queued = upload(np.frombuffer(memory))
        memory[40] = 1
    assert await read(await queued) == 0


async def test_views_of_other_elements_stay_writable():
    pairs = np.ones((SIZE, 2))
    left, right = pairs.T
    with Latch():
        queued = upload(left)
        right[:] = 2
        assert not left.flags.writeable
    assert await read(await queued) == 1


def by_index(ring):
    for n in range(2):
        ring[n] = n
        yield upload(ring[n])


def by_a_name_for_the_slot(ring):
    for n, slot in enumerate(ring):
        slot[:] = n
        yield upload(slot)


def by_an_output(ring):
    loader = SimpleNamespace(ring=ring)
    for n in range(2):
        np.add(0, n, out=loader.ring[n])
        yield upload(loader.ring[n])


@pytest.mark.parametrize("fill", [by_index, by_a_name_for_the_slot, by_an_output])
async def test_a_task_may_fill_the_next_part_of_an_array(fill):
    with Latch():
        queued = list(fill(np.empty((2, SIZE))))
    assert [await read(await each) for each in queued] == [0, 1]


async def test_what_nothing_writes_is_not_copied_on_the_loop():
    data, results, names = np.ones((2, SIZE)), np.zeros((2, SIZE)), ["name"] * 20_000
    data[0] = 1
    with Latch():
        queued = upload(data[0])
        results[0] = len(names)
        assert not data.flags.writeable
    assert await read(await queued) == 1
    data[0] = 2


def test_a_file_that_is_mapped_for_reading_needs_no_search(tmp_path):
    np.save(tmp_path / "ones.npy", np.ones(SIZE))
    records = [SimpleNamespace() for _ in range(20_000)]
    for mode in ("r", "r+"):
        mapped = np.load(tmp_path / "ones.npy", mmap_mode=mode)
        assert views_in_reach(mapped[1:])[1] == (mode == "r") and records


async def test_another_tasks_write_to_a_mapped_file_is_an_error(tmp_path):
    async def send():
        return await upload(mapped[0])

    mapped = np.memmap(tmp_path / "ring", float, "w+", shape=(2, SIZE))
    with Latch():
        task = asyncio.create_task(send())
        await turns()
        mapped[0] = 1
    with pytest.raises(aiogpu.AiogpuError, match="changed through another view"):
        await task


async def test_after_a_timeout(xp):
    whole, x = np.ones(2 * SIZE), xp.zeros(SIZE)
    view = whole[:9]
    with Latch():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await upload(whole[:SIZE], out=x)
        for name in (view, whole):
            with pytest.raises(ValueError, match="read-only"):
                name[5] = 2
    assert await read(x) == 1
    view[5] = whole[6] = 2


async def test_an_upload_that_is_awaited_at_once_copies_nothing_on_the_loop():
    buffer = np.ones(SIZE)
    view = buffer.data  # which would otherwise call for a copy

    async def stalled():
        latches.append(Latch())
        await upload(buffer)

    latches = []
    task = asyncio.create_task(stalled())
    await turns()
    assert not buffer.flags.writeable
    np.asarray(view)[:] = 2
    latches[0].release()
    with pytest.raises(aiogpu.AiogpuError, match="changed through another view"):
        await task


async def test_the_search_keeps_no_variable_alive_and_spares_locals():
    dropped = np.ones(4)
    reference = weakref.ref(dropped)
    queued = upload(np.ones(SIZE))
    del dropped
    gc.collect()
    assert reference() is None
    names = locals()
    second = upload(np.ones(SIZE))
    assert names["queued"] is queued
    await asyncio.gather(queued, second)
