"""The CPU backend's device array. `methods` adds all that computes."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from types import GenericAlias
from typing import Any, NamedTuple

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._cpu.memory import Block, in_use
from aiogpu._runtime.blocks import Use

_METADATA = ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides")


class Device(NamedTuple):
    id: int


class ndarray:
    """An array in "device" memory. `aiogpu.download` and `get` bring it to the host."""

    __slots__ = ("_view", "_block", "base", "__weakref__")
    __class_getitem__: Any = classmethod(GenericAlias)
    __hash__ = None  # type: ignore[assignment]

    _view: HostArray | None  # None stands for all of a block that was movable
    _block: Block
    base: ndarray | None

    dtype: np.dtype[Any]
    ndim: int
    shape: tuple[int, ...]
    get: Callable[..., HostArray]

    @property
    def _data(self) -> HostArray:
        """Its memory. Only a job, or code that has waited for its turn, may touch that."""
        view = self._view
        if view is None:
            view = self._view = self._block.pin()
        return view

    @property
    def _layout(self) -> HostArray:
        view = self._view
        return self._block.layout() if view is None else view

    @property
    def device(self) -> Device:
        return Device(self._block.device)

    def __len__(self) -> int:
        return len(self._layout)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._block.root.__dlpack_device__()


for _name in _METADATA:
    setattr(ndarray, _name, property(operator.attrgetter(f"_layout.{_name}")))

_new = object.__new__
_releasing = threading.RLock()


def own(data: HostArray, device: int) -> ndarray:
    """A device array over memory that nothing else refers to."""
    array = _new(ndarray)
    array._view = data
    array._block = Block(data, device)
    array.base = None
    return array


def promise(blank: HostArray, device: int, guessed: bool = False) -> ndarray:
    """The result of a job that is about to be queued."""
    array = own(blank, device)
    array._view = None
    block = array._block
    block.movable = True
    if guessed:
        in_use[device] -= block.size
        block.guessed, block.size = True, 0
    return array


def view_of(source: ndarray, data: HostArray) -> ndarray:
    array = _new(ndarray)
    array._view = data
    array._block = source._block
    array.base = source if source.base is None else source.base
    return array


def twin(array: ndarray) -> ndarray:
    """Another object for the same elements, which does not keep this one alive."""
    other = _new(ndarray)
    other._view, other._block = array._view, array._block
    other.base = None if array.base is None else twin(array.base)
    return other


def within(block: Block, data: HostArray) -> ndarray:
    """An array over memory that another library has handed over."""
    whole = _new(ndarray)
    whole._view, whole._block, whole.base = data, block, None
    return view_of(whole, data)


def address(array: ndarray) -> int:
    return array._block.address(None if array.base is None else array._view)


def uses_of(arrays: Iterable[ndarray], write: bool) -> list[Use]:
    uses: list[Use] = []
    for array in arrays:
        block, view = array._block, array._view
        if view is None or array.base is None or view.nbytes == block.size:
            uses.append((block, None, write))
        elif view.size:
            region = block.address(view), view.shape, view.strides, view.itemsize
            uses.append((block, region, write))
    return uses


def release(operands: list[Any]) -> tuple[list[Any], list[HostArray], list[Block | None]]:
    """Empty a job's list of operands. Return their values, and the memory that only it still had.

    That can take a result: the temporary of `x * 2 + 1`, or an array that is dropped as it is
    downloaded. Every array and every job that can touch a block refers to it. So the other blocks
    are returned too, and the job keeps them for as long as it reads.
    """
    values = [item._data if type(item) is ndarray else item for item in operands]
    blocks: list[Block | None] = [item._block for item in operands if type(item) is ndarray]
    refs = [weakref.ref(item._block) for item in operands if type(item) is ndarray]
    wholes = [
        (weakref.ref(item._block), item._data)
        for item in operands
        if type(item) is ndarray and item.base is None
        if not (item._block.exported or item._block.borrowed)
    ]
    operands.clear()
    with _releasing:  # or two readers that let go at once would each seem to be the last
        blocks.clear()
        blocks += [ref() for ref in refs]
    spare = [data for block, data in wholes if block() is None and data.flags.writeable]
    return values, spare, blocks


def check_dtype(dtype: np.dtype[Any]) -> None:
    """Refuse what CuPy refuses."""
    if dtype.char not in "?bhilqBHILQefdFDV" or dtype.hasobject:
        raise ValueError(
            f"Unsupported dtype {dtype}: a device array holds booleans, integers, and floats and "
            "complex numbers of up to 64 bits a part. Use NumPy for others"
        )
    if not dtype.isnative:
        raise ValueError(
            f"Unsupported dtype {dtype} with big-endian byte-order: "
            "download the array, and convert it on the host"
        )
