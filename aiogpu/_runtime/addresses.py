"""Finds the block of memory that an array only borrows, as through DLPack, by its address."""

import bisect
import threading
from collections import deque
from typing import Any
from weakref import KeyedRef

from aiogpu._runtime.blocks import Block

FOREIGN = Block()
"""All device memory that our allocator did not hand out. Its uses are always of regions."""

# Only a block whose address has left our sight can come back under another name.
_starts: list[int] = []
_exported: dict[int, "KeyedRef[int, Any]"] = {}
_freed: deque["KeyedRef[int, Any]"] = deque()
_lock = threading.RLock()


def export(block: Any) -> None:
    """Make a backend's block one that can be found. It has its first address as `ptr`."""
    with _lock:
        _forget_freed()
        block.exported = True
        if block.ptr not in _exported:
            bisect.insort(_starts, block.ptr)
        _exported[block.ptr] = KeyedRef(block, _freed.append, block.ptr)


def block_at(address: int) -> Block:
    if not _starts:
        return FOREIGN
    with _lock:
        _forget_freed()
        if after := bisect.bisect_right(_starts, address):
            block: Block | None = _exported[_starts[after - 1]]()
            if block is not None and address < _starts[after - 1] + block.size:
                return block
    return FOREIGN


def exported() -> list[Block]:
    with _lock:
        return [block for reference in _exported.values() if (block := reference()) is not None]


def _forget_freed() -> None:
    while _freed:
        reference = _freed.popleft()
        if _exported.get(reference.key) is reference:
            del _exported[reference.key], _starts[bisect.bisect_left(_starts, reference.key)]
