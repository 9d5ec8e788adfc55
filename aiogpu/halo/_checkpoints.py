"""Fields in ordinary .npy files, of which each rank reads and writes its own part in a thread."""

import asyncio
import contextlib
import math
import os
import secrets
import shutil
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from aiogpu._api.threads import on_the_host
from aiogpu._errors import AiogpuError
from aiogpu._mpi.meetings import Meeting, Team
from aiogpu._mpi.order import has_ended
from aiogpu.halo._fields import Kind, kind_of_whole
from aiogpu.halo._partition import Part, Ranges, as_box
from aiogpu.halo._whole import OwnedCopy, agreement, field_from

T = TypeVar("T")

_unfinished: dict[asyncio.Task[Any], tuple[Path, bool]] = {}  # each one's file, and if it writes


class Save:
    """Writes a draft beside the file, which takes its place once every rank's part is on disk."""

    def __init__(self, team: Team, part: Part, path: str | os.PathLike[str], field: Any) -> None:
        self._team, self._part = team, part
        self._path = Path(path).resolve()  # a link stays a link
        self._copy = copy = OwnedCopy(part, field)
        subject = (*copy.kinds, os.fspath(path))
        self._meeting = agreement(
            team, part, "save()", subject, after=copy.after, problem=copy.problem
        )

    def start(self) -> Coroutine[Any, Any, None]:
        async def save() -> None:
            await asyncio.shield(task)

        self._caller = weakref.ref(saving := save())
        task = _in_order(self._team, self._path, self._run, writes=True)
        return saving

    async def _run(self) -> None:
        await self._meeting
        is_first = self._team.rank == 0
        draft = self._path.with_name(f".{self._path.name[:100]}.{secrets.token_hex(4)}.tmp")
        try:
            theirs, start = (await self._together(self._create if is_first else None, draft))[0]
            await self._together(self._write, theirs, start)
            await self._together(self._replace if is_first else None, draft, last=True)
        finally:
            if is_first:
                with contextlib.suppress(OSError):
                    draft.unlink()

    async def _together(
        self, job: Callable[..., Any] | None, *args: Any, last: bool = False
    ) -> list[Any]:
        """Every rank's result, or any rank's error."""
        result = None
        problem: Exception | None = None
        try:
            result = await on_the_host(job, *args) if job else None
        except OSError as error:
            problem = type(error)(error.errno, f"cannot save: {error.strerror}", str(self._path))
        except Exception as error:
            problem = error
        if has_ended(self._caller) and not last:
            problem = AiogpuError(f"saving {self._path} was cancelled, so the file is as it was")
        meeting = Meeting(self._team, "save()", result, problem=problem, continues=self._meeting)
        await meeting
        return meeting.details

    def _create(self, draft: Path) -> tuple[Path, int]:
        """Returns where the data begins."""
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"cannot save to {self._path}, which is not a regular file")
        (kind,) = self._copy.kinds
        shape = (*self._part.whole_shape(kind.stagger), *kind.components)
        return draft, npy.open_memmap(draft, "w+", kind.dtype, shape).offset

    def _write(self, draft: Path, start: int) -> None:
        # Not through a memory map: ranks on two nodes would overwrite each other's pages.
        (kind,) = self._copy.kinds
        whole, points = self._part.whole_shape(kind.stagger), self._part.points(kind.stagger)
        starts = _run_starts(whole, points) * (kind.dtype.itemsize * math.prod(kind.components))
        runs = self._copy.host().ravel().view(np.uint8).reshape(len(starts), -1)
        with open(draft, "r+b") as file:
            for at, run in zip(starts.tolist(), runs, strict=True):
                file.seek(start + at)
                file.write(run.data)
            file.flush()
            os.fsync(file.fileno())

    def _replace(self, draft: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(self._path, draft)
        os.replace(draft, self._path)


class Load:
    """Reads the file as the saves that were called before leave it."""

    def __init__(self, team: Team, part: Part, path: str | os.PathLike[str]) -> None:
        self._team, self._part, self._path = team, part, os.fspath(path)
        # `aiogpu.run(grid.load(path))` makes the call before there is a loop.
        self._task = self._start() if asyncio._get_running_loop() else None

    async def field(self) -> Any:
        """Its halos are zeros."""
        return await field_from(self._part, *await asyncio.shield(self._task or self._start()))

    def _start(self) -> asyncio.Task[tuple[Kind, NDArray[Any]]]:
        self._meeting = Meeting(self._team, "load()")
        return _in_order(self._team, Path(self._path).resolve(), self._run, writes=False)

    async def _run(self) -> tuple[Kind, NDArray[Any]]:
        team, first = self._team, self._meeting
        await first
        await Meeting(team, "load()", continues=first)  # rank 0 comes once the saves are over
        kinds, problem = [], None
        try:
            kind, owned = await on_the_host(_read, self._part, self._path)
            kinds.append(kind)
        except (OSError, ValueError) as error:
            problem = error
        await agreement(team, self._part, "load()", kinds, problem=problem, continues=first)
        return kind, owned


def _in_order(
    team: Team, path: Path, run: Callable[[], Awaitable[T]], *, writes: bool
) -> asyncio.Task[T]:
    """Start `run` after the earlier calls on this file that it conflicts with.

    In a task of its own, it takes part even if its caller is cancelled or never awaits it.
    """
    earlier = [
        t for t, (file, wrote) in _unfinished.copy().items() if file == path and (writes or wrote)
    ]

    async def in_turn() -> T:
        # The others wait for rank 0. Ranks that each kept their own order could deadlock.
        if earlier and team.rank == 0:
            await asyncio.wait(earlier)
        return await run()

    task = asyncio.create_task(in_turn())
    _unfinished[task] = path, writes
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    del _unfinished[task]
    if not task.cancelled():
        task.exception()  # which its caller raises, unless that has given up


def _read(part: Part, path: str) -> tuple[Kind, NDArray[Any]]:
    try:
        whole = npy.open_memmap(path, "r")
    except Exception as error:  # NumPy's parser lets several kinds through
        if isinstance(error, OSError):
            raise
        raise ValueError(f"cannot load {path}: {_fault(path, error)}") from None
    # NumPy would read such a file from the wrong byte on.
    if np.fromfile(path, np.uint8, 1, offset=whole.offset - 1) == ord("\r"):
        raise ValueError(f"cannot load {path}: it was copied as text, which changed its line ends")
    kind = kind_of_whole(part, whole, f"cannot load {path}: the grid needs")
    return kind, np.array(whole[as_box(part.points(kind.stagger))], kind.dtype)


def _fault(path: str, error: Exception) -> str:
    with open(path, "rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start.startswith(b"PK"):
        return "it is a .npz archive: save one of its arrays with numpy.save"
    if not npy.MAGIC_PREFIX.startswith(start):
        return "it is not a .npy file: write one with grid.save or numpy.save"
    if str(error).startswith(("EOF", "mmap length")):
        return f"it is truncated, after {os.path.getsize(path)} bytes"
    return f"it is not an array of numbers, or its header is damaged ({error})"


def _run_starts(whole: tuple[int, ...], points: Ranges) -> NDArray[np.int64]:
    """Where each of the longest contiguous runs of a box begins, counted in points."""
    cut = max((n for n, size in enumerate(whole) if len(points[n]) < size), default=0)
    firsts = [*points[:cut], *(axis[:1] for axis in points[cut:])]
    return np.ravel(np.ravel_multi_index(np.ix_(*firsts), whole))
