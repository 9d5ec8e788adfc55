"""Reversible changes to other libraries' classes and modules."""

import contextlib
import copy
import ctypes
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from aiogpu._errors import AiogpuError

Function: TypeAlias = Callable[..., Any]
Wrapper: TypeAlias = Callable[[Any], Any]

_ABSENT = object()
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # of tp_flags


class Patches:
    """A group of attribute changes that can be taken back together."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._wrapped: list[tuple[object, object]] = []  # functions of modules, and their wrappers

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        _assign(owner, name, value)
        self._undo.append(lambda: _assign(owner, name, before))

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Replace `owner.name` with `wrapper(owner.name)`. Of a property, wrap the getter."""
        original = getattr(owner, name)
        declared = inspect.getattr_static(owner, name) if isinstance(owner, type) else None
        if inspect.isdatadescriptor(declared):
            self.set(owner, name, property(wrapper(original.__get__), doc=original.__doc__))
            return
        new = wrapper(original)
        if inspect.isfunction(new):
            functools.update_wrapper(new, original, updated=())
        if isinstance(owner, ModuleType):
            self._wrapped.append((original, new))
        elif declared is not None and (
            isinstance(declared, staticmethod) or not hasattr(declared, "__get__")
        ):
            new = staticmethod(new)
        self.set(owner, name, new)

    def wrap_in_place(self, function: Any, wrapper: Wrapper) -> None:
        """Change a Python function itself, and so the methods that are bound to it too."""

        def forward(*args: Any, _wrapped: Any = None, **kwargs: Any) -> Any:
            return _wrapped(*args, **kwargs)

        async def awaiting(*args: Any, _wrapped: Any = None, **kwargs: Any) -> Any:
            return await _wrapped(*args, **kwargs)

        def assign(code: object, defaults: object) -> None:
            function.__code__, function.__kwdefaults__ = code, defaults

        code, defaults = function.__code__, function.__kwdefaults__
        names, closure = function.__globals__, function.__closure__
        original = FunctionType(code, names, None, function.__defaults__, closure)
        original.__kwdefaults__ = defaults
        stand_in = awaiting if inspect.iscoroutinefunction(function) else forward
        forwarding = stand_in.__code__.replace(co_freevars=code.co_freevars)  # these must agree
        assign(forwarding, {"_wrapped": wrapper(original)})
        self._undo.append(lambda: assign(code, defaults))

    def follow_imports(self) -> None:
        """Give the wrappers to modules that have run `from module import function` already."""
        _rebind(self._wrapped)
        self._undo.append(lambda: _rebind((new, old) for old, new in self._wrapped))

    def when_imported(self, names: Collection[str], patch: Callable[[ModuleType], None]) -> None:
        """Call `patch` with each of these modules, now or as soon as someone imports it."""
        sys.meta_path.insert(0, watcher := _ImportWatcher(names, patch))
        self._undo.append(lambda: sys.meta_path.remove(watcher))
        for name in [name for name in names if sys.modules.get(name)]:
            patch(importlib.import_module(name))  # waits if another thread is still importing it

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._wrapped.clear()


class _ImportWatcher:
    def __init__(self, names: Collection[str], patch: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._patch = patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None:
            loader: Any = copy.copy(spec.loader)  # it may serve other modules too
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self._patch(module)

            loader.exec_module, spec.loader = exec_module, loader
        return spec


def _rebind(pairs: Iterable[tuple[object, object]]) -> None:
    """In every module but ours, make names for the first of each pair mean the second."""
    replacements = {id(old): new for old, new in pairs}
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not module_name.startswith("aiogpu."):
            names = object.__getattribute__(module, "__dict__")  # a lazy module must not load
            if not replacements.keys().isdisjoint(map(id, list(names.values()))):
                for name, value in list(names.items()):
                    if id(value) in replacements:
                        names[name] = replacements[id(value)]


def _assign(owner: object, name: str, value: object) -> None:
    with _writable(owner):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


@contextlib.contextmanager
def _writable(owner: object) -> Iterator[None]:
    """Let an extension type take attributes as a Python class does.

    A subclass would miss the instances that exist already, and those that its library makes.
    """
    if not isinstance(owner, type) or not owner.__flags__ & IMMUTABLE_TYPE:
        yield
        return
    flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
    if flags.value != owner.__flags__:
        raise AiogpuError("aiogpu does not know how this Python lays out its types; use CPython")
    flags.value &= ~IMMUTABLE_TYPE
    try:
        yield
    finally:
        flags.value |= IMMUTABLE_TYPE
