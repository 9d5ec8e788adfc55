"""Which memory a CuPy array stands for."""

from collections.abc import Iterable, Sequence
from typing import Any

import cupy
import numpy as np

from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._runtime.addresses import block_at
from aiogpu._runtime.blocks import Block, Use

ndarray = cupy.ndarray
data_of = vars(ndarray.__base__)["data"].__get__
"""`array.data`, without the hook that counts that as a use."""


def block_of(array: Any) -> Block:
    data = data_of(array)
    memory = data.mem
    return memory if type(memory) is Allocation else block_at(data.ptr)


def add_uses(uses: list[Use], values: Iterable[Any], write: bool) -> None:
    """Add the uses of the arrays among `values`, and in its lists and tuples."""
    for value in values:
        if isinstance(value, ndarray):
            data = data_of(value)
            block = data.mem
            if type(block) is not Allocation:
                block = block_at(data.ptr)
            nbytes = value.nbytes
            if nbytes == block.size:
                uses.append((block, None, write))
            elif nbytes:
                uses.append((block, (data.ptr, value.shape, value.strides, value.itemsize), write))
        elif (type(value) is tuple or type(value) is list) and not _is_host_data(value):
            add_uses(uses, value, write)


def _is_host_data(values: Sequence[Any]) -> bool:
    return len(values) > 64 and isinstance(values[0], int | float | complex)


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
            blocks.append(block if type(block) is Allocation else block_at(data.ptr))
        else:
            kinds.append(type(arg))
            values.append(int(arg) if type(arg) is np.bool_ else arg)
            blocks.append(None)
    return kinds, values, blocks
