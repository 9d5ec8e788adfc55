"""Captures a call, and leaves Python's state as it found it."""

from typing import Any

from aiogpu._api.graph.captured import Captured, Match
from aiogpu._api.graph.inputs import History, Inputs, StandIns
from aiogpu._api.graph.kernels import Kernels
from aiogpu._api.graph.problems import Problem, Target
from aiogpu._api.graph.reads import Reads
from aiogpu._api.graph.watcher import Watcher
from aiogpu._api.graph.writes import Writes
from aiogpu._asyncio.at_once import run_at_once
from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import NotYet, Unreplayable
from aiogpu._runtime.capture import Capture
from aiogpu._runtime.script import Script

_REPEATS = 8  # of an attempt that was interrupted, as by a new FFT plan, or that froze a number
# Something may tell a stand-in from the real thing, so after a failure there are fewer.
_CHOICES = (StandIns.NUMBERS | StandIns.ARRAYS, StandIns.ARRAYS, StandIns.NUMBERS, StandIns(0))


def capture(
    state: TaskState, target: Target, history: History, args: tuple[Any, ...], kwargs: Any
) -> tuple[Captured, Match] | Problem:
    frozen: set[int] = set()
    failed: list[StandIns] = []
    for allowed in _CHOICES:
        if any(used in allowed for used in failed):
            continue
        for _ in range(_REPEATS):
            attempt = _Attempt(state, target, history, allowed, frozen)
            made = attempt.run(args, kwargs)
            if not attempt.is_worth_repeating():
                break
        if type(made) is Captured:
            if type(match := made.match(args, kwargs)) is Match:
                return made, match
            made = target.problem(f"{match} changed during the capture")
        assert isinstance(made, Problem)
        if not attempt.inputs.used or made.kind is NotYet:
            break
        failed.append(attempt.inputs.used)
    assert isinstance(made, Problem)
    return made


class _Attempt:
    def __init__(
        self,
        state: TaskState,
        target: Target,
        history: History,
        allowed: StandIns,
        frozen: set[int],
    ) -> None:
        self._state = state
        self._target = target
        self._script = script = Script(frozen)
        self._frozen_before = len(frozen)
        self._recording = recording = state.backend.record(state.place)
        self._capture = Capture(state.runtime, recording, state.pools.place)
        self.inputs = Inputs(state.backend, recording, script, history, allowed)
        self._reads = Reads(script, self.inputs)
        self._kernels = self._capture.kernels = Kernels(self._reads)
        self._watcher = Watcher(self._reads, target.where)
        self._restored = False

    def is_worth_repeating(self) -> bool:
        return self._recording.interrupted or len(self._script.frozen) > self._frozen_before

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured | Problem:
        try:
            return self._finish(self._rehearse(args, kwargs))
        except (Unreplayable, Exception, BaseExceptionGroup) as error:
            if not self.is_worth_repeating():
                self.inputs.forbid_tables()  # compiled code may have refused one
            return self._watcher.note(error)
        finally:
            self._script.close()
            self._restore()
            self._capture.close()
            self._reads.close()

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, watcher = self._target.function, self._watcher
        with self._recording.capturing():
            self._reads.visit(function, self._script.constant(function), self._target.name)
            args, kwargs = self._arguments(args, kwargs)
            try:
                with watcher.watching():
                    result = run_at_once(self._capture, function(*args, **kwargs))
            finally:
                self._state.enter()  # the tasks have taken the thread off its device
        if self._capture.refusal:
            raise self._capture.refusal
        if self._recording.interrupted:
            raise Unreplayable("it waits for the whole device, as a new FFT plan does")
        if watcher.catches_kernel_errors and self._recording.can_fail():
            raise Unreplayable("it catches KernelError, which a replay raises only at its end")
        if watcher.problem:
            raise Unreplayable(watcher.problem.reason)
        return result

    def _finish(self, result: Any) -> Captured:
        reads, script, inputs, capture = self._reads, self._script, self.inputs, self._capture
        self._watcher.where = self._target.where
        inputs.check_unchanged()
        reads.finish()
        writes = Writes(reads, capture)
        for holder in list(reads.holders.values()):
            writes.redo(holder)
        for table in inputs.tables:
            writes.append(table)
        returned = writes.make(result)
        inputs.notes.finish(inputs.describe(writes.outputs), inputs.arrays)
        lines = [*writes.lines, f"return {returned}"]

        overwritten = self._kernels.overwritten()
        self._restore()
        self._kernels.finish(overwritten)
        reads.require_distinct()
        if self.is_worth_repeating():
            raise Unreplayable("it needs the value of a number that keeps changing")
        script.constant(self._kernels.token)
        device = self._state.place.device
        return Captured(capture, device, script, inputs, writes.outputs, lines)

    def _restore(self) -> None:
        if not self._restored:
            self._restored = True
            self.inputs.restore()
            for holder in self._reads.holders.values():
                holder.restore()

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        names, reads = self._target.parameters, self._reads
        subjects = [names[n] if n < len(names) else f"args[{n}]" for n in range(len(args))]
        keywords = f"(*kwargs,) == {tuple(kwargs)!r}" if kwargs else "not kwargs"
        self._script.require(keywords, "the set of keyword arguments")
        given = reads.arguments(args, "args", subjects)
        named = reads.arguments([*kwargs.values()], "kwargs.values()", [*kwargs]) if kwargs else ()
        return given, dict(zip(kwargs, named, strict=True))
