"""Captures matrix products. cuBLAS allows that, but CuPy's wrappers of it refuse.

CuPy looks each wrapper up as an attribute of its module, so during a capture these take their
place, and call cuBLAS themselves.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import cupy
from cuda import pathfinder

from aiogpu._cuda.graphs.streams import captured_stream
from aiogpu._patches import Function, Patches

_WORKSPACE = 4 << 20  # bytes for each branch, as cuBLAS's manual recommends before Hopper
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_longlong}

# The parameters after the handle, two transposes and three sizes: pointers, ints and long longs.
_PRODUCTS = {
    "gemmEx": ("GemmEx", "p pii pii p pii ii"),
    "gemmBatchedEx": ("GemmBatchedEx", "p pii pii p pii iii"),
    "gemmStridedBatchedEx": ("GemmStridedBatchedEx", "p piil piil p piil iii"),
    "sgemmEx": ("SgemmEx", "p pii pii p pii"),
    **{
        f"{letter}gemm{form}": (f"{letter.upper()}gemm{form or '_v2'}", parameters)
        for letter in "sdcz"
        for form, parameters in {
            "": "p pi pi p pi",
            "Batched": "p pi pi p pi i",
            "StridedBatched": "p pil pil p pil i",
        }.items()
    },
}
# CuPy still passes a `cudaDataType` for a `cublasComputeType_t`, as cuBLAS's C++ header allows.
_COMPUTE_TYPES = {0: 68, 4: 68, 1: 70, 5: 70, 2: 64, 10: 72}

_handles: dict[int, int] = {}  # for each device. Captures take turns, so they can share one


def install(patches: Patches, between_captures: Callable[[Function], Function]) -> None:
    def sharing_one(get_handle: Function) -> Function:
        def _get_handle(device: Any, name: str, *args: Any) -> Any:
            if name != "cublas_handles" or captured_stream() is None:
                return get_handle(device, name, *args)
            cublas = cupy.cuda.cublas  # which loads the library, so not before it is needed
            while unpatched:
                if hasattr(cublas, product := unpatched.pop()):
                    wrapper = functools.partial(_capturing, *_PRODUCTS[product])
                    patches.wrap(cublas, product, wrapper)
            if device.id not in _handles:
                _handles[device.id] = between_captures(cublas.create)()
            return _handles[device.id]

        return _get_handle

    unpatched = list(_PRODUCTS)
    patches.wrap(cupy.cuda.Device, "_get_handle", sharing_one)


def _capturing(name: str, parameters: str, wrapper: Function) -> Function:
    def product(handle: int, *args: int) -> None:
        if (stream := captured_stream()) is None:
            wrapper(handle, *args)
            return
        if name.startswith("Gemm"):
            args = (*args[:-2], _COMPUTE_TYPES.get(args[-2], args[-2]), args[-1])
        workspace = stream.workspace(_WORKSPACE)
        # In this order, since setting the stream takes the workspace away.
        _call("SetStream_v2", "pp", handle, stream.ptr)
        _call("SetWorkspace_v2", "ppl", handle, workspace, _WORKSPACE)
        _call(name, f"p ii iii {parameters}", handle, *args)

    return product


def _call(name: str, parameters: str, *args: int) -> None:
    letters = parameters.replace(" ", "")
    typed = [_TYPES[letter](int(arg)) for letter, arg in zip(letters, args, strict=True)]
    if status := getattr(_library(), f"cublas{name}")(*typed):
        raise cupy.cuda.cublas.CUBLASError(status)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
