"""Shares one job between the calling thread and a pool's."""

from collections.abc import Callable
from concurrent.futures import Executor, wait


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
