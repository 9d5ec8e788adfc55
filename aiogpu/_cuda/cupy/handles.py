"""Gives streams that overlap a cuBLAS, cuSOLVER, cuSPARSE or cuTENSOR handle each.

A handle owns scratch memory on the device, and CuPy has one for each thread. Handles are large and
slow to make, so one whose stream has finished its work passes to the next stream that asks.
"""

import threading
from collections import defaultdict
from typing import Any

from aiogpu._cuda.cupy.states import running_stream
from aiogpu._cuda.graphs.recording import between_captures
from aiogpu._cuda.streams import CudaStream
from aiogpu._patches import Function


class _Holders(threading.local):
    def __init__(self) -> None:
        # For each library and device, the stream that has each of this thread's handles.
        self.streams: dict[tuple[str, int], list[CudaStream]] = defaultdict(list)


def for_each_stream(get_handle: Function) -> Function:
    """For `Device._get_handle`, which keeps a handle under each name that it is given."""
    holders = _Holders()

    def _get_handle(device: Any, name: str, create_func: Function, destroy_func: Any) -> Any:
        stream = running_stream()
        if stream is not None and stream.place.device == device.id:
            number = _take(holders.streams[name, device.id], stream)
            name += str(number or "")  # the first is CuPy's own
        return get_handle(device, name, between_captures(create_func), destroy_func)

    return _get_handle


def _take(holders: list[CudaStream], stream: CudaStream) -> int:
    number = next((n for n, holder in enumerate(holders) if holder.ptr == stream.ptr), None)
    if number is None:
        number = next((n for n, holder in enumerate(holders) if not holder.busy()), len(holders))
    holders[number : number + 1] = [stream]
    return number
