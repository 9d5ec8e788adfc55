"""Sees each line of the user's before it runs, as a debugger does, and tells `Reads` its names.

A line that would do what a replay cannot is stopped before it runs. So nothing has been printed,
drawn or read from a clock when the call starts again without a graph.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import enum
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from aiogpu._api.graph import libraries
from aiogpu._api.graph.inputs import StandIns
from aiogpu._api.graph.kinds import codes_of
from aiogpu._api.graph.lines import Line, lines_of
from aiogpu._api.graph.problems import Problem, problem_of
from aiogpu._api.graph.reads import Reads
from aiogpu._api.graph.shadows import Shadows
from aiogpu._api.graph.tables import Table
from aiogpu._errors import NotYet, Unreplayable
from aiogpu._origins import is_installed
from aiogpu._runtime.frames import is_from
from aiogpu._runtime.traced import TRACEABLE, Traced

Tracer = Callable[..., Any]

# Errors that may be the capture's own doing, so that catching one could take another branch.
_OURS = (RuntimeError, TypeError, MemoryError, Unreplayable)
_OURS_WHILE_TRACING = (*_OURS, IndexError, ValueError)
_RUN_OTHERS_CODE = ("importlib.", "_frozen_importlib.", "aiogpu._compiler.")
_REFLECTIVE = {"__dict__", "__getstate__", "__reduce__", "__reduce_ex__", "__slots__"}
_ACCESSORS = {"__getattribute__": (), "__setattr__": None, "__delattr__": None}
_INTROSPECTIVE = {"__closure__", "__globals__", "__subclasses__", "f_globals", "f_locals"}
_COMPARE = {"count", "eq", "index", "ne", "remove"}
_FORMAT = {"ascii", "format", "format_map", "repr", "str"}
_SHOW_ADDRESSES = {"__format__", "__hash__", "__repr__", "__str__"}
_ABOUT_MEMORY = {"base", "may_share_memory", "owndata", "ptr", "shares_memory"}


class Watcher:
    def __init__(self, reads: Reads, where: tuple[str, int]) -> None:
        self.problem: Problem | None = None  # the first
        self.where = where  # the latest line
        self.catches_kernel_errors = False
        self._reads = reads
        self._shadows = Shadows(reads)
        self._codes: dict[int, tuple[object, dict[int, Line] | None]] = {}  # None: not the user's
        self._seen: dict[tuple[int, int, int], dict[str, Any]] = {}  # each line's shadows
        self._outer: Tracer | None = None  # a debugger's, or coverage's

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._outer = sys.gettrace()
        sys.settrace(self._call)
        try:
            yield
        finally:
            if sys.gettrace() != self._call:
                self.note(Unreplayable("something else began to trace it"))
            sys.settrace(self._outer)
            self._shadows.lift()

    def note(self, error: BaseException) -> Problem:
        self.problem = self.problem or problem_of(error, self.where)
        return self.problem

    def _call(self, frame: FrameType, event: str, arg: Any) -> Any:
        theirs = self._outer and self._pass_on(self._outer, frame, event, arg)
        module = frame.f_globals.get("__name__")
        if libraries.is_library(module) and module != "aiogpu._api.kernels":
            return theirs

        def trace(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal theirs
            self._event(frame, event, arg, trace)
            if theirs and event != "call":
                theirs = self._pass_on(theirs, frame, event, arg) or theirs
            return frame.f_trace

        self._event(frame, event, arg, trace)
        return trace

    def _pass_on(self, tracer: Tracer, frame: FrameType, event: str, arg: Any) -> Any:
        ours = frame.f_trace
        try:
            return tracer(frame, event, arg)
        finally:
            if sys.gettrace() != self._call:  # coverage puts itself back at each call
                sys.settrace(self._call)
            if event != "call":
                frame.f_trace = ours

    def _event(self, frame: FrameType, event: str, arg: Any, trace: Tracer) -> None:
        self._shadows.lift()  # a kernel's compiler must see the real globals too
        try:
            if event == "return":
                self._resume(frame.f_back)
            elif (lines := self._lines(frame)) is None:
                return
            elif event == "line":
                self.where = frame.f_code.co_filename, frame.f_lineno
                if (key := _key(frame)) not in self._seen:
                    self._seen[key] = self._read(frame, lines[frame.f_lineno])
                if any(_may_be_a_value(frame, path) for path in lines[frame.f_lineno].identities):
                    self._reads.inputs.forbid(StandIns.NUMBERS, "it compares values with `is`")
                self._resume(frame)
            else:
                tracing = StandIns.NUMBERS in self._reads.inputs.used
                ours = _OURS_WHILE_TRACING if tracing else _OURS
                if event == "exception" and issubclass(arg[0], ours):
                    self.note(arg[1])
                self._resume(frame)
        except (Unreplayable, Exception) as error:
            reason = self.note(error).reason
            frame.f_trace = _Restart(frame, self._call, trace)  # type: ignore[assignment]
            raise Unreplayable(reason) from None

    def _resume(self, frame: FrameType | None) -> None:
        """Cast the shadows of the user's line that runs next."""
        while frame is not None and _key(frame) not in self._seen:
            if frame.f_globals.get("__name__") == "aiogpu._api.kernels":
                return
            frame = frame.f_back
        if frame is not None:
            self._shadows.cast(frame.f_globals, self._seen[_key(frame)])

    def _lines(self, frame: FrameType) -> dict[int, Line] | None:
        code = frame.f_code
        if id(code) not in self._codes:
            if libraries.is_library(frame.f_globals.get("__name__")):
                self._codes[id(code)] = code, None
            elif self._reads.functions.enter(code):
                self._codes[id(code)] = code, lines_of(code)
                self.catches_kernel_errors |= "KernelError" in code.co_names
            elif _is_a_librarys_helper(frame):
                return None
            else:
                raise Unreplayable(f"it runs {code.co_qualname}, which it does not reach by name")
        return self._codes[id(code)][1]

    def _read(self, frame: FrameType, line: Line) -> dict[str, Any]:
        """Returns the line's shadows."""
        reads, names, code = self._reads, frame.f_globals, frame.f_code
        shadows = self._shadows.of(frame, line)
        attributes: set[str] = set()
        for scope, name, chain, _ in line.loads:
            if scope == "global":
                reads.use_global(names, name, chain)
                if libraries.is_library_module(names.get(name)):
                    continue
                builtin = None if name in names or name in shadows else frame.f_builtins.get(name)
                if callable(builtin):
                    reads.modules.add(builtin, reads.script.constant(builtin), name)
            elif scope == "cell":
                reads.functions.use_cell(code, name, chain)
            else:
                chain = (name, *chain)
            attributes.update(chain)
            for n, attribute in enumerate(chain):
                reads.attributes.use(attribute, chain[n + 1 :])
        for scope, name in line.stores:
            if scope == "global":
                reads.use_global(names, name, None)
            elif scope == "cell":
                reads.functions.use_cell(code, name, None)
            else:
                reads.attributes.use(name, None)
        for name in line.imports:
            self._import(name, names.get("__package__"))
        self._read_unnamed(code.co_name, line, attributes)
        if self._outer is not None:
            _ = frame.f_locals  # before 3.13, what a debugger saw earlier would be written back
        return shadows

    def _read_unnamed(self, function: str, line: Line, attributes: set[str]) -> None:
        reads = self._reads
        if found := attributes & {*_INTROSPECTIVE, "tofile"}:
            raise Unreplayable(f"it uses {found.pop()}")
        names = {name for load in line.loads for name in (load.name, *load.attributes)}
        if found := names & _ABOUT_MEMORY:
            reads.inputs.forbid(StandIns.ARRAYS, f"it uses {found.pop()}")
        for scope, name in line.stores:
            if scope == "attribute" and name.startswith("__") and name.endswith("__"):
                raise Unreplayable(f"it assigns to {name}")
        # A format string can name attributes, unless the line shows that it does not.
        is_harmless = line.strings and not any("." in text for text in line.strings)
        if attributes & _REFLECTIVE or ("format" in attributes and not is_harmless):
            reads.objects.reflect()
        called = {(load.name, *load.attributes)[-1] for load in line.loads if load.called}
        if found := called & reads.finalized:  # which would run once more, for the rehearsal's
            raise Unreplayable(f"it makes a {found.pop()}, which has a __del__")
        if line.formats or names & _FORMAT:
            reads.addresses.may_format()
        if names & _SHOW_ADDRESSES:
            reads.addresses.may_take_any()
        if line.compares or line.formats or names & _FORMAT or called & _COMPARE:
            reads.objects.look_into_namespaces()
        for accessor in attributes & _ACCESSORS.keys():
            for name in line.strings:
                reads.attributes.use(name, _ACCESSORS[accessor])
            if not line.strings and function != accessor:  # else its caller has named it
                reads.objects.reflect()
        if line.matches_container:
            reads.inputs.forbid_tables()
        if "isscalar" in names:  # which knows a string by its exact type
            reads.inputs.forbid_tables((str,))
        if line.matches_class:
            named = [holder.before.get("__match_args__", ()) for holder in reads.holders.values()]
            for name in sum(named, tuple(line.strings)):
                reads.attributes.use(name, ())

    def _import(self, name: str, package: str | None) -> None:
        relative = importlib.util.resolve_name(f".{name}", package) if package else name
        found = [full for full in (name, relative) if full in sys.modules]
        if not found:
            raise NotYet(f"it imports {name}")
        for full in {*found, found[0].partition(".")[0]}:
            module = sys.modules[full]
            self._reads.visit(module, self._reads.script.constant(module), full)


class _Restart:
    """Python stops tracing when a trace function raises, and then drops the frame's `f_trace`.

    As that object, this starts it again, so that `finally` blocks are watched too.
    """

    def __init__(self, frame: FrameType, call: Tracer, trace: Tracer) -> None:
        self._frame, self._call, self._trace = frame, call, trace

    def __del__(self) -> None:
        sys.settrace(self._call)
        self._frame.f_trace = self._trace


def _may_be_a_value(frame: FrameType, path: tuple[str, ...]) -> bool:
    """Whether a name leads to a number or a string, which `is` tells from its stand-in."""
    if not path:
        return True
    if path[-1] == "__class__":  # as in the `==` of a dataclass
        return False
    scopes = collections.ChainMap(dict(frame.f_locals), frame.f_globals, frame.f_builtins)
    value = scopes.get(path[0], 0)
    for name in path[1:]:
        value = inspect.getattr_static(value, name, 0)
    is_computed = inspect.isdatadescriptor(value) and not isinstance(value, enum.property)
    return is_computed or type(value) in (*TRACEABLE, Traced, str, Table)


def _key(frame: FrameType) -> tuple[int, int, int]:
    return id(frame.f_code), frame.f_lineno, id(frame.f_globals)


def _is_a_librarys_helper(frame: FrameType) -> bool:
    """As a package that CuPy uses, what a kernel reads, or a task factory."""
    caller, names = frame.f_back, frame.f_globals
    if is_installed(frame.f_code.co_filename) or "_tuple_new" in names:  # namedtuple's
        return True
    if "__name__" not in names and caller is not None:  # generated code
        return libraries.is_library(caller.f_globals.get("__name__", "builtins"))
    codes = set(map(id, codes_of(asyncio.get_running_loop().get_task_factory())))
    caller = frame
    while caller is not None and caller.f_globals.get("__name__") != "aiogpu._asyncio.at_once":
        if id(caller.f_code) in codes or is_from(caller, _RUN_OTHERS_CODE):
            return True
        caller = caller.f_back
    return False
