"""Nested dicts, lists, tuples and dataclasses of arrays."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

_NUMBERS = (int, float, complex, np.number, np.bool_)
_LEFT_ALONE = (str, bytes, np.generic, type)


def is_array(value: object) -> bool:
    """Of any library."""
    kind = type(value)
    return not isinstance(value, _LEFT_ALONE) and (
        hasattr(kind, "__dlpack__")
        or hasattr(kind, "__array__")
        or hasattr(kind, "__cuda_array_interface__")
    )


def is_structure(value: Any) -> bool:
    """Nested lists and tuples with no array, dict or dataclass in them are not one."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Mapping) or _is_dataclass(value)
    if _are_numbers(value):
        return False
    return any(is_array(item) or is_structure(item) for item in value)


def is_numbers(value: object) -> bool:
    """Whether it is a list or a tuple of numbers, to any depth."""
    if not isinstance(value, list | tuple):
        return False
    return _are_numbers(value) or all(map(is_numbers, value))


def children(value: Any) -> dict[Any, Any] | None:
    """By key, position or field. None if it is no container."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if _is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def mapped(
    change: Callable[[Any, Any], Any], is_leaf: Callable[[Any], bool], value: Any, out: Any = None
) -> Any:
    """A copy with `change(leaf, out's leaf)` for each leaf. Strings and the like stay."""
    if is_leaf(value):
        return change(value, out)
    if (items := children(value)) is None:
        return value
    outs = dict.fromkeys(items) if out is None else children(out)
    if outs is None or outs.keys() != items.keys():
        has = f"a {type(out).__name__}" if outs is None else _listed(outs)
        raise ValueError(f"out= needs the same structure, with {_listed(items)}, and has {has}")
    return like(value, {key: mapped(change, is_leaf, items[key], outs[key]) for key in items})


def like(original: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind, with these children."""
    if isinstance(original, tuple):
        return getattr(original, "_make", type(original))(items.values())
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return items
    # A copy keeps its type and what else it has, as a tokenizer's output has its encodings.
    made = _copy(original)
    if isinstance(made, list | MutableMapping):
        for key, item in items.items():
            made[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(made, name, item)  # it may be frozen
    return made


def _copy(original: Any) -> Any:
    """A plain copy of a mapping that wraps another would still write to the original's."""
    made = copy.copy(original)
    if getattr(original, "__dict__", None) is original:  # its items are its attributes
        made.__dict__ = made
    if isinstance(made, MutableMapping) and not isinstance(made, dict):
        state: Any = object.__getstate__(made)
        attributes, slots = state if type(state) is tuple else (state, {})
        for name, value in {**(attributes or {}), **slots}.items():
            if isinstance(value, MutableMapping) and value is not original:
                object.__setattr__(made, name, _copy(value))
    return made


def _are_numbers(items: Iterable[object]) -> bool:
    return all(issubclass(kind, _NUMBERS) for kind in set(map(type, items)))


def _is_dataclass(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _listed(keys: Iterable[object]) -> str:
    return f"[{', '.join(map(repr, keys))}]"
