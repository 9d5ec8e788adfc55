"""Which memory an argument of CuPy's stands for."""

import sys
from collections.abc import Iterable
from typing import Any

import cupy
import numpy as np
from cupy._core.core import _convert_object_with_cuda_array_interface
from cupy.cuda import MemoryPointer, UnownedMemory
from cupy.cuda.texture import CUDAarray, SurfaceObject, TextureObject

from aiogpu._cuda.cupy.states import running
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._runtime.addresses import FOREIGN, block_at
from aiogpu._runtime.blocks import Block, Use
from aiogpu._runtime.layouts import byte_range

ndarray = cupy.ndarray
DATA = vars(ndarray.__base__)["data"]
data_of = DATA.__get__
"""`array.data`, without the hook that counts that as a use.

While the hooks are on, `array._aiogpu_data` is the same, and quicker.
"""

NUMBERS = frozenset({bool, int, float, complex, type(None), *np.sctypeDict.values()} - {np.void})
_NO_DEVICE_MEMORY = NUMBERS | {str, slice, type, np.ndarray}
_LONG = 64  # a longer list that starts with a number is taken for host data


class Variable(UnownedMemory):  # type: ignore[misc]
    """A global variable of a `RawModule`. All of a module's are one block."""

    block: Block


def block_of(array: Any) -> Block:
    return block_under(data_of(array))


def block_under(pointer: Any) -> Block:
    memory = pointer.mem
    if type(memory) is Allocation:
        return memory
    return memory.block if type(memory) is Variable else block_at(pointer.ptr)


def add_array(uses: list[Use], array: Any, write: bool) -> None:
    data = data_of(array)
    block = data.mem
    if type(block) is not Allocation:
        block = block_under(data)
    nbytes = array.nbytes
    if nbytes == block.size:
        uses.append((block, None, write))
    elif nbytes:
        uses.append((block, (data.ptr, array.shape, array.strides, array.itemsize), write))


def add_bytes(uses: list[Use], pointer: Any, size: int, write: bool) -> None:
    block = block_under(pointer)
    if size > 0:
        uses.append((block, None if size == block.size else byte_range(pointer.ptr, size), write))


def add_pointer(uses: list[Use], pointer: Any, write: bool) -> None:
    """A bare pointer may reach all of its allocation."""
    if (block := block_under(pointer)) is not FOREIGN:
        uses.append((block, None, write))
    elif pointer.ptr:
        uses.append((block, byte_range(pointer.mem.ptr, pointer.mem.size or 1), write))


def add_uses(uses: list[Use], values: Iterable[Any], write: bool) -> None:
    """Add the uses of whatever has device memory among `values`, and in its lists and tuples."""
    for value in values:
        kind = type(value)
        if issubclass(kind, ndarray):  # `isinstance` would freeze a graph's traced number
            add_array(uses, value, write)
        elif kind in _NO_DEVICE_MEMORY:
            pass
        elif issubclass(kind, (tuple, list)):
            if len(value) <= _LONG or type(value[0]) not in NUMBERS:
                add_uses(uses, value, write)
        elif issubclass(kind, MemoryPointer):
            add_pointer(uses, value, write)
        elif issubclass(kind, (TextureObject, SurfaceObject)):
            resource = value.ResDesc
            add_uses(uses, (resource.arr, resource.cuArr), issubclass(kind, SurfaceObject))
        elif issubclass(kind, CUDAarray):  # it has no address, so its handle stands for one
            uses.append((FOREIGN, byte_range(value.ptr, 1), write))
        else:
            add_uses(uses, _arrays_in(value), write)


def _arrays_in(value: Any) -> list[Any]:
    if interface := interface_of(value):
        return [borrow(value, interface)]
    if hasattr(type(value), "__cupy_get_ndarray__"):
        return [value.__cupy_get_ndarray__()]
    sparse = sys.modules.get("cupyx.scipy.sparse._base")
    if sparse and sparse.issparse(value):
        return [part for part in vars(value).values() if isinstance(part, ndarray)]
    return []


def interface_of(value: Any) -> dict[str, Any] | None:
    """Its `__cuda_array_interface__`. If that is really a CuPy array's, asking is no use of it."""
    state = running()
    state.begin(())
    try:
        return getattr(value, "__cuda_array_interface__", None)
    finally:
        state.end()


def borrow(value: Any, interface: dict[str, Any]) -> Any:
    """An array on another library's memory. Nothing waits for that library's stream."""
    return _convert_object_with_cuda_array_interface(_Borrowed(value, interface))


class _Borrowed:
    def __init__(self, array: Any, interface: dict[str, Any]) -> None:
        self.array = array  # CuPy keeps this object alive, and so the memory
        self.__cuda_array_interface__ = {**interface, "stream": None}


def describe(args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
    kinds: list[Any] = []
    values: list[Any] = []
    blocks: list[Any] = []
    for arg in args:
        if issubclass(type(arg), ndarray):  # `isinstance` would freeze a graph's traced number
            data = data_of(arg)
            block = data.mem
            kinds.append((arg.dtype, arg.shape, arg.strides, data.device_id))
            values.append(data.ptr)
            blocks.append(block if type(block) is Allocation else block_under(data))
        else:
            kinds.append(type(arg))
            values.append(int(arg) if type(arg) is np.bool_ else arg)
            blocks.append(None)
    return kinds, values, blocks
