"""Puts the CPU backend together."""

import os
from typing import Any

import numpy as np

from aiogpu._compiler.ir import Plan
from aiogpu._cpu import kernels
from aiogpu._cpu.arrays import ndarray
from aiogpu._cpu.namespace import Namespace, scipy_module
from aiogpu._cpu.ordering import Block, current_device, running
from aiogpu._cpu.stopwatch import CpuStopwatch
from aiogpu._cpu.streams import CpuStream
from aiogpu._cpu.workers import Workers
from aiogpu._errors import AiogpuError
from aiogpu._runtime.backend import (
    Backend,
    Event,
    HostArray,
    Memory,
    Observer,
    Outcome,
    Place,
    Step,
)


class CpuBackend(Backend):
    name = "cpu"
    stream_type = CpuStream
    xp = Namespace()

    def __init__(self) -> None:
        super().__init__()
        count = os.environ.get("AIOGPU_CPU_DEVICES", "").strip() or "1"
        if not count.isdecimal() or not int(count):
            raise AiogpuError(f"AIOGPU_CPU_DEVICES is {count!r}; set it to a number from 1 up")
        self.device_count = int(count)
        self.pid = os.getpid()
        self.workers = Workers()
        Block.streams = self.streams

    def new_stream(self, place: Place) -> CpuStream:
        stream = CpuStream(self, place)
        self.streams.append(stream)
        return stream

    def current_device(self) -> int:
        return current_device()

    def set_device(self, device: int) -> None:
        running.device = device

    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        return np.empty(shape, dtype)

    def memory(self) -> Memory:
        # A queued launch holds its arguments, so nothing that is dropped is still in use.
        in_use = Block.in_use[current_device()]
        return Memory(in_use, 0, in_use)

    def describe(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
        rows = [
            (
                (arg._data.dtype, arg._data.shape, arg._data.strides, arg._block.device),
                arg._data.ctypes.data,
                id(arg._block),
            )
            if type(arg) is ndarray
            else (type(arg), arg, None)
            for arg in args
        ]
        return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]

    def build(self, plan: Plan, device: int) -> None:
        kernels.build(plan)

    def run(
        self, stream: Any, outcome: Outcome, plan: Plan, args: tuple[Any, ...], values: list[Any]
    ) -> None:
        stream.run_kernel(outcome, plan, args)

    def about(self) -> list[str]:
        return [f"{self.device_count} device(s) on {os.cpu_count()} cores"]

    def stopwatch(self) -> CpuStopwatch:
        return CpuStopwatch()

    def scipy(self, name: str) -> Any:
        return scipy_module(name)

    def seal(self, step: Step, event: Event | None, final: bool) -> None:
        if final:
            step.newborn = None

    def observe(self, observer: Observer | None) -> None:
        Block.observer = observer

    def close(self) -> None:
        for event in self.outstanding():
            event.block()
        self.workers.close()
