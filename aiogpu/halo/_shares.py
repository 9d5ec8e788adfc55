"""Follows what array code computes from a rank's part, and keeps its reductions out of fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from aiogpu._runtime.blocks import Block, Use
from aiogpu._runtime.footprints import uses_of_arrays
from aiogpu._runtime.layouts import Region, overlap
from aiogpu._runtime.watchers import unchanged
from aiogpu._startup import runtime
from aiogpu.halo._layers import Layers
from aiogpu.halo._planes import Temporary
from aiogpu.halo._refusals import with_the_line

_REGIONS = 16  # a history of residuals must not make each store slower


class Share(NamedTuple):
    """The mark of an array that comes from all of this rank's cells, as `u[box] ** 2` does."""

    layers: Layers
    reduction: str = ""
    """The user's line, if it has been reduced or transformed along an axis that may be split."""
    regions: tuple[Region, ...] = ()
    """Where the latest reductions lie, if they have been stored in parts of a table."""

    def hear(self, uses: Sequence[Use]) -> None:
        if (share := among(uses)) and share.reduction:
            share.store(uses)
        else:
            self.overwrite(uses)

    def store(self, uses: Sequence[Use]) -> None:
        """This reduction goes into what these write."""
        for block, region, write in uses:
            if not write:
                continue
            before = _reduction_in(block)
            if is_a_field(block) and not before:
                raise self.refusal()
            if region is None:
                self.put_on(block)
            elif not before:
                self._replace(regions=(region,)).put_on(block)
            elif before.regions and region not in before.regions:
                self._replace(regions=(region, *before.regions[: _REGIONS - 1])).put_on(block)

    def claim(self, out: Any) -> Callable[[Any], Any]:
        """For the call that computes this reduction, into `out` or else into new arrays."""
        if out is None:
            return self.give
        self.store(uses := uses_of_arrays(runtime().backend, [out], True))

        def store_again(result: Any) -> Any:
            self.store(uses)  # the call's own write has cleared the mark
            return result

        return store_again

    def overwrite(self, uses: Sequence[Use]) -> None:
        """What is written may be the sum of all ranks."""
        for block, _, write in uses:
            if write and (before := _reduction_in(block)):
                block.share = None if before.regions else Share(self.layers)

    def heir(self, uses: Sequence[Use]) -> Callable[[Any], Any]:
        share = among(uses)
        return share.give if share else unchanged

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
    found: Share | None = None
    for block, region, write in uses:
        share: Any = block.share
        if share is None or write:
            continue
        if share.regions:
            if region is None or any(overlap(region, stored) for stored in share.regions):
                found = share._replace(regions=())
        elif share.reduction or not (found or is_a_field(block)):
            found = share
    return found


def refuse_reductions(arrays: Iterable[Any]) -> None:
    """For arrays that a grid is given. `u - u.mean()` is a new one, which no write has shown."""
    for array in arrays:
        if runtime().backend.has_a_shape(array) and (share := _reduction_in(block_of(array))):
            raise share.refusal()


def block_of(array: Any) -> Any:
    return runtime().backend.describe((array,))[2][0]


def is_a_field(block: Block) -> bool:
    watcher: Any = block.watcher
    return watcher is not None and type(watcher.planes) is not Temporary


def _reduction_in(block: Any) -> Share | None:
    return block.share if block.share and block.share.reduction else None


_OF_ONE_RANK = (
    "a field gets values from a reduction or a transform of this rank's cells alone. Use `await "
    "grid.sum(field)`, `max` or `min`, pass the result through `await mpi.allreduce()`, or keep "
    "the axis whole with a 1 in parts=. It is computed at\n{}\nand used at"
)
