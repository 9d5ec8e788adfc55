"""The decorator, and its cache of captures."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine
from operator import itemgetter
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from aiogpu._api.graph.running import run_captured
from aiogpu._api.graph.surroundings import Surroundings, same
from aiogpu._api.graph.trees import flatten, rebuild
from aiogpu._api.launch import Launch, synchronize
from aiogpu._asyncio.lookup import current_state
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import NUMBERS
from aiogpu._errors import AiogpuError
from aiogpu._runtime.blocks import Block, Use, any_overlap
from aiogpu._runtime.capture import CAPTURE, Capture
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import uses_of, whole
from aiogpu._runtime.state import State
from aiogpu._runtime.traced import Traced

P = ParamSpec("P")
T = TypeVar("T")

CACHE = 32  # captures of one function
_ATTEMPTS = 3  # at a capture that keeps being interrupted, before the call runs without one


class Call:
    """One call's arguments, taken apart."""

    def __init__(self, state: TaskState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves: list[Any] = []
        self.shape = flatten((args, kwargs), self.leaves)
        kinds, addresses, blocks = state.backend.describe(tuple(self.leaves))
        first: dict[int, int] = {}  # an array may be passed more than once
        self.numbers: list[int] = []
        self.objects: list[Any] = []
        for position, leaf in enumerate(self.leaves):
            if blocks[position] is not None:
                if first.setdefault(id(leaf), position) != position:
                    kinds[position] = first[id(leaf)]
            elif isinstance(leaf, NUMBERS):
                self.numbers.append(position)
            else:
                kinds[position] = (type(leaf), leaf)
                self.objects.append(leaf)
        self.arrays = [self.leaves[position] for position in first.values()]
        self.signature = (state.backend, state.place.device, self.shape, *kinds)
        # Nothing says which of them plain array code writes, so all count as written.
        footprints = [whole(position, kinds[position], True) for position in first.values()]
        self.uses = uses_of(footprints, addresses, blocks)


class Captured:
    """A recording, and how to make the function's result from a replay."""

    def __init__(self, capture: Capture, stand_ins: list[Any], result: Any) -> None:
        assert capture.recording
        self.recording = capture.recording
        self.slots = [traced.compute for traced in capture.slots]
        self.surroundings: list[Any] = []
        self.last: Any = None  # the latest replay, if the next must wait for it
        self.shape, leaves = _take_apart(result, capture)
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
            else:
                self._add(lambda leaf, call, new: leaf, leaf)
        self.recording.finish([array for _, array in outputs.values()])
        self._capture = capture
        # One replay at a time can use the graph's own memory.
        self._own: Use = (Block(), None, True)

    def also_uses(self, call: Call) -> bool:
        """Whether the function reaches an argument's memory by another name."""
        theirs = {block for block, _, _ in call.uses if block.size >= 0}
        borrowed = [use for use in call.uses if use[0].size < 0]
        return any(
            use[0] in theirs or (use[0].size < 0 and any_overlap([*borrowed, use]))
            for use in self._capture.uses()
        )

    def replay(self, state: State, outcome: Outcome, call: Call, numbers: list[Any]) -> None:
        stream = state.begin([self._own, *call.uses, *self._capture.uses()])
        try:
            self.recording.replay(stream, outcome, call.arrays, numbers)
        finally:
            state.end()

    def _add(self, maker: Callable[..., Any], first: Any) -> None:
        self.makers.append(functools.partial(maker, first))


class Graph:
    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._name = function.__name__
        self._captures: dict[object, Captured] = {}  # the least recently used first
        self._frozen: dict[object, frozenset[int]] = {}  # the numbers that a signature depends on
        self._capturing: dict[object, asyncio.Event] = {}
        self._surroundings = Surroundings(function)

    async def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (outer := CAPTURE.get()) is not None and outer.open:
            return await self._function(*args, **kwargs)
        state = current_state()
        call = Call(state, args, kwargs)
        try:
            key = self._key(call)
        except TypeError as error:
            raise TypeError(_NOT_AN_ARGUMENT.format(self._name, error)) from None
        if not state.backend.has_graphs or any_overlap(call.uses):
            return await self._without_a_graph(args, kwargs)

        for _ in range(_ATTEMPTS):
            captured = self._captures.pop(key, None)
            if captured and same(captured.surroundings, self._surroundings.look(call.objects)):
                self._captures[key] = captured
                break
            if captured := await self._capture_once(call):
                break
            key = self._key(call)
        else:
            return await self._without_a_graph(args, kwargs)
        if captured.also_uses(call):
            # The function also reaches an argument by another name, which its stand-in would hide.
            return await self._without_a_graph(args, kwargs)
        while captured.last and not captured.last.done():
            await asyncio.wait([captured.last])

        state = current_state()
        queued: Launch[Any] = Launch(self._name, state)
        numbers = [compute(call.leaves) for compute in captured.slots]
        state.launch(queued, "launch", captured.replay, call, numbers)
        if captured.recording.exclusive:
            captured.last = queued
        result = rebuild(captured.shape, (make(call, queued.value) for make in captured.makers))
        await queued
        return result

    async def _without_a_graph(self, args: Any, kwargs: Any) -> Any:
        state = current_state()
        capture = Capture(state.runtime, None, state.pools.place)
        result = await run_captured(capture, self._name, self._function(*args, **kwargs))
        _take_apart(result, capture)
        await synchronize()
        return result

    async def _capture_once(self, call: Call) -> Captured | None:
        """None if it was interrupted, or after waiting for another task of this loop to capture."""
        key = (asyncio.get_running_loop(), call.signature)
        if key in self._capturing:
            await self._capturing[key].wait()
            return None
        self._capturing[key] = done = asyncio.Event()
        try:
            frozen = set(self._frozen.get(call.signature, ()))
            traces = not frozen.issuperset(call.numbers)
            before = self._surroundings.look(call.objects)
            try:
                captured = await self._capture(call, frozen)
            except (TypeError, ValueError):
                if not (traces and same(before, self._surroundings.look(call.objects))):
                    raise
                # Compiled code may have refused a traced number, so pass the numbers themselves.
                captured = await self._capture(call, frozen := set(call.numbers))
            if captured.recording.interrupted:
                if not same(before, self._surroundings.look(call.objects)):
                    raise AiogpuError(_ASSIGNS.format(self._name))
                return None
            # So a function that rebinds what it reads is captured anew at each call.
            captured.surroundings = before
            self._frozen[call.signature] = frozenset(frozen)
            self._captures[self._key(call)] = captured
            for cache, size in ((self._captures, CACHE), (self._frozen, 8 * CACHE)):
                while len(cache) > size:
                    del cache[next(iter(cache))]
            return captured
        finally:
            del self._capturing[key]
            done.set()

    async def _capture(self, call: Call, frozen: set[int]) -> Captured:
        state = current_state()
        recording = state.backend.record(state.place)
        try:
            capture = Capture(state.runtime, recording, state.pools.place)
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

    def _key(self, call: Call) -> object:
        frozen = self._frozen.get(call.signature, frozenset())
        # By repr, which tells 0.0 from -0.0 and finds NaN again.
        return call.signature, frozen, *[repr(call.leaves[n]) for n in frozen]


_NOT_AN_ARGUMENT = (
    "The graph {} takes device arrays, numbers, hashable objects, and tuples, lists and dicts "
    "of those ({}). Upload host arrays first"
)
_NOT_A_RESULT = (
    "A graph returns device arrays, numbers, strings, None, and tuples, lists and dicts of those, "
    "not a {}, which a replay could not make again"
)
_ASSIGNS = (
    "The graph {} has to be captured again, but has assigned to a variable or an attribute that "
    "it reads, whose new value is now undefined. Return the value, or change the array in place"
)


def _take_apart(result: Any, capture: Capture) -> tuple[Any, list[Any]]:
    """A result's shape and leaves, if a replay could make it again."""
    leaves: list[Any] = []
    shape = flatten(result, leaves)
    allowed = (capture.backend.xp.ndarray, Traced, *NUMBERS, str, bytes, type(None))
    for leaf in leaves:
        if not issubclass(type(leaf), allowed):  # `isinstance` would freeze a traced number
            raise TypeError(_NOT_A_RESULT.format(type(leaf).__name__))
    return shape, leaves


def graph(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Capture an async function and the tasks that it starts as one CUDA graph, and replay that.

    A call gives what the function would, once the device is done. Python code in it runs only
    while it is captured, as for a new signature. Cancelling a call does not stop a replay. ::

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
