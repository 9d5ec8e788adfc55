"""Lets a function that runs later see the variables that it would see now."""

import dis
import functools
from types import CellType, CodeType, FunctionType
from typing import Any

from aiogpu._compiler.codes import nested_codes


def as_of_now(fn: Any) -> Any:
    """`launch(lambda: model(x))` in a loop must not see the next `x`."""
    if type(fn) is not FunctionType:
        return fn
    code, closure = fn.__code__, fn.__closure__ or ()
    assigned = _assigned(code)
    cells = tuple(
        cell if name in assigned or cell == CellType() else CellType(cell.cell_contents)
        for name, cell in zip(code.co_freevars, closure, strict=True)
    )
    scope = fn.__globals__ if None in assigned else fn.__globals__.copy()
    copy = FunctionType(code, scope, fn.__name__, fn.__defaults__, cells)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


@functools.lru_cache(4096)
def _assigned(code: CodeType) -> frozenset[str | None]:
    """The nonlocal variables that it assigns, and None if it assigns any global."""
    ops = [op for inner in nested_codes(code) for op in dis.get_instructions(inner)]
    names = {op.argval for op in ops if op.opname in ("STORE_DEREF", "DELETE_DEREF")}
    names |= {None for op in ops if op.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    return frozenset(names)
