"""Turns Python statements into a program. Helpers are inlined, and every number gets its type.

A name is bound to a number (an `Expr`), an `Array`, a tuple of such, or any other Python object,
which must then be the same on every path.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from aiogpu._compiler import ir
from aiogpu._compiler.frontend import expressions, prelude
from aiogpu._compiler.frontend.builder import FAILED, Builder, integer
from aiogpu._compiler.frontend.functions import number
from aiogpu._compiler.frontend.numbers import cast, negation
from aiogpu._compiler.frontend.source import Line, Refusal, parse
from aiogpu._compiler.ir import BOOL, INT, Array, Const, DType, Expr, Var


@dataclass
class Frame:
    """One inlined call."""

    function: FunctionType
    path: tuple[object, ...]  # tells its variables from those of every other call
    names: dict[str, Any] = field(default_factory=dict)
    loops: list[bool] = field(default_factory=list)  # for each that we are in: can it be left?
    returned: Var | None = None  # set once it has a return that is not its last statement
    returns: int = 0
    result: Any = None


class Lowering(Builder):
    frame: Frame
    node: ast.AST | None = None  # the expression being lowered

    def __init__(
        self,
        name: str,
        group: tuple[int, ...],
        floats: DType,
        types: dict[object, Var],
        checks: frozenset[int],
    ) -> None:
        super().__init__(types, checks)
        self.name = name
        self.group = group
        self.floats = floats  # the type of Python's floats
        self.knows_its_group = False
        self.constants: dict[object, tuple[Callable[[], object], object]] = {}  # it captured these
        self._frames: list[Frame] = []
        self._unrolling: list[int] = []  # each turn of an unrolled loop has helpers of its own

    def inline(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(frame.function is function for frame in self._frames):
            raise Refusal(f"{function.__name__} calls itself, which a kernel cannot do")
        syntax = parse(function.__code__, function.__code__.co_filename)
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise Refusal(f"{function.__name__}(): {error}") from None
        line, node = self.line, self.node
        path = (*self._frames[-1].path, node, function, *self._unrolling) if self._frames else ()
        self._frames.append(frame := Frame(function, path))
        self.frame = frame
        for name, parameter in signature.parameters.items():
            if name in given:
                self.bind(name, given[name])
            else:
                unset = parameter.default is parameter.empty
                self.bind(name, () if unset else expressions.capture(self, parameter.default))
        if isinstance(syntax, ast.Lambda):
            frame.result = self.evaluate(syntax.body)
        else:
            self._function_body(syntax.body)
        self._frames.pop()
        self.frame = self._frames[-1] if self._frames else frame
        self.line, self.node = line, node
        return frame.result

    def evaluate(self, node: ast.expr) -> Any:
        return expressions.evaluate(self, node)

    def test(self, node: ast.expr) -> Expr:
        return cast(number(self.evaluate(node)), BOOL)

    def locate(self, node: ast.expr | ast.stmt) -> None:
        self.node = node
        if self.frame.function.__module__ != prelude.__name__:
            self.line = Line(self.name, self.frame.function.__code__.co_filename, node.lineno)

    def bind(self, name: str, value: Any) -> None:
        self.frame.names[name] = self.keep((*self.frame.path, name), value)

    def keep(self, key: tuple[object, ...], value: Any, exact: bool = True) -> Any:
        """Put a value in variables. Returns it if it stays true, and else those variables."""
        if type(value) is tuple:
            held = [self.hold(item) if isinstance(item, Expr) else item for item in value]
            return tuple(self.keep((*key, n), item, exact) for n, item in enumerate(held))
        if not isinstance(value, Expr):
            return value
        variable = self.variable(key, value.dtype)
        value = cast(value, variable.dtype)
        self.emit(ir.Assign(variable, value))
        return value if exact and self.is_fixed(value) else variable

    def stored(self, key: tuple[object, ...], value: Any) -> Any:
        """The variables in which `keep` has put a value of this form."""
        if type(value) is tuple:
            return tuple(self.stored((*key, n), item) for n, item in enumerate(value))
        return self.types[key] if isinstance(value, Expr) else value

    def merge(self, key: tuple[object, ...], a: Any, b: Any, what: str) -> Any:
        """What is known of a value that two paths have each put in its variables."""
        if type(a) is tuple and type(b) is tuple and len(a) == len(b):
            return tuple(
                self.merge((*key, n), *both, what) for n, both in enumerate(zip(a, b, strict=True))
            )
        if a is b:
            return a
        if isinstance(a, Expr) and isinstance(b, Expr):
            return self.types[key]
        raise Refusal(f"{what} is not the same kind of thing, or the same array, on every path")

    def _function_body(self, body: list[ast.stmt]) -> None:
        frame = self.frame
        returns = [n for s in body for n in ast.walk(s) if isinstance(n, ast.Return)]
        if returns and returns != body[-1:]:
            frame.returned = self.temporary(BOOL)
            self.emit(ir.Assign(frame.returned, Const(False, BOOL)))
        if not self._block(body) and frame.result is not None:
            raise Refusal(f"{frame.function.__name__} does not return a value on every path")

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Lower statements. True if their end cannot be reached."""
        for position, statement in enumerate(statements):
            self.locate(statement)
            method = getattr(self, f"_{type(statement).__name__}", None)
            if method is None:
                word = ast.unparse(statement).split()[0].rstrip(":")
                raise Refusal(f"`{word}` cannot be used in a kernel")
            if method(statement):
                return True
            returned = self.frame.returned
            if returned and any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                if not any(self.frame.loops):
                    with self.when(negation(returned)):
                        return self._block(statements[position + 1 :])
                self.emit(ir.If(returned, [ir.Jump("break")], []))
        return False

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        if len(node.targets) > 1 or type(value) is tuple:
            value = self._held(value)
        for target in node.targets:
            self._assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._assign(node.target, self._held(self.evaluate(node.value)))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        element = self._element(node.target) if isinstance(node.target, ast.Subscript) else None
        old = self.load(element) if element else self.evaluate(node.target)
        new = expressions.arithmetic(self, node, old, self.evaluate(node.value))
        if element:
            self.store(element, new)
        else:
            self._assign(node.target, new)

    def _Return(self, node: ast.Return) -> bool:
        frame = self.frame
        value = self.evaluate(node.value) if node.value else None
        if value is not None and len(self._frames) == 1:
            raise Refusal("a kernel returns nothing: store the value in an array")
        if frame.returned is None:
            frame.result = value
            return True
        key = (*frame.path, "return")
        value = self.keep(key, value, exact=False)
        frame.returns += 1
        earlier = value if frame.returns == 1 else frame.result
        frame.result = self.merge(key, earlier, value, "the returned value")
        self.emit(ir.Assign(frame.returned, Const(True, BOOL)))
        if any(frame.loops):
            self.emit(ir.Jump("break"))
        return True

    def _If(self, node: ast.If) -> bool:
        test = self.test(node.test)
        if isinstance(test, Const):
            return self._block(node.body if test.value else node.orelse)
        self.emit(statement := ir.If(test, [], []))
        frame, before, paths = self.frame, self.frame.names, []
        for block, body in ((statement.body, node.body), (statement.orelse, node.orelse)):
            frame.names = dict(before)
            with self.into(block):
                if not self._block(body):
                    paths.append(frame.names)
        self.locate(node)
        self._join(paths or [before])
        return not paths

    def _While(self, node: ast.While) -> bool:
        def body() -> None:
            test = self.test(node.test)
            if not (isinstance(test, Const) and test.value):
                self.emit(ir.If(negation(test), [ir.Jump("break")], []))
            self._block(node.body)

        loop = self._loop(node, None, (), body)
        statements = list(ir.walk(loop.body))
        if FAILED in map(ir.target, statements) and ir.Barrier not in map(type, statements):
            # A load that is out of bounds gives no value, so the loop might wait for ever.
            loop.body.insert(0, ir.If(FAILED, [ir.Jump("break")], []))
        endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        breaks = any(isinstance(inner, ast.Break) for inner in ast.walk(node))
        return endless and not breaks and not any(self.frame.loops)

    def _For(self, node: ast.For) -> bool:
        call = node.iter
        if not (isinstance(call, ast.Call) and self.evaluate(call.func) is range):
            return self._unrolled(node, self.evaluate(call))
        args = [number(self.evaluate(arg)) for arg in call.args]
        if not 1 <= len(args) <= 3 or call.keywords or any(a.dtype.kind in "fc" for a in args):
            raise Refusal("range() takes one to three integers")
        held = [self.hold(cast(arg, INT)) for arg in args]
        bounds = (*([integer(0)] * (len(held) == 1)), *held, integer(1))[:3]
        if bounds[2] == integer(0):
            raise Refusal("the step of range() must not be zero")
        counter = self.temporary(INT)
        self.bounds[counter] = bounds
        self.fixed.add(counter)

        def body() -> None:
            self._assign(node.target, counter)
            self._block(node.body)

        self._loop(node, counter, bounds, body)
        return False

    def _unrolled(self, node: ast.For, items: Any) -> bool:
        if type(items) is not tuple or node.orelse:
            raise Refusal("a kernel's for loop goes over range() or a tuple, and has no else")
        if any(isinstance(inner, ast.Return) for inner in ast.walk(node)):
            raise Refusal("a loop over a tuple cannot be left early: use range()")
        self.frame.loops.append(False)
        for turn, item in enumerate(self._held(items)):
            self._unrolling.append(turn)
            self._assign(node.target, item)
            self._block(node.body)
            self._unrolling.pop()
        self.frame.loops.pop()
        return False

    def _loop(
        self,
        node: ast.For | ast.While,
        counter: Var | None,
        bounds: tuple[Expr, ...],
        body: Callable[[], None],
    ) -> ir.Loop:
        if node.orelse:
            raise Refusal("a kernel's loops have no else")
        frame, assigned = self.frame, set(_assigned(node))
        self._forget(assigned)
        before = dict(frame.names)
        self.emit(loop := ir.Loop(counter, bounds, []))
        frame.loops.append(True)
        with self.into(loop.body):
            body()
        frame.loops.pop()
        self.locate(node)
        self._join([before, frame.names])
        self._forget(assigned)
        return loop

    def _jump(self, word: Any) -> bool:
        if not self.frame.loops[-1]:
            raise Refusal("a loop over a tuple cannot be left early: use range()")
        self.emit(ir.Jump(word))
        return True

    def _Break(self, node: ast.Break) -> bool:
        return self._jump("break")

    def _Continue(self, node: ast.Continue) -> bool:
        return self._jump("continue")

    def _forget(self, names: set[str]) -> None:
        frame = self.frame
        for name in names & frame.names.keys():
            frame.names[name] = self.stored((*frame.path, name), frame.names[name])

    def _join(self, paths: list[dict[str, Any]]) -> None:
        frame, first, last = self.frame, paths[0], paths[-1]
        frame.names = first | last
        self._forget(first.keys() ^ last.keys())
        for name in first.keys() & last.keys():
            frame.names[name] = self.merge((*frame.path, name), first[name], last[name], name)

    def _held(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._held, value))
        return self.hold(value) if isinstance(value, Expr) else value

    def _element(self, target: ast.Subscript) -> ir.Element:
        array = self.evaluate(target.value)
        if not isinstance(array, Array):
            raise Refusal("only the elements of an array can be assigned to")
        return self.element(array, self.evaluate(target.slice))

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            if isinstance(value, Array) and value.space != "argument":
                self.labels[value] = target.id
            self.bind(target.id, value)
        elif isinstance(target, ast.Subscript):
            self.store(self._element(target), number(value))
        elif not isinstance(target, ast.Tuple | ast.List):
            raise Refusal("only names and the elements of arrays can be assigned to")
        elif type(value) is not tuple or len(value) != len(target.elts):
            have = f"{len(value)} values" if type(value) is tuple else "one value"
            raise Refusal(f"{have} cannot be unpacked into {len(target.elts)} names")
        else:
            for inner, item in zip(target.elts, value, strict=True):
                self._assign(inner, item)


def _assigned(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
            yield inner.id
