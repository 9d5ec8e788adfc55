"""Saving and loading."""

import asyncio
import contextlib
import errno
import os
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import mpi
from aiogpu.halo import Grid, _checkpoints
from tests.halo.programs import LAST, RANK, SIZE, assert_part_of, padded

HOST = np.arange(72.0).reshape(9, 8)


@contextlib.asynccontextmanager
async def shared_folder():
    with tempfile.TemporaryDirectory() if RANK == 0 else contextlib.nullcontext() as folder:
        yield Path(await mpi.broadcast(folder))
        await mpi.barrier()


async def once(function, *args):
    await mpi.barrier()
    if RANK == 0:
        function(*args)
    await mpi.barrier()


async def check_a_save_is_of_the_call_and_loads_on_another_split():
    async with shared_folder() as folder:
        host = np.arange(240.0).reshape(10, 8, 3)
        grid, path = Grid((9, 8), parts=(1, SIZE)), folder / "ü 1.npy"
        u, saves = await grid.scatter(host), []
        for _ in range(3):
            u += 1
            saves.append(asyncio.create_task(grid.save(path, u)))
        u += 1
        await asyncio.gather(*saves)
        assert_array_equal(np.load(path), host + 3, strict=True)
        assert os.listdir(folder) == [path.name]
        other = Grid((9, 8))
        await assert_part_of(other, await other.load(str(path)), padded(host + 3, other))


async def check_saves_and_loads_follow_the_order_of_the_calls():
    async with shared_folder() as folder:
        grid, path = Grid(HOST.shape), folder / "u.npy"

        def save(value):
            return grid.save(path, grid.zeros() + value)

        first = asyncio.create_task(save(1))
        await save(2)
        await first
        assert np.load(path).max() == 2

        saving = asyncio.create_task(save(3))
        assert await grid.max(await grid.load(path)) == 3
        await saving

        loading, late = grid.load(path), save(4)
        await save(5)
        await late
        assert (await grid.max(await loading), np.load(path).max()) == (3, 5)

        save(6).close()
        saving = asyncio.create_task(save(7))
        if RANK == LAST:
            saving.cancel()  # before its first step
        assert await grid.max(await grid.load(path)) == 5
        with pytest.raises(asyncio.CancelledError if RANK == LAST else aiogpu.AiogpuError):
            await saving
        assert os.listdir(folder) == ["u.npy"]


async def check_files_as_numpy_writes_them():
    def write(path, host, version):
        with open(path, "wb") as file:
            np.lib.format.write_array(file, host, version)

    async with shared_folder() as folder:
        grid, path = Grid(HOST.shape, periodic=True), folder / "u.npy"
        for host, version in [
            (np.asfortranarray(HOST), (1, 0)),
            (HOST.astype(">f8"), (2, 0)),
            (np.asfortranarray(HOST.astype(">f2")), (3, 0)),
        ]:
            await once(write, path, host, version)
            field = await grid.load(path)
            assert field.dtype == host.dtype.newbyteorder("=")
            await assert_part_of(grid, field, padded(HOST, grid))


async def check_a_link_and_a_mode_stay():
    async with shared_folder() as folder:
        grid, path, link = Grid(HOST.shape), folder / "u.npy", folder / "latest.npy"
        await once(path.touch, 0o600)
        await once(link.symlink_to, path)
        await grid.save(link, await grid.scatter(HOST))
        assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
        assert_array_equal(np.load(path), HOST)


async def check_an_interrupted_save_leaves_the_old_file():
    async with shared_folder() as folder:
        grid, path = Grid(HOST.shape), folder / "u.npy"
        await once(np.save, path, HOST)
        full = OSError(errno.ENOSPC, "No space left on device")
        with (
            mock.patch("os.fsync", side_effect=full if RANK == LAST else None),
            pytest.raises(OSError, match=r"No space left.*u\.npy"),
        ):
            await grid.save(path, grid.zeros())

        writing, go_on = threading.Event(), threading.Event()
        with mock.patch("os.fsync", lambda _: (writing.set(), go_on.wait(10))):
            saving = asyncio.create_task(grid.save(path, grid.zeros()))
            await asyncio.to_thread(writing.wait, 10)
            await grid.update(grid.zeros())  # the loop is free meanwhile
            if RANK == LAST:
                saving.cancel()
                await asyncio.wait([saving])
            go_on.set()
            with pytest.raises(asyncio.CancelledError if RANK == LAST else aiogpu.AiogpuError):
                await saving
        await assert_part_of(grid, await grid.load(path), padded(HOST, grid))
        assert os.listdir(folder) == ["u.npy"] and not _checkpoints._unfinished


async def check_bad_files_raise_on_every_rank():
    async with shared_folder() as folder:
        grid, path = Grid(HOST.shape), folder / "u.npy"
        with pytest.raises(FileNotFoundError, match=r"u\.npy"):
            await grid.load(path)
        with pytest.raises(FileNotFoundError, match=r"cannot save.*absent/u\.npy"):
            await grid.save(folder / "absent/u.npy", grid.zeros())
        with pytest.raises(ValueError, match="not a regular file"):
            await grid.save(folder, grid.zeros())
        for host, cause in [
            (HOST.T, r"shape \(9, 8\).* not float64 of shape \(8, 9\)"),
            (HOST.astype(str), "needs numbers"),
            (HOST.astype(object), "not an array of numbers"),
        ]:
            await once(np.save, path, host)
            with pytest.raises(ValueError, match=cause):
                await grid.load(path)
        await once(np.save, path, HOST)
        whole = path.read_bytes()
        for data, cause in [
            *((whole[:size], f"truncated, after {size} bytes") for size in (0, 4, 50, 128, 703)),
            (whole.replace(b"'shape'", b"'shape "), "header is damaged"),
            (whole.replace(b"\n", b"\r\n"), "copied as text"),
            (b"1,2\n3,4\n", r"not a \.npy file"),
            (b"PK\x03\x04", r"\.npz archive"),
        ]:
            await once(path.write_bytes, data)
            with pytest.raises(ValueError, match=cause):
                await grid.load(path)
