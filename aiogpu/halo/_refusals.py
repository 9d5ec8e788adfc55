"""Errors that name the user's line, since a refusal comes from deep inside an array operation."""

import linecache
import sys

from aiogpu._runtime.frames import is_from

LIBRARIES = ("aiogpu.", "cupy.", "cupyx.", "numpy.", "scipy.")


def refusal(kernel: str, subject: str) -> ValueError:
    reader = f"kernel {kernel}" if kernel else "array code"
    return with_the_line(f"{reader} reads the neighbours in {subject}")


def with_the_line(message: str) -> ValueError:
    return ValueError(f"{message}\n{users_line()}")


def users_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and is_from(frame, LIBRARIES):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"  {file}:{line}: {linecache.getline(file, line).strip()}"
