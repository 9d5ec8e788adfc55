"""Which memory a tensor stands for."""

from collections.abc import Iterable
from typing import TypeAlias

import torch

from aiogpu._runtime import addresses
from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.layouts import Region

Tensors: TypeAlias = Iterable[tuple[torch.Tensor, bool]]
"""Each with whether it is written."""


class Token(torch.Tensor):  # type: ignore[misc]
    """Stands for something that calls share, and counts as memory of either backend."""


_PLAIN = (torch.Tensor, torch.nn.Parameter, Token)


def uses_of(backend: Backend, tensors: Tensors) -> list[Use]:
    """The uses of those tensors that are in the backend's memory."""
    uses: list[Use] = []
    cuda = backend.name == "cuda"
    for tensor, write in tensors:
        if (tensor.is_cuda if cuda else tensor.is_cpu) or type(tensor) is Token:
            for part in dense_parts(tensor):
                region = region_of(part)
                uses.append((backend.block_at(region[0]), region, write))
    return uses


def all_memory(backend: Backend, write: bool) -> list[Use]:
    """The uses of every tensor that there may be."""
    return [(block, None, write) for block in (backend.block_at(0), *addresses.exported())]


def region_of(tensor: torch.Tensor) -> Region:
    size = tensor.element_size()
    strides = tuple([stride * size for stride in tensor.stride()])
    return tensor.data_ptr(), tuple(tensor.shape), strides, size


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors with addresses and strides that hold its elements."""
    if type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__"):  # it wraps others
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [d for part in parts if isinstance(part, torch.Tensor) for d in dense_parts(part)]
    if tensor.layout is torch.strided and not tensor.is_nested:
        has_memory = torch._C._has_storage(tensor) and tensor.numel()
        if has_memory and type(tensor) not in _PLAIN:  # such as those that torch.export traces with
            has_memory = tensor.untyped_storage().device.type != "meta"
        has_memory = has_memory and tensor.data_ptr()
        return [tensor] if has_memory else []
    if tensor.is_mkldnn:
        return []
    return dense_parts(tensor._values() if tensor.is_sparse else tensor.values())
