"""How a running kernel tells the host something: words in a small array that the host reads.

Word 0 holds an index that was out of bounds. Word 1 counts the words that `print` has asked for,
and its records follow: the number of the call, then its values.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiogpu._compiler.frontend.source import Line
from aiogpu._compiler.ir import INT, Array, Element, Expr, HostArray

INTEGERS = Array("log", INT, 1, "log")
FLOATS = Array("log_floats", np.dtype("d"), 1, "log")  # the same memory
HEADER = 2
PRINT_WORDS = 8192
INDEX_BITS = 48  # below them, the number of the site and axis
SITE_BITS = 64 - INDEX_BITS


class Site(NamedTuple):
    """One axis of one access in the source."""

    element: Element
    axis: int
    label: str  # the array, as the source names it
    line: Line


class Reader:
    def __init__(self, sites: list[Site], sizes: list[int], prints: list[tuple[Any, ...]]) -> None:
        self._sites = sites
        self._sizes = sizes
        self._prints = prints

    def __call__(self, words: HostArray) -> None:
        if words[1]:
            self._print(words)
        if fault := int(words[0]):
            number, index = (fault & (2**SITE_BITS - 1)) - 1, fault >> SITE_BITS
            site, size = self._sites[number], self._sizes[number]
            shown = f"{index} or beyond" if abs(index) >= 2 ** (INDEX_BITS - 1) - 1 else index
            raise site.line.error(
                f"index {shown} is out of bounds for axis {site.axis} of {site.label}, "
                f"which has size {size}"
            )

    def _print(self, words: HostArray) -> None:
        positions = iter(range(HEADER, min(HEADER + int(words[1]), len(words))))
        for position in positions:
            if not words[position]:
                break  # the record did not fit
            print(*_values(self._prints[words[position] - 1], words, positions))
        if words[1] > PRINT_WORDS:
            print("(a launch can print only so much, and the rest is left out)")


def numbers_in(values: Sequence[Any]) -> Iterator[Expr]:
    for value in values:
        if type(value) is tuple:
            yield from numbers_in(value)
        elif isinstance(value, Expr):
            yield value


def _values(
    template: tuple[Any, ...], words: HostArray, positions: Iterator[int]
) -> tuple[Any, ...]:
    def fill(item: Any) -> Any:
        if type(item) is tuple:
            return _values(item, words, positions)
        if not isinstance(item, Expr):
            return item
        kind = item.dtype.kind
        if kind in "fc":
            parts = [words.view("d")[next(positions)] for _ in range(1 + (kind == "c"))]
            return item.dtype.type(complex(*parts) if kind == "c" else parts[0])
        return words[next(positions)].astype(item.dtype).item()

    return tuple(map(fill, template))
