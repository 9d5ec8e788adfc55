"""Which memory a tensor stands for."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch

from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Use

Tensors: TypeAlias = Iterable[tuple[torch.Tensor, bool]]
"""Each with whether it is written."""


def uses_of(backend: Backend, tensors: Tensors) -> list[Use]:
    """The uses of those tensors that are in the backend's memory."""
    uses: list[Use] = []
    cuda = backend.name == "cuda"
    for tensor, write in tensors:
        if tensor.is_cuda if cuda else tensor.is_cpu:
            for part in dense_parts(tensor):
                address, size = part.data_ptr(), part.element_size()
                strides = tuple([stride * size for stride in part.stride()])
                region = address, tuple(part.shape), strides, size
                uses.append((backend.block_at(address), region, write))
    return uses


def dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors with addresses and strides that hold its elements."""
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass that wraps others
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), torch.Tensor):
                yield from dense_parts(part)
    elif tensor.is_sparse:
        yield from dense_parts(tensor._values())
    elif tensor.is_nested or (tensor.layout is not torch.strided and not tensor.is_mkldnn):
        yield from dense_parts(tensor.values())
    elif torch._C._has_storage(tensor) and tensor.numel() and tensor.data_ptr():
        yield tensor
