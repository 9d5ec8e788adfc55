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
