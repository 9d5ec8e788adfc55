"""Follows what array code computes from a rank's part, and keeps its reductions out of fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from aiogpu._runtime.blocks import Block, Use
from aiogpu._startup import runtime
from aiogpu.halo._layers import Layers
from aiogpu.halo._planes import Temporary
from aiogpu.halo._refusals import with_the_line


class Share(NamedTuple):
    """The mark of an array that comes from all of this rank's cells, as `u[box] ** 2` does."""

    layers: Layers
    reduction: str = ""
    """The user's line, if it has been reduced or transformed along an axis that may be split."""

    def hear(self, uses: Sequence[Use]) -> None:
        if (share := among(uses)) and share.reduction:
            for block, region, write in uses:
                if write and is_a_field(block) and not _reduction_in(block):
                    raise share.refusal()
                if write and region is None:  # a table's other entries may be those of all ranks
                    share.put_on(block)
        else:
            self.overwrite(uses)

    def overwrite(self, uses: Sequence[Use]) -> None:
        """What is written may be the sum of all ranks."""
        for block, _, write in uses:
            if write and _reduction_in(block):
                block.share = Share(self.layers)

    def heir(self, uses: Sequence[Use]) -> Callable[[Any], Any]:
        share = among(uses)
        return share.give if share else lambda result: result

    def give(self, result: Any) -> Any:
        backend = runtime().backend
        for array in result if type(result) in (tuple, list) else (result,):
            if backend.has_a_shape(array) and array.nbytes == (block := block_of(array)).size:
                self.put_on(block)
        return result

    def put_on(self, block: Block) -> None:
        block.share, block.mark = self, None

    def refusal(self) -> ValueError:
        return with_the_line(_OF_ONE_RANK.format(self.reduction))


def among(uses: Sequence[Use]) -> Share | None:
    """The one that an operation's result takes on. Of a field, the watcher says what is read."""
    found: Any = None
    for block, _, write in uses:
        if block.share is None or write:
            continue
        if _reduction_in(block) or not (found or is_a_field(block)):
            found = block.share
    return found  # type: ignore[no-any-return]


def refuse_reductions(arrays: Iterable[Any]) -> None:
    """For arrays that a grid is given. `u - u.mean()` is a new one, which no write has shown."""
    for array in arrays:
        if runtime().backend.has_a_shape(array) and _reduction_in(block := block_of(array)):
            raise block.share.refusal()


def block_of(array: Any) -> Any:
    return runtime().backend.describe((array,))[2][0]


def is_a_field(block: Block) -> bool:
    watcher: Any = block.watcher
    return watcher is not None and type(watcher.planes) is not Temporary


def _reduction_in(block: Any) -> bool:
    return block.share is not None and bool(block.share.reduction)


_OF_ONE_RANK = (
    "a field gets values from a reduction or a transform of this rank's cells alone. Use `await "
    "grid.sum(field)`, `max` or `min`, pass the result through `await mpi.allreduce()`, or keep "
    "the axis whole with a 1 in parts=. It is computed at\n{}\nand used at"
)
