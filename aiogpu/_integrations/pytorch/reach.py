"""Finds the tensors, modules and code that a call can reach."""

import contextlib
import functools
import inspect
from collections import UserDict, deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from aiogpu._api.graph.graph import Graph
from aiogpu._api.kernels import Kernel
from aiogpu._compiler.codes import names_in
from aiogpu._stdlib import is_standard

_HOPS = 5  # through functions and objects. Containers are followed to any depth
_LONG = 64  # items. A longer container that starts with a number or a string holds only those
_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_LIBRARIES = {"aiogpu", "anyio", "cupy", "cupyx", "numba", "numpy", "scipy", "torch"}
_OUR_MODULES = {"aiogpu", "aiogpu.testing", "aiogpu.mpi"}
_OUR_API = ("aiogpu._api.", "aiogpu.testing", "aiogpu.mpi")
_DESCRIPTORS = {property: "fget", staticmethod: "__func__", classmethod: "__func__"}
_BOOKKEEPING = set(vars(torch.nn.Module()))


class Reach:
    """Follows containers, attributes, closures, defaults and the globals that a function names."""

    def __init__(self, array_type: type, *values: Any) -> None:
        self.tensors: list[torch.Tensor] = []  # that belong to no module
        self.state: list[tuple[torch.nn.Module, torch.Tensor]] = []  # parameters, buffers, ...
        self.arrays: list[Any] = []
        self.host_arrays: list[Any] = []  # NumPy's, that it is given or names itself
        self.models: list[torch.nn.Module] = []
        self.modules: list[torch.nn.Module] = []  # the models, and all their parts
        self.code: list[CodeType] = []  # of the user's functions
        self.names: set[str] = set()  # that this code uses, and of the compiled functions
        self.optimizes = False
        self.needs_the_loop = False  # whether it may call aiogpu
        self._array_type = array_type
        self._seen: dict[int, object] = {}
        self._queue: deque[tuple[Any, int]] = deque()
        self._add(values, _HOPS)
        while self._queue:
            self._visit(*self._queue.popleft())

    def _add(self, values: Iterable[Any], hops: int) -> None:
        if hops >= 0:
            for value in values:
                if type(value) not in _PLAIN and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._queue.append((value, hops))

    def _visit(self, value: Any, hops: int) -> None:
        kind = type(value)  # `isinstance` would freeze a graph's traced number
        if issubclass(kind, self._array_type):
            self.arrays.append(value)
        elif issubclass(kind, torch.Tensor):
            self.tensors.append(value)
        elif kind is np.ndarray:
            if hops >= _HOPS - 1 and not value.dtype.hasobject and value.nbytes:
                self.host_arrays.append(value)
        elif issubclass(kind, list | tuple | deque | set | dict | UserDict):
            items = value.values() if issubclass(kind, dict | UserDict) else value
            if len(items) <= _LONG or type(next(iter(items))) not in (int, float, str, bytes):
                self._add(tuple(items), hops)
        elif issubclass(kind, torch.nn.Module):
            self._visit_model(value, hops)
        elif kind is FunctionType:
            self._visit_function(value, hops)
        elif kind is MethodType:
            self._add((value.__self__, value.__func__), hops)
        elif kind is BuiltinMethodType:
            self.names.add(value.__name__)
            self._add((value.__self__,), hops)
        elif issubclass(kind, functools.partial):
            self._add((value.func, value.args, value.keywords), hops)
        elif issubclass(kind, torch.optim.Optimizer):
            self.optimizes = True
            self._add((value.param_groups, value.state), hops)
        elif issubclass(kind, Kernel | Graph):
            self.needs_the_loop = True
        elif issubclass(kind, ModuleType | type):
            if not _is_library(value.__name__ if kind is ModuleType else value.__module__):
                self._add(self._named(value), hops - 1)
        elif kind is SimpleNamespace or not _is_library(kind.__module__):
            self._add((*_attributes(value), *self._named(kind, "__call__")), hops - 1)
        elif callable(value):
            self.names.add(getattr(value, "__name__", ""))
            self._add((getattr(value, "__wrapped__", None),), hops)

    def _visit_function(self, function: FunctionType, hops: int) -> None:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                self._add((cell.cell_contents,), hops - 1)
        if _is_library(function.__globals__.get("__name__")):
            self.names.add(function.__name__)
            self.needs_the_loop |= _is_our_call(function)
        else:
            self.needs_the_loop |= _names_our_calls(function)
            names = names_in(function.__code__)
            self.code.append(function.__code__)
            self.names |= names
            self._add(map(function.__globals__.get, names), hops - 1)
            self._add((function.__defaults__, function.__kwdefaults__), hops - 1)

    def _visit_model(self, model: torch.nn.Module, hops: int) -> None:
        self.models.append(model)
        self._add(self._named(type(model), "forward"), min(hops - 1, 1))
        modules, seen = [model], self._seen
        for module in modules:
            own = vars(module)
            for part in module._modules.values():
                if part is not None and id(part) not in seen:
                    seen[id(part)] = part
                    modules.append(part)
            others = [own[name] for name in own.keys() - _BOOKKEEPING]
            for value in (*module._parameters.values(), *module._buffers.values(), *others):
                if type(value) not in _PLAIN:
                    if issubclass(type(value), torch.Tensor):
                        self.state.append((module, value))
                    elif not callable(value):
                        self._add((value,), 0)
        self.modules += modules
        forwards = (getattr(kind, "forward", None) for kind in set(map(type, modules)))
        self.needs_the_loop |= any(map(_names_our_calls, forwards))

    def _named(self, owner: Any, *more: str) -> Iterator[Any]:
        """What a module or a class has under the names that the code uses, without running any."""
        for base in owner.__mro__[:-1] if isinstance(owner, type) else (owner,):
            if base is not torch.nn.Module:
                for value in map(vars(base).get, (*self.names, *more)):
                    wrapped = _DESCRIPTORS.get(type(value))
                    yield getattr(value, wrapped) if wrapped else value


def _is_our_call(value: Any) -> bool:
    """Whether calling it needs a task."""
    if type(value) is FunctionType and not inspect.iscoroutinefunction(value):
        return str(value.__globals__.get("__name__")).startswith(_OUR_API)
    return issubclass(type(value), Kernel | Graph)


def _names_our_calls(function: Any) -> bool:
    if type(function) is not FunctionType or _is_library(function.__globals__.get("__name__")):
        return False
    names = names_in(function.__code__)
    found = [value for value in map(function.__globals__.get, names) if value is not None]
    for value in found:
        if type(value) is ModuleType and value.__name__ in _OUR_MODULES:
            found += [inner for inner in map(vars(value).get, names) if inner is not None]
    return any(map(_is_our_call, found))


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or (package not in ("__main__", "test") and is_standard(package))


def _attributes(value: object) -> Iterator[Any]:
    with contextlib.suppress(AttributeError):
        yield from tuple(object.__getattribute__(value, "__dict__").values())
    for base in type(value).__mro__:
        for name in vars(base).get("__slots__", ()):
            with contextlib.suppress(AttributeError):
                yield object.__getattribute__(value, name)
