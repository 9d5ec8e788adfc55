"""What a transfer refuses, before it queues anything."""

from typing import Any

import numpy as np

from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import Layout
from aiogpu._runtime.layouts import is_broadcast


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
