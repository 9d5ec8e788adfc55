"""Tensors as device arrays, and back."""

import contextlib
from collections.abc import MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from aiogpu._api import structures
from aiogpu._integrations.pytorch import turns


class _Exported:
    """If the tracker orders its memory, it hands a tensor over without making anyone wait."""

    def __init__(self, tensor: torch.Tensor, ordered: bool) -> None:
        self._tensor, self._ordered = tensor, ordered

    def __dlpack_device__(self) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        tensor, cuda = self._tensor, torch.cuda
        with torch._C.DisableTorchFunction() if self._ordered else contextlib.nullcontext():
            if not tensor.is_cuda:
                return _writable(np.from_dlpack(tensor)).__dlpack__(**options)
            # Our streams follow the default stream anyway, and an event on it waits for them all.
            if self._ordered and not cuda.current_stream(tensor.device).cuda_stream:
                options["stream"] = -1
            return tensor.__dlpack__(**options)


def _writable(array: Any) -> Any:
    """Before 2.9, PyTorch cannot tell NumPy that a tensor may be written."""
    if array.flags.writeable:
        return array
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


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
    return _Exported(value, ordered)


def written(value: Any) -> None:
    """Or autograd would use the new values in a backward pass that needs the old."""
    if isinstance(value, torch.Tensor):
        turns.after_calls_on(value, lambda: torch.autograd.graph.increment_version(value))


class Arguments:
    """Gives a module a tensor over each device array, or over a copy that is copied back."""

    def __init__(self, array_type: type, are_kept: bool, are_written: bool) -> None:
        """`are_kept` if autograd may keep them. It would not hear of a later write to an array."""
        self._array_type, self._are_kept, self._are_written = array_type, are_kept, are_written
        self._copies: list[tuple[Any, Any, torch.Tensor]] = []
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._originals: dict[int, Any] = {}  # by the ids of what stands for them

    def call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._converted((args, kwargs))
        try:
            return fn(*args, **kwargs)
        finally:
            self._pass_changes_on()

    def _converted(self, value: Any) -> Any:
        if isinstance(value, self._array_type):
            made = self._tensor(value)
        else:
            items = structures.children(value) or {}
            converted = {key: self._converted(item) for key, item in items.items()}
            if all(converted[key] is item for key, item in items.items()):
                return value
            made = structures.like(value, converted)
            self._containers.append((value, made, converted))
        self._originals[id(made)] = value
        return made

    def _tensor(self, array: Any) -> torch.Tensor:
        least = min(array.strides, default=1)  # a negative one would abort the process
        if not (least < 0 or (least and self._are_kept)):
            return torch.from_dlpack(array)
        with torch.inference_mode(False):  # or it would have no version
            tensor = torch.from_dlpack(copy := array.copy())
        if 0 not in array.strides:
            self._copies.append((array, copy, tensor))
        return tensor

    def _pass_changes_on(self) -> None:
        for array, copy, tensor in self._copies:
            if self._are_written or tensor._version:
                array[...] = copy
        for original, made, before in self._containers:
            now = structures.children(made) or {}
            changed = {key: item for key, item in now.items() if before.get(key, now) is not item}
            if not changed and len(now) == len(before):
                continue
            now = {key: self._originals.get(id(item), item) for key, item in now.items()}
            if isinstance(original, list):
                original[:] = now.values()
            elif isinstance(original, MutableMapping):
                original.clear()
                original.update(now)
            else:
                for name in changed:
                    setattr(original, name, now[name])
