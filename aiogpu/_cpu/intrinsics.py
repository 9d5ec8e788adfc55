"""What generated kernels need and Numba lacks: atomics, and arithmetic with no undefined cases."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

_READ_MODIFY_WRITE = {  # for signed, unsigned and floating elements
    "add": ("add", "add", "fadd"),
    "min": ("min", "umin", "fmin"),
    "max": ("max", "umax", "fmax"),
    "exchange": ("xchg", "xchg", "xchg"),
}


@intrinsic(prefer_literal=True)
def atomic(_: Any, op: Any, array: Any, index: Any, part: Any, first: Any, last: Any) -> Any:
    kind = getattr(array.dtype, "underlying_float", array.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[1])
        indices = cgutils.unpack_tuple(builder, args[2], len(index))
        element = cgutils.get_item_pointer(context, builder, array, view, indices)
        scalar = context.get_value_type(kind)
        pointer = builder.gep(builder.bitcast(element, scalar.as_pointer()), [args[3]])
        if op.literal_value != "cas":
            column = 2 if isinstance(kind, types.Float) else not kind.signed
            name = _READ_MODIFY_WRITE[op.literal_value][column]
            return builder.atomic_rmw(name, pointer, args[4], "monotonic")
        word = ir.IntType(kind.bitwidth)
        pointer = builder.bitcast(pointer, word.as_pointer())
        expected, value = (builder.bitcast(arg, word) for arg in args[4:])
        old = builder.extract_value(builder.cmpxchg(pointer, expected, value, "monotonic"), 0)
        return builder.bitcast(old, scalar)

    if isinstance(op, types.StringLiteral):
        return kind(op, array, index, types.int64, kind, kind), generate
    return None


def _saturating(result: Any, instruction: str) -> Any:
    @intrinsic
    def convert(_: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            (value,), word = args, ir.IntType(64)
            name, shape = (
                f"llvm.{instruction}.sat.i64.f{x.bitwidth}",
                ir.FunctionType(word, [value.type]),
            )
            whole = builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)
            return builder.select(
                builder.fcmp_unordered("uno", value, value), word(-(2**63)), whole
            )

        return result(x), generate

    return convert


to_int64 = _saturating(types.int64, "fptosi")
to_uint64 = _saturating(types.uint64, "fptoui")


@register_jitable
def floor_divide(a: Any, b: Any) -> Any:
    return -a if b == -1 else np.floor_divide(a, b)


@register_jitable
def remainder(a: Any, b: Any) -> Any:
    return 0 if b == -1 else np.remainder(a, b)  # the least integer % -1 traps


@register_jitable
def left_shift(a: Any, b: Any) -> Any:
    return a << b if np.uint64(b) < np.uint64(64) else a ^ a


@register_jitable
def right_shift(a: Any, b: Any) -> Any:
    return a >> b if np.uint64(b) < np.uint64(64) else a >> np.uint8(63) >> np.uint8(1)
