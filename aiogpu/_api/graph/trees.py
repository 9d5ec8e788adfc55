"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from collections.abc import Iterator
from typing import Any


def flatten(value: Any, leaves: list[Any]) -> Any:
    """Add the leaves to a list, and return a hashable description of the rest."""
    kind = type(value)
    if kind is dict:
        return dict, tuple(value), tuple([flatten(item, leaves) for item in value.values()])
    if kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return kind, None, tuple([flatten(item, leaves) for item in value])
    leaves.append(value)
    return None


def rebuild(shape: Any, leaves: Iterator[Any]) -> Any:
    if shape is None:
        return next(leaves)
    kind, keys, parts = shape
    items = [rebuild(part, leaves) for part in parts]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind)(items)
