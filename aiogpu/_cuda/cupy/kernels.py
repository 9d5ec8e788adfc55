"""Wrappers for CuPy's kinds of kernel. Nearly all array work comes through one of these."""

import ctypes
import itertools
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
from cupy._core._carray import CArray, mdspan
from cupy.cuda import MemoryPointer
from cupy.cuda.runtime import getDevice

from aiogpu._cuda.cupy import sources
from aiogpu._cuda.cupy.arrays import (
    NUMBERS,
    Variable,
    add_array,
    add_pointer,
    add_uses,
    block_of,
    data_of,
    ndarray,
)
from aiogpu._cuda.cupy.extents import ANYWHERE, RawLaunch, Span, extents
from aiogpu._cuda.cupy.foreign import native
from aiogpu._cuda.cupy.operations import IN_A_FILTER, run
from aiogpu._cuda.cupy.scopes import on_stream
from aiogpu._cuda.cupy.signatures import argument
from aiogpu._cuda.cupy.sources import Access
from aiogpu._cuda.cupy.states import find, is_the_users_call, running, running_stream
from aiogpu._cuda.memory.allocator import Allocation
from aiogpu._patches import Function
from aiogpu._runtime import watchers
from aiogpu._runtime.addresses import FOREIGN, block_at
from aiogpu._runtime.blocks import Block, Use, failures_about
from aiogpu._runtime.current import current
from aiogpu._runtime.hazards import read_again
from aiogpu._runtime.layouts import byte_range
from aiogpu._runtime.threads import Untracked
from aiogpu._runtime.unseen import UNSEEN, escape

_launch = cupy.cuda.Function.__call__  # from before it is hooked
_READ = Access.READ  # an enum is slow to ask
_LOWEST_ADDRESS = 1 << 32  # of device memory. A smaller integer is just a number
_LARGEST = 1 << 48  # bytes, of any allocation
_INTEGERS = (int, np.integer)
_JOINING = ("cupy_concatenate", "cupy_concatenate_same_size")  # they take a table of addresses
_variables: dict[str, Block] = {}  # of each module that has any, by its source or its path


def ufunc(original: Function) -> Function:
    """Each tenth of a microsecond shows here, so calls on plain arrays are written out.

    Most use only blocks that the open segment has used in the same way, and need no ordering.
    """

    def __call__(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return _call(original, kernel, args, kwargs, range(kernel.nin))
        # This is `State.begin` and `State.end`, with `add_array` for those that need it.
        state = current.state or find()
        segment = state.segment
        if (
            segment is None
            or state.runtime.active is not state
            or state.open_launch is not None
            or state.due
            or (state.several_devices and getDevice() != state.place.device)
        ):
            if type(state) is Untracked:
                return original(kernel, *args)
            segment = state.prepare()
        state.depth += 1
        try:
            uses: tuple[Use, ...] = ()
            inputs = kernel.nin
            for value in args:
                if type(value) is ndarray:
                    block = value._aiogpu_data.mem
                    if type(block) is not Allocation:
                        break
                    if block.mark is not segment or (inputs <= 0 and block.writer is not segment):
                        if (nbytes := value.nbytes) == block.size:
                            if inputs <= 0 or state.user_streams or not read_again(block, segment):
                                uses += ((block, None, inputs <= 0),)
                        elif nbytes:
                            part = (
                                value._aiogpu_data.ptr,
                                value.shape,
                                value.strides,
                                value.itemsize,
                            )
                            uses += ((block, part, inputs <= 0),)
                elif type(value) not in NUMBERS:
                    break
                inputs -= 1
            else:
                if not uses:
                    return original(kernel, *args)
                # A write that needs no ordering may yet take on a failed launch's mark.
                if not (failures_about and inputs) or -inputs == [u[2] for u in uses].count(True):
                    state.order(segment, uses)
                    if watchers.exist:
                        return watchers.heir(uses)(original(kernel, *args))
                    return original(kernel, *args)
        finally:
            if state.contenders or state.closes_each_operation:
                state.end()
            else:
                state.depth -= 1
        return _call(original, kernel, args, kwargs, range(kernel.nin))

    return __call__


def builtin_reduction(original: Function) -> Function:
    return lambda kernel, *args, **kwargs: _call(original, kernel, args, kwargs, (0,))


def elementwise_or_reduction(original: Function) -> Function:
    def __call__(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        only_read, straying, loads_addresses = sources.elementwise(kernel)
        if kernel.name in _JOINING and not running().depth:
            with _in_order_with_everything():
                return _call(original, kernel, args, kwargs, only_read)
        more: list[Use] = []
        if (straying or loads_addresses) and is_the_users_call():
            for position, value in enumerate(args):
                if position in straying and isinstance(value, ndarray):
                    _add_view(more, value, position not in only_read, ANYWHERE)
            if loads_addresses and any(map(_may_hold_addresses, args)):
                more.append(UNSEEN)
        return _call(original, kernel, args, kwargs, only_read, more)

    return __call__


def _in_order_with_everything() -> AbstractContextManager[None]:
    """For `x[[i, j, ...]]` and the like, where compiled code joins a long list of device arrays.

    No hook has seen the arrays, so only the default stream is sure to be in order with their users.
    """
    stream = running_stream()
    if stream is None or stream.captured:
        return on_stream(None)
    for work in list(stream.context.unqueued):
        work.join()
    return on_stream(cupy.cuda.Stream.null)


def _call(
    original: Function,
    kernel: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    only_read: Collection[int],
    more: Sequence[Use] = (),
) -> Any:
    uses = [*more]
    given = [kernel]
    for position, value in enumerate(args):
        write = position not in only_read
        if type(value) is ndarray:
            add_array(uses, value, write)
        elif type(value) not in NUMBERS:
            if hasattr(value, "__cupy_override_elementwise_kernel__"):  # it calls kernels itself
                return original(kernel, *args, **kwargs)
            add_uses(uses, (value := native(value),), write)
        given.append(value)
    for name, value in kwargs.items():
        if name in ("out", "_where", "a"):
            add_uses(uses, (value,), name == "out")
    if watchers.exist and (type(kernel) is not cupy.ufunc or "_where" in kwargs):
        uses = watchers.partly(uses)
        is_scipys = kernel.name.startswith(("cupyx_scipy_ndimage", "cupyx_scipy_signal"))
        if is_scipys and not IN_A_FILTER.get():
            watchers.tell(uses, watchers.UNBOUNDED)
    return run(uses, original, given, kwargs, kwargs.get("stream"))


def raw_kernel(original: Function) -> Function:
    """Takes the place of `RawKernel.__call__`, which would go through `Function`'s hook as well."""

    def __call__(kernel: Any, grid: Any, block: Any, args: Any, **kwargs: Any) -> None:
        code, name = kernel.code, kernel.name
        accesses, changes_variables, loads, tables = sources.raw_kernel(code, name, len(args))
        state = current.state or find()
        uses = _raw_uses(args, accesses, not state.depth, (code, name, grid, block)) if args else []
        if watchers.exist:
            uses = watchers.partly(uses)
        if loads and is_the_users_call():
            has_variables = (code and changes_variables) or (code or kernel.file_path) in _variables
            for memory, _, _ in uses if tables else ():
                escape(memory, getDevice())
            if tables or has_variables or any(map(_may_hold_addresses, args)):
                uses.append(UNSEEN)
        if changes_variables and code:
            uses.append((_variables.setdefault(code, Block()), None, True))
        elif _variables and (variables := _variables.get(code or kernel.file_path)):
            uses.append((variables, None, changes_variables))
        if kwargs:
            run(uses, _launch_raw, (kernel, grid, block, args), kwargs, kwargs.get("stream"))
            return
        state.begin(uses)
        try:
            _launch(kernel.kernel, grid, block, args, 0, None, kernel.enable_cooperative_groups)
        finally:
            state.end()

    return __call__


def _launch_raw(kernel: Any, *args: Any, **kwargs: Any) -> None:
    cooperative = kernel.enable_cooperative_groups
    _launch(kernel.kernel, *args, enable_cooperative_groups=cooperative, **kwargs)


def function(original: Function) -> Function:
    """A compiled function has no source, so it may write all its arguments."""

    def __call__(
        self: Any,
        grid: Any,
        block: Any,
        args: Any,
        shared_mem: int = 0,
        stream: Any = None,
        enable_cooperative_groups: bool = False,
    ) -> None:
        given = (self, grid, block, args, shared_mem, stream, enable_cooperative_groups)
        run(_unknown_uses(args), original, given, {}, stream)

    return __call__


def linear_launch(original: Function) -> Function:
    arguments, stream = argument(original, "args"), argument(original, "stream")
    return lambda *args, **kwargs: run(
        _unknown_uses(arguments(args, kwargs) or ()), original, args, kwargs, stream(args, kwargs)
    )


def jit_kernel(original: Function) -> Function:
    def __call__(
        self: Any, grid: Any, block: Any, args: Any, shared_mem: int = 0, stream: Any = None
    ) -> None:
        ranks = tuple(arg.ndim if isinstance(arg, ndarray) else 0 for arg in args)
        uses = _raw_uses(args, sources.jit_kernel(self._func, ranks), True)
        run(uses, original, (self, grid, block, args, shared_mem, stream), {}, stream)

    return __call__


def _may_hold_addresses(value: Any) -> bool:
    """An argument may, unless it is a small number, or has floats or narrow integers."""
    if isinstance(value, ndarray | np.ndarray | np.void):
        return value.dtype.kind in "iuV" and (value.itemsize == 1 or value.itemsize >= 8)
    if isinstance(value, _INTEGERS):
        return int(value) >= _LOWEST_ADDRESS
    return type(value) not in NUMBERS


def _unknown_uses(args: Sequence[Any]) -> list[Use]:
    accesses = itertools.repeat(Access.UNKNOWN)
    uses = _raw_uses(args, accesses, not running().depth, (None, "", (), ()))
    is_unseen = is_the_users_call() and any(map(_may_hold_addresses, args))
    return [*uses, UNSEEN] if is_unseen else uses


def _raw_uses(
    args: Sequence[Any],
    accesses: Iterable[Access],
    may_write: bool,
    launch: RawLaunch | None = None,
) -> list[Use]:
    """Inside an operation `may_write` is false, since that operation has said what it writes.

    Without `launch`, the kernel knows each view's bounds, and keeps to them.
    """
    uses: list[Use] = []
    position, reaches = -1, None
    for value, access in zip(args, accesses):  # noqa: B905 (a keyword costs 0.3 µs)
        position += 1
        write, kind = may_write and access is not _READ, type(value)
        if kind is ndarray:
            block = value._aiogpu_data.mem
            if type(block) is Allocation and value.nbytes == block.size:
                uses.append((block, None, write))
                continue
        if kind is int or isinstance(value, _INTEGERS):
            if value >= _LOWEST_ADDRESS:
                _add_address(uses, int(value), access, write)
        elif kind in NUMBERS:
            pass
        elif isinstance(value, ndarray):
            if reaches is None:
                reaches = extents(launch, args) if launch and is_the_users_call() else ()
            _add_view(uses, value, write, reaches[position] if reaches else (0, -1))
        else:
            _add_other(uses, value, access, write)
    return uses


def _add_view(uses: list[Use], array: Any, write: bool, reach: Span) -> None:
    """The kernel gets only the address, so it need keep neither to the view's ends nor its strides.

    `reach` has the offsets of the first byte that it may use, and of the last.
    """
    first, last = reach
    is_dense = array._c_contiguous or array._f_contiguous
    if is_dense and first >= 0 and last < array.nbytes:
        add_array(uses, array, write)
    elif is_dense and last - first < _LARGEST:
        start, end = int(first), max(int(last) + 1, array.nbytes)
        uses.append((block_of(array), byte_range(data_of(array).ptr + start, end - start), write))
    else:
        add_pointer(uses, data_of(array), write)
        if block_of(array) is FOREIGN:  # whose owner need not know its size
            add_array(uses, array, write)


def _add_address(uses: list[Use], address: int, access: Access, write: bool) -> None:
    if (block := block_at(address)) is not FOREIGN:
        uses.append((block, None, write))
    elif access is not Access.UNKNOWN:  # the parameter is a pointer
        uses.append((block, byte_range(address, 1), write))


def _add_other(uses: list[Use], value: Any, access: Access, write: bool) -> None:
    if isinstance(value, MemoryPointer):
        add_pointer(uses, value, write)
    elif isinstance(value, CArray | mdspan):  # each starts with the array's address
        _add_address(uses, ctypes.c_size_t.from_address(value.ptr).value, access, write)
    elif isinstance(value, np.ndarray | np.void):  # passed by value, and may hold addresses
        if value.size == 1:
            for word in np.frombuffer(value.tobytes(), np.uint64, value.itemsize // 8).tolist():
                _add_address(uses, word, Access.UNKNOWN, write)
    else:
        add_uses(uses, (value,), write)


def module_variable(original: Function) -> Function:
    """The module's kernels use a global variable without taking it as an argument."""

    def get_global(module: Any, name: Any) -> Any:
        pointer = original(module, name)
        memory = Variable(pointer.ptr, 0, pointer, pointer.device_id)
        memory.block = _variables.setdefault(module.code or module.file_path, Block())
        return MemoryPointer(memory, 0)

    return get_global


def tracing_fusion(original: Function) -> Function:
    """Only the trace says which of a fused function's arguments it changes."""

    def trace(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        written = [param.memory for op in result.op_list for param in op.out_params]
        for param in result.params:
            param._aiogpu_written = param.memory in written
        return result

    return trace


def fused_kernel(original: Function) -> Function:
    def execute(kernel: Any, args: tuple[Any, ...], shapes: Any) -> Any:
        uses: list[Use] = []
        add_uses(uses, args, False)
        for param in kernel._params:
            if param.input_index is not None and getattr(param, "_aiogpu_written", True):
                add_uses(uses, (args[param.input_index],), True)
        return run(uses, original, (kernel, args, shapes), {})

    return execute
