"""Graphs that the user captures with CuPy. Each launch uses what the captured calls used."""

from typing import Any

from aiogpu._cuda.context import Context, Touched
from aiogpu._cuda.cupy.operations import run
from aiogpu._cuda.cupy.scopes import Scopes
from aiogpu._cuda.cupy.states import running
from aiogpu._patches import Function
from aiogpu._runtime.addresses import FOREIGN
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.threads import Untracked


class UserGraphs:
    def __init__(self, context: Context, scopes: Scopes) -> None:
        self._context = context
        self._scopes = scopes

    def begin(self, original: Function) -> Function:
        def begin_capture(handle: Any, mode: Any = None) -> None:
            ours = self._context.by_ptr.get(handle.ptr)
            if (ours and ours.captured) or type(state := running()) is Untracked:
                original(handle, mode)
                return
            if ours:  # for as long as it captures, it is treated as one of theirs
                state.enter_user_stream(self._scopes.user_stream(handle))
            try:
                state.close(exposure=True)  # the work so far is real, and needs a real event
                original(handle, mode)
            except BaseException:
                if ours:
                    self._scopes.leave(state)
                raise
            self._context.user_captures[handle.ptr] = Touched()

        return begin_capture

    def end(self, original: Function) -> Function:
        def end_capture(handle: Any) -> Any:
            touched = self._context.user_captures.pop(handle.ptr, None)
            try:
                graph = original(handle)
            finally:
                if touched is not None and handle.ptr in self._context.by_ptr:
                    self._scopes.leave(running())
            if touched is not None:
                graph.host_funcargs.append(touched)  # a list of what the graph keeps alive
            return graph

        return end_capture


def launching(original: Function) -> Function:
    def launch(graph: Any, stream: Any = None) -> None:
        # A graph from before the backend started can only know memory that is not ours.
        uses: list[Use] = [(FOREIGN, None, True)]
        if graph.host_funcargs and type(touched := graph.host_funcargs[-1]) is Touched:
            uses = [(block, *use) for block, parts in touched.items() for use in parts]
        run(uses, original, (graph, stream), {}, stream)

    return launch
