"""Has other threads call a function before they go on, wherever they are.

`stepping(step)` is a block in which `step(frame)` is called before each instruction of the frames
that were running, and at the start of any other. It leaves debuggers and coverage in place.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Step = Callable[[FrameType], None]


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """From the innermost outwards."""
    return [frame for frame, _ in traceback.walk_stack(frame)] if frame else []


def _running() -> list[FrameType]:
    tops = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    return [frame for top in tops for frame in stack_of(top)]


if sys.version_info >= (3, 12):

    @contextlib.contextmanager
    def stepping(step: Step) -> Iterator[None]:
        monitoring, events = sys.monitoring, sys.monitoring.events
        tool = next(n for n in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(n) is None)
        kinds = events.PY_START, events.PY_RESUME, events.INSTRUCTION
        codes, owner = [], threading.get_ident()

        def callback(*_: object) -> None:
            if threading.get_ident() != owner:
                step(sys._getframe(1))

        monitoring.use_tool_id(tool, "aiogpu.graph")
        try:
            for kind in kinds:
                monitoring.register_callback(tool, kind, callback)
            monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
            # Python forgets a tool's instructions when a second tool joins it, as the watcher will.
            sys.settrace((own := sys.gettrace()) or (lambda *_: None))
            for frame in _running():
                codes.append(frame.f_code)
                monitoring.set_local_events(tool, frame.f_code, events.INSTRUCTION)
            sys.settrace(own)
            yield
        finally:
            monitoring.set_events(tool, 0)
            for code in codes:
                monitoring.set_local_events(tool, code, 0)
            for kind in kinds:
                monitoring.register_callback(tool, kind, None)
            monitoring.free_tool_id(tool)

else:  # only C can give another thread a trace function

    class _ThreadState(ctypes.Structure):
        """The start of Python 3.11's `PyThreadState`."""

        _fields_ = (
            *((name, ctypes.c_void_p) for name in ("prev", "next", "interp")),
            ("counters", ctypes.c_int * 7),
            *(
                (name, ctypes.c_void_p)
                for name in ("cframe", "profile", "trace", "profiler", "tracer")
            ),
        )

    def _function(name: str, *arguments: Any) -> Any:
        return ctypes.PYFUNCTYPE(ctypes.c_void_p, *arguments)((name, ctypes.pythonapi))

    _ADDRESS = ctypes.c_void_p
    _own_state = _function("PyThreadState_Get")
    _first_state = _function("PyInterpreterState_ThreadHead", _ADDRESS)
    _next_state = _function("PyThreadState_Next", _ADDRESS, _ADDRESS)  # it ignores the second
    _set_trace = _function("_PyEval_SetTrace", _ADDRESS, _ADDRESS, ctypes.py_object)
    _steps: list[Step] = []

    def _states() -> Iterator[int]:
        """Their addresses. No bytecode runs while C iterates over them, so no thread can end."""
        first = map(_first_state, [_ThreadState.from_address(_own_state()).interp])
        rest = itertools.accumulate(itertools.chain(first, itertools.repeat(0)), _next_state)
        return itertools.takewhile(bool, rest)

    class _Tracer(functools.partial[Any]):
        """A thread's, until its first line after the block. It then puts back the one before."""

    def _trace(before: Any, frame: FrameType, event: str, arg: object) -> Any:
        """Coverage must hear of each call and return, or it loses its place."""
        _step(frame)
        ours, local = sys.gettrace(), before and before(frame, event, arg)
        if type(ours) is _Tracer:  # coverage puts itself back at each call
            sys.settrace(ours)
        return local

    def _trace_within(before: Any, frame: FrameType, event: str, arg: object) -> None:
        _trace(None if event == "opcode" else before, frame, event, arg)

    def _step(frame: FrameType) -> None:
        for step in _steps[:1]:
            step(frame)
        if not _steps and type(tracer := sys.gettrace()) is _Tracer:
            sys.settrace(tracer.args[0])

    def _last_step(frame: FrameType, *_: object) -> None:
        """A loop that calls no Python function would otherwise stay slow."""
        frame.f_trace = None
        _step(frame)

    @contextlib.contextmanager
    def stepping(step: Step) -> Iterator[None]:
        for_new_threads, own = threading.gettrace(), sys.gettrace()
        sys.settrace(_Tracer(_trace, own))
        trampoline = _ThreadState.from_address(_own_state()).trace  # from C to a Python tracer
        sys.settrace(own)
        frames = []
        _steps.append(step)
        try:
            threading.settrace(_Tracer(_trace, for_new_threads))
            for address in {*_states()} - {_own_state()}:
                views = map(_ThreadState.from_address, filter(address.__eq__, _states()))
                for state in map(_ThreadState.from_buffer_copy, [*map(bytes, views)]):
                    before = state.tracer and ctypes.cast(state.tracer, ctypes.py_object).value
                    if type(before) is not _Tracer:
                        alive = filter(address.__eq__, _states())
                        any(map(_set_trace, alive, [trampoline], [_Tracer(_trace, before)]))
            for frame in _running():
                frames.append((frame, frame.f_trace, frame.f_trace_opcodes))
                frame.f_trace = functools.partial(_trace_within, frame.f_trace)
                frame.f_trace_opcodes = True
            yield
        finally:
            _steps.pop()
            threading.settrace(for_new_threads)
            for frame, tracer, opcodes in frames:
                frame.f_trace_opcodes, frame.f_trace = opcodes, tracer
            for thread, top in sys._current_frames().items():
                if thread != threading.get_ident():
                    top.f_trace = top.f_trace or _last_step
