"""`launch` and `to_thread`, for functions that may use PyTorch."""

import asyncio
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from types import MethodType
from typing import Any

import torch
from torch._C import DisableTorchFunction

from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import KernelError
from aiogpu._integrations.pytorch import dlpack, guard, hooks, turns
from aiogpu._integrations.pytorch.bytecode import awaits_next
from aiogpu._integrations.pytorch.memory import all_memory, uses_of
from aiogpu._integrations.pytorch.modes import Modes
from aiogpu._integrations.pytorch.reach import Reach
from aiogpu._integrations.pytorch.snapshot import Snapshot
from aiogpu._integrations.pytorch.turns import Turn, use_of_object
from aiogpu._integrations.pytorch.writes import Writes
from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.observers import observers
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event

exported = dlpack.exported
_BRIEF = 1 << 14  # elements
_launching: list[State] = []


class Call:
    """One call, and the tensors that it can reach.

    Our own looks at tensors are made under `DisableTorchFunction`, which hides them from modes.
    """

    def __init__(self, state: State, fn: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.state, self.fn, self.args, self.kwargs = state, fn, args, kwargs
        self.tensors: list[tuple[torch.Tensor, bool]] = []
        self.arrays: list[Use] = []
        self.surprises: list[torch.Tensor] = []  # written, though they counted as read
        self.reach = reach = Reach(state.backend.xp.ndarray, fn, *args, *kwargs.values())
        owner = fn.__self__ if type(fn) is MethodType else fn  # as of `model.generate`
        self._takes_arrays = bool(
            reach.arrays
            and isinstance(owner, torch.nn.Module)
            and Reach(state.backend.xp.ndarray, args, kwargs).arrays
        )
        self.has_tensors = bool(reach.tensors or reach.models or not reach.complete)
        self.writes_any = False
        if self.has_tensors:
            with DisableTorchFunction():
                self.writes = writes = Writes(fn, reach)
            self.tensors = writes.tensors
            self.writes_any = any(write for _, write in self.tensors)
            self.writes_any |= writes.unfound and not reach.complete
            # PyTorch may use these too, through DLPack.
            self.arrays = uses_of_arrays(state.backend, reach.arrays, writes.unversioned)

    @functools.cached_property
    def uses(self) -> list[Use]:
        backend = self.state.backend
        with DisableTorchFunction():
            uses = uses_of(backend, self.tensors)
        return uses if self.reach.complete else uses + all_memory(backend, self.writes.unfound)

    def claims(self) -> list[turns.Claim]:
        if not self.has_tensors:
            return []
        complete = self.reach.complete
        write = self.writes_any if complete else self.writes.unfound
        return [*turns.claims_on(self.tensors), turns.claim_on_everything(not complete, write)]

    def run(self) -> Any:
        if self.state.backend.name == "cuda" and (
            self._takes_arrays or torch.cuda.is_initialized()
        ):
            return self._run_on_the_stream()
        return self._run_and_learn()

    def _run_and_learn(self) -> Any:
        args, kwargs = self.args, self.kwargs
        if self._takes_arrays:
            args, kwargs = dlpack.as_tensors(self.state.backend.xp.ndarray, (args, kwargs))
        if not self.has_tensors:
            return self.fn(*args, **kwargs)
        with DisableTorchFunction():
            before = self.writes.versions()
        result = self.fn(*args, **kwargs)
        with DisableTorchFunction():
            self.surprises = self.writes.learn(before)
        return result

    def _run_on_the_stream(self) -> Any:
        state, result = self.state, None
        stream: Any = state.expose(())
        self._note(self.uses + (self.arrays if self._takes_arrays else []))
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, stream.place.device)):
                result = self._run_and_learn()
            return result
        finally:
            given = {id(tensor) for tensor, _ in self.tensors}
            made = Reach(state.backend.xp.ndarray, result).tensors
            made = [tensor for tensor in made if id(tensor) not in given]
            with DisableTorchFunction():
                late = uses_of(state.backend, ((tensor, True) for tensor in self.surprises))
                new = uses_of(state.backend, ((tensor, True) for tensor in made))
            others = (s for s in hazards.in_the_way(late) if s.stream is not stream)
            if all(segment.is_over() for segment in others):
                self.surprises = []
            # Again, since the call may have closed the segment before it queued all of its work.
            self._note([*self.uses, *late, *new])
            # PyTorch's allocator would reuse a dropped tensor's memory on the stream that made it.
            stream.hold(self.fn, self.args, self.kwargs, self.tensors, result)

    def _note(self, uses: list[Use]) -> None:
        self.state.begin(uses)
        self.state.end()

    def refusal(self) -> KernelError:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return KernelError(
            f"a tensor was changed in place while {name} and another launch or thread counted as "
            "reading it, so either may have seen wrong values. Later calls are ordered. To order "
            "the first too, write the change with a method such as copy_() or add_()"
        )


class _Later:
    """A launch on the CPU, whose function may have to run later, in a thread."""

    def __init__(self, call: Call, state: TaskState) -> None:
        self._call, self._state = call, state
        self._snapshot = snapshot = Snapshot(
            call.fn, call.reach, call.writes_any or call.writes.changed_objects
        )
        changes = call.writes.objects
        self.uses = [use_of_object(o, name, own and changes) for o, name, own in snapshot.places]
        self._is_behind = bool(guard.unfinished(call.uses + call.arrays))
        # What earlier work may yet change is first looked at when the function begins.
        self._late = [
            bool(guard.unfinished([(block, region, own)]))
            or (self._is_behind and issubclass(type(owner), torch.Tensor))
            for (owner, _, own), (block, region, _) in zip(snapshot.places, self.uses, strict=True)
        ]
        if call.writes.draws:
            self.uses.append(use_of_object(torch.default_generator, None, True))

    def needs_a_thread(self, turn: Turn) -> bool:
        """A function runs at once, as on a GPU, unless it may be long and its task awaits it."""
        call, reach = self._call, self._call.reach
        # In a thread, only the device arrays that were found would be ordered.
        may_miss_arrays = not reach.complete and (reach.uses_xp or reach.arrays or not reach.models)
        if reach.needs_the_loop or may_miss_arrays:
            return False
        if reach.code and not (reach.models or self._is_behind or turn.waiting_for()):
            with DisableTorchFunction():
                if sum(tensor.numel() for tensor in reach.tensors) <= _BRIEF:
                    return False
        frame: Any = sys._getframe()
        while is_from(frame, ("aiogpu._integrations.", "aiogpu._api.launch.")):
            frame = frame.f_back
        is_awaited = is_from(frame, "aiogpu._api.map.") or awaits_next(frame)
        return is_awaited and not (call.writes_any and hooks.has_unguarded_threads())

    def queue(self, queued: Outcome, turn: Turn, done: Future[None]) -> None:
        call, state, snapshot = self._call, self._state, self._snapshot
        modes, context, call.fn = Modes(), copy_context(), snapshot.fn
        is_shared = hooks.has_unguarded_threads()
        snapshot.take(not late for late in self._late)

        def run() -> Any:
            try:
                turn.wait()
                snapshot.take(self._late)
                snapshot.check(queued.name, has_run=False)
                with guard.in_a_call(()), modes.in_force():
                    result = context.run(call.run)
                call.writes.learn_of_objects(snapshot.check(queued.name, has_run=True))
                if call.surprises and (is_shared or turn.overlaps_others(call.surprises)):
                    raise call.refusal()
                return result
            finally:
                done.set_result(None)

        state.launch(queued, "launch", state.backend.call_later, call.uses + call.arrays, run)
        assigns = bool(call.reach.stored or call.reach.names & {"eval", "setattr", "train"})
        watch(state, queued.event, guard.Uses(call.reach.seen.keys(), assigns, call.writes.draws))


def launch(state: TaskState, queued: Outcome, fn: Any, args: Any, kwargs: dict[str, Any]) -> None:
    call = Call(state, fn, args, kwargs)
    if not (call.has_tensors or torch.cuda.is_initialized()):
        return state.launch(queued, "launch", state.backend.call, fn, args, kwargs)
    done: Future[None] = Future()
    if state in _launching:  # a launch that another one makes is part of that one's turn
        return _launch_now(state, queued, call, Turn([], done, state), done)
    later = _Later(call, state) if state.backend.name == "cpu" and call.has_tensors else None
    turn = Turn(turns.running(call.claims()) + (later.uses if later else []), done, state)
    try:
        if later and later.needs_a_thread(turn):
            return later.queue(queued, turn, done)
    except BaseException:
        done.set_result(None)
        raise
    _launch_now(state, queued, call, turn, done)


def _launch_now(
    state: TaskState, queued: Outcome, call: Call, turn: Turn, done: Future[None]
) -> None:
    def run() -> Any:
        result = call.run()
        if call.surprises and state.backend.name == "cuda" and call.uses:
            raise call.refusal()
        return result

    _launching.append(state)
    try:
        if turn.waiting_for():
            observers.about_to_block()
            turn.wait()
        state.launch(queued, "launch", state.backend.call, run, (), {})
    finally:
        _launching.remove(state)
        done.set_result(None)


def watch(state: TaskState, event: Event, uses: guard.Uses | None = None) -> None:
    hooks.install()
    guard.watch(state, event, uses or guard.Uses())


async def in_turn(
    state: State, done: Future[None], fn: Any, args: Any, kwargs: dict[str, Any]
) -> Callable[[], Any]:
    call, modes = Call(state, fn, args, kwargs), Modes()
    claims = call.claims()
    turn = Turn(turns.asked(claims), done)
    backend = state.backend
    is_busy = backend.name == "cpu" and any(stream.busy() for stream in backend.streams)
    queued = guard.unfinished(call.uses) if is_busy else ()
    before = list(guard.queued)
    while (earlier := turn.waiting_for()) is not None:
        await asyncio.wait([asyncio.wrap_future(earlier)])  # which does not pass a cancel on

    def run() -> Any:
        for event in queued:
            event.block()
        Turn(turns.running(claims), done).wait()
        with guard.in_a_call(before), modes.in_force():
            return call.run()

    return run
