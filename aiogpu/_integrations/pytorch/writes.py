"""Tells which of a call's tensors it may write, before it runs.

Calls that only read a model overlap, so this has to be known in advance, and PyTorch does not say.
A call writes if its code shows that, and until its tensors' versions have shown that it does not.
"""

import dis
import functools
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal

import torch

from aiogpu._compiler.codes import names_in
from aiogpu._integrations.pytorch.reach import Reach

_REMEMBERED = 4096  # kinds of call
_CHANGE_A_MODEL = {"backward", "load_state_dict", "step", "zero_grad"}
_CHANGE_A_CONTAINER = {"append", "clear", "extend", "insert", "pop", "popitem", "remove", "reverse"}
_CHANGE_A_CONTAINER |= {"setdefault", "shuffle", "sort", "update", "heappop", "heappush", "insort"}
_DELETE = dis.opmap["DELETE_SUBSCR"]
_HIDE_VERSIONS = {"data", "data_ptr", "numpy", "from_dlpack"}

_written: dict[object, set[Literal["state", "others"]]] = {}
"""What each kind of call has been seen to write: its modules' tensors, or the others."""


class Writes:
    """The tensors of one call, each with whether it counts as written."""

    def __init__(self, fn: object, reach: Reach) -> None:
        modules = reach.modules
        self._kind = (
            getattr(fn, "__name__", None),
            *reach.code,
            *map(weakref.ref, reach.models),
            bytes([module.training for module in modules]),
            torch.is_grad_enabled(),
        )
        forwards = {kind: _forward(kind) for kind in set(map(type, modules))}
        in_place = {kind for kind, code in forwards.items() if code and _writes(code)}
        seen = _written.get(self._kind)
        is_module = isinstance(fn, torch.nn.Module)
        if is_module:  # which is taken to leave its parameters alone
            others = bool(in_place) or any(vars(module).get("inplace") for module in modules)
            assigns = any(code and _assigns(code) for code in forwards.values())
            buffers = assigns and seen is None
            state, others = False, others or buffers
        else:
            plainly = reach.optimizes or any(map(_changes, reach.names))
            state = others = buffers = plainly or seen is None or any(map(_writes, reach.code))
        state, others = state or "state" in (seen or ()), others or "others" in (seen or ())
        self.arrays = not is_module or others or assigns
        """Whether the device arrays that it reaches count as written. They have no versions."""

        # A tensor that was made in inference mode has no version.
        self.tensors = [(tensor, others or tensor.is_inference()) for tensor in reach.tensors]
        self._others = len(self.tensors)
        for module, tensor in reach.state:
            write = state or (
                not isinstance(tensor, torch.nn.Parameter)
                and (buffers or module.training or type(module) in in_place)
            )
            self.tensors.append((tensor, write))
        if "backward" in reach.names:
            self.tensors += [(leaf, True) for leaf in _leaves(reach.tensors)]

    def versions(self) -> list[int]:
        return [0 if tensor.is_inference() else tensor._version for tensor, _ in self.tensors]

    def learn(self, before: list[int]) -> list[torch.Tensor]:
        """After the call. Returns the tensors that it wrote although they counted as read."""
        if len(_written) >= _REMEMBERED:
            _written.clear()
        written, after = _written.get(self._kind, set()), self.versions()
        changed = [n for n, version in enumerate(before) if after[n] != version]
        written.update("others" if n < self._others else "state" for n in changed)
        _written[self._kind] = written
        return [self.tensors[n][0] for n in changed if not self.tensors[n][1]]


def may_change_containers(reach: Reach) -> bool:
    """Whether the call's code shows anything that could change a list or a dict."""
    deletes = any(_DELETE in code.co_code[::2] for code in reach.code)
    return deletes or bool(reach.names & _CHANGE_A_CONTAINER) or any(map(_assigns, reach.code))


def _changes(name: str) -> bool:
    """PyTorch ends the name of an operation in place with an underscore."""
    return name in _CHANGE_A_MODEL or (name.endswith("_") and not name.endswith("__"))


@functools.lru_cache(4096)
def _writes(code: CodeType) -> bool:
    names = names_in(code)
    return any(map(_changes, names)) or bool(names & _HIDE_VERSIONS and _assigns(code))


@functools.lru_cache(4096)
def _assigns(code: CodeType) -> bool:
    """Whether it has `x[i] = y`, `x += y` or `out=`, where `x` may be a tensor."""
    return any(
        op.opname in ("STORE_SUBSCR", "STORE_SLICE")
        or (op.opname == "BINARY_OP" and op.argrepr.endswith("="))
        for op in dis.get_instructions(code)
    ) or any(type(const) is tuple and {"out", "inplace"} & {*const} for const in code.co_consts)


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
