"""Changes to a module other than to its tensors' elements: a new attribute, buffer, hook or mode.

No tensor's version shows these, so a module has a token: a tensor that such a change writes.
"""

import functools
from collections.abc import Iterable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch
from torch._C import _has_storage
from torch.nn import Module

from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.handling import Handling, handling_in
from aiogpu._integrations.pytorch.memory import Token
from aiogpu._integrations.pytorch.reach import Reach

_CHANGE_A_MODULE = {
    *("add_module", "functional_call", "register_buffer", "register_forward_hook"),
    *("register_forward_pre_hook", "register_parameter", "setattr"),
    "vector_to_parameters",
}
_CONVERT = {"bfloat16", "cpu", "cuda", "double", "float", "half", "to", "to_empty", "type"}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_GROWING_ROPES = ("dynamic", "longrope")  # Transformers' kinds, which follow the input's length

# By id, since a module that is a dataclass has no hash, and `WeakIdKeyDictionary` is slow.
_tokens: dict[int, Token] = {}
_scripts: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()  # whether each sets attributes


def tokens_of(reach: Reach) -> list[tuple[Token, bool]]:
    """Each with whether its module holds tensors or parts, as a loss or an activation does not.

    The parts that have parameters need none, since a change counts as writing those too.
    """
    bare = [module for module in reach.modules if not (module._parameters or module._modules)]
    return [
        (_token_of(m), bool(m._parameters or m._buffers or m._modules))
        for m in (*reach.models, *bare)
    ]


def modes_of(modules: Iterable[Module]) -> bytes:
    """Whether each is training. A frozen TorchScript module has no mode."""
    return bytes([getattr(module, "training", False) for module in modules])


def will_change(fn: object, reach: Reach, modes: bytes) -> bool:
    """Whether the user's code or a module's settings show that the call may make such a change."""
    names, modules = reach.names, reach.modules
    if "train" in names or ("eval" in names and any(modes)) or names & _CHANGE_A_MODULE:
        return True
    if isinstance(getattr(fn, "__self__", None), Module) and names & _CONVERT:
        return True
    if any(_keeps_something(hook, reach) for hook in reach.hooks):
        return True
    assigned: set[str] = set()
    for code in reach.code:
        shown = shown_by(code)
        assigned |= shown.attributes
        if shown.attributes - shown.of_locals and _is_a_method(code, reach.kinds):
            return True  # though the module may not have that attribute yet
    filled = frozenset().union(*map(_filled_by, reach.code))
    for module in modules if assigned or filled else ():
        tables = vars(module), module._modules, module._parameters, module._buffers
        if filled & vars(module).keys() or any(assigned.intersection(t.keys()) for t in tables):
            return True
    return _change_themselves(reach)


class Bindings:
    """The parameters and buffers that some modules have now. Even a library's may replace them."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._tables = [table for m in modules for table in (m._parameters, m._buffers) if table]
        self._addresses = self._look()

    def have_changed(self) -> bool:
        return self._addresses != self._look()

    def _look(self) -> list[int]:
        """By address, since to set `.data` leaves a parameter its identity and its version."""
        return [
            tensor.data_ptr()
            for table in self._tables
            for tensor in table.values()
            if type(tensor) in _PLAIN and _has_storage(tensor)
        ]


def _is_a_method(code: CodeType, kinds: Iterable[type]) -> bool:
    owner = code.co_qualname.rpartition(".")[0]
    return any(base.__qualname__ == owner for kind in kinds for base in kind.__mro__)


@functools.lru_cache(4096)
def _filled_by(code: CodeType) -> frozenset[str]:
    """The containers that it changes, by name."""
    return frozenset(name for name, how in handling_in(code).items() if Handling.CHANGE in how)


def _keeps_something(hook: object, reach: Reach) -> bool:
    """As one does that collects a layer's output, for its caller to read."""
    code: Any = getattr(getattr(hook, "func", hook), "__code__", None)
    return code in reach.code and bool(_filled_by(code) or shown_by(code).stored)


def _change_themselves(reach: Reach) -> bool:
    for own in map(vars, reach.modules):
        if own.get("max_norm") is not None or own.get("rope_type") in _GROWING_ROPES:
            return True
    scripts = tuple(kind for kind in reach.kinds if issubclass(kind, torch.jit.ScriptModule))
    return bool(scripts) and any(_sets_attributes(m) for m in reach.modules if type(m) in scripts)


def _sets_attributes(script: Any) -> bool:
    if script not in _scripts:
        graphs = (script._c._get_method(name).graph for name in script._c._method_names())
        _scripts[script] = any(graph.findNode("prim::SetAttr") for graph in graphs)
    return _scripts[script]


def _token_of(module: Module) -> Token:
    if (token := _tokens.get(id(module))) is None:
        # In inference mode it would have no version, and a dispatch mode must not see it.
        with torch.inference_mode(False), torch._C._DisableTorchDispatch():
            token = _tokens[id(module)] = torch.empty(1, device="cpu").as_subclass(Token)
        finalize(module, _tokens.pop, id(module), None)
    return token
