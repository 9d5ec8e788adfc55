"""Finds every live array, or all the views of one block, which CuPy itself cannot."""

import threading
from typing import Any
from weakref import WeakKeyDictionary, ref

import cupy

from aiogpu._cuda.memory.allocator import Block

peek = cupy.ndarray.__base__.__getattribute__  # reads an attribute without tripping a guard

unfiled: dict[int, ref[Any]] = {}  # by id: addresses are reused, which bounds the dead entries
_filed: WeakKeyDictionary[Block, dict[int, ref[Any]]] = WeakKeyDictionary()
_lock = threading.RLock()


def block_of(array: Any) -> Block | None:
    block = getattr(peek(array, "data"), "mem", None)  # no data if its allocation failed
    return block if type(block) is Block else None


def views_of(block: Block) -> list[Any]:
    with _lock:
        _file()
        views = _living(_filed.get(block, {}))
        _filed[block] = {id(view): ref(view) for view in views}
    return views


def all_arrays() -> list[Any]:
    with _lock:
        _file()
        return [view for views in _filed.values() for view in _living(views)]


def uncounted_view(array: Any) -> Any:
    with _lock:
        view = array.view()
        del unfiled[id(view)]
    return view


def _living(views: dict[int, ref[Any]]) -> list[Any]:
    return [view for reference in views.values() if (view := reference()) is not None]


def _file() -> None:
    """An array has no block yet when it is born, so it is filed under that only when asked for."""
    for key, reference in list(unfiled.items()):
        array = reference()
        if array is not None and peek(array, "data") is None:
            continue  # it is still being made
        if array is not None and (block := block_of(array)) is not None:
            _filed.setdefault(block, {})[key] = reference
        if unfiled.get(key) is reference:
            del unfiled[key]
