"""Which memory a tensor stands for."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch._C import _has_storage

from aiogpu._runtime import addresses
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.layouts import Region, byte_range

Tensors: TypeAlias = Iterable[tuple[torch.Tensor, bool]]
"""Each with whether it is written."""


class Token(torch.Tensor):  # type: ignore[misc]
    """Stands for something that calls share, and counts as memory of either backend."""


_PLAIN = {torch.Tensor, torch.nn.Parameter, Token}


def uses_of(backend: Backend, tensors: Tensors) -> list[Use]:
    """The uses of those tensors that are in the backend's memory."""
    uses: list[Use] = []
    block_at, cuda = backend.block_at, backend.name == "cuda"
    for part, write in dense(tensors):
        if (part.is_cuda if cuda else part.is_cpu) or type(part) is Token:
            start = part.data_ptr()
            region = byte_range(start, part.nbytes) if part.is_contiguous() else region_of(part)
            uses.append((block_at(start), region, write))
    return uses


def all_memory(backend: Backend, write: bool) -> list[Use]:
    """The uses of every tensor that there may be."""
    return [(block, None, write) for block in (backend.block_at(0), *addresses.exported())]


def region_of(tensor: torch.Tensor) -> Region:
    size = tensor.element_size()
    strides = tuple([stride * size for stride in tensor.stride()])
    return tensor.data_ptr(), tuple(tensor.shape), strides, size


def dense(tensors: Tensors) -> list[tuple[torch.Tensor, bool]]:
    """The tensors with addresses and strides that hold their elements."""
    found = []
    for pair in tensors:
        tensor = pair[0]
        if type(tensor) in _PLAIN and _has_storage(tensor) and not tensor.is_nested:
            if tensor.data_ptr():  # an empty one has none
                found.append(pair)
        else:
            found += [(part, pair[1]) for part in _parts_of(tensor)]
    return found


def _parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # it wraps others
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [d for part in parts if isinstance(part, torch.Tensor) for d in _parts_of(part)]
    if tensor.layout is torch.strided and not tensor.is_nested:
        # Those that torch.export traces with have a storage, but no memory.
        is_real = _has_storage(tensor) and tensor.untyped_storage().device.type != "meta"
        return [tensor] if is_real and tensor.numel() and tensor.data_ptr() else []
    if tensor.is_mkldnn:
        return []
    return _parts_of(tensor._values() if tensor.is_sparse else tensor.values())
