"""`launch` and `to_thread`, for functions that may use PyTorch."""

import asyncio
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

import torch
from torch._C import DisableTorchFunction

from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import AiogpuError
from aiogpu._integrations.pytorch import dlpack, guard, hooks, turns
from aiogpu._integrations.pytorch.bytecode import awaits_next
from aiogpu._integrations.pytorch.calls import Call
from aiogpu._integrations.pytorch.modes import Modes, are_bound_to_this_thread
from aiogpu._integrations.pytorch.snapshot import Snapshot
from aiogpu._integrations.pytorch.turns import Turn, use_of_object
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.observers import observers
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event

if torch.__version__ < (2, 4):
    raise AiogpuError(f"aiogpu needs PyTorch 2.4 or later, and this is {torch.__version__}")

exported, written = dlpack.exported, dlpack.written
_BRIEF = 1 << 14  # elements
_launching: list[State] = []


class _Later:
    """A launch on the CPU, whose function may have to run later, in a thread."""

    def __init__(self, call: Call, state: TaskState) -> None:
        self._call, self._state = call, state
        self._snapshot = snapshot = Snapshot(
            call.reach, call.writes_any or call.writes.changed_objects
        )
        changes = call.writes.objects
        places = [
            (o, name, own and not snapshot.is_only_read(o)) for o, name, own in snapshot.places
        ]
        self.uses = [use_of_object(owner, name, own and changes) for owner, name, own in places]
        self._is_behind = bool(guard.unfinished(call.uses + call.arrays))
        # What earlier work may yet change is first looked at when the function begins.
        self._late = [
            bool(guard.unfinished([(block, region, own)]))
            or (self._is_behind and issubclass(type(owner), torch.Tensor))
            for (owner, _, own), (block, region, _) in zip(places, self.uses, strict=True)
        ]
        if call.writes.draws:
            self.uses.append(use_of_object(torch.default_generator, None, True))

    def needs_a_thread(self, turn: Turn) -> bool:
        """A function runs at once, as on a GPU, unless it may be long and its task awaits it."""
        call, reach = self._call, self._call.reach
        # In a thread, only the device arrays that were found would be ordered.
        may_miss_arrays = not reach.complete and (reach.uses_xp or reach.arrays or not reach.models)
        if reach.needs_the_loop or may_miss_arrays or are_bound_to_this_thread():
            return False
        if reach.code and not (reach.models or self._is_behind or turn.waiting_for()):
            with DisableTorchFunction():
                if sum(tensor.numel() for tensor in reach.tensors) <= _BRIEF:
                    return False
        frame: Any = sys._getframe()
        while is_from(frame, ("aiogpu._integrations.", "aiogpu._api.launch.")):
            frame = frame.f_back
        is_awaited = is_from(frame, "aiogpu._api.map.") or awaits_next(frame)
        minds_threads = call.writes_any or reach.waits
        return is_awaited and not (minds_threads and hooks.has_unguarded_threads())

    def queue(self, queued: Outcome, turn: Turn, done: Future[None]) -> None:
        call, state, snapshot = self._call, self._state, self._snapshot
        modes, context = Modes(), copy_context()
        is_shared = hooks.has_unguarded_threads()
        snapshot.take(not late for late in self._late)

        def run() -> Any:
            try:
                turn.wait()
                snapshot.take(self._late)
                call.fn = functools.partial(snapshot.begin().call, call.fn)
                try:
                    with guard.in_a_call(()), modes.in_force():
                        result = context.run(call.run)
                finally:  # a change may be why it failed
                    changed = snapshot.check(queued.name)
                call.writes.learn_of_objects(changed)
                if call.surprises and (is_shared or turn.overlaps_others(call.surprises)):
                    raise call.refusal(queued.name)
                return result
            finally:
                done.set_result(None)

        state.launch(queued, "launch", state.backend.call_later, call.uses + call.arrays, run)
        assigns = bool(call.reach.stored or call.reach.names & {"eval", "setattr", "train"})
        seen, stored = frozenset(call.reach.seen), frozenset(call.reach.stored)
        uses = guard.Uses(seen, assigns, stored, call.writes.draws)
        watch(state, queued.event, uses)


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
            raise call.refusal(queued.name)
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
    call, modes = Call(state, fn, args, kwargs, in_a_thread=True), Modes()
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
        (running := Turn(turns.running(claims), done, done)).wait()
        with guard.in_a_call(before), modes.in_force():
            result = call.run()
        # Only of its modules: plain code may write other tensors meanwhile, as a ring's next slot.
        given = set(map(id, call.reach.tensors))
        if running.overlaps_others([t for t in call.surprises if id(t) not in given]):
            raise call.refusal(getattr(fn, "__name__", type(fn).__name__))
        return result

    return run
