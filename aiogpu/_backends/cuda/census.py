"""Finds every live array, or all the views of one block, which CuPy itself cannot."""

import threading
from typing import Any
from weakref import WeakSet, ref

import cupy

from aiogpu._backends.cuda.allocator import Block

peek = cupy.ndarray.__base__.__getattribute__  # reads an attribute without tripping a guard

unfiled: dict[int, ref[Any]] = {}  # by id: addresses are reused, which bounds the dead entries
_filed: WeakSet[Block] = WeakSet()  # those whose arrays have moved from there to their `views`
_lock = threading.RLock()


def block_of(array: Any) -> Block | None:
    block = getattr(peek(array, "data"), "mem", None)  # no data if its allocation failed
    return block if type(block) is Block else None


def views_of(block: Block) -> list[Any]:
    with _lock:
        _file()
        views = {key: reference() for key, reference in getattr(block, "views", {}).items()}
        block.views = {key: block.views[key] for key, view in views.items() if view is not None}
    return [view for view in views.values() if view is not None]


def all_arrays() -> list[Any]:
    with _lock:
        _file()
        arrays = [reference() for block in _filed for reference in block.views.values()]
    return [array for array in arrays if array is not None]


def uncounted_view(array: Any) -> Any:
    with _lock:
        view = array.view()
        del unfiled[id(view)]
    return view


def _file() -> None:
    """An array has no block yet when it is born, so it is filed under that only when asked for."""
    for key, reference in list(unfiled.items()):
        array = reference()
        if array is not None and peek(array, "data") is None:
            continue  # it is still being made
        if array is not None and (block := block_of(array)) is not None:
            if block not in _filed:
                block.views = {}
                _filed.add(block)
            block.views[key] = reference
        if unfiled.get(key) is reference:
            del unfiled[key]
