"""Takes other libraries' arrays without a wait on the host.

Work that the other library has queued counts as a write, so that every task's use follows it.
"""

from collections import defaultdict
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from aiogpu._cuda.context import new_handle
from aiogpu._cuda.cupy.arrays import add_array, block_of, borrow, data_of, interface_of, ndarray
from aiogpu._cuda.cupy.operations import run
from aiogpu._cuda.cupy.scopes import on_device
from aiogpu._cuda.cupy.states import running, running_stream
from aiogpu._cuda.streams import CudaStream, UserStream
from aiogpu._patches import Function
from aiogpu._runtime.addresses import FOREIGN
from aiogpu._runtime.blocks import Use


def native(value: Any) -> Any:
    """A CuPy array for an object with `__cuda_array_interface__`. Anything else stays as it is.

    CuPy itself would block until the producer's stream is idle.
    """
    if isinstance(value, ndarray | np.ndarray | list | tuple) or not (
        interface := interface_of(value)
    ):
        return value
    array = borrow(value, interface)
    if interface.get("stream") and cupy._util.CUDA_ARRAY_INTERFACE_SYNC:
        _follow(array, interface["stream"])
    return array


def importing_dlpack(original: Function) -> Function:
    """The producer makes a stream of our choice wait for it. An idle one shows whether it must."""
    streams: dict[int, list[Any]] = defaultdict(list)

    def from_dlpack(array: Any, **options: Any) -> Any:
        if isinstance(array, ndarray) or not hasattr(array, "__dlpack_device__"):
            return run((), original, (array,), options)
        producer = _Producer(array, streams)
        result = run((), original, (producer,), options)
        _follow(result, producer.waiting.ptr)
        return result

    return from_dlpack


class _Producer:
    def __init__(self, array: Any, streams: dict[int, list[Any]]) -> None:
        self._array = array
        self._streams = streams
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream: int, **options: Any) -> Any:
        streams = self._streams[runtime.getDevice()]
        self.waiting: Any = next((each for each in streams if each.done), None)
        if self.waiting is None:
            self.waiting = new_handle(non_blocking=True)
            streams.append(self.waiting)
        return self._array.__dlpack__(stream=self.waiting.ptr, **options)


def _follow(array: Any, producer: int) -> None:
    ours, device = running_stream(), data_of(array).device_id
    if type(ours) is CudaStream:
        if producer == runtime.streamLegacy and device == ours.place.device:
            return  # our streams follow that one by themselves
        if producer == ours.ptr and block_of(array) is not FOREIGN:
            return  # it is a CuPy array in disguise, whose writer the tracker knows
    with on_device(device):  # whose default stream a small number means
        if ours is None or ours.captured or (type(ours) is UserStream and ours.capturing()):
            if ours is None or producer != ours.ptr:
                runtime.streamSynchronize(producer)  # a capture cannot wait for an outside event
            return
        if not runtime.streamQuery(producer):
            return
        with on_device(_device_of(producer)):  # an event must be of its stream's device
            written = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(written.ptr, producer)
    uses: list[Use] = []
    add_array(uses, array, True)
    run(uses, runtime.streamWaitEvent, (ours.ptr, written.ptr), {})
    running().close()  # so that other tasks wait for no more than this


def _device_of(stream: int) -> int:
    before = driver.ctxGetCurrent()
    driver.ctxSetCurrent(driver.streamGetCtx(stream))
    try:
        device: int = driver.ctxGetDevice()
    finally:
        driver.ctxSetCurrent(before)
    return device
