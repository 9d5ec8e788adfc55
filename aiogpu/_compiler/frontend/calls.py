"""Finds out what is being called, and hands it its arguments."""

import ast
import cmath
import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from types import FunctionType

import numpy as np

from aiogpu import lang
from aiogpu._compiler.frontend import attributes, library, outside, prelude, vectors
from aiogpu._compiler.frontend import intrinsics as intrinsics  # which adds its handlers
from aiogpu._compiler.frontend import linear_algebra as linear_algebra  # and its stand-ins
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.paths import each
from aiogpu._compiler.frontend.values import (
    Function,
    Generator,
    Mixed,
    Outside,
    Partial,
    Sequence,
    Struct,
    Unusable,
    Value,
    is_constant,
    is_number,
    options_of,
)
from aiogpu._compiler.source import Definition, Refusal

Inliner = Callable[[Function, dict[str, Value]], Value]

_PURE = {
    *(abs, bool, complex, divmod, float, int, len, round, str, slice, issubclass),
    *(np.arange, np.dtype, np.eye, np.identity, np.iinfo, np.issubdtype, np.linspace),
    *(f for module in (math, cmath) for f in vars(module).values() if inspect.isbuiltin(f)),
}
"""Python itself calls these, if their arguments are constants."""

_UFUNCS = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} | {
    np.matmul
}
_signature = functools.lru_cache(256)(inspect.signature)


def call(
    k: Builder, inline: Inliner, function: Value, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> Value:
    match function:
        case Mixed():
            return each(k, lambda option: k.call(option, *args, **kwargs), function)
        case Partial():
            return k.call(function.function, *function.args, *args, **(function.kwargs | kwargs))
        case attributes.Method():
            return _handle(k, function.func, (*function.args[1:], *args), kwargs)
        case Function():
            return inline(function, _bind(function, args, kwargs))
        case Unusable():
            raise Refusal(function.reason)
        case Outside() if hasattr(function.read(), "__wrapped__") and _only_wraps(function.cls):
            return k.call(outside.attribute(k, function, "__wrapped__"), *args, **kwargs)
        case Outside() | Struct() if method := attributes.of_class(k, function, "__call__"):
            return k.call(method, *args, **kwargs)
    known = function if isinstance(function, Hashable) else None
    is_cast = isinstance(function, type) and issubclass(function, np.generic)
    if (known in _PURE or is_cast) and is_constant((*args, *kwargs.values())):
        try:
            with np.errstate(all="ignore"):
                result = function(*args, **kwargs)
            return vectors.array(k, _nested(result)) if isinstance(result, np.ndarray) else result
        except (ArithmeticError, TypeError, ValueError) as error:
            if not (is_cast or known in library.HANDLERS or known in prelude.STANDS_FOR):
                raise Refusal(f"{type(error).__name__}: {error}") from None
    if is_cast:
        return _handle(k, library.to_numpy, (function, *args), kwargs, True, function)
    if (
        getattr(function, "__module__", "") == "numba.misc.special"
        and function.__name__ == "prange"
    ):
        return k.call(range, *args)
    if isinstance(function, np.ufunc) and function in _UFUNCS:
        if len(args) != function.nin or kwargs:
            raise Refusal(
                f"in a kernel, np.{function.__name__}() takes just {function.nin} arguments"
            )
        return each(k, functools.partial(vectors.apply, k, function), *args)
    if known in library.HANDLERS:
        if function.__module__ == lang.__name__ and function is not lang.print:
            args, kwargs = _bound(function, args, kwargs).args, {}
        return _handle(
            k, library.HANDLERS[known], args, kwargs, known in library.TAKE_MIXED, function
        )
    if known in prelude.STANDS_FOR:
        stand_in = outside.function(k, prelude.STANDS_FOR[known])
        return each(
            k,
            lambda *args: inline(stand_in, _bind(stand_in, args, kwargs, function.__name__)),
            *args,
        )
    if isinstance(function, type) and outside.fields_of(function) is not None:
        return _construct(k, function, args, kwargs)
    if isinstance(function, FunctionType) and not str(function.__module__).startswith(
        ("numpy", "cupy")
    ):
        return k.call(outside.function(k, function), *args, **kwargs)
    name = getattr(function, "__name__", "this")
    if known in _PURE:
        raise Refusal(f"in a kernel, {name}() takes only constants")
    raise Refusal(
        f"{name} cannot be called in a kernel. It can call aiogpu.lang, math, cmath, NumPy's "
        "ufuncs and functions of small vectors, most builtins, and your own functions"
    )


def _nested(host: Value) -> Value:
    return tuple(map(_nested, host)) if host.ndim else host[()]


def _only_wraps(cls: type) -> bool:
    """Whether it does what the function inside it does, as a kernel and Numba's functions do."""
    return cls.__module__.partition(".")[0] in ("aiogpu", "functools", "numba")


def _bound(
    function: Value, args: Value, kwargs: dict[str, Value], shown: Value = None
) -> inspect.BoundArguments:
    try:
        return _signature(function).bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(shown or function, "__name__", "").lstrip("_")
        raise Refusal(f"{name}() in a kernel: {error}") from None


def _handle(
    k: Builder,
    handler: library.Handler,
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
    mixed: bool = False,
    shown: Value = None,
) -> Value:
    _bound(handler, (k, *args), kwargs, shown)
    if mixed:
        return handler(k, *args, **kwargs)

    def run(*values: Value) -> Value:
        return handler(
            k, *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
        )

    return each(k, run, *args, *kwargs.values())


@functools.lru_cache(1024)
def _parameters(definition: Definition, optional: tuple[str, ...]) -> inspect.Signature:
    given, kinds = definition.args, inspect.Parameter
    groups: list[tuple[Value, list[ast.arg | None] | list[ast.arg]]] = [
        (kinds.POSITIONAL_ONLY, given.posonlyargs),
        (kinds.POSITIONAL_OR_KEYWORD, given.args),
        (kinds.VAR_POSITIONAL, [given.vararg]),
        (kinds.KEYWORD_ONLY, given.kwonlyargs),
    ]
    return inspect.Signature(
        [
            inspect.Parameter(arg.arg, kind, default=None if arg.arg in optional else kinds.empty)
            for kind, args in groups
            for arg in filter(None, args)
        ]
    )


def _bind(
    function: Function, args: tuple[Value, ...], kwargs: dict[str, Value], shown: str = ""
) -> dict[str, Value]:
    definition = function.source.definition
    try:
        bound = _parameters(definition, tuple(function.defaults)).bind(*args, **kwargs)
    except TypeError as error:
        raise Refusal(f"{shown or getattr(definition, 'name', 'lambda')}(): {error}") from None
    if not outside.is_library(function.globals.get("__name__")):
        for value in (*args, *kwargs.values()):
            check_reusable(value)
    rest = {definition.args.vararg.arg: ()} if definition.args.vararg else {}
    return rest | function.defaults | dict(bound.arguments)


def check_reusable(value: Value) -> None:
    """An iterator is empty once it has been used, which we do not keep track of."""
    for option in options_of(value):
        if isinstance(option, Generator) or (isinstance(option, Sequence) and not option.bounds):
            raise Refusal(
                "a kernel cannot keep an iterator: loop over it here, or make it a tuple()"
            )
        for item in option if isinstance(option, tuple) else ():
            if not is_number(item):
                check_reusable(item)


def _construct(k: Builder, cls: type, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Struct:
    names = outside.fields_of(cls) or ()
    maker = cls.__init__ if dataclasses.is_dataclass(cls) else cls.__new__
    generated = maker.__code__.co_filename.startswith("<string")
    plain = tuple(inspect.signature(cls).parameters)
    if not generated or hasattr(cls, "__post_init__") or sorted(plain) != sorted(names):
        raise Refusal(f"a kernel can make a {cls.__name__} only if that just stores its fields")
    fields = _bound(cls, args, kwargs).arguments
    for name in names:
        if name not in fields:
            default = inspect.signature(cls).parameters[name].default
            if not (is_constant(default) or isinstance(default, enum.Enum)):
                raise Refusal(f"in a kernel, give the field {name} a value")
            fields[name] = default
    return Struct(cls, {name: fields[name] for name in names}, k.sites())
