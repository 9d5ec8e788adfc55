"""Tensors as device arrays, and back."""

from collections.abc import Callable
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


def call_with_tensors(xp: Any, fn: Any, args: Any, kwargs: dict[str, Any], is_kept: bool) -> Any:
    """A module gets a tensor over the memory of each device array, or a copy that is copied back.

    `is_kept` says that autograd may keep it, which would not hear of a later write to the array.
    """
    copies: list[tuple[torch.Tensor, torch.Tensor, list[int]]] = []

    def tensor_of(array: Any) -> torch.Tensor:
        backwards = [axis for axis, stride in enumerate(array.strides) if stride < 0]
        # A negative stride would abort the process.
        tensor = torch.from_dlpack(xp.flip(array, backwards) if backwards else array)
        if not (backwards or is_kept):
            return tensor
        with torch.inference_mode(False):  # or it would have no version
            copy = tensor.flip(backwards)
        copies.append((tensor, copy, backwards))
        return copy

    args, kwargs = _converted(xp.ndarray, tensor_of, (args, kwargs))
    try:
        return fn(*args, **kwargs)
    finally:
        for original, copy, backwards in copies:
            if copy._version:
                original.copy_(copy.detach().flip(backwards))


def _converted(kind: type, convert: Callable[[Any], Any], values: Any) -> Any:
    if isinstance(values, kind):
        return convert(values)
    items = structures.children(values) or {}
    converted = {key: _converted(kind, convert, item) for key, item in items.items()}
    # A container without arrays is passed as it is, since the module may add to it.
    is_same = all(converted[key] is item for key, item in items.items())
    return values if is_same else structures.like(values, converted)
