"""The decorator, and its choice between a replay, a new capture and a plain run."""

import functools
import gc
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload
from weakref import ref

from aiogpu._api.graph.alone import alone
from aiogpu._api.graph.captured import LAYOUT, Captured, Match
from aiogpu._api.graph.capturing import capture
from aiogpu._api.graph.inputs import History
from aiogpu._api.graph.plain import run_plainly
from aiogpu._api.graph.problems import Problem, Target
from aiogpu._api.launch import Launch
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import NotYet

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T", covariant=True)
Replayed = tuple[Launch[Any], Any]
"""The launch of a replay, and the result of the call."""

CACHE = 32  # captures of one function
_WASTE = 8  # captures in a row that were never replayed again, after which it stops making them
_EXCUSES = 4  # a pause this long means that a reason which should have passed has not
_WORTHWHILE = 64  # replays, which pay for a capture


@dataclass
class Stats:
    """What the calls of a graph function have done. A call that captures also replays."""

    captures: int = 0
    replays: int = 0
    plain_runs: int = 0


class Graph:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.stats = Stats()
        self._target = Target(function)
        self._captures: list[Captured] = []  # those that copy nothing first
        self._history = History()
        self._waste = 0.0
        self._patience = 1  # calls that pass an array again, before it is used where it is
        self._pause = self._next_pause = 0  # calls that make no attempt, after one has failed
        self._problem: Problem | None = None  # the latest
        self._warned = False

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replayed | None:
        """Queue a replay, capturing first if need be."""
        state = current_state()
        if state.capture is not None or not state.backend.has_graphs:
            return None
        differs, latest = "", -1
        for captured in self._captures:
            if captured.backend is not state.backend or captured.device != state.place.device:
                continue
            match = captured.match(args, kwargs)
            if type(match) is Match:
                if captured.replays == 1:
                    self._waste = 0
                elif captured.replays == _WORTHWHILE and not captured.copies:
                    self._patience = 1
                if captured.copies and (repeated := captured.repeated(match, self._patience)):
                    self._patience *= 2
                    for key, memory in repeated:
                        self._history.settle(key, memory)
                    if replayed := self._capture(state, args, kwargs):
                        return replayed
                return self._replay(state, captured, match)
            if captured.used_at > latest:
                differs, latest = cast(str, match), captured.used_at
        captured = match = None  # type: ignore[assignment]  # their memory may be needed
        return self._capture_if_worthwhile(state, args, kwargs, differs, latest)

    async def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Without a replay: as part of another function's capture, or as plain code."""
        if (state := current_state()).capture is not None:
            return await self._target.function(*args, **kwargs)
        self.stats.plain_runs += 1
        problem = self._problem
        try:
            result = await run_plainly(state, self._target, args, kwargs)
        except Exception:  # the function's own, which also ended the capture
            self._problem, self._pause, self._next_pause = None, 0, 0
            raise
        if problem and not self._warned:
            self._warned = True
            self._target.warn(problem)
        return result

    def _replay(self, state: TaskState, captured: Captured, match: Match) -> Replayed:
        self.stats.replays = captured.used_at = self.stats.replays + 1
        return captured.replay(state, self._target.name, match)

    def _capture_if_worthwhile(
        self, state: TaskState, args: tuple[Any, ...], kwargs: Any, differs: str, latest: int
    ) -> Replayed | None:
        """`differs` is why the capture that was used at `latest` does not hold."""
        if self._pause:
            self._pause -= 1
            return None
        if self._waste >= _WASTE:
            reason = f"{differs} keeps changing, and each value needs a capture of its own"
            self._waste = _WASTE - 1
            self._give_up(self._target.problem(reason), _WASTE)
            return None
        changing = len(self._history.changing)
        if (found := self._capture(state, args, kwargs)) is None:
            return None
        if differs.startswith(LAYOUT):
            self._waste += _WASTE / CACHE
        elif len(self._history.changing) > changing:  # it lets more change than the last one did
            self._waste += _WASTE / CACHE
            self._captures = [c for c in self._captures if c.used_at != latest or c.replays != 1]
        else:
            self._waste += 1
        return found

    def _capture(
        self, state: TaskState, args: tuple[Any, ...], kwargs: Any, may_free: bool = True
    ) -> Replayed | None:
        with alone() as pause:
            made = capture(state, self._target, self._history, args, kwargs)
            if pause.is_broken:
                made = self._target.problem(
                    "its capture had to wait for another thread, whose changes may have been lost"
                )
            if not isinstance(made, Problem):
                self._keep(made[0])
                return self._replay(state, *made)
        if issubclass(made.kind, MemoryError) and may_free:
            self._captures = []
            gc.collect()
            return self._capture(state, args, kwargs, False)
        self._give_up(made, 1)
        return None

    def _keep(self, captured: Captured) -> None:
        self.stats.captures += 1
        self._history.captures += 1
        self._next_pause //= 2
        kept = sorted(self._captures, key=attrgetter("used_at"), reverse=True)[: CACHE - 1]
        self._captures = sorted([captured, *kept], key=attrgetter("copies"))
        forget = functools.partial(_forget, ref(self), ref(captured))
        captured.blocks = [ref(block, forget) for weak in captured.blocks if (block := weak())]

    def _give_up(self, problem: Problem, least: int) -> None:
        """The reason may pass, as that of a first call does, so try again ever more rarely."""
        is_excused = problem.kind is NotYet and self._next_pause < _EXCUSES
        self._problem = None if is_excused else problem
        self._pause, self._next_pause = self._next_pause, max(4 * self._next_pause, least)


def _forget(its_graph: "ref[Graph]", captured: "ref[Captured]", block: object) -> None:
    if (graph := its_graph()) is not None:
        graph._captures = [other for other in graph._captures if other is not captured()]


class GraphFunction(Protocol[P, T]):
    """An async function that also has `stats`."""

    stats: Stats
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "GraphFunction[Concatenate[Any, Q], T]", instance: object, owner: type, /
    ) -> "GraphFunction[Q, T]": ...


def graph(function: Callable[P, Coroutine[Any, Any, T]]) -> GraphFunction[P, T]:
    """Capture an async function and the tasks that it starts as one CUDA graph, and replay that.

    A call gives what the function would, with the same effects, once the device is done. One that
    cannot be replayed runs as it is, and warns once. `stats` counts captures, replays and plain
    runs. Cancelling a call does not stop a replay. ::

        @aiogpu.graph
        async def relax(fields):
            return await asyncio.gather(*map(smooth, fields))
    """
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"@aiogpu.graph decorates an `async def`, not {function!r}")
    cache = Graph(function)

    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        if (replayed := cache.replay(args, kwargs)) is None:
            return await cache.run(args, kwargs)
        await replayed[0]
        return replayed[1]

    call.stats = cache.stats  # type: ignore[attr-defined]
    return cast(GraphFunction[P, T], call)
