"""Finds out whether a step's function keeps to its box, without letting it change a field.

The function gets a box that has no cells. Whatever it still does, it would repeat for each box.
"""

import dis
import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from aiogpu._compiler.codes import nested_codes
from aiogpu._runtime.blocks import Reach, Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu.halo._halos import Listener
from aiogpu.halo._partition import Box, replaced

_FAR = 1 << 30  # past the end of any array, so that a view is empty even if the box is grown
_STORES = ("STORE_ATTR", "STORE_GLOBAL")
_TO_AN_ITEM = (("STORE_SUBSCR", None), ("COPY", 2))  # what follows the key in `=` and in `+=`
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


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


@functools.lru_cache(1024)
def keeps_state(code: CodeType) -> bool:
    """Whether it assigns what outlives a call, as `self.time += dt` and `clock[0] += dt` do.

    No rehearsal could stop that, so its code has to show it.
    """
    outer = {*code.co_freevars, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    ops = [op for each in nested_codes(code) for op in dis.get_instructions(each)]
    ops = [op for op in ops if op.opname != "EXTENDED_ARG"]
    for before, op, after in zip(ops, ops[1:], ops[2:], strict=False):
        if op.opname in _STORES or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars):
            return True
        is_an_update = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        if is_an_update and op.opname.startswith("STORE") and _names(op)[0] in outer:
            return True
        is_outer = before.opname in ("LOAD_ATTR", "LOAD_GLOBAL") or _names(before)[-1] in outer
        if is_outer and op.opname in _CONSTANTS and (after.opname, after.arg) in _TO_AN_ITEM:
            return True
    return False


def _names(op: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13, one instruction may name two variables."""
    return op.argval if type(op.argval) is tuple and op.argval else (op.argval,)
