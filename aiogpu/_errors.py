"""The exceptions that aiogpu raises, and the log for those that nobody is there to catch."""

import logging

logger = logging.getLogger("aiogpu")


class AiogpuError(RuntimeError):
    """The base of aiogpu's errors. Raised itself where aiogpu cannot run."""

    __module__ = "aiogpu"


class DeviceError(AiogpuError):
    """A fault that leaves the device unusable until the process restarts."""

    __module__ = "aiogpu"


class KernelError(AiogpuError):
    """A failure of one launch. The device stays usable."""

    __module__ = "aiogpu"


class Uncapturable(AiogpuError):
    """Names an operation that a graph cannot hold. The graph adds the user's line."""


CUPY_RANGE = ">=14.2,<14.4"


class UnsupportedCuPy(AiogpuError):
    """A name that the CUDA backend hooks has gone from CuPy."""

    def __init__(self, version: str, cause: Exception) -> None:
        super().__init__(
            f"aiogpu supports CuPy 14.2 and 14.3, and CuPy {version} lacks something that it needs "
            f"({cause}). Run: pip install 'cupy-cuda13x{CUPY_RANGE}', or cupy-cuda12x for CUDA 12"
        )


class Unreplayable(BaseException):
    """Ends a capture, so that the call runs without a graph. `except Exception` lets it pass."""


class NotYet(Unreplayable):
    """The reason should pass with one plain run, which is then not worth a warning."""
