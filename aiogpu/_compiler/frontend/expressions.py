"""Lowers Python's expressions."""

import ast
import builtins
import contextlib
import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator

from aiogpu._compiler.frontend import attributes, calls, operators, outside, paths, sequences
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.printing import Formatted
from aiogpu._compiler.frontend.values import (
    UNBOUND,
    Consumer,
    Filter,
    Frame,
    Function,
    Generator,
    Looper,
    Mixed,
    Value,
    is_constant,
    scalar,
    with_makers,
)
from aiogpu._compiler.ir import Expr
from aiogpu._compiler.source import Definition, Line, Refusal, Source

OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Expressions(Builder):
    """Has a method for each kind of expression."""

    @abstractmethod
    def inline(self, function: Function, arguments: dict[str, Value]) -> Value: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    def call(self, function: Value, /, *args: Value, **kwargs: Value) -> Value:
        return calls.call(self, self.inline, function, args, kwargs)

    def locate(self, node: ast.expr | ast.stmt) -> None:
        """Errors in our own functions are blamed on the user's line that called them."""
        function, self.frame.node = self.frame.function, node
        if not outside.is_library(function.globals.get("__name__")):
            text = function.source.lines.get(node.lineno, "")
            self.line = Line(self.line.kernel, function.file, node.lineno, text)

    def evaluate(self, node: ast.expr) -> Value:
        self.locate(node)
        if (method := getattr(self, f"_{type(node).__name__}", None)) is None:
            raise Refusal(f"`{ast.unparse(node)}` cannot be used in a kernel")
        return method(node)

    def condition(self, node: ast.expr) -> Expr:
        if isinstance(node, ast.BoolOp):  # only the truth matters, and not which operand had it
            return operators.truth(self, self._logic(node.op, node.values, self._as_bool))
        return operators.truth(self, self.evaluate(node))

    @contextlib.contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        self.callers.append(self.frame)
        self.frame = frame
        try:
            yield
        finally:
            self.frame = self.callers.pop()

    def function(self, node: Definition) -> Function:
        """A function that is defined inside the kernel."""
        given, outer = node.args, self.frame.function
        last = (*given.posonlyargs, *given.args)[::-1][: len(given.defaults)][::-1]
        pairs = zip((*last, *given.kwonlyargs), (*given.defaults, *given.kw_defaults), strict=True)
        defaults = {arg.arg: self.evaluate(default) for arg, default in pairs if default}
        source = Source(node, outer.source.lines)
        return Function(source, outer.file, outer.globals, defaults, outer.cells, self.frame)

    def _as_bool(self, node: ast.expr) -> Value:
        return scalar(self.condition(node), bool)

    def _Constant(self, node: ast.Constant) -> Value:
        return node.value

    def _Name(self, node: ast.Name) -> Value:
        name, function = node.id, self.frame.function
        frame: Frame | None = self.frame
        while frame and name not in frame.locals:
            frame = frame.parent
        if frame:
            return self._local(frame, name)
        if name in function.cells:
            return function.cells[name]()
        with contextlib.suppress(KeyError):
            return outside.global_name(self, function.globals, name)
        if not hasattr(builtins, name):
            raise Refusal(f"{name} has no value here")
        return getattr(builtins, name)

    def _local(self, frame: Frame, name: str) -> Value:
        value, message = frame.names.get(name, UNBOUND), f"{name} has no value here"
        if value is UNBOUND:
            if not self.loop_depth:
                raise Refusal(message)
            frame.unsure.add(name)  # a later turn may have one
            self.fail(message)
        if not isinstance(value, Mixed) or all(
            option is not UNBOUND for _, option in value.options
        ):
            return value
        frame.unsure.add(name)
        with self.when(next(test for test, option in value.options if option is UNBOUND)):
            self.fail(message)
        rest = tuple(pair for pair in value.options if pair[1] is not UNBOUND)
        return Mixed(rest, value.casts) if len(rest) > 1 else rest[0][1]

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        if node.target.id not in self.frame.locals:
            raise Refusal("`:=` cannot be used in a kernel's comprehensions")
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _Tuple(self, node: ast.Tuple | ast.List | ast.Call) -> Value:
        items: list[Value] = []
        for part in node.args if isinstance(node, ast.Call) else node.elts:
            if isinstance(part, ast.Starred):
                items += sequences.items(self, self.evaluate(part.value))
            else:
                items.append(self.evaluate(part))
        return tuple(items)

    def _List(self, node: ast.List) -> Value:
        return self._new_list(self._Tuple(node))

    def _Slice(self, node: ast.Slice) -> Value:
        return slice(
            *(part and self.evaluate(part) for part in (node.lower, node.upper, node.step))
        )

    def _JoinedStr(self, node: ast.JoinedStr) -> Value:
        template, values = "", []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                values.append(self.evaluate(part.value))
                spec = self.evaluate(part.format_spec) if part.format_spec else ""
                if not isinstance(spec, str):
                    raise Refusal("in a kernel, an f-string's formats must be constants")
                template += f"{{{f'!{part.conversion:c}' if part.conversion > 0 else ''}:{spec}}}"
            else:
                template += self.evaluate(part).replace("{", "{{").replace("}", "}}")
        return (
            template.format(*values)
            if is_constant(tuple(values))
            else Formatted(template, tuple(values))
        )

    def _Attribute(self, node: ast.Attribute) -> Value:
        owner = self.evaluate(node.value)
        return paths.each(self, functools.partial(attributes.attribute, self, node.attr), owner)

    def _Subscript(self, node: ast.Subscript) -> Value:
        return self.subscript(self.evaluate(node.value), self.evaluate(node.slice))

    def subscript(self, owner: Value, key: Value) -> Value:
        return paths.each(self, functools.partial(operators.subscript, self, key), owner)

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return scalar(self.negation(self.condition(node.operand)), bool)
        return operators.operate(self, OPERATORS[type(node.op)], self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Value:
        chain = [node]  # not by recursion, since a sum may have hundreds of terms
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            right = self.evaluate(link.right)
            value = operators.operate(self, OPERATORS[type(link.op)], value, right)
        return value

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        return self._logic(node.op, node.values, self.evaluate)

    def _logic(
        self, op: ast.boolop, nodes: list[ast.expr], evaluate: Callable[[ast.expr], Value]
    ) -> Value:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        branches = [lambda: self._logic(op, nodes[1:], evaluate), lambda: first]
        return paths.choose(
            self, operators.truth(self, first), *branches[:: -1 if isinstance(op, ast.Or) else 1]
        )

    def _IfExp(self, node: ast.IfExp) -> Value:
        branches = (functools.partial(self.evaluate, part) for part in (node.body, node.orelse))
        return paths.choose(self, self.condition(node.test), *branches)

    def _Compare(self, node: ast.Compare) -> Value:
        def link(left: Value, position: int) -> Value:
            op, part = node.ops[position], node.comparators[position]
            if isinstance(part, ast.Set) and isinstance(op, ast.In | ast.NotIn):
                part = ast.copy_location(ast.Tuple(part.elts), part)
            result = self._compare(op, left, right := self.evaluate(part))
            if position + 1 == len(node.ops):
                return result
            test = operators.truth(self, result)
            return paths.choose(self, test, lambda: link(right, position + 1), lambda: result)

        return link(self.evaluate(node.left), 0)

    def _compare(self, op: ast.cmpop, a: Value, b: Value) -> Value:
        if type(op) in OPERATORS:
            return operators.operate(self, OPERATORS[type(op)], a, b)
        relation = operators.identity if isinstance(op, ast.Is | ast.IsNot) else operators.contains
        holds = operators.truth(self, paths.each(self, functools.partial(relation, self), a, b))
        return scalar(
            self.negation(holds) if isinstance(op, ast.IsNot | ast.NotIn) else holds, bool
        )

    def _Call(self, node: ast.Call) -> Value:
        function, args = self.evaluate(node.func), self._Tuple(node)
        if any(keyword.arg is None for keyword in node.keywords):
            raise Refusal("`**` cannot be used in a kernel's calls")
        kwargs = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
        self.locate(node)
        return self.call(function, *args, **kwargs)

    def _Lambda(self, node: ast.Lambda) -> Value:
        return self.function(node)

    def _ListComp(self, node: ast.ListComp) -> Value:
        return self._new_list(sequences.items(self, self._GeneratorExp(node)))

    def _new_list(self, items: Value) -> Value:
        return with_makers(items, self.sites())

    def _GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp) -> Value:
        targets = (inner for clause in node.generators for inner in ast.walk(clause.target))
        names = frozenset(target.id for target in targets if isinstance(target, ast.Name))
        frame = Frame(self.frame.function, names, self.clock, self.frame)
        first = self.evaluate(node.generators[0].iter)

        def own(function: Callable[..., Value], *args: Value) -> Value:
            with self.inside(frame):
                return function(*args)

        def produce(loop: Looper, only_if: Filter, consume: Consumer) -> None:
            def proceed(position: int, tests: list[ast.expr]) -> None:
                """Go on after the `for` at a position, of whose conditions `tests` remain."""
                if tests:
                    only_if(own(self.condition, tests[0]), lambda: proceed(position, tests[1:]))
                elif position + 1 == len(node.generators):
                    consume(own(self.evaluate, node.elt))
                else:
                    clause = node.generators[position + 1]

                    def turn(item: Value) -> None:
                        own(self.assign, clause.target, item)
                        proceed(position + 1, clause.ifs)

                    loop(own(self.evaluate, clause.iter) if position >= 0 else first, turn)

            proceed(-1, [])

        return Generator(produce, (first,))
