"""Takes other libraries' arrays through `__cuda_array_interface__` without a wait on the host."""

from typing import Any

import cupy
from cupy.cuda import runtime

from aiogpu._patches import Function
from aiogpu._runtime.current import current


class _Ordered:
    """An array whose producer has been waited for, on the device."""

    def __init__(self, array: Any, interface: dict[str, Any]) -> None:
        self.array = array  # CuPy keeps this object alive, and so the memory
        self.__cuda_array_interface__ = {**interface, "stream": None}


def waiting_on_the_device(convert: Function) -> Function:
    """CuPy itself would block until the producer's stream is idle."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], cupy.ndarray):
            interface = getattr(args[0], "__cuda_array_interface__", None)
            if interface and interface.get("stream"):
                stream: Any = (current.state or current.find()).expose(())
                written = cupy.cuda.Event(disable_timing=True)
                runtime.eventRecord(written.ptr, interface["stream"])
                runtime.streamWaitEvent(stream.ptr, written.ptr)
                args = (_Ordered(args[0], interface), *args[1:])
        return convert(*args, **kwargs)

    return call
