"""One call of a function that may use PyTorch."""

import functools
from types import MethodType
from typing import Any

import torch
from torch._C import DisableTorchFunction

from aiogpu._errors import KernelError
from aiogpu._integrations.pytorch import dlpack, turns
from aiogpu._integrations.pytorch.memory import all_memory, uses_of
from aiogpu._integrations.pytorch.reach import Reach
from aiogpu._integrations.pytorch.writes import Writes
from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.state import State


class Call:
    """One call, and the tensors that it can reach.

    Our own looks at tensors are made under `DisableTorchFunction`, which hides them from modes.
    """

    def __init__(
        self, state: State, fn: Any, args: Any, kwargs: dict[str, Any], in_a_thread: bool = False
    ) -> None:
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
                self.writes = writes = Writes(fn, reach, in_a_thread)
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
        claims = [*turns.claims_on(self.tensors), turns.claim_on_everything(not complete, write)]
        if self.writes.draws or self.writes.seeds:
            claims.append(turns.claim_on_the_generator(self.writes.seeds))
        return claims

    def run(self) -> Any:
        if self.state.backend.name == "cuda" and (
            self._takes_arrays or torch.cuda.is_initialized()
        ):
            return self._run_on_the_stream()
        return self._run_and_learn()

    def _run_and_learn(self) -> Any:
        if not self.has_tensors:
            return self.fn(*self.args, **self.kwargs)
        with DisableTorchFunction():
            self.writes.begin()
        if self._takes_arrays:
            result = self._arguments().call(self.fn, self.args, self.kwargs)
        else:
            result = self.fn(*self.args, **self.kwargs)
        with DisableTorchFunction():
            self.surprises = self.writes.learn()
        return result

    def _arguments(self) -> dlpack.Arguments:
        are_kept = torch.is_grad_enabled() and any(t.requires_grad for t, _ in self.tensors)
        are_written = self.writes.unversioned
        if are_written and len({block for block, _, _ in self.arrays}) < len(self.arrays):
            are_kept = False  # a write through one of them must show in the other
        return dlpack.Arguments(self.state.backend.xp.ndarray, are_kept, are_written)

    def _run_on_the_stream(self) -> Any:
        state, result, replaced = self.state, None, self._changing_state()
        stream: Any = state.expose(())
        self._note(self.uses + (self.arrays if self._takes_arrays else []))
        segment = state.segment
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, stream.place.device)):
                result = self._run_and_learn()
            return result
        finally:
            given = {id(tensor) for tensor, _ in self.tensors}
            made = Reach(state.backend.xp.ndarray, result).tensors + self._changing_state()
            made = [tensor for tensor in made if id(tensor) not in given]
            with DisableTorchFunction():
                late = uses_of(state.backend, ((tensor, True) for tensor in self.surprises))
                new = uses_of(state.backend, ((tensor, True) for tensor in made))
            others = (s for s in hazards.in_the_way(late) if s.stream is not stream)
            if all(segment.is_over() for segment in others):
                self.surprises = []
            # The call may have closed the segment before it queued all of its work.
            again = () if segment is not None and segment is state.segment else self.uses
            self._note([*again, *late, *new])
            # PyTorch's allocator would reuse a dropped tensor's memory on the stream that made it.
            stream.hold(self.fn, self.args, self.kwargs, self.tensors, replaced, result)

    def _changing_state(self) -> list[torch.Tensor]:
        """The tensors that its modules have now, if it may replace them."""
        if not (self.has_tensors and self.writes.changes_models):
            return []
        found = Reach(self.state.backend.xp.ndarray, *self.reach.models)
        return [tensor for _, tensor in found.state]

    def _note(self, uses: list[Use]) -> None:
        self.state.begin(uses)
        self.state.end()

    def refusal(self, name: str) -> KernelError:
        return KernelError(
            f"a tensor was changed in place or replaced while {name} and another launch or thread "
            "counted as reading it, so either may have seen wrong values. Later calls are ordered. "
            "To order the first too, make the change in a launch or to_thread(), with a method "
            "such as copy_() or load_state_dict()"
        )
