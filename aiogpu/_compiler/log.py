"""How a running kernel tells the host something: words in a small array that the host reads.

Word 0 says which check failed, and on what value. Word 1 counts the words that `print` has asked
for, and its records follow: the number of the call, then its values.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from aiogpu._compiler.ir import INT, Array, Check, HostArray, integer

HEADER = 2
PRINT_WORDS = 8192
WORDS = Array("log", INT, "log", (integer(HEADER + PRINT_WORDS),), (integer(8),))
CHECK_BITS = 20  # hold the number of the check, and those above them its value
SHOWN = 2 ** (63 - CHECK_BITS) - 1

Printout: TypeAlias = Callable[[Iterator[int]], None]
"""Prints one call's line, from the words that follow its number."""


def read(
    checks: Sequence[Check],
    stop: Callable[[int], int],
    printouts: Sequence[Printout],
    words: HostArray,
) -> None:
    """Print what the launch printed, and raise if it failed. `stop` gives a check's bound."""
    if words[1]:
        records = iter(words[HEADER : HEADER + words[1]].tolist())
        while number := next(records, 0):  # a record that did not fit has left zeros
            printouts[number - 1](records)
        if words[1] > PRINT_WORDS:
            print("(a launch can print only so much, and the rest is left out)")
    if fault := int(words[0]):
        value, number = divmod(fault - 1, 2**CHECK_BITS)
        shown = f"{value} or beyond" if abs(value) >= SHOWN else str(value)
        message = checks[number].message.replace("{value}", shown)
        raise checks[number].line.error(message.replace("{stop}", str(stop(number))))
