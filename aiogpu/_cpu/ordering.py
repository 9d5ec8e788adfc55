"""The CPU backend's blocks of memory, and how plain array code waits for its turn."""

import threading
from collections import defaultdict
from typing import ClassVar

from aiogpu._compiler.ir import HostArray
from aiogpu._runtime import blocks
from aiogpu._runtime.current import current
from aiogpu._runtime.layouts import region_of
from aiogpu._runtime.observers import observers


class Running(threading.local):
    job = False
    device = 0


running = Running()


class Block(blocks.Block):
    in_use: ClassVar[defaultdict[int, int]] = defaultdict(int)  # bytes, by device

    def __init__(self, root: HostArray) -> None:
        if not running.job:
            (current.state or current.find()).enter()
        self.root = root
        self.size = root.nbytes
        self.device = running.device
        self.in_use[self.device] += root.nbytes

    def __del__(self) -> None:
        self.in_use[self.device] -= self.size

    def use(self, view: HostArray, write: bool) -> None:
        """Wait until this thread may touch `view`."""
        if running.job or not view.size:
            return
        state = current.state or current.find()
        stream = state.begin([(self, None if view.nbytes == self.size else region_of(view), write)])
        state.end()
        if stream.busy():
            observers.about_to_block()
            stream.record().block()
