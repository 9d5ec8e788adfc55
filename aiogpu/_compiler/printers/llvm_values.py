"""Writes expressions as LLVM's instructions, none of which may be undefined for any operand."""

import itertools

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.ir import BOOL, DOUBLE, HALF, SINGLE, UINT, Const, DType, Expr, Op, Var

# Each has an entry for signed integers, for unsigned ones and booleans, and for floats.
_INSTRUCTIONS = {
    "add": ("add", "add", "fadd"),
    "subtract": ("sub", "sub", "fsub"),
    "multiply": ("mul", "mul", "fmul"),
    "divide": ("sdiv", "udiv", "fdiv"),
    "rest": ("srem", "urem", ""),
    "shift_up": ("shl", "shl", ""),
    "shift_down": ("ashr", "lshr", ""),
    "bitwise_and": ("and", "and", ""),
    "bitwise_or": ("or", "or", ""),
    "bitwise_xor": ("xor", "xor", ""),
    "equal": ("icmp eq", "icmp eq", "fcmp oeq"),
    "not_equal": ("icmp ne", "icmp ne", "fcmp une"),
    "less": ("icmp slt", "icmp ult", "fcmp olt"),
    "less_equal": ("icmp sle", "icmp ule", "fcmp ole"),
    "greater": ("icmp sgt", "icmp ugt", "fcmp ogt"),
    "greater_equal": ("icmp sge", "icmp uge", "fcmp oge"),
}
_INTRINSICS = {"ceil", "copysign", "fabs", "floor", "fma", "rint", "sqrt", "trunc"}
_FLOATS = {2: "half", 4: "float", 8: "double"}


def column(dtype: DType) -> int:
    return {"i": 0, "f": 2}.get(dtype.kind, 1)


def type_of(dtype: DType) -> str:
    if dtype.kind == "c":
        return f"[2 x {_FLOATS[dtype.itemsize // 2]}]"
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def constant(value: Const) -> str:
    number = np.array(value.value, value.dtype)
    if value.dtype.kind == "c":
        parts = [Const(part, part.dtype) for part in (number.real, number.imag)]
        return f"[{', '.join(f'{type_of(part.dtype)} {constant(part)}' for part in parts)}]"
    if value.dtype.kind == "f":  # LLVM spells every float by the bits of a double
        return f"0x{int(np.float64(np.nan if number != number else number).view(UINT)):016X}"
    return str(int(number))


class Values:
    """Variables live on the stack, from where LLVM moves them to registers."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}.{next(self._numbers)}"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"{(name := self.fresh('%r'))} = {instruction}")
        return name

    def typed(self, value: Expr) -> str:
        return f"{type_of(value.dtype)} {self.value(value)}"

    def value(self, value: Expr) -> str:
        if isinstance(value, Const):
            return constant(value)
        if not isinstance(value, Op):
            if value.name.startswith("%"):  # the result of an instruction
                return value.name
            return self.emit(f"load {type_of(value.dtype)}, ptr %{value.name}")
        args = [arg if isinstance(arg, Const) else self.hold(arg) for arg in value.args]
        if method := getattr(self, f"_{value.name}", None):
            return str(method(value.dtype, *args))
        kind = type_of(args[0].dtype)
        if value.name in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[value.name][column(args[0].dtype)]
            return self.emit(f"{instruction} {kind} {', '.join(map(self.value, args))}")
        if value.name in _INTRINSICS:
            return self.call(f"llvm.{value.name}.f{8 * value.dtype.itemsize}", value.dtype, *args)
        if value.dtype == SINGLE and value.name == "hypot":  # which Windows lacks
            wide = tuple(Op("cast", (arg,), DOUBLE) for arg in args)
            return self.value(Op("cast", (Op("hypot", wide, DOUBLE),), SINGLE))
        return self.call(value.name + "f" * (value.dtype == SINGLE), value.dtype, *args)

    def hold(self, value: Expr) -> Var:
        return Var(self.value(value), value.dtype)

    def call(self, function: str, dtype: DType, *args: Expr) -> str:
        head, kinds = f"{type_of(dtype)} @{function}", ", ".join(type_of(a.dtype) for a in args)
        self.declarations[f"declare {head}({kinds}) nounwind willreturn memory(none)"] = None
        return self.emit(f"call {head}({', '.join(map(self.typed, args))})")

    def _where(self, dtype: DType, *args: Expr) -> str:
        return self.emit(f"select {', '.join(map(self.typed, args))}")

    def _negative(self, dtype: DType, x: Expr) -> str:
        if dtype.kind == "f":
            return self.emit(f"fneg {self.typed(x)}")
        return self.value(_op("subtract", Const(0, dtype), x))

    def _minimum(self, dtype: DType, a: Expr, b: Expr, beats: str = "less") -> str:
        wins = _op("bitwise_or", _test(beats, b, a), _test("not_equal", b, b))
        return self._where(dtype, wins, b, a)

    def _maximum(self, dtype: DType, a: Expr, b: Expr) -> str:
        return self._minimum(dtype, a, b, "greater")

    def _divided(self, dtype: DType, a: Expr, b: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        """Whether the division would trap, its quotient, its rest, and whether it rounded up."""
        zero = Const(0, dtype)
        traps = _test("equal", b, zero)
        if dtype.kind == "i":
            traps = _op("bitwise_or", traps, _test("equal", b, Const(-1, dtype)))
        safe = self.hold(Op("where", (traps, Const(1, dtype), b), dtype))
        rest = self.hold(_op("rest", a, safe))
        opposite = _test("less", _op("bitwise_xor", rest, b), zero)
        rounded_up = _op("bitwise_and", _test("not_equal", rest, zero), opposite)
        return traps, _op("divide", a, safe), rest, rounded_up

    def _floor_divide(self, dtype: DType, a: Expr, b: Expr) -> str:
        traps, quotient, _, rounded_up = self._divided(dtype, a, b)
        floor = _op("subtract", quotient, Op("cast", (rounded_up,), dtype))
        return self._where(dtype, traps, _op("multiply", a, b), floor)

    def _remainder(self, dtype: DType, a: Expr, b: Expr) -> str:
        _, _, rest, rounded_up = self._divided(dtype, a, b)
        return self._where(dtype, rounded_up, _op("add", rest, b), rest)

    def _shifted(self, name: str, a: Expr, b: Expr, beyond: Expr) -> str:
        width = Const(8 * a.dtype.itemsize, UINT)
        return self._where(
            a.dtype, _test("less", Op("cast", (b,), UINT), width), _op(name, a, b), beyond
        )

    def _left_shift(self, dtype: DType, a: Expr, b: Expr) -> str:
        return self._shifted("shift_up", a, b, Const(0, dtype))

    def _right_shift(self, dtype: DType, a: Expr, b: Expr) -> str:
        sign = _op("shift_down", a, Const(8 * dtype.itemsize - 1, dtype))
        return self._shifted("shift_down", a, b, sign if dtype.kind == "i" else Const(0, dtype))

    def _bitwise_count(self, dtype: DType, x: Expr) -> str:
        return self.call("llvm.ctpop.i64", dtype, x)

    def _complex(self, dtype: DType, real: Expr, imag: Expr) -> str:
        half = self.emit(f"insertvalue {type_of(dtype)} zeroinitializer, {self.typed(real)}, 0")
        return self.emit(f"insertvalue {type_of(dtype)} {half}, {self.typed(imag)}, 1")

    def _real(self, dtype: DType, z: Expr) -> str:
        return self.emit(f"extractvalue {self.typed(z)}, 0")

    def _imag(self, dtype: DType, z: Expr) -> str:
        return self.emit(f"extractvalue {self.typed(z)}, 1")

    def _bits(self, dtype: DType, x: Expr) -> str:
        return self.emit(f"bitcast {self.typed(x)} to {type_of(dtype)}")

    def _cast(self, dtype: DType, x: Expr) -> str:
        source, sign = x.dtype, "s" if x.dtype.kind == "i" else "u"
        if source.kind == "f" and dtype.kind != "f":  # saturates, and NaN is no valid index
            name = f"llvm.fpto{'us'[dtype.kind == 'i']}i.sat.i64.f{8 * source.itemsize}"
            whole = Var(self.call(name, dtype, x), dtype)
            return self._where(dtype, _test("equal", x, x), whole, Const(-(2**63), ir.INT))
        if (source, dtype) == (DOUBLE, HALF):
            return self._cast(dtype, self._rounded_to_odd(x))
        wider = dtype.itemsize > source.itemsize or source == BOOL
        if dtype.kind == "f":
            how = f"{sign}itofp" if source.kind != "f" else "fpext" if wider else "fptrunc"
        elif type_of(source) == type_of(dtype):
            how = "bitcast"
        else:
            how = ("sext" if sign == "s" else "zext") if wider else "trunc"
        return self.emit(f"{how} {self.typed(x)} to {type_of(dtype)}")

    def _rounded_to_odd(self, x: Expr) -> Expr:
        """A float32 that rounds to the float16 that `x` does. Few CPUs go there in one step."""
        word, dropped = self.hold(Op("bits", (x,), UINT)), Const(2**29 - 1, UINT)
        sticky = _op("add", _op("bitwise_and", word, dropped), dropped)
        kept = _op("bitwise_and", _op("bitwise_or", word, sticky), Const(2**64 - 2**29, UINT))
        return self.hold(Op("cast", (Op("bits", (kept,), DOUBLE),), SINGLE))


def _op(name: str, a: Expr, b: Expr) -> Expr:
    return Op(name, (a, b), a.dtype)


def _test(name: str, a: Expr, b: Expr) -> Expr:
    return Op(name, (a, b), BOOL)
