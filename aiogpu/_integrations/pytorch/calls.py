"""`launch` and `to_thread`, for functions that may use PyTorch."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from types import MethodType
from typing import Any

import torch
from torch._C import DisableTorchFunction

from aiogpu._api import host_arrays
from aiogpu._asyncio.tasks import TaskState
from aiogpu._errors import KernelError
from aiogpu._integrations.pytorch import dlpack, guard
from aiogpu._integrations.pytorch.closures import as_of_now
from aiogpu._integrations.pytorch.memory import uses_of
from aiogpu._integrations.pytorch.modes import Modes
from aiogpu._integrations.pytorch.reach import Reach
from aiogpu._integrations.pytorch.turns import ASKED, RUNNING, Turn
from aiogpu._integrations.pytorch.writes import Writes, may_change_containers
from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.observers import observers
from aiogpu._runtime.state import State

watch, exported = guard.watch, dlpack.exported
_NEED_THE_LOOP = {"create_task", "ensure_future", "get_running_loop", "run_in_executor"}
_NEED_THE_LOOP |= {"launch", "upload", "download"}  # also where they are imported in the function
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
        self.reach = reach = Reach(state.backend.xp.ndarray, fn, args, kwargs)
        owner = fn.__self__ if type(fn) is MethodType else fn  # as of `model.generate`
        self._takes_arrays = bool(reach.arrays) and isinstance(owner, torch.nn.Module)
        if reach.tensors or reach.models:
            with DisableTorchFunction():
                self._writes = Writes(fn, reach)
                self.tensors = self._writes.tensors
            # PyTorch may use these too, through DLPack.
            self.arrays = uses_of_arrays(state.backend, reach.arrays, self._writes.arrays)

    @functools.cached_property
    def uses(self) -> list[Use]:
        with DisableTorchFunction():
            return uses_of(self.state.backend, self.tensors)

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
        if not self.tensors:
            return self.fn(*args, **kwargs)
        with DisableTorchFunction():
            before = self._writes.versions()
        result = self.fn(*args, **kwargs)
        with DisableTorchFunction():
            self.surprises = self._writes.learn(before)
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

    def untracked(self) -> list[object]:
        """What it depends on, though the tracker cannot order a change of it."""
        modes = (module.training for module in self.reach.modules)
        return [*modes, *map(host_arrays.sample, self.reach.host_arrays)]

    def refusal(self) -> KernelError:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return KernelError(
            f"a tensor was changed in place while {name} and another launch both counted as "
            "reading it, so either may have seen wrong values. Later calls are ordered. To order "
            "the first too, write the change with a method such as copy_() or add_()"
        )


def launch(state: TaskState, queued: Outcome, fn: Any, args: Any, kwargs: dict[str, Any]) -> None:
    call = Call(state, fn, args, kwargs)
    if not (call.tensors or call.reach.models or torch.cuda.is_initialized()):
        return state.launch(queued, "launch", state.backend.call, fn, args, kwargs)
    done: Future[None] = Future()
    # A launch that another one makes is part of that one's turn.
    turn = Turn(RUNNING, () if state in _launching else call.tensors, done, state)
    if state.backend.name == "cpu" and _needs_a_thread(call, turn):
        _launch_in_a_thread(state, queued, call, turn, done)
    else:
        _launch_now(state, queued, call, turn, done)


def _needs_a_thread(call: Call, turn: Turn) -> bool:
    """A plain function runs at once, as on a GPU, unless that would hold up the loop."""
    reach = call.reach
    if reach.needs_the_loop or reach.names & _NEED_THE_LOOP:
        return False
    if reach.models or not reach.code or turn.waiting_for():
        return True
    with DisableTorchFunction():
        if sum(tensor.numel() for tensor in reach.tensors) > _BRIEF:
            return True
    return bool(guard.unfinished([(block, region, True) for block, region, _ in call.uses]))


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


def _launch_in_a_thread(
    state: TaskState, queued: Outcome, call: Call, turn: Turn, done: Future[None]
) -> None:
    modes, context = Modes(), copy_context()
    call.fn = as_of_now(call.fn)
    if not (call.reach.models or may_change_containers(call.reach)):
        call.args = tuple(map(_as_it_is_now, call.args))
        call.kwargs = {name: _as_it_is_now(value) for name, value in call.kwargs.items()}
    # An earlier launch may make such a change, and that would be in order.
    expected = None if guard.is_watching() else call.untracked()

    def run() -> Any:
        try:
            turn.wait()
            if expected is not None and call.untracked() != expected:
                raise KernelError(
                    f"a NumPy array or a module's train() mode was changed before {queued.name} "
                    "could use it: await the launch first, or pass it a copy"
                )
            with modes.in_force():
                result = context.run(call.run)
            if call.surprises and turn.overlaps_others(call.surprises):
                raise call.refusal()
            return result
        finally:
            done.set_result(None)

    uses = call.uses + call.arrays
    try:
        state.launch(queued, "launch", state.backend.call_later, uses, run)
    except BaseException:
        done.set_result(None)
        raise
    guard.watch(state, queued.event)


def _as_it_is_now(value: Any) -> Any:
    """After `launch(torch.stack, rows)`, the caller may fill `rows` again."""
    if type(value) is list or type(value) is dict:
        items = value.values() if type(value) is dict else value
        if any(issubclass(type(item), torch.Tensor) for item in items):
            return value.copy()
    return value


async def in_turn(
    state: State, done: Future[None], fn: Any, args: Any, kwargs: dict[str, Any]
) -> Callable[[], Any]:
    call, modes = Call(state, fn, args, kwargs), Modes()
    turn = Turn(ASKED, call.tensors, done)
    backend = state.backend
    is_busy = backend.name == "cpu" and any(stream.busy() for stream in backend.streams)
    queued = guard.unfinished(call.uses) if is_busy else ()
    while (earlier := turn.waiting_for()) is not None:
        await asyncio.wait([asyncio.wrap_future(earlier)])  # which does not pass a cancel on

    def run() -> Any:
        for event in queued:
            event.block()
        Turn(RUNNING, call.tensors, done).wait()
        with modes.in_force():
            return call.run()

    return run
