"""Tells a grid of each use of its fields, so that it knows which halos are out of date."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from aiogpu._runtime.blocks import Block, Reach, Use, Watcher

T = TypeVar("T")
UNBOUNDED: Reach = ((math.inf, math.inf),) * 3

exist = False
"""Whether any block has had a watcher. Until then, each way into the tracker pays one test."""
adopters: dict[int, Callable[[Any, object], bool]] = {}
"""For each live grid, a function that watches an array if it has the shape of a field."""
CREATION = ("empty", "full", "ones", "zeros")


def add_adopter(grid: object, adopt: Callable[[Any, object], bool]) -> None:
    adopters[id(grid)] = adopt
    weakref.finalize(grid, adopters.pop, id(grid))


def offer(array: T, key: object = None) -> T:
    """Offer the grids, newest first, an array that is new, or is about to be assigned at `key`."""
    any(adopt(array, key) for adopt in reversed(list(adopters.values())))
    return array


def watch(block: Block, watcher: Watcher | None) -> None:
    global exist
    exist = True
    block.watcher, block.mark = watcher, None


def among(blocks: Iterable[Block | None]) -> Watcher | None:
    """Any one watcher speaks for all the fields of an operation."""
    for block in blocks:
        if block is not None and block.watcher is not None:
            return block.watcher
    return None


def tell(uses: Sequence[Use], reach: Reach = ()) -> None:
    """Of an operation that is about to be ordered. This raises if a watcher refuses it."""
    tell_shares(uses)
    for block, _, _ in uses:
        if block.watcher is not None:
            return block.watcher.hear(uses, reach)


def tell_shares(uses: Sequence[Use]) -> None:
    for block, _, _ in uses:
        if block.share is not None:
            return block.share.hear(uses)


def vouch_for(uses: Sequence[Use]) -> None:
    """What these write no longer counts as one rank's reduction."""
    for block, _, _ in uses:
        if block.share is not None:
            return block.share.overwrite(uses)


def partly(uses: Sequence[Use]) -> list[Use]:
    """For an operation that may write only some of its outputs: the rest is as if copied."""
    return [*uses, *[(b, region, False) for b, region, write in uses if write and b.watcher]]


def heir(uses: Sequence[Use]) -> Callable[[T], T]:
    """A function for an operation's result, which makes it a field if it has the shape of one."""
    for block, _, _ in uses:
        if block.watcher is not None:
            return block.watcher.heir(uses)
    for block, _, _ in uses:
        if block.share is not None:
            return block.share.heir(uses)
    return unchanged


def unchanged(result: Any) -> Any:
    return result
