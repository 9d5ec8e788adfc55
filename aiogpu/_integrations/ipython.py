"""Makes IPython's cells behave as the steps of one task.

ipykernel runs each cell in a task of its own, and would not survive that task raising.
"""

import ast
import asyncio
import sys
import timeit
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from aiogpu._api.launch import synchronize
from aiogpu._asyncio.lookup import current_state
from aiogpu._integrations import timing
from aiogpu._patches import Function, Patches
from aiogpu._runtime.current import current
from aiogpu._runtime.failures import Failures
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.streams import Events, unfinished
from aiogpu._startup import started

_PULSE = 0.02  # seconds: how long an interrupt may go unnoticed
_OURS = ("aiogpu.", "asyncio.")


class Cells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._last: Events | None = None  # what the latest cell left unfinished
        self._failures = Failures()
        self._awaits = False  # whether the running cell may suspend
        self._in_first_cell = True
        patches = Patches()
        patches.wrap(shell, "run_ast_nodes", self._running_cell)
        patches.wrap(shell, "run_code", self._running_statement)
        patches.wrap(shell, "showtraceback", _briefly)
        for name, truthful in (("time", self._time), ("timeit", _timeit)):
            for kind in ("line", "cell"):
                shell.register_magic_function(truthful()(shell.find_magic(name, kind)), kind, name)
        shell.input_transformers_post.append(partial(timing.rewritten, shell.transform_cell))
        _keep_awake()

    def _running_cell(self, run: Function) -> Function:
        async def run_cell(*args: Any, result: Any = None, **kwargs: Any) -> Any:
            self._awaits = self._in_first_cell = False
            if not asyncio._get_running_loop():
                return await run(*args, result=result, **kwargs)
            with self._in_order():
                failed = await run(*args, result=result, **kwargs)
                if not failed and started():
                    failed = await self._finish(result)
                return failed

        return run_cell

    def _running_statement(self, run: Function) -> Function:
        async def run_code(*args: Any, async_: bool = False, **kwargs: Any) -> Any:
            if async_ and not self._awaits:
                self._awaits = True
                _keep_awake()
            # The cell that loads this module began too early for `_running_cell`.
            is_first = self._in_first_cell and asyncio._get_running_loop()
            with self._in_order() if is_first else nullcontext():
                return await run(*args, async_=async_, **kwargs)

        return run_code

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        state = current_state() if started() else None
        if state is not None:
            state.acquire(unfinished(state.pools.streams()) if self._last is None else self._last)
            own, state.failures = state.failures, self._failures
        try:
            yield
        finally:
            if state is not None:
                state.failures = own
            elif started():  # by this very code
                state = current_state()
                self._failures, state.failures = state.failures, Failures()
            if state is not None:
                self._last = state.hand_over()

    async def _finish(self, result: Any) -> bool:
        """Show an error of a launch that nobody awaited as the cell's own."""
        try:
            if self._awaits and current_state().own_work():
                await synchronize()
            if error := self._failures.take():
                raise error
        except (Exception, asyncio.CancelledError) as error:
            if result is not None:
                result.error_in_exec = error
            self._shell.showtraceback()
            return True
        return False

    @contextmanager
    def _time(self) -> Iterator[None]:
        settled()
        self._shell.ast_transformers.append(settling := _Settling())
        try:
            yield
        finally:
            self._shell.ast_transformers.remove(settling)


@contextmanager
def _timeit() -> Iterator[None]:
    """Wait at each reading of the clock: a call in the timed loop would show in the result."""
    patches = Patches()
    patches.wrap(timeit, "default_timer", lambda clock: lambda: settled() or clock())
    try:
        yield
    finally:
        patches.undo()


class _Settling(ast.NodeTransformer):
    """Ends timed code with a call of `settled`."""

    def visit_Module(self, module: ast.Module) -> ast.Module:
        call: Any = ast.parse("__import__('aiogpu')._integrations.ipython.settled()").body[0]
        if module.body and isinstance(last := module.body[-1], ast.Expr):
            call.value.args = [last.value]
            module.body.pop()
        module.body.append(call)
        return module


def settled(value: Any = None) -> Any:
    """Block until the cell's work is done. Background tasks' work does not count."""
    if started():
        for event in current.find().frontier():
            event.block()
    return value


def _briefly(show: Function) -> Function:
    """End an interrupt's traceback in the user's code. IPython takes 0.1 s to lay out ours."""

    def showtraceback(*args: Any, **kwargs: Any) -> Any:
        if isinstance(error := sys.exception(), asyncio.CancelledError):
            last = entry = error.__traceback__
            while entry:
                if not is_from(entry.tb_frame, _OURS):
                    last = entry
                entry = entry.tb_next
            if last:
                last.tb_next = None
        return show(*args, **kwargs)

    return showtraceback


def _keep_awake() -> None:
    """ipykernel's handler of an interrupt does not wake a loop that sleeps."""
    if (loop := asyncio._get_running_loop()) and (task := asyncio.current_task()):

        def pulse() -> None:
            if not task.done():
                loop.call_later(_PULSE, pulse)

        pulse()


def load_ipython_extension(shell: Any) -> None:
    if not hasattr(shell, "_aiogpu"):
        shell._aiogpu = Cells(shell)
