"""Orders PyTorch's tensors as arrays are ordered, in programs that have imported it.

The modules of this package import PyTorch, so they are loaded by the first call that needs them.
"""

import importlib
from typing import Any

from aiogpu._api.libraries import pytorch


def install() -> None:
    for name in ("launch", "in_turn", "exported", "written", "watch"):

        def load(*args: Any, name: str = name) -> Any:
            function = getattr(importlib.import_module(f"{__name__}.launches"), name)
            setattr(pytorch, name, function)
            return function(*args)

        setattr(pytorch, name, load)
