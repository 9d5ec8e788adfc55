"""Writes a program as LLVM's IR: a loop over groups, and in it loops over their items."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from aiogpu._compiler import ir
from aiogpu._compiler.ir import BOOL, INT, Const, Expr, Op, Query, Var, integer
from aiogpu._compiler.printers.arguments import fields
from aiogpu._compiler.printers.llvm_values import Values, column, type_of
from aiogpu._compiler.printers.regions import Regions

_READ_MODIFY_WRITE = {  # for signed, unsigned and floating elements
    "add": ("add", "add", "fadd"),
    "min": ("min", "umin", "fmin"),
    "max": ("max", "umax", "fmax"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "exchange": ("xchg", "xchg", "xchg"),
}
_ITEM, _ALIVE = Var("item", INT), Var("alive", BOOL)
_TURN, _PART = Var("turn", INT), Var("part", INT)
_BYTE = np.dtype("u1")


def source(program: ir.Program, tallies: frozenset[str]) -> tuple[str, int]:
    """Defines `kernel(arguments, workspace, taken, share, home, parts)`, and sizes the workspace.

    Each thread calls it once. The groups are cut into `parts`, each with a counter in `taken`, 64
    bytes from the next. A thread takes `share` groups at a time, from its `home` part and then from
    the others, so it mostly works on what is still in its core's cache from the last launch.

    It adds to the arguments named in `tallies` without atomics, so it needs its own copy of those.
    """
    printer = _Printer(program, tallies)
    return "\n".join([*printer.declarations, *printer.lines, ""]), printer.workspace


def _op(name: str, *args: Expr) -> Expr:
    return Op(name, args, INT)


class _Printer(Values):
    """Has a method for each kind of statement."""

    def __init__(self, program: ir.Program, tallies: frozenset[str]) -> None:
        super().__init__()
        self.program, self.tallies = program, tallies
        self.axes = range(len(program.stepped))
        self.regions = Regions(program.body)
        self.volume = math.prod(program.group or ())
        self.workspace = 0
        self._stop = ""  # where an item goes when it stops
        self._items: str | None = None  # marks the accesses in a loop over items
        self._marks = 0
        parameters = "ptr noalias %arguments, ptr noalias %workspace, ptr %taken"
        parameters += ", i64 %share, i64 %home, i64 %parts"
        self.lines.append(f"define void @kernel({parameters}) nounwind {{")
        self._declare()
        with self._counting(_PART, Var("%parts", INT)):
            self._each_group()
        self.lines += ["ret void", "}"]

    def _declare(self) -> None:
        program, given = self.program, dict(fields(self.program))
        own = [
            Var(f"{what}{n}", INT)
            for what in ("index", "local", "group", "count")
            for n in self.axes
        ]
        for variable in (*ir.variables(program.body), *own, _ITEM, _ALIVE, _TURN, _PART):
            if variable.name not in given:
                self.lines.append(f"%{variable.name} = alloca {type_of(variable.dtype)}")
                self._set(variable, Const(0, variable.dtype))
        for number, (name, dtype) in enumerate(given.items()):
            field = self.emit(f"getelementptr i64, ptr %arguments, i64 {number}")
            if dtype is None:
                self.lines.append(f"%{name} = load ptr, ptr {field}")
            else:
                self.lines.append(f"%{name} = alloca {type_of(dtype)}")
                self._set(
                    Var(name, dtype), Var(self.emit(f"load {type_of(dtype)}, ptr {field}"), dtype)
                )
        for axis, width in enumerate(program.group or ()):
            self._set(Var(f"width{axis}", INT), integer(width))
        for name, number in program.known.items():
            self._set(Var(name, INT), integer(number))
        for array in ir.own_arrays(program.body):
            if array.space == "constant":
                data = "".join(f"\\{byte:02X}" for byte in array.data)
                table = f'private constant [{len(array.data)} x i8] c"{data}", align 16'
                self.declarations[f"@{array.name} = {table}"] = None
            elif self._is_for_each_item(array):
                self._reserve(array.name, array.nbytes * self.volume)
            else:
                self.lines.append(f"%{array.name} = alloca [{array.nbytes} x i8], align 64")
        for variable in self.regions.kept + [_ALIVE] * self.regions.votes:
            self._reserve(f"{variable.name}.all", variable.dtype.itemsize * self.volume)

    def _is_for_each_item(self, array: ir.Array) -> bool:
        return array.space == "private" and self.regions.several

    def _reserve(self, name: str, nbytes: int) -> None:
        self.lines.append(f"%{name} = getelementptr i8, ptr %workspace, i64 {self.workspace}")
        self.workspace += -(-nbytes // 64) * 64

    def _each_group(self) -> None:
        counts = [Var(f"groups{axis}", INT) for axis in self.axes]
        groups: Expr = integer(1)
        for count in counts:
            groups = _op("multiply", groups, count)
        parts = Var("%parts", INT)
        part = self.hold(_op("rest", _op("add", Var("%home", INT), _PART), parts))
        start, stop = (
            self.hold(_op("divide", _op("multiply", groups, n), parts))
            for n in (part, _op("add", part, integer(1)))
        )
        counter = self.emit(f"getelementptr [64 x i8], ptr %taken, {self.typed(part)}")
        self._place("take")
        taken = Var(self.emit(f"atomicrmw add ptr {counter}, i64 %share monotonic"), INT)
        first = self.hold(_op("add", start, taken))
        trips = self.hold(_op("minimum", _op("subtract", stop, first), Var("%share", INT)))
        with self._counting(_TURN, trips):
            rest = _op("add", first, _TURN)
            for axis in reversed(self.axes):
                group, width = Query("group", axis), Var(f"width{axis}", INT)
                self._set(group, _op("rest", rest, counts[axis]))
                rest = self.hold(_op("divide", rest, counts[axis]))
                left = _op("subtract", Query("extent", axis), _op("multiply", group, width))
                self._set(Var(f"count{axis}", INT), _op("minimum", left, width))
            for array in ir.own_arrays(self.program.body):
                if array.space == "shared":
                    self._fill(array.name, 0, array.nbytes)
            if self.regions.votes:
                self._fill("alive.all", 1, self.volume)
            self.block(self.program.body)
            self._place("next_group")
        self._branch(Op("greater", (trips, integer(0)), BOOL), "take", "done")
        self.lines.append("done:")

    def _fill(self, name: str, byte: int, count: int) -> None:
        self.declarations["declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"] = None
        self.lines.append(
            f"call void @llvm.memset.p0.i64(ptr %{name}, i8 {byte}, i64 {count}, i1 0)"
        )

    def _set(self, variable: Var | Query, value: Expr) -> None:
        self.lines.append(f"store {self.typed(value)}, ptr %{variable.name}")

    def _place(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{label}:"]

    def _branch(self, test: Expr, yes: str, no: str) -> None:
        self.lines.append(f"br {self.typed(test)}, label %{yes}, label %{no}")

    def _only_if(self, test: Expr, otherwise: str) -> None:
        self._branch(test, label := self.fresh("on"), otherwise)
        self.lines.append(f"{label}:")

    @contextlib.contextmanager
    def _counting(self, counter: Var | Query, trips: Expr, marks: str = "") -> Iterator[None]:
        head, end = self.fresh("loop"), self.fresh("end")
        self._set(counter, integer(0))
        self._place(head)
        self._only_if(Op("less", (counter, trips), BOOL), end)
        yield
        self._set(counter, Var(self.emit(f"add nuw nsw {self.typed(counter)}, 1"), INT))
        self.lines += [f"br label %{head}{marks}", f"{end}:"]

    def _independent(self) -> str:
        """Marks for a loop over items. Items have no order, so LLVM may run several at once."""
        accesses, loop = f"!{self._marks}", f"!{self._marks + 1}"
        self._marks += 2
        parallel = f'!{{!"llvm.loop.parallel_accesses", {accesses}}}'
        self.declarations[f"{accesses} = distinct !{{}}"] = None
        self.declarations[f"{loop} = distinct !{{{loop}, {parallel}}}"] = None
        self._items = accesses
        return f", !llvm.loop {loop}"

    @contextlib.contextmanager
    def _each_item(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            item: Expr = integer(0)
            for axis in self.axes:
                local, width = Query("local", axis), Var(f"width{axis}", INT)
                marks = self._independent() if axis == self.axes[-1] else ""
                stack.enter_context(self._counting(local, Var(f"count{axis}", INT), marks))
                offset = _op("add", _op("multiply", Query("group", axis), width), local)
                if self.program.stepped[axis]:
                    offset = _op("multiply", offset, Var(f"step{axis}", INT))
                self._set(Query("index", axis), _op("add", Var(f"start{axis}", INT), offset))
                item = _op("add", _op("multiply", item, width), local)
            self._set(_ITEM, item)
            skip = self.fresh("next_item")
            if self.regions.votes:
                self._restore(_ALIVE)
                self._only_if(_ALIVE, skip)
            self._stop = skip
            yield
            self._place(skip)
        self._items = None

    def _kept(self, variable: Var) -> ir.Element:
        """Where an item keeps a variable from one loop over the items to the next."""
        strides = (integer(variable.dtype.itemsize),)
        array = ir.Array(f"{variable.name}.all", variable.dtype, "argument", (), strides)
        return ir.Element(array, (_ITEM,))

    def _restore(self, variable: Var) -> None:
        self._Load(ir.Load(variable, self._kept(variable)))

    def _pointer(self, element: ir.Element) -> str:
        array = element.array
        terms = [
            (integer(array.offset), integer(1)),
            *zip(element.indices, array.strides, strict=True),
        ]
        if self._is_for_each_item(array):
            terms.append((_ITEM, integer(array.nbytes)))
        pointer = f"{'@' if array.space == 'constant' else '%'}{array.name}"
        for index, stride in terms:
            if isinstance(stride, Const):
                step = f"[{stride.value} x i8], ptr {pointer}, {self.typed(index)}"
            else:
                step = f"i8, ptr {pointer}, {self.typed(_op('multiply', index, stride))}"
            pointer = self.emit(f"getelementptr inbounds {step}")
        return pointer

    def _access(self, element: ir.Element, independent: bool = True) -> str:
        array = element.array
        alignment = array.dtype.alignment if array.aligned else 1
        reused = array.space == "private" and not self._is_for_each_item(array)
        marked = independent and self._items and not reused
        return f"ptr {self._pointer(element)}, align {alignment}" + (
            f", !llvm.access.group {self._items}" if marked else ""
        )

    def block(self, statements: ir.Block) -> None:
        for statement in statements:
            getattr(self, f"_{type(statement).__name__}")(statement)

    def _Assign(self, statement: ir.Assign) -> None:
        self._set(statement.target, statement.value)

    def _Load(self, statement: ir.Load, independent: bool = True) -> None:
        target, place = statement.target, self._access(statement.element, independent)
        dtype = _BYTE if target.dtype == BOOL else target.dtype
        value = Var(self.emit(f"load {type_of(dtype)}, {place}"), dtype)
        self._set(
            target,
            value if dtype == target.dtype else Op("not_equal", (value, Const(0, dtype)), BOOL),
        )

    def _Store(self, statement: ir.Store, independent: bool = True) -> None:
        value = statement.value
        stored = self.typed(Op("cast", (value,), _BYTE) if value.dtype == BOOL else value)
        self.lines.append(f"store {stored}, {self._access(statement.element, independent)}")

    def _Atomic(self, statement: ir.Atomic) -> None:
        old, op, element, values = statement
        dtype, array = old.dtype, element.array
        # A group's items take turns on one thread, so their own memory needs no atomics.
        alone = array.space in ("shared", "private") or array.name in self.tallies
        if alone and op == "add" and dtype != ir.HALF:
            self._Load(ir.Load(old, element), independent=False)
            self._Store(ir.Store(element, Op("add", (old, values[0]), dtype)), independent=False)
        elif op == "cas":
            word = np.dtype(f"u{dtype.itemsize}")
            operands = ", ".join(self.typed(Op("bits", (value,), word)) for value in values)
            pair = self.emit(
                f"cmpxchg ptr {self._pointer(element)}, {operands} monotonic monotonic"
            )
            seen = Var(self.emit(f"extractvalue {{{type_of(word)}, i1}} {pair}, 0"), word)
            self._set(old, Op("bits", (seen,), dtype))
        else:
            operands = f"ptr {self._pointer(element)}, {self.typed(values[0])}"
            name = _READ_MODIFY_WRITE[op][column(dtype)]
            self._set(old, Var(self.emit(f"atomicrmw {name} {operands} monotonic"), dtype))

    def _If(self, statement: ir.If) -> None:
        orelse, end = self.fresh("else"), self.fresh("end")
        self._only_if(statement.test, orelse)
        self.block(statement.body)
        self.lines += [f"br label %{end}", f"{orelse}:"]
        self.block(statement.orelse)
        self._place(end)

    def _Loop(self, statement: ir.Loop) -> None:
        if statement.counter:
            with self._counting(statement.counter, statement.trips):
                self.block(statement.body)
        else:
            self._place(head := self.fresh("loop"))
            self.block(statement.body)
            self._Leave(ir.Leave(head))

    def _Scope(self, statement: ir.Scope) -> None:
        self.block(statement.body)
        self._place(statement.label)

    def _Leave(self, statement: ir.Leave) -> None:
        if statement is ir.STOP and self.regions.votes:
            self._Store(ir.Store(self._kept(_ALIVE), ir.FALSE))
        label = self._stop if statement is ir.STOP else statement.label
        self.lines += [f"br label %{label}", f"{self.fresh('unreached')}:"]

    def _Barrier(self, statement: ir.Barrier) -> None:
        _, total, op, value = statement
        if total and value:
            self._set(total, ir.identity(op, total.dtype))
            with self._each_item():
                self._restore(value)
                self._set(total, Op("add" if op == "scan" else op, (total, value), total.dtype))
                if op == "scan":
                    self._Store(ir.Store(self._kept(total), total))

    def _Vote(self, statement: ir.Vote) -> None:
        someone = self.fresh("someone")
        with self._each_item():
            self._Leave(ir.Leave(someone))
        self.lines += ["br label %next_group", f"{someone}:"]

    def _Items(self, statement: ir.Items) -> None:
        restored, saved = self.regions.moves(statement)
        with self._each_item():
            for variable in restored:
                self._restore(variable)
            self.block(statement.body)
            for variable in saved:
                self._Store(ir.Store(self._kept(variable), variable))
