"""Names each task so that its twin on every other rank gets the same name.

Ranks run one program, but their tasks wake in different orders. What they agree on is who starts
whom: a task's path says that it is its parent's n-th child with some coroutine function, and so on
up to the loop. Cases that come from a set start in another order on each rank, so a path also says
where the task would stand if they were sorted.
"""

import asyncio
import functools
import inspect
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from aiogpu._mpi.sweeps import words_of
from aiogpu._runtime.observers import observers

Path: TypeAlias = tuple[tuple[Any, ...], ...]
"""For each generation, a function and a number, and then what `_Siblings.places` has."""

_DEPTH = 16  # below it a path is hashed, or a task that restarts itself would grow it for ever


class _Siblings:
    """Tasks of one function that their parent starts before the first of them runs."""

    def __init__(self, first: Any, start: int) -> None:
        self.start = start
        self.words: list[int] = []
        self._first = first

    def takes_more(self, is_late: bool) -> bool:
        if "places" in vars(self) or not inspect.iscoroutine(self._first):
            return False
        return is_late or inspect.getcoroutinestate(self._first) == inspect.CORO_CREATED

    @functools.cached_property
    def places(self) -> dict[int, tuple[int, int]]:
        """For each number, a digest of all their words, and the number once they are sorted."""
        if len(set(self.words)) == 1:
            return {}
        digest = hash((self.start, *sorted(self.words)))  # that of integers is the same everywhere
        order = sorted(range(len(self.words)), key=self.words.__getitem__)
        return {self.start + old: (digest, self.start + new) for new, old in enumerate(order)}


class _Family:
    """A task's path, and the children that it has started last with each function."""

    def __init__(
        self, above: Path = (), name: str = "", number: int = 0, siblings: _Siblings | None = None
    ) -> None:
        self._above, self._name, self._number, self._siblings = above, name, number, siblings
        self._started: dict[str, _Siblings] = {}

    @functools.cached_property
    def path(self) -> Path:
        if self._siblings is None:
            return ()
        own = (self._name, self._number, *self._siblings.places.get(self._number, ()))
        if len(self._above) < _DEPTH:
            return (*self._above, own)
        deep = (self._above[-1][:2], own[:2])
        return (*self._above[:-1], ("", zlib.crc32(repr(deep).encode())))

    def start(self, coro: Any, is_late: bool = False) -> "_Family":
        name = getattr(coro, "__qualname__", "")
        siblings = self._started.get(name)
        number = siblings.start + len(siblings.words) if siblings else 1
        if not (siblings and siblings.takes_more(is_late)):
            siblings = self._started[name] = _Siblings(coro, number)
        siblings.words.append(words_of(coro))
        return _Family(self.path, name, number, siblings)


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


def common_paths(everybodys: Sequence[Iterable[Path]]) -> list[dict[Path, Path]]:
    """For each rank's paths, the ones that their twins have too.

    Siblings count as sorted if all ranks have the same words for them. Otherwise those words are
    a rank's own, such as the names of its files, and the tasks count in the order of their start.
    """
    ranks: list[dict[Path, Path]] = [dict.fromkeys(paths, ()) for paths in everybodys]
    for depth in range(_DEPTH):
        groups = [
            {p: (above, p[depth][0], p[depth][2:3]) for p, above in paths.items() if p[depth:]}
            for paths in ranks
        ]
        shared = set.intersection(*(set(its.values()) for its in groups))
        for paths, its in zip(ranks, groups, strict=True):
            for path, group in its.items():
                paths[path] += ((path[depth][0], path[depth][-1 if group in shared else 1]),)
    return ranks


def _current_family() -> _Family:
    if (loop := asyncio._get_running_loop()) is None:
        return _Family()
    task = asyncio.current_task(loop)
    return _family(task) if task else _roots.setdefault(loop, _Family())


def _family(task: Any) -> _Family:
    if not _is_labelled(task):
        # It began before aiogpu saw its loop. asyncio numbers its tasks, which gives their order.
        root = _roots.setdefault(task.get_loop(), _Family())
        unknown: list[Any] = [t for t in {task, *asyncio.all_tasks()} if not _is_labelled(t)]
        for other in sorted(unknown, key=lambda t: (len(t.get_name()), t.get_name())):
            other._aiogpu_label = root.start(other.get_coro(), is_late=True)
    family: _Family = task._aiogpu_label
    return family


def _is_labelled(task: Any) -> bool:
    return getattr(task, "_aiogpu_label", None) is not None
