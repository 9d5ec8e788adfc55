"""Names each task so that its twin on every other rank gets the same name.

Ranks run one program, but their tasks wake in different orders. What they agree on is who starts
whom: a task's path says that it is its parent's n-th child with some coroutine function, and so on
up to the loop.
"""

import asyncio
import zlib
from collections import Counter
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from aiogpu._runtime.observers import observers

Path: TypeAlias = tuple[tuple[str, int], ...]

_DEPTH = 16  # below it a path is hashed, or a task that restarts itself would grow it for ever


class _Family:
    """A task's path, and how many children it has started with each function."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._started: Counter[str] = Counter()

    def start(self, coro: Any) -> "_Family":
        name = getattr(coro, "__qualname__", "")
        self._started[name] += 1
        path = (*self.path, (name, self._started[name]))
        if len(path) > _DEPTH:
            path = (*path[: _DEPTH - 1], ("", zlib.crc32(repr(path).encode())))
        return _Family(path)


_roots: WeakKeyDictionary[asyncio.AbstractEventLoop, _Family] = WeakKeyDictionary()


def follow_tasks() -> None:
    """Note from now on who starts each task."""
    observers.label_task = lambda coro: _current_family().start(coro)


def current_path() -> Path:
    """The running task's path. Outside a task it is empty."""
    return _current_family().path


def living_paths() -> list[Path]:
    tasks = asyncio.all_tasks() if asyncio._get_running_loop() else ()
    return [_family(task).path for task in tasks]


def _current_family() -> _Family:
    if (loop := asyncio._get_running_loop()) is None:
        return _Family(())
    task = asyncio.current_task(loop)
    return _family(task) if task else _roots.setdefault(loop, _Family(()))


def _family(task: Any) -> _Family:
    if not _is_labelled(task):
        # It began before aiogpu saw its loop. asyncio numbers its tasks, which gives their order.
        root = _roots.setdefault(task.get_loop(), _Family(()))
        unknown: list[Any] = [t for t in {task, *asyncio.all_tasks()} if not _is_labelled(t)]
        for other in sorted(unknown, key=lambda t: (len(t.get_name()), t.get_name())):
            other._aiogpu_label = root.start(other.get_coro())
    family: _Family = task._aiogpu_label
    return family


def _is_labelled(task: Any) -> bool:
    return getattr(task, "_aiogpu_label", None) is not None
