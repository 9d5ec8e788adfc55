"""Checks and redoes what a grid has noted about its fields, which no line of the user's shows."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block, Share, Watcher

Note: TypeAlias = tuple[Watcher | None, Share | None]
_BLANK = None, None


class Notes:
    """The notes on a function's arrays, before its capture and after it."""

    def __init__(self) -> None:
        self._found: dict[Block, Note] = {}
        self._before: list[Note] = []  # for each input
        self._changed: list[tuple[int, Note]] = []
        self._made: list[tuple[int, Note]] = []  # among the outputs

    def find(self, block: Block, stand_in: Block | None) -> None:
        """Call this for each input in turn."""
        self._before.append(self._found.setdefault(block, _read(block)))
        if stand_in is not None:
            _write(stand_in, _read(block))

    def finish(self, outputs: tuple[list[Any], ...], inputs: Sequence[Any]) -> None:
        """`outputs` is from `Backend.describe`."""
        for n, given in enumerate(inputs):
            used = given.stand_in_block or given.block
            if _read(used) != self._before[n] and used.size == given.block.size:
                self._changed.append((n, _read(used)))
        for n, ((dtype, shape, *_), _, block) in enumerate(zip(*outputs, strict=True)):
            if _read(block) != _BLANK and math.prod(shape) * dtype.itemsize == block.size:
                self._made.append((n, _read(block)))

    def restore(self) -> None:
        while self._found:
            _write(*self._found.popitem())

    def hold(self, blocks: Sequence[Block]) -> bool:
        return [(block.watcher, block.share) for block in blocks] == self._before

    def redo(self, blocks: Sequence[Block], outputs: Sequence[Any], backend: Backend) -> None:
        for n, note in self._changed:
            _write(blocks[n], note)
        for n, note in self._made:
            _write(backend.describe((outputs[n],))[2][0], note)


def _read(block: Block) -> Note:
    return block.watcher, block.share


def _write(block: Block, note: Note) -> None:
    if note != _read(block):
        (block.watcher, block.share), block.mark = note, None
