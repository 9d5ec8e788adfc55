"""Compiles the kernel language's programs with Numba, and spreads their groups over the cores."""

import hashlib
import itertools
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np
import platformdirs

from aiogpu._compiler import ir
from aiogpu._compiler.printers import numba_python as codegen
from aiogpu._cpu import arrays
from aiogpu._errors import AiogpuError
from aiogpu._runtime.helpers import with_helpers
from aiogpu._runtime.layouts import addresses

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_CHUNK = 2048  # items in a group of a kernel that leaves the choice to us
_SHARES = 16 * CORES  # several for each thread, since a core may be busy with another stream
_WORTH_A_THREAD = 80e-6  # seconds of work: waking one takes about half of that
_FEW = 1 << 14  # items

_helpers = ThreadPoolExecutor(CORES, "aiogpu-kernel")
_building = threading.Lock()


class Prepared:
    def __init__(self, plan: ir.Plan) -> None:
        program, extents = plan.program, [len(axis) for axis in plan.ranges]
        group, items = program.group or _group_for(extents), math.prod(extents)
        self.groups = math.prod(-(-n // size) for n, size in zip(extents, group, strict=True))
        self.numbers = (*(axis.start for axis in plan.ranges), *extents, *group)
        self.seconds = math.inf  # what it took the last time, summed over the threads
        self.tallies = _worth_a_copy(plan, items // CORES)
        self.function = _function(plan, tuple(self.tallies.values()))
        # Whether no arguments can make it take much longer, or need another compilation.
        loops = any(isinstance(statement, ir.Loop) for statement in ir.walk(program.body))
        self.steady = items <= _FEW and not loops and not self.tallies


def build(plan: ir.Plan) -> Prepared:
    """Compile, blocking."""
    prepared = plan.prepared = Prepared(plan)
    return prepared


def is_brief(plan: ir.Plan) -> bool:
    """Whether a launch is sure to take less time than the trip to a thread."""
    prepared: Prepared | None = plan.prepared
    return prepared is not None and prepared.steady and prepared.seconds < _WORTH_A_THREAD / 2


def run(plan: ir.Plan, args: tuple[Any, ...]) -> None:
    prepared: Prepared = plan.prepared or build(plan)
    function = prepared.function
    if prepared.tallies and any(_is_passed_twice(args[n], args) for n in prepared.tallies):
        function = _function(plan, ())
    values = [arg._data if type(arg) is arrays.ndarray else arg for arg in args]
    if plan.log_words:
        log = np.zeros(plan.log_words, np.int64)
        values += (log, log.view(np.float64))
    _spread(prepared, function, (*values, *prepared.numbers))
    if plan.log_words:
        plan.read_log(log)


def _is_passed_twice(array: arrays.ndarray, args: tuple[Any, ...]) -> bool:
    others = (arg._data for arg in args if type(arg) is arrays.ndarray)
    return sum(np.may_share_memory(array._data, other) for other in others) > 1


def _spread(prepared: Prepared, function: Any, args: tuple[Any, ...]) -> None:
    groups, taken, times = prepared.groups, np.zeros(1, np.int64), []

    def work() -> None:
        start = perf_counter()
        function(taken, groups // _SHARES + 1, groups, *args)
        times.append(perf_counter() - start)

    if prepared.seconds < _WORTH_A_THREAD:
        work()
    else:
        threads = int(min(CORES, groups, prepared.seconds / _WORTH_A_THREAD + 1))
        with_helpers(_helpers, threads - 1, work)
    prepared.seconds = sum(times)


def _worth_a_copy(plan: ir.Plan, most: int) -> dict[int, ir.Array]:
    """The tallies, by position, that have fewer elements than a thread has items."""
    chosen = {}
    for array in ir.tallies(plan.program.body):
        layout = plan.layouts[position := plan.program.parameters.index(array)]
        if layout and array.ndim and array.dtype.kind != "c" and math.prod(layout.shape) <= most:
            chosen[position] = array
    return dict(sorted(chosen.items()))


def _function(plan: ir.Plan, tallies: tuple[ir.Array, ...]) -> Any:
    program = plan.program
    key = tuple(layout and _is_contiguous(layout) for layout in plan.layouts), tallies
    with _building:
        if key not in program.built:
            program.built[key] = _compile(program, *key)
    return program.built[key]


def _compile(
    program: ir.Program, contiguous: tuple[bool | None, ...], tallies: tuple[ir.Array, ...] = ()
) -> Any:
    import numba  # takes half a second, so only those who use kernels pay

    written, int64 = ir.written(program.body), numba.int64
    types: list[Any] = []
    for parameter, dense in itertools.zip_longest(program.parameters, contiguous, fillvalue=True):
        kind = numba.from_dtype(parameter.dtype)  # type: ignore[union-attr]
        if isinstance(parameter, ir.Array):
            read_only = parameter not in written
            kind = numba.types.Array(kind, parameter.ndim, "C" if dense else "A", read_only)
        types.append(kind)
    signature = numba.void(int64[::1], int64, int64, *types, *[int64] * (3 * program.ndim))
    options = {"nogil": True, "cache": True, "error_model": "numpy", "boundscheck": False}
    compiled = numba.njit(signature, **options)(_load(codegen.source(program, tallies)).kernel)
    return compiled.overloads[signature.args].entry_point  # converts, and skips the dispatch


def _load(source: str) -> Any:
    """Import source from a file named after its contents, beside which Numba caches its code."""
    helpers = Path(__file__).with_name("intrinsics.py").read_text()
    name = "aiogpu_kernel_" + hashlib.sha256((source + helpers).encode()).hexdigest()[:32]
    if name not in sys.modules:
        path = _write(f"{name}.py", source)
        module = sys.modules[name] = ModuleType(name)
        exec(compile(source, path, "exec"), vars(module))
    return sys.modules[name]


def _write(name: str, source: str) -> Path:
    folder = Path(os.environ.get("AIOGPU_CACHE_DIR") or platformdirs.user_cache_dir("aiogpu"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / name).exists():  # writing it again would make Numba's cache stale
            (folder / name).write_text(source)
    except OSError as error:
        raise AiogpuError(
            f"kernels cannot be cached in {folder} ({error.strerror}): "
            "set AIOGPU_CACHE_DIR to a folder that can be written"
        ) from error
    return folder / name


def _is_contiguous(layout: ir.Layout) -> bool:
    view = addresses(1 << 32, layout.shape, layout.strides, layout.dtype.itemsize)
    return bool(view.flags.c_contiguous)


def _group_for(extents: list[int]) -> tuple[int, ...]:
    """Whole rows where they fit, and small enough that every core gets some."""
    room, sizes = max(min(_CHUNK, math.prod(extents) // (8 * CORES)), 1), []
    for extent in reversed(extents):
        sizes.append(max(min(extent, room), 1))
        room //= sizes[-1]
    return tuple(reversed(sizes))
