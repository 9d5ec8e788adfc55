"""The decorator, and its cache of captures."""

import asyncio
import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterator
from operator import is_, itemgetter
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from aiogpu._aio.driver import current_lane
from aiogpu._aio.tasks import TaskLane
from aiogpu._api.launch import Launch, synchronize
from aiogpu._core.capture import CAPTURE, Capture
from aiogpu._core.dependencies import Uses, overlap, whole
from aiogpu._core.tracing import NUMBERS, Traced
from aiogpu._graph.running import run_captured
from aiogpu._graph.trees import flatten, rebuild

P = ParamSpec("P")
T = TypeVar("T")

CACHE = 32  # captures of one function


class Call:
    """One call's arguments, taken apart."""

    def __init__(self, lane: TaskLane, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self.shape = flatten((args, kwargs), self.leaves)
        kinds, pointers, allocations = lane.backend.describe(tuple(self.leaves))
        first: dict[int, int] = {}  # an array may be passed more than once
        self.numbers: list[int] = []
        for position, leaf in enumerate(self.leaves):
            if allocations[position] is not None:
                if first.setdefault(id(leaf), position) != position:
                    kinds[position] = first[id(leaf)]
            elif isinstance(leaf, NUMBERS):
                self.numbers.append(position)
            else:
                kinds[position] = (type(leaf), leaf)
        self.positions = list(first.values())
        self.arrays = [self.leaves[position] for position in self.positions]
        self.signature = (lane.backend, lane.place.device, self.shape, *kinds)
        # Nothing says which of them plain array code writes, so all count as written.
        footprints = [whole(position, kinds[position], True) for position in self.positions]
        self.uses: Uses = (footprints, pointers, allocations)


class Captured:
    """A recording, and how to make the function's result from a replay."""

    def __init__(self, capture: Capture, stand_ins: list[Any], result: Any) -> None:
        assert capture.recording
        self.recording = capture.recording
        self.slots = [traced.compute for traced in capture.slots]
        self.last: Any = None  # the latest replay, if the next must wait for it
        leaves: list[Any] = []
        self.shape = flatten(result, leaves)
        self.makers: list[Callable[[Call, list[Any]], Any]] = []
        outputs: dict[int, tuple[int, Any]] = {}
        arguments = {id(array): n for n, array in enumerate(stand_ins)}
        for leaf in leaves:
            if id(leaf) in arguments:
                self._add(lambda n, call, new: call.arrays[n], arguments[id(leaf)])
            elif type(leaf) is Traced:
                self._add(lambda compute, call, new: compute(call.leaves), leaf.compute)
            elif issubclass(type(leaf), capture.backend.xp.ndarray) and self.recording.owns(leaf):
                n, _ = outputs.setdefault(id(leaf), (len(outputs), leaf))
                self._add(lambda n, call, new: new[n], n)
            elif issubclass(type(leaf), capture.backend.xp.ndarray) or _is_constant(leaf):
                self._add(lambda leaf, call, new: leaf, leaf)
            else:
                raise TypeError(_NOT_A_RESULT.format(type(leaf).__name__))
        self.recording.finish([array for _, array in outputs.values()])

    def _add(self, maker: Callable[..., Any], first: Any) -> None:
        self.makers.append(functools.partial(maker, first))


class Graph:
    def __init__(self, function: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        self._function = function
        self._name = function.__name__
        self._captures: dict[object, Captured] = {}  # the least recently used first
        self._frozen: dict[object, frozenset[int]] = {}  # the numbers that a signature depends on
        self._capturing: dict[object, asyncio.Event] = {}
        self._globals = list(_globals_read_by(function.__code__))
        self._surroundings: list[Any] = []

    async def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (outer := CAPTURE.get()) is not None and outer.open:
            return await self._function(*args, **kwargs)
        lane = current_lane()
        call = Call(lane, args, kwargs)
        try:
            frozen = self._frozen.get(call.signature, frozenset())
        except TypeError as error:
            raise TypeError(_NOT_AN_ARGUMENT.format(self._name, error)) from None
        now = self._look_around()
        if len(now) != len(self._surroundings) or not all(map(is_, now, self._surroundings)):
            self._captures.clear()  # they hold the old values
            self._surroundings = now
        if not lane.backend.has_graphs or overlap(call.uses):
            return await self._without_a_graph(lane, args, kwargs)

        key = _key(call, frozen)
        while (captured := self._captures.pop(key, None)) is None:
            await self._capture_once(call)
            key = _key(call, self._frozen.get(call.signature, frozenset()))
        self._captures[key] = captured
        while captured.last and not captured.last.done():
            await asyncio.wait([captured.last])

        lane = current_lane()
        queued: Launch[Any] = Launch(self._name, lane)
        dependencies = lane.pools.runtime.dependencies
        dependencies.order(lane, call.uses)
        numbers = [compute(call.leaves) for compute in captured.slots]
        captured.recording.replay(lane.begin_work(), queued, call.arrays, numbers)
        dependencies.note(queued.event, call.uses)
        if captured.recording.exclusive:
            captured.last = queued
        result = rebuild(captured.shape, (make(call, queued.value) for make in captured.makers))
        await queued
        return result

    async def _without_a_graph(self, lane: TaskLane, args: Any, kwargs: Any) -> Any:
        capture = Capture(lane.pools.runtime, None)
        result = await run_captured(capture, self._name, self._function(*args, **kwargs))
        leaves: list[Any] = []
        flatten(result, leaves)
        for leaf in leaves:
            if not (isinstance(leaf, lane.backend.xp.ndarray) or _is_constant(leaf)):
                raise TypeError(_NOT_A_RESULT.format(type(leaf).__name__))
        await synchronize()
        return result

    async def _capture_once(self, call: Call) -> None:
        """Capture, unless another task of this loop is doing so: then wait for that."""
        key = (asyncio.get_running_loop(), call.signature)
        if key in self._capturing:
            await self._capturing[key].wait()
            return
        self._capturing[key] = done = asyncio.Event()
        try:
            frozen = set(self._frozen.get(call.signature, ()))
            traces = not frozen.issuperset(call.numbers)
            try:
                captured = await self._capture(call, frozen)
            except (TypeError, ValueError):
                if not traces:
                    raise
                # Compiled code may have refused a traced number, so pass the numbers themselves.
                captured = await self._capture(call, frozen := set(call.numbers))
            self._surroundings = self._look_around()  # the function itself may have rebound some
            self._frozen[call.signature] = frozenset(frozen)
            self._captures[_key(call, self._frozen[call.signature])] = captured
            for cache, size in ((self._captures, CACHE), (self._frozen, 8 * CACHE)):
                while len(cache) > size:
                    del cache[next(iter(cache))]
        finally:
            del self._capturing[key]
            done.set()

    async def _capture(self, call: Call, frozen: set[int]) -> Captured:
        lane = current_lane()
        recording = lane.backend.record(lane.place)
        try:
            capture = Capture(lane.pools.runtime, recording)
            stand_ins = {id(array): recording.stand_in(array) for array in call.arrays}
            leaves = [stand_ins.get(id(leaf), leaf) for leaf in call.leaves]
            for n in set(call.numbers) - frozen:
                leaves[n] = Traced(leaves[n], itemgetter(n), frozenset([n]), frozen)
            args, kwargs = rebuild(call.shape, iter(leaves))
            result = await run_captured(capture, self._name, self._function(*args, **kwargs))
            return Captured(capture, list(stand_ins.values()), result)
        except BaseException:
            recording.abandon()
            raise

    def _look_around(self) -> list[Any]:
        """The globals and the closure's variables that the function names."""
        found = [*map(self._function.__globals__.get, self._globals)]
        for cell in self._function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                found.append(cell.cell_contents)
        return found


_NOT_AN_ARGUMENT = (
    "The graph {} takes device arrays, numbers, hashable objects, and tuples, lists and dicts "
    "of those ({}). Upload host arrays first"
)
_NOT_A_RESULT = (
    "A graph returns device arrays, numbers, strings, None, and tuples, lists and dicts of those, "
    "not a {}, which a replay could not make again"
)


def _globals_read_by(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_read_by(instruction.argval)


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, (*NUMBERS, str, bytes))


def _key(call: Call, frozen: frozenset[int]) -> object:
    # By repr, which tells 0.0 from -0.0 and finds NaN again.
    return call.signature, frozen, *[repr(call.leaves[n]) for n in frozen]


def graph(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Capture an async function and the tasks that it starts as one CUDA graph, and replay that.

    A call gives what the function would, once the device is done. Python code in it runs only
    while it is captured, once for each signature. Cancelling a call does not stop a replay. ::

        @aiogpu.graph
        async def relax(fields):
            return await asyncio.gather(*map(smooth, fields))
    """
    if not inspect.iscoroutinefunction(function) or not inspect.isfunction(function):
        raise TypeError(f"@aiogpu.graph decorates an `async def`, not {function!r}")
    cache = Graph(function)

    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await cache.call(args, kwargs)
        return result

    return call
