"""Questions about the backend, which need no running loop."""

from typing import Any, Literal

from aiogpu._runtime.backend import Memory
from aiogpu._startup import runtime


def backend() -> Literal["cuda", "cpu"]:
    """The backend in use: CUDA where it works, unless `AIOGPU_BACKEND` names one.

    ::

        size = 8192 if aiogpu.backend() == "cuda" else 512
    """
    return runtime().backend.name


def device_count() -> int:
    """How many devices `aiogpu.device` can choose from.

    ::

        await asyncio.gather(*(work_on(i) for i in range(aiogpu.device_count())))
    """
    return runtime().backend.device_count


def memory() -> Memory:
    """Bytes of the current device's memory: `in_use`, `awaiting_reuse` and `reserved`.

    It never waits for the device. ::

        print(aiogpu.memory().in_use)
    """
    return runtime().backend.memory()


def namespace() -> Any:
    return runtime().backend.xp
