"""Collects the races of this process and of every process that it starts."""

import contextlib
import os
import tempfile


@contextlib.contextmanager
def race_log():
    """Yields a function that returns the races reported since its last call, one to a line."""
    with tempfile.NamedTemporaryFile("r", prefix="softgpu-races-") as log:
        os.environ["SOFTGPU_RACE_LOG"] = log.name
        yield log.read
