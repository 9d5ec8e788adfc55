"""Shares one job between the calling thread and a pool's."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, wait

processes = 1
"""That share this one's cores, as ranks do. More threads than cores would stall one another."""


def cores() -> set[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def with_helpers(pool: Executor, count: int, work: Callable[[], None]) -> None:
    """Call `work` here and in up to `count` other threads.

    Each call must take shares until none is left: a helper that has not begun by then never does.
    """
    helpers = [pool.submit(work) for _ in range(count)]
    try:
        work()
    finally:
        # Also after an error, which would let go of the memory that they use.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
