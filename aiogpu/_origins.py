"""Tells the user's code from Python's own, and from that of installed packages."""

import os
import sys

_PYTHON = os.path.dirname(os.__file__)
_NOT_THE_USERS = (_PYTHON + os.sep, "<frozen", os.path.dirname(__file__) + os.sep)


def is_standard(package: str) -> bool:
    """Its name is not enough: a solver's own `wave.py` hides Python's."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.endswith(".py") or file.startswith(_PYTHON)


def is_installed(file: str) -> bool:
    """In any folder of packages: the environment's, the system's or the user's."""
    return "site-packages" in file or "dist-packages" in file


def is_users_file(file: str) -> bool:
    return not (is_installed(file) or file.startswith(_NOT_THE_USERS))


def is_users_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    return is_users_file(file) and not is_standard(package)
