"""Tensors as device arrays, and back."""

from typing import Any

import torch

from aiogpu._api import structures
from aiogpu._integrations.pytorch import turns


class _Ordered:
    """Hands a tensor over without making anyone wait, since the tracker orders its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        tensor, cuda = self._tensor, torch.cuda
        with torch._C.DisableTorchFunction():
            # Our streams follow the default stream anyway, and an event on it waits for them all.
            if tensor.is_cuda and not cuda.current_stream(tensor.device).cuda_stream:
                options["stream"] = -1
            return tensor.__dlpack__(**options)


def exported(value: Any, ordered: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with torch._C.DisableTorchFunction():
        if value.is_conj() or value.is_neg():
            raise TypeError(
                "DLPack would lose this tensor's pending sign change: "
                "write tensor.resolve_conj().resolve_neg()"
            )
        value = value.detach()
    return _Ordered(value) if ordered else value


def written(value: Any) -> None:
    """Or autograd would use the new values in a backward pass that needs the old."""
    if isinstance(value, torch.Tensor):
        turns.after_calls_on(value, lambda: torch.autograd.graph.increment_version(value))


def as_tensors(array_type: type, values: Any) -> Any:
    """A module gets a tensor over the memory of each device array."""
    if isinstance(values, array_type):
        return torch.from_dlpack(values)
    items = structures.children(values) or {}
    converted = {key: as_tensors(array_type, item) for key, item in items.items()}
    # A container without arrays is passed as it is, since the module may add to it.
    is_same = all(converted[key] is item for key, item in items.items())
    return values if is_same else structures.like(values, converted)
