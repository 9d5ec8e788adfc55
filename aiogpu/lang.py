"""What a kernel can call, besides `math`, `cmath`, NumPy, builtins and its own helpers.

Except for the random numbers, these have meaning only inside a function decorated with
`aiogpu.kernel`. Where a result has one entry for each axis, it is an int in one dimension and a
tuple otherwise.
"""

from typing import Any

from numpy.typing import DTypeLike

from aiogpu import _random
from aiogpu._errors import AiogpuError

__all__ = [
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier",
    "group_index",
    "group_max",
    "group_min",
    "group_scan",
    "group_size",
    "group_sum",
    "index",
    "local_index",
    "ndrange",
    "normal",
    "print",
    "private",
    "random",
    "shared",
]


def _outside() -> AiogpuError:
    return AiogpuError("aiogpu.lang works only in a function decorated with @aiogpu.kernel")


def index() -> Any:
    """This item's position in the launch's ranges."""
    raise _outside()


def local_index() -> Any:
    """This item's position in its group."""
    raise _outside()


def group_index() -> Any:
    """This group's position among the groups, from 0."""
    raise _outside()


def group_size() -> Any:
    """The shape of a full group. It is a constant, so it can size a shared array."""
    raise _outside()


def ndrange() -> Any:
    """The number of items along each axis."""
    raise _outside()


def shared(shape: int | tuple[int, ...], dtype: DTypeLike) -> Any:
    """An array that a group's items share. It starts as zeros, and its shape is a constant."""
    raise _outside()


def private(shape: int | tuple[int, ...], dtype: DTypeLike) -> Any:
    """An array of this item's own. It starts as zeros, and its shape is a constant."""
    raise _outside()


def barrier() -> None:
    """Wait for the group's other items, and see what they wrote. All of them must get here."""
    raise _outside()


def group_sum(value: Any) -> Any:
    """The sum of `value` over the group's items. It is also a barrier."""
    raise _outside()


def group_min(value: Any) -> Any:
    """The least `value` of the group's items, or NaN if any is. It is also a barrier."""
    raise _outside()


def group_max(value: Any) -> Any:
    """The greatest `value` of the group's items, or NaN if any is. It is also a barrier."""
    raise _outside()


def group_scan(value: Any) -> Any:
    """The sum of `value` over this item and those before it in its group. It is also a barrier."""
    raise _outside()


def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Add to an element in one step, and return its old value."""
    raise _outside()


def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lower an element to `value` in one step, and return its old value. NaN is ignored."""
    raise _outside()


def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raise an element to `value` in one step, and return its old value. NaN is ignored."""
    raise _outside()


def atomic_and(array: Any, index: Any, value: Any) -> Any:
    """Clear an element's bits that `value` lacks in one step, and return its old value."""
    raise _outside()


def atomic_or(array: Any, index: Any, value: Any) -> Any:
    """Set an element's bits that `value` has in one step, and return its old value."""
    raise _outside()


def atomic_xor(array: Any, index: Any, value: Any) -> Any:
    """Flip an element's bits that `value` has in one step, and return its old value."""
    raise _outside()


def atomic_exchange(array: Any, index: Any, value: Any) -> Any:
    """Set an element in one step, and return its old value."""
    raise _outside()


def atomic_cas(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set an element if it has the bits of `expected`, in one step, and return its old value."""
    raise _outside()


def print(*values: Any, sep: str = " ", end: str = "\n") -> None:
    """Print numbers, vectors, tuples and strings to `sys.stdout`, once the launch is done."""
    raise _outside()


def random(seed: Any, *counters: Any) -> float:
    """A float in [0, 1) that depends only on these integers. It also works outside a kernel.

    ::

        x, y = lang.random(seed, i, step, 0), lang.random(seed, i, step, 1)
    """
    return _random.uniform(seed, counters)


def normal(seed: Any, *counters: Any) -> float:
    """A float from the standard normal distribution, in the same way as `random`.

    ::

        velocity[i] += noise * lang.normal(seed, i, step)
    """
    return _random.normal(seed, counters)
