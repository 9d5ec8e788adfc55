"""Finds out whether a step's function keeps to its box, without letting it change a field.

The function gets a box that has no cells. Whatever it still does, it would repeat for each box.
"""

from collections.abc import Callable, Sequence
from typing import Any

from aiogpu._runtime.blocks import Reach, Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu.halo._halos import Listener
from aiogpu.halo._partition import Box, replaced

_FAR = 1 << 30  # past the end of any array, so that a view is empty even if the box is grown


class _Strayed(BaseException):
    """No `except Exception` in the function may catch it."""


class _Rehearsal(Listener):
    def hear(self, uses: Sequence[Use], reach: Reach) -> None:
        raise _Strayed

    def launching(self, name: str, entry: Entry, addresses: Any, blocks: Any) -> Any:
        """A launch over the grown box is skipped."""
        assert entry.plan
        if all(items.start < _FAR // 2 for items in entry.plan.ranges):
            raise _Strayed


_REHEARSAL = _Rehearsal()


def keeps_to_its_box(fn: Callable[..., object], args: Sequence[Any], box: Box, axis: int) -> bool:
    token = KERNEL_OBSERVER.set(_REHEARSAL)  # type: ignore[arg-type]
    try:
        fn(replaced(box, axis, slice(_FAR, _FAR)), *args)
    except (_Strayed, Exception):  # a real mistake is raised again by the call that follows
        return False
    finally:
        KERNEL_OBSERVER.reset(token)
    return True
