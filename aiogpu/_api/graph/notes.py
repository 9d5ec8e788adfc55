"""Checks and redoes what a grid has noted about its fields, which no line of the user's shows."""

import math
from collections.abc import Sequence
from typing import Any

from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block, Watcher
from aiogpu._runtime.watchers import watch


class Notes:
    """The watchers of a function's arrays, before its capture and after it."""

    def __init__(self) -> None:
        self._found: dict[Block, Watcher | None] = {}
        self._before: list[Watcher | None] = []  # for each input
        self._changed: list[tuple[int, Watcher]] = []
        self._made: list[tuple[int, Watcher]] = []  # among the outputs

    def find(self, block: Block, stand_in: Block | None) -> None:
        """Call this for each input in turn."""
        self._before.append(watcher := self._found.setdefault(block, block.watcher))
        if stand_in is not None and watcher is not None:
            watch(stand_in, block.watcher)

    def finish(self, outputs: tuple[list[Any], ...], inputs: Sequence[Any]) -> None:
        """`outputs` is from `Backend.describe`."""
        for n, given in enumerate(inputs):
            used = given.stand_in_block or given.block
            if used.watcher not in (None, self._before[n]) and used.size == given.block.size:
                self._changed.append((n, used.watcher))
        for n, ((dtype, shape, *_), _, block) in enumerate(zip(*outputs, strict=True)):
            if block.watcher is not None and math.prod(shape) * dtype.itemsize == block.size:
                self._made.append((n, block.watcher))

    def restore(self) -> None:
        while self._found:
            block, watcher = self._found.popitem()
            block.watcher = watcher

    def hold(self, blocks: Sequence[Block]) -> bool:
        return [block.watcher for block in blocks] == self._before

    def redo(self, blocks: Sequence[Block], outputs: Sequence[Any], backend: Backend) -> None:
        for n, watcher in self._changed:
            watch(blocks[n], watcher)
        for n, watcher in self._made:
            watch(backend.describe((outputs[n],))[2][0], watcher)
