"""What a transfer refuses, before it queues anything."""

from typing import Any

import numpy as np

from aiogpu._api.launch import Launch
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import HostArray, Layout
from aiogpu._runtime.layouts import is_broadcast


def as_host_array(host: Any, out: Any, array_type: type) -> HostArray:
    """What an upload is to read."""
    if isinstance(host, array_type) or hasattr(host, "__cuda_array_interface__"):
        raise TypeError(
            "upload() takes host data, and this array is on the device already. "
            "Use it as it is, or write xp.asarray(array) or array.copy()"
        )
    if isinstance(host, np.ma.MaskedArray):
        raise TypeError("upload() would lose the mask: write upload(array.filled(fill_value))")
    source = np.asarray(host)
    check_supported(source.dtype, "upload")
    if out is None:
        return source
    if not issubclass(type(out), array_type):
        raise TypeError(
            f"upload(out=) takes a device array, not a {type_name(out)}: "
            "make one with xp.empty(shape, dtype)"
        )
    if isinstance(host, list | tuple | int | float | complex) and _holds(out.dtype, source):
        return np.asarray(host, out.dtype)  # Python's numbers have no width of their own
    return source


def check_download(array: Any, out: Any, array_type: type) -> None:
    if not issubclass(type(array), array_type):
        hint = "await it first" if isinstance(array, Launch) else "write xp.asarray(array)"
        if isinstance(array, np.ndarray):
            hint = "it is on the host already"
        raise TypeError(f"download() takes a device array, not a {type_name(array)}: {hint}")
    if out is not None and (not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray)):
        raise TypeError(
            f"download(out=) takes a NumPy array, not a {type_name(out)}: "
            "make one with aiogpu.empty_pinned(shape, dtype)"
        )


def check_supported(dtype: np.dtype[Any], call: str) -> None:
    if dtype.kind not in "biufcV" or dtype.char in "gG" or dtype.hasobject or not dtype.itemsize:
        raise TypeError(
            f"{call}() cannot put dtype {dtype} on a device. It takes booleans, integers, and "
            "floats and complex numbers of up to 64 bits a part: convert with array.astype()"
        )


def check_device(state: TaskState, layout: Layout, call: str) -> None:
    if layout.device != state.place.device and all(layout.shape):
        raise ValueError(
            f"the array is on device {layout.device}, and this task on {state.place.device}: "
            f"call {call}() inside `with aiogpu.device({layout.device}):`"
        )


def check_out(source: Any, out: Any, call: str) -> None:
    """Refuse an `out` that a transfer cannot fill. Each is an array, or the layout of one."""
    if out.shape != source.shape:
        raise ValueError(f"{call}(out=) needs shape {source.shape}, and `out` has {out.shape}")
    if not np.can_cast(source.dtype, out.dtype, "equiv"):
        raise TypeError(
            f"{call}(out=) needs dtype {source.dtype}, and `out` has {out.dtype}: "
            f"write {call}(array.astype(out.dtype), out=out)"
        )
    if is_broadcast(out):
        raise ValueError(f"{call}(out=) cannot write to a broadcast array: leave out `out`")


def _holds(dtype: np.dtype[Any], values: HostArray) -> bool:
    integers = values.dtype.kind == "i" and dtype.kind == "u"
    return integers or not values.size or np.can_cast(values.dtype, dtype, "same_kind")


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
