"""Keeps transfers that use the same host memory in order, also across tasks."""

from aiogpu._compiler.ir import HostArray
from aiogpu._runtime import hazards
from aiogpu._runtime.blocks import Block, Segment, conflicts
from aiogpu._runtime.layouts import region_of
from aiogpu._runtime.state import State


def use_host(state: State, host: HostArray, write: bool) -> None:
    if host.size:
        state.begin([(state.runtime.host, region_of(host), write)])
        state.end()


def is_due(memory: Block, host: HostArray) -> bool:
    """Whether a download has yet to fill this host memory."""
    writers = hazards.in_the_way([(memory, region_of(host), False)]) if host.size else []
    return not all(map(Segment.is_over, writers))


def is_in_use(memory: Block) -> bool:
    """Whether any transfer has yet to read or fill host memory."""
    if memory.parts is not None:
        with hazards.lock:
            if all(map(Segment.is_over, conflicts(memory, None, True))):
                memory.parts = None
    return memory.parts is not None
