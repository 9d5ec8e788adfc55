"""A function's code, with that of its lambdas, comprehensions and inner functions."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType

RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_codes(constant)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that any of it names."""
    return frozenset(name for inner in nested_codes(code) for name in inner.co_names)
