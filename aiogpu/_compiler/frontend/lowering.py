"""Lowers Python's statements, and inlines the functions that they call."""

import ast
import functools
import operator
from collections.abc import Callable, Iterator

from aiogpu._compiler import ir
from aiogpu._compiler.frontend import attributes, calls, operators, paths, sequences, stores
from aiogpu._compiler.frontend.builder import DeadEnd
from aiogpu._compiler.frontend.expressions import OPERATORS, Expressions
from aiogpu._compiler.frontend.values import (
    UNBOUND,
    Frame,
    Function,
    List,
    Value,
    View,
    is_number,
    options_of,
    scalar,
)
from aiogpu._compiler.source import Definition, Refusal

_DEEPEST = 4  # calls of a function inside itself, which can end only if constants say so


class Lowering(Expressions):
    """Has a method for each kind of statement."""

    _calls: tuple[Definition, ...] = ()

    def kernel(self, function: Function, arguments: dict[str, Value]) -> ir.Block:
        self.frame = Frame(function, frozenset(), 0, None)
        with self.into(body := self.block):
            self.inline(function, arguments)
        return body

    def inline(self, function: Function, arguments: dict[str, Value]) -> Value:
        definition, line, outer = function.source.definition, self.line, self._calls
        if outer.count(definition) >= _DEEPEST:
            name = getattr(definition, "name", "a lambda")
            raise Refusal(f"{name} calls itself, which a kernel cannot do")
        frame = Frame(function, _locals(definition), self.clock, function.parent, arguments)

        def body(label: str) -> Value:
            frame.exit = label
            if isinstance(definition, ast.Lambda):
                return self._returned(self.evaluate(definition.body))
            return self._block(definition.body)

        self._calls = (*outer, definition)
        try:
            with self.inside(frame):
                edges = paths.scope(self, body)
                if len(edges) > 1:  # its names end here, so only the values are merged
                    edges = [edge._replace(names={}) for edge in edges]
                result = paths.join(self, edges, frame.born)
        finally:
            self._calls = outer
        self.line = line
        return result

    def assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            calls.check_reusable(value)
            if isinstance(value, View) and self.labels[value.array.name].startswith("a "):
                self.labels[value.array.name] = target.id
            self.frame.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, value)
        else:
            self._store(target, *self._place(target), value)

    def _unpack(self, targets: list[ast.expr], value: Value) -> None:
        single = all(map(is_number, options_of(value)))
        items = [value] if single else sequences.items(self, value)
        for n, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - n - 1)
                items[n:end] = [List(items[n:end])]
        if single or len(items) != len(targets):
            have = "one value" if single else f"{len(items)} values"
            raise Refusal(f"{have} cannot be unpacked into {len(targets)} names")
        hidden = f"unpacking {id(targets)}"  # so that the items to come count as references
        for n, target in enumerate(targets):
            self.frame.names[hidden] = tuple(items[n + 1 :])
            self.assign(target.value if isinstance(target, ast.Starred) else target, items[n])
        self.frame.names.pop(hidden, UNBOUND)

    def _place(self, target: ast.expr) -> tuple[Value, Value]:
        """The owner and the key. An attribute's key is its name."""
        assert isinstance(target, ast.Subscript | ast.Attribute)
        owner = self.evaluate(target.value)
        return owner, target.attr if isinstance(target, ast.Attribute) else self.evaluate(
            target.slice
        )

    def _store(self, target: Value, owner: Value, key: Value, value: Value) -> None:
        calls.check_reusable(value)
        paths.each(self, functools.partial(stores.store, self, target, key, value), owner)

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.locate(statement)
            if (method := getattr(self, f"_{type(statement).__name__}", None)) is None:
                word = ast.unparse(statement).split()[0].rstrip(":")
                raise Refusal(f"`{word}` cannot be used in a kernel")
            method(statement)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        def updated(old: Value) -> Value:
            operand = self.evaluate(node.value)
            return operators.operate(self, OPERATORS[type(node.op)], old, operand, in_place=True)

        if isinstance(node.target, ast.Name):
            self.assign(node.target, updated(self.evaluate(node.target)))
            return
        owner, key = self._place(node.target)
        old = (
            self.subscript(owner, key)
            if isinstance(node.target, ast.Subscript)
            else paths.each(self, functools.partial(attributes.attribute, self, key), owner)
        )
        if (
            (new := updated(old)) is not old
            or not isinstance(old, View)
            or not isinstance(owner, View)
        ):
            self._store(node.target, owner, key, new)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        function = self.function(node)
        for decorator in reversed(node.decorator_list):
            function = self.call(self.evaluate(decorator), function)
        self.frame.names[node.name] = function

    def _Return(self, node: ast.Return) -> None:
        value = self._returned(self.evaluate(node.value) if node.value else None)
        if len(self._calls) > 1:
            self.leave(self.frame.exit, value)
        self.emit(ir.STOP)
        raise DeadEnd

    def _returned(self, value: Value) -> Value:
        if value is not None and len(self._calls) == 1:
            raise Refusal("a kernel returns nothing: store the value in an array")
        return value

    def _Assert(self, node: ast.Assert) -> None:
        message = f"AssertionError: {_shown(node.msg or node.test)}"
        paths.choose(self, self.condition(node.test), lambda: None, lambda: self.fail(message))

    def _Raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            raise Refusal("a bare `raise` cannot be used in a kernel")
        if isinstance(node.exc, ast.Call) and len(node.exc.args) == 1:
            self.fail(f"{_shown(node.exc.func)}: {_shown(node.exc.args[0])}")
        self.fail(_shown(node.exc))

    def _If(self, node: ast.If) -> None:
        branches = (functools.partial(self._block, body) for body in (node.body, node.orelse))
        paths.choose(self, self.condition(node.test), *branches)

    def _Match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)

        def attempt(cases: list[ast.match_case]) -> None:
            if not cases:
                return
            case, *others = cases
            guard = case.guard
            test = paths.choose(
                self,
                operators.truth(self, self._matches(case.pattern, subject)),
                lambda: scalar(self.condition(guard), bool) if guard else True,
                lambda: False,
            )
            paths.choose(
                self,
                operators.truth(self, test),
                lambda: self._block(case.body),
                lambda: attempt(others),
            )

        attempt(node.cases)

    def _matches(self, pattern: ast.pattern, subject: Value) -> Value:
        match pattern:
            case ast.MatchValue(value):
                return operators.operate(self, operator.eq, subject, self.evaluate(value))
            case ast.MatchSingleton(constant):
                return paths.each(
                    self, functools.partial(operators.identity, self), subject, constant
                )
            case ast.MatchAs(None, None):
                return True
            case ast.MatchOr(patterns):
                return self.call(any, tuple(self._matches(one, subject) for one in patterns))
        raise Refusal("a kernel's `case` takes values, `|`, `_` and an `if`")

    def _While(self, node: ast.While) -> None:
        def loop(broken: str) -> None:
            def until_false(ended: str) -> None:
                def turn(label: str) -> None:
                    test = self.condition(node.test)
                    paths.choose(self, test, lambda: None, lambda: self.leave(ended))
                    self._turn(node, broken, label)

                paths.loop(self, None, ir.integer(0), turn, ())
                raise DeadEnd

            self._scope(until_false)
            self._block(node.orelse)

        self._scope(loop)

    def _For(self, node: ast.For) -> None:
        iterable, hidden = self.evaluate(node.iter), f"for {node.lineno}"
        kept = _read_outside(self.frame.function.source.definition, node)

        def loop(broken: str) -> None:
            def turn(item: Value, label: str) -> None:
                self.assign(node.target, item)
                self._turn(node, broken, label)

            sequences.iterate(self, iterable, turn, kept)
            self._block(node.orelse)

        self.frame.names[hidden] = iterable  # so that no vector in it counts as having one name
        self._scope(loop)
        self.frame.names.pop(hidden, UNBOUND)

    def _scope(self, body: Callable[[str], None]) -> None:
        paths.join(self, paths.scope(self, body), self.clock)

    def _turn(self, node: ast.For | ast.While, broken: str, continued: str) -> None:
        frame = self.frame
        frame.loops.append((broken, continued))
        try:
            self._block(node.body)
        finally:
            frame.loops.pop()

    def _Break(self, node: ast.Break) -> None:
        self.leave(self.frame.loops[-1][0])

    def _Continue(self, node: ast.Continue) -> None:
        self.leave(self.frame.loops[-1][1])


def _shown(node: ast.expr) -> str:
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


@functools.lru_cache(1024)
def _locals(definition: Definition) -> frozenset[str]:
    def bound(node: ast.AST) -> Iterator[str]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
                yield child.id
            elif isinstance(child, ast.arg):
                yield child.arg
            elif isinstance(child, ast.FunctionDef):
                yield child.name
            elif not isinstance(child, ast.Lambda | ast.comprehension):
                yield from bound(child)

    return frozenset(bound(definition))


@functools.lru_cache(1024)
def _read_outside(definition: Definition, loop: ast.For) -> frozenset[str]:
    """The names that may be read once a loop has ended."""
    inside = {node for statement in loop.body for node in ast.walk(statement)}
    inside -= {
        n for f in inside if isinstance(f, Definition | ast.GeneratorExp) for n in ast.walk(f)
    }
    nodes = [node for node in ast.walk(definition) if node not in inside]
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    return frozenset(
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Load) or node in updated)
    )
