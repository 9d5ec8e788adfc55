"""Finds the tensors, modules and code that a call can reach."""

import asyncio
import contextlib
import functools
import gc
import inspect
import itertools
import logging
import operator
import queue
import random
import sys
import threading
import weakref
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from aiogpu._api.graph.graph import Graph
from aiogpu._api.kernels import Kernel
from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.handling import Handling, handling_in
from aiogpu._origins import is_standard
from aiogpu._runtime.failures import Outcome

MOST = 2048  # objects that are visited, beside the modules and their tensors
_FEW = 64  # items. To watch inside each item of a larger container would take too long
PLAIN = {type(None), bool, int, float, complex, str, bytes}
_NUMERICS = {"aiogpu", "anyio", "cupy", "cupyx", "numba", "numpy", "scipy", "torch", "triton"}
_MODELS = {"diffusers", "sentence_transformers", "timm", "tokenizers"}
_MODELS |= {"torchvision", "transformers"}
_OUR_MODULES = {"aiogpu", "aiogpu.testing", "aiogpu.mpi"}
_OUR_API = ("aiogpu._api.", "aiogpu.testing", "aiogpu.mpi")
_USE_THE_LOOP = {"create_task", "ensure_future", "get_running_loop", "run_in_executor"}
_WAIT = {"get", "join", "result", "wait", "wait_for"}
_SPECIAL = "add call contains enter exit get getattr getitem iadd iter len matmul mul next setitem"
_IMPLIED = {"forward", *(f"__{name}__" for name in _SPECIAL.split())}  # called without their names
_BOOKKEEPING = set(vars(torch.nn.Module()))
_GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(torch.nn.modules.module).items()
    if name.startswith("_global_") and name.endswith("_hooks")
]
_COLLECTIONS = (list, tuple, deque, set)
_DEAD_ENDS = (asyncio.AbstractEventLoop, Executor, logging.Logger, threading.Thread, FrameType)
_BETWEEN_THREADS = (Future, queue.Queue, queue.SimpleQueue, threading.Condition, threading.Event)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Reach:
    """Follows what the user's code names, and all that a library's objects hold.

    A library's code is taken to use only what it is given.
    """

    def __init__(self, array_type: type, *values: Any) -> None:
        self.tensors: list[torch.Tensor] = []  # that belong to no module
        self.state: list[tuple[torch.nn.Module, torch.Tensor]] = []  # parameters, buffers, ...
        self.arrays: list[Any] = []
        self.models: list[torch.nn.Module] = []
        self.modules: list[torch.nn.Module] = []  # the models, and all their parts
        self.kinds: dict[type, bool] = {}  # of those, each with whether it is the user's
        self.hooks: list[Any] = []  # round their `forward`
        self.code: list[CodeType] = []  # of the user's functions
        self.names: set[str] = set()  # that this code uses, and of the libraries' functions
        self.stored: set[str] = set()  # that this code assigns
        self.strings: set[str] = set()  # its constants
        self.places: list[tuple[Any, str | None]] = []
        """What the user may change: an attribute or a variable, or all of a container or array."""
        self.seen: dict[int, object] = {}
        self.shared: set[int] = set()  # those that were reached in several ways
        self.complete = True  # or it may use any tensor
        self.optimizes = False
        self.unhooks = False
        self.uses_xp = False
        self.talks = False  # with another thread, as through a queue
        self.has_foreign_model = False
        self.needs_the_loop = False  # for aiogpu or asyncio, or to draw from a shared generator
        self._array_type = array_type
        self._queue: deque[tuple[Any, bool]] = deque()
        self._owners: list[tuple[Any, Mapping[str, Any], set[str]]] = []  # with the names to come
        self._handling: dict[str, Handling] = {}
        self._left = MOST
        self._computes_names = False
        self._search(values)
        if self.models:
            self._search(hook for hooks in _GLOBAL_HOOKS for hook in hooks.values())
        if not self.names.isdisjoint(("backward", "grad")):
            self._search(self._backward_hooks())
        self.needs_the_loop |= not self.names.isdisjoint(_USE_THE_LOOP)
        self.unhooks &= "remove" in self.names
        self.complete &= not self.unhooks  # a hook's handle does not say whose it is
        # Perhaps for another thread, and then it should see what that has done.
        self.waits = self.talks and not self.names.isdisjoint(_WAIT)

    def handling_of(self, name: str) -> Handling:
        """What all of the user's code does with an attribute or a variable of this name."""
        if name not in self._handling:
            each = (handling_in(code).get(name, Handling(0)) for code in self.code)
            self._handling[name] = functools.reduce(operator.or_, each, Handling(0))
        return self._handling[name]

    def _search(self, values: Iterable[Any]) -> None:
        self._add(values)
        while self._queue or self._follow_names():
            self._visit(*self._queue.popleft())

    def _backward_hooks(self) -> list[Any]:
        tables = [t for m in self.modules for t in (m._backward_hooks, m._backward_pre_hooks)]
        with torch._C.DisableTorchFunction():
            for tensor in (*self.tensors, *(tensor for _, tensor in self.state)):
                tables += [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]
        return [hook for table in tables if table for hook in table.values()]

    def _add(self, values: Iterable[Any], users: bool = True) -> None:
        """`users` is False for what is not watched for changes, such as a library's own state."""
        for value in values:
            if id(value) in self.seen:
                self.shared.add(id(value))
            elif type(value) not in PLAIN:
                self._left -= 1
                if self._left < 0:
                    self.complete = False
                    return
                self.seen[id(value)] = value
                self._queue.append((value, users))

    def _visit(self, value: Any, users: bool) -> None:
        kind = type(value)  # `isinstance` would freeze a graph's traced number
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
        elif issubclass(kind, (dict, *_COLLECTIONS)) or UserDict in kind.__mro__:
            self._visit_container(value, users)
        elif issubclass(kind, torch.nn.Module):
            self._visit_model(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._add((value.__self__, value.__func__))
        elif issubclass(kind, self._array_type):
            self.arrays.append(value)
        elif issubclass(kind, np.ndarray):
            self.complete &= not value.dtype.hasobject
            if users and value.nbytes and not value.dtype.hasobject:
                self.places.append((value, None))
        elif kind is BuiltinMethodType:
            self.names.add(value.__name__)
            self._add((value.__self__,), users)
        elif issubclass(kind, functools.partial):
            self._add((value.func, *value.args, *value.keywords.values()))
        elif issubclass(kind, (Kernel, Graph, *_GENERATORS)) or value is random:
            self.needs_the_loop |= users
        elif issubclass(kind, ModuleType | type):
            self._visit_namespace(value)
        elif kind in (SimpleNamespace, Namespace) or not _is_library(kind.__module__):
            self._visit_object(value)
        elif kind is weakref.ref or kind is ContextVar:
            self._add((value() if kind is weakref.ref else value.get(None),), users)
        elif not issubclass(kind, _DEAD_ENDS):
            self.talks |= users and issubclass(kind, _BETWEEN_THREADS)
            self._visit_librarys_object(value)

    def _visit_container(self, value: Any, users: bool) -> None:
        kind = type(value)
        is_dict = not issubclass(kind, _COLLECTIONS)
        if is_dict and users and (keys := {key for key in self.strings if key in value}):
            self._add([value[key] for key in keys])
            others = itertools.islice(value.items(), MOST)  # which are other people's
            self._add([item for key, item in others if key not in keys], False)
        elif not (kind is list and len(value) > _FEW and _is_a_vector(value)):
            items = tuple(itertools.islice(value.values() if is_dict else value, MOST))
            if not PLAIN.issuperset(map(type, items)):  # which is quick, for a vocabulary
                self._add(items, users and len(items) <= _FEW)
        self.complete &= len(value) <= MOST or not users  # as a tokenizer's vocabulary
        if users and not issubclass(kind, tuple):
            self.places.append((value, None))
        if not _is_library(kind.__module__):
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        scope, code = function.__globals__, function.__code__
        users = not _is_library(scope.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                self._add((cell.cell_contents,), users)
                self.places += [(cell, name)] * users
        if not users:
            self.names.add(function.__name__)
            self._note_library(scope.get("__name__"))
            if str(scope.get("__name__")).startswith(_OUR_API) and "<" not in code.co_qualname:
                self.needs_the_loop |= not inspect.iscoroutinefunction(function)
            return
        shown = shown_by(code)
        self.code.append(code)
        self.names |= shown.names
        self.stored |= shown.stored
        self.strings |= shown.strings
        self._computes_names |= shown.computes_names
        if "globals" in shown.globals:
            self._await_names(scope, scope)
        named = shown.globals & scope.keys()
        self.places += [(scope, name) for name in named]
        found = [*map(scope.get, named), *map(sys.modules.get, shown.imports)]
        self.complete &= shown.imports <= sys.modules.keys() and not shown.runs_text
        for module in found:
            if type(module) is ModuleType:
                if module.__name__ in _OUR_MODULES:
                    self.uses_xp = True
                    found += [x for x in map(vars(module).get, shown.names) if x is not module]
                self.needs_the_loop |= module is np and "random" in shown.names
                self.complete &= not (module is sys and "modules" in shown.names)
        self._add((*found, function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        self._await_names(function, vars(function))

    def _visit_model(self, model: torch.nn.Module) -> None:
        """A large model has a thousand modules, and each call pays for this loop."""
        self.models.append(model)
        modules, seen, kinds, state = [model], self.seen, self.kinds, self.state
        for module in modules:
            own, kind = vars(module), type(module)
            if (users := kinds.get(kind)) is None:
                users = kinds[kind] = not _is_library(kind.__module__)
                self._note_library(kind.__module__)
                self._add(kind.__mro__ if users else ())
            for part in module._modules.values():
                if part is not None and id(part) not in seen:
                    seen[id(part)] = part
                    modules.append(part)
            for table in (module._parameters, module._buffers):
                for value in table.values():
                    if value is not None:
                        state.append((module, value))
                        seen[id(value)] = value
            for name in (others := own.keys() - _BOOKKEEPING):
                if type(value := own.get(name)) not in PLAIN:
                    if issubclass(type(value), torch.Tensor):
                        state.append((module, value))
                        seen[id(value)] = value
                    elif not users:
                        self._add((value,), False)
            if users:  # `hooks` sees a change of one of these, so it is no place
                self._await_names(None, {name: own[name] for name in others})
            if module._forward_hooks or module._forward_pre_hooks:
                hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
                self.hooks += hooks
                self._add(hooks)
        self.modules += modules

    def _visit_namespace(self, value: Any) -> None:
        is_class = isinstance(value, type)
        if not _is_library(value.__module__ if is_class else value.__name__):
            self._await_names(value, vars(value))
            self._add(value.__mro__ if is_class else ())

    def _visit_object(self, value: object) -> None:
        kind = type(value)
        attributes = attributes_of(value)
        defaults = [name for name, default in vars(kind).items() if type(default) in PLAIN]
        self._await_names(value, dict.fromkeys(defaults) | attributes)
        self._add((kind,))
        if not (kind.__dictoffset__ or hasattr(kind, "__slots__")):  # it is written in C
            self.complete = False

    def _visit_librarys_object(self, value: Any) -> None:
        kind = type(value)
        self.optimizes |= issubclass(kind, torch.optim.Optimizer)
        self.unhooks |= issubclass(kind, torch.utils.hooks.RemovableHandle)
        if callable(value):
            self.names.add(getattr(value, "__name__", ""))
        if kind is functools.cached_property:
            self.stored.add(value.attrname)
        if issubclass(kind, Outcome):
            self._add((value.value,), False)
        elif kind.__module__.startswith("aiogpu."):
            self.uses_xp = True
        else:
            self._add(gc.get_referents(value), False)

    def _note_library(self, module: object) -> None:
        self.has_foreign_model |= str(module).partition(".")[0] in _MODELS

    def _await_names(self, owner: Any, attributes: Mapping[str, Any]) -> None:
        if attributes:
            self._owners.append((owner, attributes, set(attributes)))

    def _follow_names(self) -> bool:
        """Add the attributes that the code found so far names. Returns whether there were any."""
        names = self.names | _IMPLIED | (self.strings if self._computes_names else set())
        for owner, attributes, left in self._owners:
            for name in left & names:
                left.remove(name)
                self._add((attributes.get(name),))
                if owner is not None and name not in _IMPLIED:
                    self.places.append((owner, name))
        for owner, attributes, left in () if self._queue else self._owners:
            # Then it may use any of the others too. Libraries take dataclasses apart.
            if self._computes_names or hasattr(type(owner), "__dataclass_fields__"):
                self._add([attributes.get(name) for name in left if name[:2] != "__"], False)
        return bool(self._queue)


def _is_a_vector(items: list[Any]) -> bool:
    return type(items[0]) is type(items[-1]) and type(items[0]) in (float, int)


def attributes_of(value: object) -> dict[str, Any]:
    """Without running any of its code."""
    found = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(value)
    return found


@functools.lru_cache(4096)
def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    if package in _NUMERICS or package in _MODELS or package == "pybind11_builtins":
        return True
    return package not in ("__main__", "test") and is_standard(package)
