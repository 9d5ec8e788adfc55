"""Functions that reduce an array. Of a field, they give this rank's result and not the grid's."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from aiogpu._runtime.current import current

METHODS = "max mean min prod ptp std sum var"
MOMENTS = "average mean median nanmean nanstd nanvar std var"
PRODUCTS = "dot einsum inner matmul norm tensordot vdot"
NAMES = frozenset(f"{METHODS} {MOMENTS} {PRODUCTS} amax amin nanmax nanmin nansum".split())

listener: Callable[[Any, Collection[int] | None, Any], None] = lambda *_: None  # noqa: E731
"""Takes an input, the axes that are combined (None for all), and the result. `halo` replaces it."""


def tell(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """Of a call that has been queued. A product counts only if it gives one number."""
    if name in PRODUCTS.split():
        for array in args if ndim_of(result) == 0 else ():
            listener(array, None, result)
    elif args:
        axis: Any = args[1] if len(args) > 1 else kwargs.get("axis")
        is_of_all = axis is None or np.size(axis) == ndim_of(args[0])
        listener(args[0], None if is_of_all else np.ravel(axis).tolist(), result)
    return result


def ndim_of(value: Any) -> int | None:
    """None unless it is an array whose shape is known, since to ask any other would wait."""
    backend = (current.state or current.find()).backend
    return value.ndim if backend.has_a_shape(value) else None
