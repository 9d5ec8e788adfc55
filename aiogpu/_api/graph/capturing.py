"""Makes one attempt at a capture, and leaves Python's state as it found it."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from aiogpu._api.graph.captured import Captured
from aiogpu._api.graph.inputs import History, Inputs
from aiogpu._api.graph.reads import Reads
from aiogpu._api.graph.watcher import Problem, Watcher, describe
from aiogpu._api.graph.writes import Writes
from aiogpu._asyncio.at_once import run_at_once
from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import Unreplayable
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.script import Script

_turn = threading.RLock()  # a capture changes globals and patches CuPy, which threads share


class Attempt:
    """With `exact`, nothing stands in for an array or a number."""

    def __init__(self, state: TaskState, function: FunctionType, history: History, exact: bool):
        self._state = state
        self._function = function
        self._script = Script()
        self._recording = recording = state.backend.record(state.place)
        self._capture = Capture(state.runtime, recording, state.pools.place)
        self._inputs = Inputs(state.backend, recording, self._script, history)
        self._inputs.traces = self._inputs.stands_in = not exact
        self._reads = Reads(self._script, self._inputs)
        code = function.__code__
        self._watcher = Watcher(self._reads, (code.co_filename, code.co_firstlineno))

    @property
    def interrupted(self) -> bool:
        return self._recording.interrupted

    @property
    def was_exact(self) -> bool:
        inputs = self._inputs
        return not inputs.traced and all(given.stand_in is None for given in inputs.arrays)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured | Problem:
        watcher = self._watcher
        with _turn, _without_the_collector():
            try:
                return self._rehearse(args, kwargs)
            except (Unreplayable, Exception, BaseExceptionGroup) as error:
                watcher.note(describe(error))
                assert watcher.problem
                return watcher.problem
            finally:
                self._script.thread = None
                self._inputs.restore_host_arrays()
                for holder in self._reads.holders.values():
                    holder.restore()
                self._capture.close()
                self._reads.close()

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured | Problem:
        state, reads, script, watcher = self._state, self._reads, self._script, self._watcher
        with self._recording.capturing():
            reads.visit(self._function, script.constant(self._function), self._function.__name__)
            args, kwargs = self._arguments(args, kwargs)
            with watcher.watching():
                result = run_at_once(self._capture, self._function(*args, **kwargs))
        if self.interrupted:
            watcher.note("it waits for the whole device")
        for subject in self._inputs.restore_host_arrays():
            watcher.note(f"it changes the host array {subject}")
        if watcher.problem:
            return watcher.problem

        reads.finish()
        writes = Writes(reads, state.backend, self._recording)
        for holder in list(reads.holders.values()):
            writes.redo(holder)
        writes.lines.append(f"return {writes.make(result)}")
        for kernel, subject in reads.kernels:
            ask, answer = map(script.constant, (kernel._version, kernel._version()))
            script.require(f"{ask}() == {answer}", f"a constant of {subject}")
        inputs, device = self._inputs.arrays, state.place.device
        return Captured(self._capture, device, script, inputs, writes.outputs, writes.lines)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        code, reads = self._function.__code__, self._reads
        names = code.co_varnames[: code.co_argcount]
        subjects = [names[n] if n < len(names) else f"args[{n}]" for n in range(len(args))]
        keywords = f"(*kwargs,) == {tuple(kwargs)!r}" if kwargs else "not kwargs"
        self._script.require(keywords, "its keyword arguments")
        given = reads.arguments(args, "args", subjects)
        named = reads.arguments([*kwargs.values()], "kwargs.values()", [*kwargs]) if kwargs else ()
        return given, dict(zip(kwargs, named, strict=True))


@contextlib.contextmanager
def _without_the_collector() -> Iterator[None]:
    """It would run other tasks' finalizers inside the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
