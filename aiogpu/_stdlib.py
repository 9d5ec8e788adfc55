"""Tells Python's own packages from a user's modules of the same names."""

import os
import sys

_FOLDER = os.path.dirname(os.__file__)


def is_standard(package: str) -> bool:
    """Its name is not enough: a solver's own `wave.py` hides Python's."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.endswith(".py") or file.startswith(_FOLDER)
