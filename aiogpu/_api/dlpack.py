"""Other libraries' arrays, in transfers and kernels."""

import sys
from typing import Any, Protocol, Self

import numpy as np

from aiogpu._api.libraries import pytorch
from aiogpu._asyncio.tasks import TaskState
from aiogpu._compiler.ir import HostArray
from aiogpu._runtime.state import State
from aiogpu._runtime.streams import Event

_HOST = (1, 3)  # kDLCPU and kDLCUDAHost


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class Borrowed(tuple[Any, ...]):
    """A kernel's arguments, of which some are over another library's memory."""

    originals: tuple[Any, ...]

    @classmethod
    def of(cls, state: State, args: tuple[Any, ...]) -> Self:
        borrowed = cls(device_array(state, arg) if is_foreign(state, arg) else arg for arg in args)
        borrowed.originals = args
        return borrowed


def is_foreign(state: State, value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__dlpack__") and not issubclass(
        kind, (np.ndarray, np.generic, state.backend.xp.ndarray)
    )


def is_on_a_gpu(value: Any) -> bool:
    return value.__dlpack_device__()[0] not in _HOST


def is_on_the_device(state: State, value: Any) -> bool:
    """The CPU backend's device has the host's memory."""
    return state.backend.name == "cpu" or is_on_a_gpu(value)


def host_array(value: Any) -> HostArray:
    """A NumPy array over the same memory."""
    array: HostArray = _import(np, value, _exported(value, ordered=False))
    return array


def device_array(state: State, value: Any) -> Any:
    """A device array over the same memory. Call `lend` once its work is queued."""
    if not is_on_the_device(state, value):
        raise TypeError(
            f"this {type(value).__name__} is in host memory, and the task is on a GPU: "
            "write `await aiogpu.upload(array)` first"
        )
    if state.backend.name == "cpu" and is_on_a_gpu(value):
        raise TypeError(
            f"this {type(value).__name__} is on a GPU, and aiogpu is using the CPU: "
            "`python -m aiogpu` says why"
        )
    return _import(state.backend.xp, value, _exported(value, ordered=True))


def lend(state: State, event: Event, arrays: object) -> None:
    """The other library must neither use nor free the memory until the event is reached."""
    if state.backend.name == "cuda":
        event.stream.hold(arrays)  # type: ignore[attr-defined]
    elif event.pending():
        if type(state) is TaskState and "torch" in sys.modules:
            pytorch.watch(state, event)
        elif type(state) is not TaskState:
            event.block()


def written(value: object) -> None:
    """Tell the other library of a write that it cannot see."""
    if "torch" in sys.modules:
        pytorch.written(value)


def _exported(value: Any, ordered: bool) -> Any:
    return pytorch.exported(value, ordered) if "torch" in sys.modules else value


def _import(namespace: Any, value: Any, exported: Any) -> Any:
    try:
        return namespace.from_dlpack(exported)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"this {type(value).__name__} of {getattr(value, 'dtype', 'its dtype')} cannot be "
            f"shared through DLPack ({error}). Make it dense, with a dtype that NumPy has: "
            "for bfloat16, write tensor.float()"
        ) from error
