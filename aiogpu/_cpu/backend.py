"""Puts the CPU backend together."""

import os
from typing import Any

import numpy as np

from aiogpu._compiler.ir import HostArray, Plan
from aiogpu._cpu import arrays, kernels
from aiogpu._cpu.arrays import ndarray
from aiogpu._cpu.namespace import Namespace, scipy_module
from aiogpu._cpu.ordering import Block, running
from aiogpu._cpu.stopwatch import CpuStopwatch
from aiogpu._cpu.streams import CpuStream
from aiogpu._cpu.workers import Workers
from aiogpu._errors import AiogpuError
from aiogpu._runtime.backend import Backend, Memory
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.layouts import upload_layout
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import unfinished


class CpuBackend(Backend):
    name = "cpu"
    xp = Namespace()

    def __init__(self) -> None:
        super().__init__()
        count = os.environ.get("AIOGPU_CPU_DEVICES", "").strip() or "1"
        if not count.isdecimal() or not int(count):
            raise AiogpuError(f"AIOGPU_CPU_DEVICES is {count!r}; set it to a number from 1 up")
        self.device_count = int(count)
        self.workers = Workers()

    def new_stream(self, place: Place) -> CpuStream:
        stream = CpuStream(self.workers, place)
        self.streams.append(stream)
        return stream

    def current_device(self) -> int:
        return running.device

    def set_device(self, device: int) -> None:
        running.device = device

    def empty_pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        return np.empty(shape, dtype)

    def memory(self) -> Memory:
        # A queued launch holds its arguments, so nothing that is dropped is still in use.
        in_use = Block.in_use[running.device]
        return Memory(in_use, 0, in_use)

    def describe(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
        rows = [
            (
                (arg._data.dtype, arg._data.shape, arg._data.strides, arg._block.device),
                arg._data.ctypes.data,
                arg._block,
            )
            if type(arg) is ndarray
            else (type(arg), arg, None)
            for arg in args
        ]
        return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]

    def build(self, plan: Plan, device: int) -> None:
        kernels.build(plan)

    def _queue(self, state: Any, outcome: Any, uses: Any, fn: Any, *args: Any) -> None:
        state.begin(uses).then(lambda: outcome.compute(fn, args, {}))
        state.end()

    def run(self, state: Any, outcome: Any, uses: Any, plan: Any, args: Any, values: Any) -> None:
        self._queue(state, outcome, uses, kernels.run, plan, args)

    def call(self, state: Any, outcome: Any, fn: Any, args: Any, kwargs: Any) -> None:
        given = [*args, *kwargs.values(), getattr(fn, "__self__", None)]
        given += [cell.cell_contents for cell in getattr(fn, "__closure__", None) or ()]
        uses = uses_of_arrays(self, given, True)
        self._queue(state, outcome, uses, lambda: fn(*args, **kwargs))

    def call_in_thread(self, state: Any, fn: Any, args: Any, kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def upload(self, state: Any, outcome: Any, uses: Any, host: Any, out: Any, now: Any) -> None:
        source = host.copy("K") if now else host

        def copy() -> Any:
            if out is None:
                return arrays.wrap(source.astype(*upload_layout(source, None)))
            np.copyto(out._data, source)
            return out

        self._queue(state, outcome, uses, copy)

    def download(self, state: Any, outcome: Any, uses: Any, array: Any, out: Any) -> None:
        self._queue(state, outcome, uses, lambda: array.get(out=out))

    def copy(self, state: Any, outcome: Any, uses: Any, array: Any, out: Any) -> None:
        def copy() -> Any:
            if out is None:
                return arrays.wrap(array.get())
            np.copyto(out._data, array._data)
            return out

        self._queue(state, outcome, uses, copy)

    def about(self) -> list[str]:
        return [f"{self.device_count} device(s) on {os.cpu_count()} cores"]

    def stopwatch(self) -> CpuStopwatch:
        return CpuStopwatch()

    def scipy(self, name: str) -> Any:
        return scipy_module(name)

    def close(self) -> None:
        for event in unfinished(self.streams):
            event.block()
        self.workers.close()
