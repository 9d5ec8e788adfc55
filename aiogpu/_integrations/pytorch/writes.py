"""Tells which of a call's tensors it may write, before it runs.

Calls that only read a model overlap, so this has to be known in advance, and PyTorch does not say.
A call writes if its code shows that, and until its tensors' versions have shown that it does not.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal

import torch
from torch.utils.weak import WeakIdRef

from aiogpu._integrations.pytorch import models
from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.reach import Reach

_REMEMBERED = 4096  # kinds of call
_CHANGE_A_MODEL = {"backward", "load_state_dict", "step", "vector_to_parameters", "zero_grad"}
_OPERATORS = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
_AUGMENTED = {f"__i{name}__" for name in _OPERATORS.split()}
_DRAW = (
    *("bernoulli", "cauchy", "exponential", "generate", "geometric", "gumbel", "kaiming"),
    *("log_normal", "manual_seed", "multinomial", "poisson", "rand", "uniform", "xavier"),
)
_SEED = ("fork_rng", "manual_seed", "seed", "set_rng_state", "set_seed")
_OF_A_TENSOR = {"data", "grad", "requires_grad"}
_HIDE_VERSIONS = {"data", "data_ptr", "numpy", "from_dlpack"}

_written: dict[object, set[Literal["state", "bindings", "others", "objects", "compared"]]] = {}
"""What each kind of call has been seen to write: its modules' tensors, which tensors they have,
the other tensors, or objects.

Objects are compared only around a call in a thread.
"""


class Writes:
    """The tensors of one call, each with whether it counts as written."""

    def __init__(self, fn: object, reach: Reach, in_a_thread: bool) -> None:
        self._modules = modules = reach.modules
        modes = models.modes_of(modules)
        self._kind = (
            getattr(fn, "__name__", None),
            *reach.code,
            *map(WeakIdRef, reach.models),
            modes,
            torch.is_grad_enabled(),
        )
        forwards = {kind: code for kind in reach.kinds if (code := _forward(kind))}
        in_place = {kind for kind, code in forwards.items() if _writes(code)}
        seen = _written.get(self._kind)
        plainly = any(map(_writes, reach.code))
        assigns = any(shown_by(code).assigns for code in (*forwards.values(), *reach.code))
        is_module = isinstance(fn, torch.nn.Module)
        if is_module:  # which is taken to leave its parameters alone
            others = plainly or bool(in_place) or any(vars(m).get("inplace") for m in modules)
            buffers = assigns and seen is None
            state, others = False, others or buffers
        else:
            plainly = plainly or reach.optimizes or reach.unhooks or any(map(_changes, reach.names))
            others = plainly or seen is None
            # A mere guess must not make a thread that waits for another hold their model back.
            state = buffers = plainly or (seen is None and not (in_a_thread and reach.talks))
        self.changes_models = bool(modules) and (
            "bindings" in (seen or ()) or models.will_change(fn, reach, modes)
        )
        state = state or self.changes_models or "state" in (seen or ())
        others = others or "others" in (seen or ())
        self.unversioned = not is_module or others or assigns
        """Whether device arrays and tensors of inference mode count as written."""
        self.unfound = others or (assigns and not is_module)
        """The same for tensors that the search has missed."""
        self.changed_objects = seen is not None and "objects" in seen
        self.objects = seen is None or "objects" in seen or "compared" not in seen
        """The same for the Python objects that its code could change."""
        self.draws = _draws(reach, list(itertools.compress(modules, modes)))
        self.seeds = _seeds(reach)

        self.tensors = [
            (tensor, others or (self.unversioned and tensor.is_inference()))
            for tensor in reach.tensors
        ]
        self._others = len(self.tensors)
        tokens = models.tokens_of(reach)
        self._tokens = [token for token, holds in tokens if holds]
        self.tensors += [(t, state if holds else self.changes_models) for t, holds in tokens]
        # Such a call may have been blamed for plain code's write, as when weights are reloaded.
        self._is_on_trial = state and isinstance(getattr(fn, "__self__", fn), torch.nn.Module)
        self._is_on_trial &= not any(shown_by(code).assigns for code in reach.code)
        for module, tensor in reach.state:
            write = state or (
                not isinstance(tensor, torch.nn.Parameter)
                and (buffers or getattr(module, "training", False) or type(module) in in_place)
            )
            self.tensors.append((tensor, write))
        if "backward" in reach.names:
            self.tensors += [(leaf, True) for leaf in _leaves(reach.tensors)]

    def begin(self) -> None:
        """Just before the call."""
        self._versioned = [n for n, (t, _) in enumerate(self.tensors) if not t.is_inference()]
        self._before, self._bindings = self._versions(), models.Bindings(self._modules)

    def learn(self) -> list[torch.Tensor]:
        """After the call. Returns the tensors that it wrote although they counted as read."""
        if len(_written) >= _REMEMBERED:
            _written.clear()
        written = _written.get(self._kind, set())
        if self._bindings.have_changed():
            for token in self._tokens:
                torch.autograd.graph.increment_version(token)
            written.add("bindings")
        if self._is_on_trial:
            written.discard("state")
        after = self._versions()
        changed = list(itertools.compress(self._versioned, map(operator.ne, self._before, after)))
        written.update("others" if n < self._others else "state" for n in changed)
        _written[self._kind] = written
        return [self.tensors[n][0] for n in changed if not self.tensors[n][1]]

    def learn_of_objects(self, changed: bool) -> None:
        _written.setdefault(self._kind, set()).add("objects" if changed else "compared")

    def _versions(self) -> list[int]:
        tensors = self.tensors
        return [tensors[n][0]._version for n in self._versioned]


def is_in_place(name: str) -> bool:
    """PyTorch ends the name of an operation in place with an underscore."""
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


@functools.lru_cache(4096)
def draws(name: str) -> bool:
    """Whether a function of this name may draw random numbers."""
    is_drawn = name.rstrip("_") in ("normal", "rrelu", "rsample", "sample", "trunc_normal")
    return is_drawn or name.startswith(_DRAW) or "dropout" in name


def _draws(reach: Reach, training: list[torch.nn.Module]) -> bool:
    """Dropout draws only in training."""
    names = [name for name in reach.names if draws(name)]
    if any("dropout" not in name or training or not reach.modules for name in names):
        return True
    return any(draws(type(m).__name__.lower()) or vars(m).get("dropout") for m in training)


def _seeds(reach: Reach) -> bool:
    """Whether it may seed the default generator, and not just one of its own."""
    seeding = reach.names.intersection(_SEED)
    if seeding and "Generator" in reach.names:
        return any(seeding & shown.names - shown.of_locals for shown in map(shown_by, reach.code))
    return bool(seeding)


def _changes(name: str) -> bool:
    return name in _CHANGE_A_MODEL or is_in_place(name)


@functools.lru_cache(4096)
def _writes(code: CodeType) -> bool:
    shown = shown_by(code)
    hidden = shown.names & _HIDE_VERSIONS and shown.assigns
    return any(map(_changes, shown.names)) or bool(hidden or shown.stored & _OF_A_TENSOR)


def _forward(kind: type[Any]) -> CodeType | None:
    return getattr(getattr(kind, "forward", None), "__code__", None)


def _leaves(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The tensors whose gradients a backward pass from these would write."""
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    for node in nodes:
        if node not in seen:
            seen.add(node)
            nodes += [after for after, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
