"""Sends PyTorch's work to the task's stream, when the program has PyTorch loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import cupy

from aiogpu._cuda.streams import CudaStream

_CUPY_KERNELS = {cupy.RawKernel, cupy.ufunc, cupy.ElementwiseKernel, cupy.cuda.Function}


def may_use(fn: object) -> bool:
    return (
        "torch" in sys.modules
        and type(fn) not in _CUPY_KERNELS
        and sys.modules["torch"].cuda.is_initialized()
    )


def call(
    stream: CudaStream, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    cuda = sys.modules["torch"].cuda
    result = None
    try:
        with cuda.stream(cuda.ExternalStream(stream.ptr, stream.place.device)):
            result = fn(*args, **kwargs)
        return result
    finally:
        # PyTorch's allocator would reuse a dropped tensor's memory on the stream that made it.
        stream.hold(fn, args, kwargs, result)
