"""`python -m aiogpu`: what aiogpu finds on this machine, and whether tasks overlap."""

import asyncio
import platform
import sys
import time
from importlib.metadata import version

import aiogpu
from aiogpu import _startup
from aiogpu._startup import runtime

_TASKS, _SECONDS = 4, 0.05


async def _speed_up() -> float:
    async def busy() -> None:
        await aiogpu.testing.delay(_SECONDS)

    for _ in range(2):  # the first round makes the streams and loads the kernel
        start = time.perf_counter()
        await asyncio.gather(*(busy() for _ in range(_TASKS)))
    return _TASKS * _SECONDS / (time.perf_counter() - start)


def main() -> None:
    packages = (f"{name} {version(name)}" for name in ("aiogpu", "numpy", "llvmlite", "anyio"))
    print(*packages, f"Python {platform.python_version()}", sep=", ")
    try:
        backend = runtime().backend
    except aiogpu.AiogpuError as error:
        sys.exit(str(error))
    print(f"Backend: {backend.name}")
    for line in backend.about():
        print(f"  {line}")
    if backend.name == "cpu":
        print(f"The GPU is not used: {_startup.why_not_cuda}")
    print(f"Self-test: {_TASKS} tasks overlap {aiogpu.run(_speed_up()):.1f} times")


if __name__ == "__main__":
    main()
