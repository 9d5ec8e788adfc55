"""What `owner.name` gives."""

import enum
import functools
import inspect
from dataclasses import replace
from types import FunctionType, ModuleType

import numpy as np

from aiogpu._compiler.frontend import array_functions, arrays, outside, prelude, vectors
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, expr_of
from aiogpu._compiler.frontend.values import (
    PYTHON,
    Axis,
    Outside,
    Partial,
    Sequence,
    Struct,
    Value,
    View,
    as_tuple,
    dtype_of,
    is_number,
    kind_of,
    scalar,
    supported,
    type_of,
)
from aiogpu._compiler.ir import DType, integer
from aiogpu._compiler.source import Refusal

_AS_FUNCTIONS = """all any argmax argmin clip copy cumsum dot max mean min prod round std sum trace
    transpose var"""
_OF_ARRAYS = {name: getattr(np, name) for name in _AS_FUNCTIONS.split()}
_OF_ARRAYS |= {"conj": np.conjugate, "conjugate": np.conjugate}
_OF_ARRAYS |= {"fill": array_functions.fill, "tolist": array_functions.tolist}
_OF_NUMBERS = {
    function.__name__: function
    for function in (prelude.bit_count, prelude.bit_length, prelude.conjugate, prelude.is_integer)
}
_MISSING = object()


class Method(functools.partial[Value]):
    """A method that the compiler has a function for."""


def attribute(k: Builder, name: str, owner: Value) -> Value:
    if isinstance(owner, Outside | ModuleType | type | enum.Enum):
        return outside.attribute(k, owner, name)
    if isinstance(owner, View):
        return _of_view(k, owner, name)
    if is_number(owner):
        return _of_number(k, owner, name)
    if isinstance(owner, Struct):
        if name in owner.fields:
            return owner.fields[name]
        if name == "_replace" and issubclass(owner.cls, tuple):
            return Method(replaced, k, owner)
        if (found := of_class(k, owner, name)) is not None:
            return found
    elif isinstance(owner, tuple) and name in ("index", "count"):
        return Partial(getattr(prelude, name), (owner,))
    elif isinstance(owner, Sequence) and owner.bounds and name in ("start", "stop", "step"):
        return owner.bounds[("start", "stop", "step").index(name)]
    elif isinstance(owner, np.dtype | np.finfo | np.iinfo | range) and hasattr(owner, name):
        return getattr(owner, name)
    raise Refusal(f"in a kernel, a {type_of(owner).__name__} has no attribute {name}")


def of_class(k: Builder, owner: Value, name: str) -> Value:
    """A method, property or constant that the user's class defines, or else None."""
    if not isinstance(owner, Struct | Outside):
        return None
    path = (owner.cls, "in class", name)
    found = k.watches.read(path, functools.partial(_look_up, owner.cls, name))
    if isinstance(found, property):
        return k.call(found.fget, owner)
    if isinstance(found, functools.cached_property):
        raise Refusal(f"a kernel cannot use the cached property {name}: make it a field")
    if isinstance(found, FunctionType):
        return Partial(found, (owner,))
    if found is _MISSING or (
        inspect.ismethoddescriptor(found) and not isinstance(found, staticmethod | classmethod)
    ):
        return None
    return outside.attribute(k, owner.cls, name)


def _look_up(cls: type, name: str) -> Value:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _MISSING


def replaced(k: Builder, owner: Value, /, **changes: Value) -> Struct:
    if not isinstance(owner, Struct) or changes.keys() - owner.fields.keys():
        raise Refusal("only the fields of a named tuple or a dataclass can be replaced")
    return k.call(owner.cls, **(owner.fields | changes))  # type: ignore[no-any-return]


def _of_view(k: Builder, view: View, name: str) -> Value:
    sizes = [axis.size for axis in view.axes]
    if name in (view.dtype.names or ()) and not hasattr(np.ndarray if sizes else np.void, name):
        return arrays.subscript(k, view, name)
    match name:
        case "shape":
            return arrays.shape_of(view)
        case "size":
            return scalar(
                functools.reduce(lambda a, b: k.integers("multiply", a, b), sizes or [integer(1)]),
                int,
            )
        case "ndim":
            return len(sizes)
        case "dtype":
            return view.dtype
        case "itemsize":
            return view.dtype.itemsize
        case "T":
            return replace(view, axes=view.axes[::-1])
        case "real" | "imag" if view.dtype.kind == "c":
            part = np.finfo(view.dtype).dtype
            return arrays.reinterpreted(view, part, part.itemsize * (name == "imag"))
        case "real":
            return view
        case "imag":
            return k.call(np.zeros_like, view)
        case "flat":
            return Struct(array_functions.Flat, {"array": view})
        case "reshape":
            return Method(_reshape, k, view)
        case "ravel":
            raise Refusal("a kernel has no ravel(): index .flat, or copy with .flatten()")
        case "astype" | "view" | "flatten":
            return Method(_CONVERSIONS[name], k, view)
    if name in _OF_ARRAYS:
        return Partial(_OF_ARRAYS[name], (view,))
    raise Refusal(f"in a kernel, an array has no attribute {name}")


def _of_number(k: Builder, number: Value, name: str) -> Value:
    kind = kind_of(number)
    if name in ("real", "imag") and hasattr(kind, name):
        part = {complex: float, bool: int}.get(kind, kind) if kind in PYTHON else None
        return scalar(
            k.part(cast(k, number, np.dtype(int)) if kind is bool else expr_of(number), name), part
        )
    if hasattr(kind, name):
        if name in ("dtype", "shape", "size", "ndim", "itemsize"):
            return getattr(dtype_of(number).type(0), name)
        if name in _CONVERSIONS:
            return Method(_CONVERSIONS[name], k, number)
        if name in _OF_NUMBERS | _OF_ARRAYS:
            return Partial((_OF_ARRAYS | _OF_NUMBERS)[name], (number,))
    raise Refusal(f"in a kernel, a number of type {kind.__name__} has no attribute {name}")


def as_dtype(kind: Value) -> DType:
    try:
        if isinstance(kind, np.dtype | type | str):
            return supported(np.dtype(kind))
    except TypeError:
        pass
    raise Refusal("this needs a dtype, such as np.float32 or x.dtype")


def astype(k: Builder, value: Value, dtype: Value) -> Value:
    return vectors.elementwise(k, lambda number: scalar(cast(k, number, as_dtype(dtype))), value)


def _view(k: Builder, value: Value, dtype: Value) -> Value:
    """The same bits as another type."""
    new, old = as_dtype(dtype), value.dtype if isinstance(value, View) else dtype_of(value)
    if new.itemsize != old.itemsize or {new.kind, old.kind} & set("bcV"):
        raise Refusal("a kernel views an integer or a float only as another of the same size")
    if isinstance(value, View):
        return arrays.reinterpreted(value, new, 0)
    if isinstance(value, np.generic):
        return value.view(new)
    return scalar(k.op("bits", new, expr_of(value)))


def _reshape(k: Builder, view: View, *shape: Value) -> View:
    """Only a vector's, since that is sure to be a view in NumPy too."""
    if len(view.axes) != 1:
        raise Refusal("a kernel reshapes only vectors: call .flatten() first")
    sizes = [arrays.constant(k, n, "a shape") for n in as_tuple(shape[0] if shape else ()) or shape]
    view, (length,) = vectors.fixed(k, view)
    try:
        grid = np.empty(length, np.uint8).reshape(sizes)
    except ValueError as error:
        raise Refusal(str(error)) from None
    ((of, step, _),) = view.axes
    axes = (Axis(of, step * s, integer(n)) for n, s in zip(grid.shape, grid.strides, strict=True))
    return replace(view, axes=tuple(axes))


def _item(k: Builder, number: Value) -> Value:
    kind = type(dtype_of(number).type(0).item())
    unsigned = dtype_of(number) == np.uint64
    return scalar(cast(k, number, np.dtype(np.uint64 if unsigned else kind)), kind)


def _flatten(k: Builder, value: Value) -> Value:
    return vectors.array(k, tuple(vectors.read(k, value).flat))


_CONVERSIONS: dict[str, Value] = {
    "astype": astype,
    "view": _view,
    "item": _item,
    "flatten": _flatten,
}
