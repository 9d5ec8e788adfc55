"""Python's operators on any values: numbers, vectors, tuples and the user's own classes."""

import enum
import functools
import operator
from types import FunctionType

import numpy as np

from aiogpu._compiler.frontend import (
    array_functions,
    arrays,
    attributes,
    numbers,
    outside,
    prelude,
    sequences,
    vectors,
)
from aiogpu._compiler.frontend.builder import Builder
from aiogpu._compiler.frontend.conversions import cast, expr_of
from aiogpu._compiler.frontend.numbers import Operator
from aiogpu._compiler.frontend.paths import each
from aiogpu._compiler.frontend.values import (
    PYTHON,
    Function,
    Generator,
    List,
    Mixed,
    Outside,
    Partial,
    Scalar,
    Sequence,
    Struct,
    Unusable,
    Value,
    View,
    as_tuple,
    is_constant,
    is_number,
    kind_of,
    needs,
    options_of,
    scalar,
    type_of,
    with_makers,
)
from aiogpu._compiler.ir import BOOL, Const, Expr
from aiogpu._compiler.source import Refusal

_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_LONGEST = 4096  # items, in a tuple that is repeated


def operate(k: Builder, op: Operator, *values: Value, in_place: bool = False) -> Value:
    if any(isinstance(value, Mixed) for value in values):
        values = numbers.settled(k, op, values) if op in numbers.UFUNCS else values
    return each(k, functools.partial(_operate, k, op, in_place), *values)


def _operate(k: Builder, op: Operator, in_place: bool, *values: Value) -> Value:
    if all(map(is_number, values)) and op is not operator.matmul:
        return numbers.operate(k, op, *values)
    name, a, b = op.__name__.rstrip("_"), values[0], values[-1]
    methods = [(a, f"__i{name}__", values[1:])] * in_place + [(a, f"__{name}__", values[1:])]
    methods += [(b, f"__{_REFLECTED.get(name, 'r' + name)}__", (a,))] * (len(values) > 1)
    for owner, method, others in methods:
        found = attributes.of_class(k, owner, method)
        if found and (result := k.call(found, *others)) is not NotImplemented:
            return result
    if any(isinstance(value, View) for value in values):
        result = vectors.apply(k, numbers.UFUNCS.get(op, np.matmul), *values)
        return (
            each(k, functools.partial(_update, k, a), result)
            if in_place and isinstance(a, View)
            else result
        )
    if any(as_tuple(value) is not None for value in values) and len(values) > 1:
        if in_place and isinstance(a, List):
            raise Refusal("a kernel cannot change the length of a list: write `a = a + b`")
        return _on_tuples(k, op, a, b)
    if op in (operator.eq, operator.ne) and not any(
        isinstance(v, Outside | Struct) for v in values
    ):
        if any(isinstance(value, Scalar | Unusable) for value in values):
            return is_same(k, a, b) == (op is operator.eq)
        return op(a, b)
    if all(isinstance(value, str) for value in values) and name in ("add", *_REFLECTED):
        return op(a, b)
    raise needs(
        "a number",
        next(value for value in values if not is_number(value)) if op is not operator.matmul else a,
    )


def _update(k: Builder, view: View, result: Value) -> View:
    dtype = result.dtype if isinstance(result, View) else expr_of(result).dtype
    if not np.can_cast(dtype, view.dtype, "same_kind"):
        raise Refusal(
            f"a result of type {dtype} cannot be put in place in a vector of {view.dtype}"
        )
    vectors.assign(k, view, result)
    return view


def _on_tuples(k: Builder, op: Operator, a: Value, b: Value) -> Value:
    x, y = as_tuple(a), as_tuple(b)
    is_list = isinstance(a, List) or isinstance(b, List)
    kind: Value = functools.partial(with_makers, sites=k.sites()) if is_list else tuple
    alike = x is not None and y is not None and isinstance(a, List) == isinstance(b, List)
    other = b if y is None else a
    if alike and op is operator.add:
        return kind((x or ()) + (y or ()))
    if alike and op.__name__ in _REFLECTED:
        return k.call(prelude.compare_tuples, op, x, y)
    if op is operator.mul and isinstance(other, int) and other <= _LONGEST:
        return kind((x or y or ()) * other)
    if is_number(other) and kind_of(other) not in PYTHON and op is not operator.mul:
        return vectors.apply(k, numbers.UFUNCS.get(op, np.matmul), a, b)
    if op in (operator.eq, operator.ne):
        return op is operator.ne
    raise Refusal("Python has no such arithmetic on tuples: make a vector with np.array()")


def is_same(k: Builder, a: Value, b: Value) -> bool:
    """`a is b`, where that is known without running the kernel."""
    for value, other in ((a, b), (b, a)):
        if isinstance(value, Unusable):
            raise Refusal(value.reason)
        if other is None or isinstance(other, str | enum.Enum | type | FunctionType | np.dtype):
            return value is other
    if any(
        isinstance(v, Scalar | View | Struct | Outside | tuple | Partial | Function) for v in (a, b)
    ):
        raise Refusal(
            "in a kernel, `is` compares with None, a type, a function or an enum's member"
        )
    return a is b


def identity(k: Builder, a: Value, b: Value) -> Value:
    for value, other in ((a, b), (b, a)):
        if isinstance(other, bool) and isinstance(value, Scalar):
            return value.kind is bool and operate(k, operator.eq, value, other)
    return is_same(k, a, b)


def contains(k: Builder, value: Value, container: Value) -> Value:
    if isinstance(container, str) and isinstance(value, str):
        return value in container
    if isinstance(container, Sequence | range) and sequences.as_sequence(k, container).bounds:
        return k.call(prelude.range_contains, *sequences.as_sequence(k, container).bounds, value)
    if isinstance(container, Outside) and is_constant(value):
        return k.watches.read((*container.path, "in", value), lambda: value in container.read())
    if isinstance(container, View):
        return scalar(truth(k, k.call(np.any, operate(k, operator.eq, container, value))), bool)
    return k.call(prelude.contains, container, value)


def truth(k: Builder, value: Value) -> Expr:
    if all(map(is_number, options_of(value))):
        return cast(k, value, BOOL)
    if isinstance(value, Mixed):
        return expr_of(each(k, lambda option: scalar(truth(k, option), bool), value))
    if isinstance(value, View):
        if (numbers := vectors.read(k, value)).size != 1:
            raise Refusal("the truth of a vector is ambiguous: use .any() or .all()")
        return truth(k, numbers.flat[0])
    if isinstance(value, Outside):
        return Const(k.watches.read((*value.path, bool), lambda: bool(value.read())), BOOL)
    if method := attributes.of_class(k, value, "__bool__") or attributes.of_class(
        k, value, "__len__"
    ):
        return truth(k, k.call(method))
    if isinstance(value, Sequence) and value.bounds:
        return truth(k, value.length)
    if isinstance(value, Unusable | Sequence | Generator):
        raise needs("a number", value)
    return Const(bool(value if as_tuple(value) is None else as_tuple(value)), BOOL)


def subscript(k: Builder, key: Value, owner: Value) -> Value:
    """`owner[key]`."""
    if method := attributes.of_class(k, owner, "__getitem__"):
        return k.call(method, key)
    if isinstance(owner, View) and (isinstance(key, List) or (isinstance(key, View) and key.axes)):
        return k.call(array_functions.gather, owner, key)
    if isinstance(owner, View):
        return with_plain_key(k, key, functools.partial(arrays.subscript, k, owner))
    if isinstance(owner, Outside) and (is_constant(key) or isinstance(key, enum.Enum)):
        try:
            return outside.capture(k, (*owner.path, "item", key), lambda: owner.read()[key])
        except (LookupError, TypeError) as error:
            raise Refusal(f"{type(error).__name__}: {error}") from None
    if isinstance(owner, Sequence | range) and sequences.as_sequence(k, owner).bounds:
        owner = tuple(sequences.items(k, owner))
    if (items := as_tuple(owner)) is None:
        if isinstance(owner, Outside):
            raise Refusal(
                f"a {type_of(owner).__name__} takes a constant key: use a tuple or an array"
            )
        if is_number(owner) and key == () and kind_of(owner) not in PYTHON:
            return owner
        raise needs("an array or a tuple", owner)
    if not isinstance(key, slice):
        return with_plain_key(k, key, functools.partial(sequences.pick, k, items))
    if not is_constant((key.start, key.stop, key.step)) or key.step == 0:
        raise Refusal("a tuple takes only constant slices: make it a vector with np.array()")
    return with_makers(items[key], k.sites()) if isinstance(owner, List) else items[key]


def with_plain_key(k: Builder, key: Value, use: Operator) -> Value:
    """Call `use` with an index in which only integers are mixed."""

    def is_plain(part: Value) -> bool:
        options = options_of(part)
        return len(options) == 1 or all(
            is_number(n) and expr_of(n).dtype.kind in "iu" for n in options
        )

    if not is_plain(key):
        return each(k, lambda option: with_plain_key(k, option, use), key)
    parts = None if isinstance(key, List) else as_tuple(key)
    if parts is None or all(map(is_plain, parts)):
        return use(key if parts is None else parts)
    return each(k, lambda *options: use(options), *parts)
