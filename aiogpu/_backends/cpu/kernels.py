"""Compiles the kernel language's programs with Numba, and spreads their groups over the cores."""

import hashlib
import itertools
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import platformdirs

from aiogpu._backends import ir
from aiogpu._backends.cpu import arrays, codegen
from aiogpu._backends.helpers import with_helpers
from aiogpu._backends.protocol import addresses
from aiogpu._errors import AiogpuError

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_CHUNK = 2048  # items in a group of a kernel that leaves the choice to us
_BRIEF = 100e-6  # seconds of work that are not worth waking a thread for

_helpers = ThreadPoolExecutor(CORES, "aiogpu-kernel")
_building = threading.Lock()


class Prepared:
    def __init__(self, plan: ir.Plan) -> None:
        extents = [len(axis) for axis in plan.ranges]
        group = plan.program.group or _group_for(extents)
        self.groups = math.prod(-(-n // size) for n, size in zip(extents, group, strict=True))
        self.numbers = (*(axis.start for axis in plan.ranges), *extents, *group)
        self.seconds = math.inf  # what it took the last time, summed over the threads
        self.function: Any = None


def build(plan: ir.Plan) -> Prepared:
    """Compile, blocking."""
    program = plan.program
    layouts = tuple(layout and _is_contiguous(layout) for layout in plan.layouts)
    with _building:
        if layouts not in program.built:
            program.built[layouts] = _compile(program, layouts)
    prepared = Prepared(plan)
    prepared.function = program.built[layouts]
    plan.prepared = prepared
    return prepared


def run(plan: ir.Plan, args: tuple[Any, ...]) -> None:
    prepared: Prepared = plan.prepared or build(plan)
    values = [_value(arg, boxes) for arg, boxes in zip(args, plan.boxes, strict=True)]
    if plan.log_words:
        log = np.zeros(plan.log_words, np.int64)
        values += (log, log.view(np.float64))
    _spread(prepared, (*values, *prepared.numbers))
    if plan.log_words:
        plan.read_log(log)


def _value(arg: Any, boxes: list[Any]) -> Any:
    if type(arg) is not arrays.ndarray:
        return arg
    for box, write in boxes:
        arg._block.use(arg._data[(*box, ...)], write)
    return arg._data


def _spread(prepared: Prepared, args: tuple[Any, ...]) -> None:
    groups = prepared.groups
    threads = 1 if prepared.seconds < _BRIEF else min(CORES, groups)
    # Several shares for each thread, since a core may be busy with another stream.
    share = -(-groups // (8 * threads)) if threads > 1 else groups
    shares = itertools.count(0, share)

    def work() -> None:
        while (first := next(shares)) < groups:
            prepared.function(first, min(first + share, groups), *args)

    start = time.perf_counter()
    helpers = with_helpers(_helpers, threads - 1, work)
    prepared.seconds = (time.perf_counter() - start) * (1 + helpers)


def _compile(program: ir.Program, contiguous: tuple[bool | None, ...]) -> Any:
    import numba  # takes half a second, so only those who use kernels pay

    written = ir.written(program.body)
    types: list[Any] = []
    for parameter, dense in itertools.zip_longest(program.parameters, contiguous, fillvalue=True):
        kind = numba.from_dtype(parameter.dtype)  # type: ignore[union-attr]
        if isinstance(parameter, ir.Array):
            read_only = parameter not in written
            kind = numba.types.Array(kind, parameter.ndim, "C" if dense else "A", read_only)
        types.append(kind)
    signature = numba.void(*[numba.int64] * 2, *types, *[numba.int64] * (3 * program.ndim))
    options = {"nogil": True, "cache": True, "error_model": "numpy", "boundscheck": False}
    compiled = numba.njit(signature, **options)(_load(codegen.source(program)).kernel)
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
