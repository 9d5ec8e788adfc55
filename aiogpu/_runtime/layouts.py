"""Questions about where an array's elements lie, which need none of their values."""

import ctypes
import functools
import math
import mmap
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np

from aiogpu._compiler.ir import HostArray

Region: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], int]
"""Some elements in memory: the address of the first, their shape, strides and size."""

_HEAD, _pointer_at = object.__basicsize__, ctypes.c_size_t.from_address
_EFFORT: Any = 10_000  # NumPy's measure. Two regions that take more count as overlapping


class Pages(mmap.mmap):
    """Ordinary memory straight from the system, with no file behind it."""


def is_basic_index(key: object) -> bool:
    """Whether indexing with `key` makes a view, and so touches no element."""
    return type(key) in (int, slice) or all(
        part is None or part is ... or type(part) in (int, slice) or isinstance(part, np.integer)
        for part in (key if isinstance(key, tuple) else (key,))
    )


def is_broadcast(array: Any) -> bool:
    """Whether several of its elements lie at one address."""
    axes = zip(array.shape, array.strides, strict=True)
    return all(array.shape) and any(size > 1 and not stride for size, stride in axes)


def upload_layout(host: HostArray, out: Any) -> tuple[np.dtype[Any], Literal["C", "F"]]:
    """The dtype and order that `host` takes on the device."""
    flags = (host if out is None else out).flags
    dtype = host.dtype.newbyteorder("=") if out is None else out.dtype
    return dtype, "F" if flags.f_contiguous > flags.c_contiguous else "C"


def has_the_same_bytes(host: HostArray, dtype: np.dtype[Any]) -> bool:
    """As a contiguous device array of this dtype has, and no others."""
    return host.flags.c_contiguous and host.dtype == dtype and not has_gaps(dtype)


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """A record's gaps may be other fields, which a view such as `table[["x", "y"]]` leaves out."""
    return bool(dtype.names) and sum(map(len, bytes_of_fields(dtype))) < dtype.itemsize


@functools.lru_cache(256)
def bytes_of_fields(dtype: np.dtype[Any], start: int = 0) -> tuple[range, ...]:
    """Where each innermost field lies in a record, in the order of their names."""
    item, fields = dtype.base, dtype.base.fields
    if not (item.names and fields):
        return (range(start, start + dtype.itemsize),)
    return tuple(
        used
        for n in range(math.prod(dtype.shape))
        for name in item.names
        for used in bytes_of_fields(item[name], start + n * item.itemsize + fields[name][1])
    )


def owner_of(host: HostArray) -> HostArray:
    """The array that it is a view of, or else itself."""
    while isinstance(host.base, np.ndarray):
        host = host.base
    return host


def is_mapped(host: HostArray) -> bool:
    """Whether it lies in a file, so that to read it could mean waiting for a disk."""
    memory = owner_of(host).base
    source = memory.obj if isinstance(memory, memoryview) else memory
    return isinstance(source, mmap.mmap) and not isinstance(source, Pages)


def addresses(start: int, shape: Any, strides: Any, itemsize: int) -> HostArray:
    """A NumPy array over some addresses, for asking what overlaps. Never read it."""
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (start, True), **interface}))


def address_of(host: HostArray) -> int:
    """`host.ctypes.data` takes eight times as long. This is the first field of NumPy's C struct."""
    return _pointer_at(id(host) + _HEAD).value if type(host) is np.ndarray else host.ctypes.data


def region_of(host: HostArray) -> Region:
    return address_of(host), host.shape, host.strides, host.itemsize


def byte_range(address: int, size: int) -> Region:
    return address, (size,), (1,), 1


def bounds(region: Region) -> tuple[int, int]:
    """Its lowest address, and the one past its highest."""
    low, shape, strides, itemsize = region
    high = low + itemsize
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def overlap(a: Region, b: Region) -> bool:
    """Whether two regions share a byte."""
    return _overlap_at(b[0] - a[0], a[1:], b[1:])


@functools.lru_cache(4096)
def _overlap_at(distance: int, a: Any, b: Any) -> bool:
    start = 1 << 62
    try:
        first, second = addresses(start, *a), addresses(start + distance, *b)
        return bool(np.shares_memory(first, second, max_work=_EFFORT))
    except np.exceptions.TooHardError:
        return True
