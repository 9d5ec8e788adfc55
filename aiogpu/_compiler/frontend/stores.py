"""Assignments to an element, an item or an attribute."""

import ast
import functools
import operator

from aiogpu._compiler.frontend import arrays, attributes, operators, paths, vectors
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.values import (
    Function,
    List,
    Struct,
    Value,
    View,
    parts_of,
    scalar,
    with_makers,
)
from aiogpu._compiler.ir import integer
from aiogpu._compiler.source import Refusal


def store(
    k: Builder, target: ast.Subscript | ast.Attribute, key: Value, value: Value, owner: Value
) -> None:
    """`owner[key] = value`. The key of an attribute is its name."""
    is_item = isinstance(target, ast.Subscript)
    if isinstance(owner, View):
        operators.with_plain_key(
            k, key, lambda key: vectors.assign(k, arrays.locate(k, owner, key), value)
        )
    elif is_item and (method := attributes.of_class(k, owner, "__setitem__")):
        k.call(method, key, value)
    elif isinstance(owner, List if is_item else Struct) and owner.made:
        name = _only_name(k, target.value, owner)
        changed = _with_item(k, owner, key, value) if is_item else _with_field(owner, key, value)
        k.frame.names[name] = with_makers(changed, owner.made)
    else:
        raise Refusal(
            "a kernel can change arrays, and the lists and dataclasses that it has made itself"
        )


def _only_name(k: Builder, node: ast.expr, owner: Struct | List) -> str:
    """We change it by giving its name a new value, which no other reference would see."""
    frames, holders = list(dict.fromkeys([*k.callers, k.frame])), []
    for frame in frames:  # which grows by those that closures keep
        for name, held in frame.names.items():
            for part in parts_of(held):
                if isinstance(part, Struct | List) and part.made & owner.made:
                    holders.append((frame, name))
                elif isinstance(part, Function) and part.parent and part.parent not in frames:
                    frames.append(part.parent)
    if not isinstance(node, ast.Name) or holders != [(k.frame, node.id)]:
        raise Refusal(
            "a kernel changes a list or a dataclass only through its one name, and this one may "
            "have another: make a new one, or use np.array()"
        )
    return node.id


def _with_item(k: Builder, items: Value, key: Value, value: Value) -> List:
    position = scalar(arrays.position(k, key, integer(len(items)), "a list"), int)
    chosen = (
        operators.truth(k, operators.operate(k, operator.eq, position, n))
        for n in range(len(items))
    )
    return List(
        paths.choose(k, test, lambda: value, functools.partial(items.__getitem__, n))
        for n, test in enumerate(chosen)
    )


def _with_field(struct: Value, name: str, value: Value) -> Struct:
    cls = struct.cls
    if cls.__setattr__ is not object.__setattr__ or issubclass(cls, tuple):
        raise Refusal(f"the fields of a {cls.__name__} cannot be set: make a new one")
    if name not in struct.fields:
        raise Refusal(f"a {cls.__name__} has no field {name}")
    return Struct(cls, struct.fields | {name: value})
