"""Changes to a module other than to its tensors' elements: a new attribute, buffer, hook or mode.

No tensor's version shows these, so a module has a token: a tensor that such a change writes.
"""

import functools
import operator
from collections.abc import Iterable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.handling import Handling, handling_in
from aiogpu._integrations.pytorch.memory import Token
from aiogpu._integrations.pytorch.reach import Reach

_CHANGE_A_MODULE = {
    *("add_module", "functional_call", "register_buffer", "register_forward_hook"),
    *("register_forward_pre_hook", "register_parameter", "setattr"),
}
_GROWING_ROPES = ("dynamic", "longrope")  # Transformers' kinds, which follow the input's length

_tokens: WeakKeyDictionary[Module, Token] = WeakKeyDictionary()
_scripts: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()  # whether each sets attributes


def tokens_of(reach: Reach) -> list[Token]:
    """The parts that have parameters need none, since a change counts as writing those too."""
    bare = [module for module in reach.modules if not (module._parameters or module._modules)]
    return [_tokens[m] if m in _tokens else _new_token(m) for m in (*reach.models, *bare)]


def modes_of(modules: Iterable[Module]) -> bytes:
    """Whether each is training. A frozen TorchScript module has no mode."""
    return bytes([getattr(module, "training", False) for module in modules])


def will_change(reach: Reach, modes: bytes) -> bool:
    """Whether the user's code or a module's settings show that the call may make such a change."""
    names = reach.names
    if "train" in names or ("eval" in names and any(modes)) or names & _CHANGE_A_MODULE:
        return True
    if any(shown_by(code).attributes for code in reach.code if code.co_name == "forward"):
        return True  # though the module may not have that attribute yet
    changed = frozenset().union(*map(_changed_by, reach.code))
    if any(_keeps_something(hook, reach) for hook in reach.hooks):
        return True
    for module in reach.modules if changed else ():
        for scope in (vars(module), module._modules, module._parameters, module._buffers):
            if scope and not changed.isdisjoint(scope.keys()):
                return True
    return any(map(_changes_itself, reach.modules))


class Bindings:
    """Which parameters and buffers some modules have now. Even a library's may replace them."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._tables = [table for m in modules for table in (m._parameters, m._buffers) if table]
        self._tensors = self._look()

    def have_changed(self) -> bool:
        return not all(map(operator.is_, self._tensors, self._look()))

    def _look(self) -> list[object]:
        return [tensor for table in self._tables for tensor in table.values()]


@functools.lru_cache(4096)
def _changed_by(code: CodeType) -> frozenset[str]:
    """The attributes that it assigns, and the containers that it adds to."""
    handled = handling_in(code).items()
    return shown_by(code).attributes | {name for name, how in handled if Handling.CHANGE in how}


def _keeps_something(hook: object, reach: Reach) -> bool:
    """As one does that collects a layer's output, for its caller to read."""
    code: Any = getattr(getattr(hook, "func", hook), "__code__", None)
    return code in reach.code and bool(_changed_by(code) or shown_by(code).stored)


def _changes_itself(module: Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        if module not in _scripts:
            graphs = (module._c._get_method(name).graph for name in module._c._method_names())
            _scripts[module] = any(graph.findNode("prim::SetAttr") for graph in graphs)
        return _scripts[module]
    own = vars(module)
    return own.get("max_norm") is not None or own.get("rope_type") in _GROWING_ROPES


def _new_token(module: Module) -> Token:
    with torch.inference_mode(False):  # or it would have no version
        return _tokens.setdefault(module, torch.empty(1, device="cpu").as_subclass(Token))
