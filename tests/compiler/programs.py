"""Random functions of numbers and vectors, for running both as kernels and as plain Python."""

import ast
import itertools
import linecache
import math
import random

import numpy as np

from aiogpu import lang

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]
DTYPES = [np.bool_, *INTEGERS, *FLOATS, np.complex64, np.complex128]

_ARITHMETIC = ["+", "-", "*"]
_REAL = [*_ARITHMETIC, "/", "//", "%"]
_WHOLE = [*_ARITHMETIC, "//", "%", "&", "|", "^", "<<", ">>"]
_COMPARISONS = ["<", "<=", "==", "!=", ">", ">="]
_modules = itertools.count()


def define(text, **names):
    """Run a module whose source Python keeps only in `linecache`, as it does a notebook's cell."""
    file = f"<program {next(_modules)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    names = {"np": np, "math": math, "lang": lang, "__name__": "program", **names}
    exec(compile(text, file, "exec"), names)
    return names


def values(rng, dtype, count):
    """Any bits at all, the ends of the range, and small numbers, in equal parts."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    if dtype.kind == "c":
        return values(rng, np.finfo(dtype).dtype, 2 * count).view(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        ends = [0, -0.0, np.inf, -np.inf, np.nan, info.max, info.min, info.smallest_subnormal]
        small = rng.integers(-40, 40, count) / rng.choice([1, 4, 10], count)
    else:
        info = np.iinfo(dtype)
        ends, small = (
            [0, 1, info.max, info.max - 1, info.min, ~dtype.type(0)],
            rng.integers(-3, 40, count),
        )
    kinds = (
        np.frombuffer(rng.bytes(count * dtype.itemsize), dtype),
        rng.choice(np.array(ends, dtype), count),
        small.astype(dtype),
    )
    return np.choose(rng.integers(0, 3, count), kinds)


class Writer:
    """Writes functions of `a`, `b` and `c`, which have any types, and of a Python int `i`."""

    def __init__(self, seed, dtypes):
        self.chance = random.Random(seed)
        self.types = [f"np.{np.dtype(dtype).name}" for dtype in dtypes]
        kinds = {np.dtype(dtype).kind for dtype in dtypes}
        self.is_complex, self.is_whole = "c" in kinds, kinds <= set("biu")
        self.operators = _ARITHMETIC if self.is_complex else _WHOLE if self.is_whole else _REAL

    def constant(self):
        whole = [0, 1, 2, 3, 7, -1, -5, 31, 100, True]
        rare = [2**31, 2**32 - 1, 2**63 + 5, 2**64 - 1]
        others = [0.5, -0.0, 0.1, 1e-40, 3.0, 1e300] + [1j] * self.is_complex
        pool = whole if self.is_whole or self.chance.random() < 0.5 else others
        return f"({self.chance.choice(rare if self.chance.random() < 0.05 else pool)})"

    def expression(self, names, depth):
        pick = self.chance.choice
        if not depth or self.chance.random() < 0.1:
            return pick(names) if self.chance.random() < 0.75 else self.constant()
        p, q, r = (self.expression(names, depth - 1) for _ in range(3))
        forms = [f"({p} {pick(self.operators)} {q})" for _ in range(8)]
        forms += [f"(-{p})", f"({p} if {q} else {r})", f"({p} {pick(['and', 'or'])} {q})"]
        forms += [f"{pick(self.types)}({p})", f"({p}, {q}, {r})[i % 3]", f"(not {p})"]
        if self.is_complex:
            return pick([*forms, f"{p}.real", f"{p}.imag", f"({p} == {q})", f"complex({p})"])
        forms += [f"({p} {pick(_COMPARISONS)} {q})", f"({p} < {q} {pick(_COMPARISONS)} {r})"]
        forms += [
            f"{pick(['min', 'max'])}({p}, {q})",
            f"abs({p})",
            f"int({p})",
            f"({p} in ({q}, {r}))",
        ]
        forms += [f"np.where({p}, {q}, {r})[()]", f"sum(({p}, {q}))"]
        if self.is_whole:
            return pick([*forms, f"(~{p})", f"({p} ** {pick([0, 2, 5, '(i % 4)'])})"])
        return pick([*forms, f"float({p})", f"np.sqrt({p})", f"math.sqrt({p})", f"math.floor({p})"])

    def block(self, names, depth, in_loop=False):
        pick, lines = self.chance.choice, []
        for _ in range(self.chance.randint(1, 3)):
            target, value, test = (
                pick(["u", "v", "w"]),
                *(self.expression(names, n) for n in (2, 1)),
            )
            forms = (
                ["assign"] * 3 + ["update", "swap", "leave"] + ["if", "for", "while"] * bool(depth)
            )
            match pick(forms):
                case "assign":
                    lines += [f"{target} = {value}"]
                case "update":
                    lines += [f"{target} {pick(self.operators)}= {value}"]
                case "swap":
                    lines += [f"u, v, w = {pick(['v, u, w', 'w, u, v', f'v, {value}, u'])}"]
                case "leave":
                    word = pick([f"return {value}"] + ["break", "continue"] * in_loop)
                    lines += [f"if {test}:", f"    {word}"]
                case "if":
                    lines += [f"if {test}:", *self.indented(names, depth, in_loop)]
                    lines += ["else:", *self.indented(names, depth, in_loop)] * pick([0, 1])
                case "for":
                    items = pick(
                        ["range(i % 4)", "range(3, i % 5, -1)", "range(1, 6, 1 + i % 3)", "(a, 2)"]
                    )
                    lines += [
                        f"for k{depth} in {items}:",
                        *self.indented([*names, f"k{depth}"], depth, True),
                    ]
                    lines += ["else:", f"    {target} = {value}"] * (self.chance.random() < 0.3)
                case "while":
                    lines += [f"n{depth} = 0", f"while (n{depth} := n{depth} + 1) < 3 and {test}:"]
                    lines += self.indented(names, depth, True)
        return lines

    def indented(self, names, depth, in_loop):
        return [f"    {line}" for line in self.block(names, depth - 1, in_loop)]

    def function(self):
        if self.chance.random() < 0.6:
            return [f"return {self.expression(['a', 'b', 'c', 'a', 'b', 'i'], 3)}"]
        body = self.block(["a", "b", "c", "i", "u", "v", "w"], 2)
        return [f"u, v, w = {self.constant()}, a, i", *body, "return (u, v, w)[i % 3]"]


class VectorWriter(Writer):
    """Writes functions that make vectors, give them several names, and change them in place."""

    def vector(self, depth=1):
        pick = self.chance.choice
        if not depth:
            return pick(["u", "v", "w"])
        p, q, number = (
            self.vector(depth - 1),
            self.vector(depth - 1),
            pick(["a", "b", "2", f"{pick('uvw')}[i % 3]"]),
        )
        return pick(
            [
                *(
                    p,
                    p,
                    f"({p} {pick(_ARITHMETIC)} {q})",
                    f"({p} * {number})",
                    f"{p}.copy()",
                    f"{p}[::-1]",
                ),
                *(f"({p} if i % 2 else {q})", f"np.array([{number}, c, a])", f"np.cross({p}, {q})"),
                *(f"np.where({p} != {number}, {p}, {q})", f"(lambda x: x if i % 3 else -x)({p})"),
            ]
        )

    def block(self, names, depth, in_loop=False):
        pick, lines = self.chance.choice, []
        for _ in range(self.chance.randint(2, 3)):
            target, test = pick("uvw"), pick(["i % 2", "i % 5 < 2", f"{pick('uvw')}[0] != a"])
            simple = [
                *([f"{target} = {self.vector()}"] for _ in range(3)),
                [f"{target} += {self.vector()}"],
                [f"{target}[{pick(['0', '-1', 'i % 3'])}] = {pick('uvw')}[1] + c"],
                [f"{target}[:] = {self.vector()}"],
                [f"u, v = v, {self.vector()}"],
                [f"if {test}:", f"    {pick(['break', 'continue']) if in_loop else 'w = u'}"],
            ]
            head, loops = pick([(f"if {test}:", in_loop), ("for _ in range(i % 4):", True)])
            nests = depth and self.chance.random() < 0.5
            lines += [head, *self.indented(names, depth, loops)] if nests else pick(simple)
        return lines

    def function(self):
        start = ["u, v = np.array([a, b, c]), np.array([c, c, b])", "w = np.zeros(3, u.dtype)"]
        return [*start, *self.block([], 2), "return u[i % 3] + 3 * v[1] - 5 * w[2 - i % 3]"]


class Undefined(Exception):
    """Python has gone where a kernel is documented to differ: past 64 bits, or to a bad cast."""


def _in_range(value):
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise Undefined
    return value


def _binary(name, a, b):
    if name == "LShift" and type(a) in (int, bool) and type(b) is int and b > 64:
        raise Undefined
    symbol = ast.unparse(ast.BinOp(ast.Name("a"), getattr(ast, name)(), ast.Name("b")))
    result = _in_range(eval(symbol))
    # Python's ints are unsigned only while an operand is past 2**63.
    if type(result) is int and result >= 2**63 and max(a, 0 if name == "LShift" else b) < 2**63:
        raise Undefined
    return result


def _call(function, *args):
    if function in (int, math.floor, *INTEGERS) and isinstance(args[0], float | np.floating):
        limits = np.iinfo(function if function in INTEGERS else np.int64)
        if not limits.min < float(args[0]) < limits.max:
            raise Undefined
    return (
        _binary("Add", _binary("Add", 0, args[0][0]), args[0][1])
        if function is sum
        else function(*args)
    )


class _Guarding(ast.NodeTransformer):
    def visit_BinOp(self, node):
        self.generic_visit(node)
        name = ast.Constant(type(node.op).__name__)
        return ast.Call(ast.Name("_binary"), [name, node.left, node.right], [])

    def visit_UnaryOp(self, node):
        return ast.Call(ast.Name("_in_range"), [self.generic_visit(node)], [])

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.Call(ast.Name("_call"), [node.func, *node.args], [])

    def visit_AugAssign(self, node):
        name = ast.Name(node.target.id)
        plain = self.visit(ast.BinOp(name, node.op, node.value))
        test = ast.parse(f"isinstance({name.id}, np.ndarray)").body[0].value
        return ast.If(test, [node], [ast.Assign([name], plain, lineno=0)])


def guarded(text):
    """The same Python, except that it raises `Undefined`."""
    text = ast.unparse(_Guarding().visit(ast.parse(text)))
    return define(text, _binary=_binary, _call=_call, _in_range=_in_range)
