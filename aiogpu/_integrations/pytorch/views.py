"""Shows a function that runs in a thread the user's objects as they were at its launch.

It gets copies of its variables and containers, and stand-ins for other objects. Those go only to
code that cannot tell them from the real thing, since it does no more than look inside them.
"""

import functools
from collections import Counter
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeAlias

from aiogpu._integrations.pytorch.bytecode import shown_by
from aiogpu._integrations.pytorch.handling import ONLY_READS, Handling, handling_in
from aiogpu._integrations.pytorch.reach import Reach

Key: TypeAlias = tuple[int, str | None]
"""An object's id, and the name of an attribute or a variable. None stands for its contents."""

_OF_AN_OBJECT = Handling.ATTRIBUTE | Handling.GET
_WRAPPERS = ("aiogpu._api.map", "torch.amp.autocast_mode", "torch.utils._contextlib")


class Views:
    """`values` has what there was at the launch, apart from what the function may assign."""

    def __init__(self, reach: Reach, values: dict[Key, Any]) -> None:
        self._reach, self._values = reach, values
        self._owners = {owner for owner, name in values if name}
        self._functions: dict[FunctionType, FunctionType] = {}
        self._readers = Counter((id(owner), name) for owner, name in reach.places)
        self._viewed: set[int] = set()
        self._is_bypassed = False  # whether a method has had the real object

    def hides(self, key: Key) -> bool:
        """Whether the call cannot have seen a change of this."""
        is_viewed = key in self._values and key[0] in self._viewed and not self._is_bypassed
        return is_viewed or self._readers.get(key) == 0

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(fn) is functools.partial:
            return self.call(fn.func, *fn.args, *args, **fn.keywords | kwargs)
        if type(fn) is MethodType:
            return self.call(fn.__func__, fn.__self__, *args, **kwargs)
        if self._code_of(method := _declared(fn, "__call__")):
            return self.call(method, fn, *args, **kwargs)
        if self._is_a_wrapper(fn):  # whose own call comes here again
            return self._function(fn)(*args, **kwargs)
        if not (code := self._code_of(fn)):
            return fn(*args, **kwargs)
        names, handling = code.co_varnames[: code.co_argcount], handling_in(code)
        named = [self._of(x, handling[name]) for name, x in zip(names, args, strict=False)]
        kwargs |= {name: self._of(x, handling[name]) for name, x in kwargs.items() if name in names}
        return self._function(fn)(*named, *args[len(named) :], **kwargs)

    def attribute(self, owner: object, name: str) -> Any:
        declared, handling = _declared(owner, name), self._reach.handling_of(name)
        if not hasattr(declared, "__get__") or type(declared) is MemberDescriptorType:
            if (id(owner), name) in self._values:
                return self._of(self._values[id(owner), name], handling)
            self._is_bypassed |= hasattr(type(owner), "__getattr__")
        elif type(declared) is property and self._takes_a_stand_in(declared.fget):
            return self.call(declared.fget, owner)
        elif handling is Handling.CALL and self._takes_a_stand_in(declared):
            return functools.partial(self.call, getattr(owner, name))
        elif type(declared) not in (staticmethod, classmethod) and name != "__class__":
            self._is_bypassed = True
        return getattr(owner, name)

    def assign(self, owner: object, name: str, value: object) -> None:
        self._is_bypassed |= type(_declared(owner, name)) is property
        setattr(owner, name, value)

    def _takes_a_stand_in(self, method: Any) -> bool:
        if not (code := self._code_of(method)) or not code.co_argcount:
            return False
        return handling_in(code)[code.co_varnames[0]] in _OF_AN_OBJECT

    def _of(self, value: Any, handling: Handling) -> Any:
        if not handling or id(value) in self._reach.shared:  # it could be changed by another way
            return value
        if handling is Handling.CALL and self._code_of(value):
            return self._function(value)
        if (id(value), None) in self._values and handling in ONLY_READS:
            self._viewed.add(id(value))
            return self._values[id(value), None]
        is_owner = id(value) in self._owners and not issubclass(type(value), type)
        if is_owner and handling in _OF_AN_OBJECT:
            self._viewed.add(id(value))
            return _StandIn(self, value)
        return value

    def _code_of(self, fn: Any) -> CodeType | None:
        """Its code, under any wrappers. None unless that is the user's."""
        while self._is_a_wrapper(fn):
            fn = fn.__wrapped__
        return fn.__code__ if type(fn) is FunctionType and fn.__code__ in self._reach.code else None

    def _is_a_wrapper(self, fn: Any) -> bool:
        """Whether it passes its arguments on unseen, as most decorators do."""
        if type(fn) is not FunctionType or not hasattr(fn, "__wrapped__"):
            return False
        is_users = fn.__code__ in self._reach.code and not fn.__code__.co_argcount
        return is_users or fn.__globals__.get("__name__") in _WRAPPERS

    def _function(self, fn: Any) -> FunctionType:
        if fn in self._functions:
            return self._functions[fn]
        code, scope, cells = fn.__code__, fn.__globals__, list(fn.__closure__ or ())
        self._functions[fn] = fn  # for a function that calls itself
        for n, name in enumerate(code.co_freevars):
            if self._is_a_wrapper(fn) and _holds(cells[n], fn.__wrapped__):
                inner = functools.partial(self.call, fn.__wrapped__)
                cells[n] = CellType(functools.update_wrapper(inner, fn.__wrapped__))
            elif (id(cells[n]), name) in self._values:
                cells[n] = CellType(self._variable(cells[n], name, code))
        shown = shown_by(code)
        names = [name for name in shown.globals if (id(scope), name) in self._readers]
        if names and not shown.sets_globals and self._reach.stored.isdisjoint(names):
            scope = scope | {name: self._variable(scope, name, code) for name in names}
        copy = self._functions[fn] = FunctionType(code, scope, None, fn.__defaults__, tuple(cells))
        copy.__kwdefaults__ = fn.__kwdefaults__
        return copy

    def _variable(self, scope: object, name: str, code: CodeType) -> Any:
        self._readers[id(scope), name] -= 1
        return self._of(self._values[id(scope), name], handling_in(code)[name])


class _StandIn:
    def __init__(self, views: Views, owner: object) -> None:
        object.__setattr__(self, "parts", (views, owner))

    def __getattribute__(self, name: str) -> Any:
        views, owner = object.__getattribute__(self, "parts")
        return views.attribute(owner, name)

    def __setattr__(self, name: str, value: object) -> None:
        views, owner = object.__getattribute__(self, "parts")
        views.assign(owner, name, value)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _declared(owner: object, name: str) -> Any:
    return next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
