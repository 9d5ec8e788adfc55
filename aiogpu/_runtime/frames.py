"""Tells the user's frames from those of libraries."""

from types import FrameType


def is_from(frame: FrameType, packages: str | tuple[str, ...]) -> bool:
    """Whether its module's name, with a dot after it, starts with one of these."""
    return f"{frame.f_globals.get('__name__')}.".startswith(packages)
