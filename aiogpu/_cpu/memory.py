"""The CPU backend's blocks of memory. A queued operation's result has one before it has values."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._cpu import pool
from aiogpu._errors import AiogpuError
from aiogpu._runtime import addresses, blocks
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.layouts import address_of
from aiogpu._runtime.observers import observers
from aiogpu._runtime.streams import Event, Stream

_moving = threading.RLock()  # a signal handler or a finalizer may do array work too
in_use: defaultdict[int, int] = defaultdict(int)
"""Bytes, by device."""


class Running(threading.local):
    device = 0
    outcome: Outcome | None = None
    """The launch whose function this thread is calling."""


running = Running()


class Block(blocks.Block):
    """One allocation, shared by an array and its views.

    NumPy allocates its own results. So the block of a queued result starts with a blank array that
    only has the right layout, and is `movable`: the job puts its result in the blank's place. If a
    view has needed memory before that, the job copies its result there.
    """

    movable = False
    guessed = False
    """Whether the blank's layout is only a guess, until the event `ready`."""
    ready: Event
    failure: Outcome | None = None
    """Of an operation that was to write it."""
    lost = False
    """Whether that operation was to make it, so that it never had values."""
    counted_by: frozenset[Stream] = frozenset()
    """The streams to whose queues it is no new input: they have made it, or held it before."""
    borrowed = False
    """Whether another library owns the memory."""
    exports: tuple[weakref.ref[HostArray], ...] = ()
    exported = False
    ptr = 0

    def __init__(self, root: HostArray, device: int) -> None:
        self.root = root
        self.device = device
        self.size = size = root.nbytes
        in_use[device] += size

    def __del__(self, in_use: dict[int, int] = in_use) -> None:  # globals are cleared at exit
        in_use[self.device] -= self.size

    def layout(self) -> HostArray:
        """An array with its shape, dtype and strides, whose memory is not to be touched."""
        if self.guessed:
            if self.ready.pending() and not self.lost:
                observers.about_to_block()
                self.ready.block()
            if self.lost:
                raise self.failure.see()  # type: ignore[misc,union-attr]
        return self.root

    def pin(self) -> HostArray:
        """Its memory, which stays where it is from now on."""
        if self.movable:
            blank = self.layout()
            memory = (
                pool.allocate(blank.shape, blank.dtype, blank.strides) if self.movable else None
            )
            with _moving:
                if self.movable and memory is not None:
                    self.root, self.movable = memory, False
        return self.root

    def deliver(self, result: HostArray) -> None:
        """Take a job's result, which nothing else may refer to."""
        blank = self.root
        if not self.guessed and (result.shape, result.dtype) != (blank.shape, blank.dtype):
            raise AiogpuError(
                f"this operation gave {result.dtype}{list(result.shape)} where "
                f"{blank.dtype}{list(blank.shape)} was expected: pass axes and sizes as "
                "Python's integers, or call it in aiogpu.to_thread()"
            )
        fits = result.strides == blank.strides  # not below, where a finalizer could then pin it
        with _moving:
            if self.guessed or (self.movable and fits):
                in_use[self.device] += result.nbytes - self.size
                self.root, self.size = result, result.nbytes
                self.movable = self.guessed = False
                return
        np.copyto(self.pin(), result)

    def problem(self, since: int) -> Outcome | None:
        """The failure that makes its values garbage, for work that was queued at that time."""
        failure = self.failure
        if failure is not None and not self.lost and failure.is_seen(since):
            failure = self.failure = None
        return failure

    def address(self, view: HostArray | None) -> int:
        """Where a view begins. Until the block is exported this is made up, since it may move."""
        if self.exported:
            return address_of(self.root if view is None else view)
        if view is None:
            return id(self) << 12
        self.ptr = self.ptr or address_of(self.root)
        return (id(self) << 12) + address_of(view) - self.ptr

    def start(self) -> int:
        return self.ptr if self.exported else self.address(None)

    def export(self, view: HostArray) -> HostArray:
        """A view for another library, which counts as sharing the memory while it keeps that."""
        if not self.exported:
            self.ptr = np.lib.array_utils.byte_bounds(self.root)[0]
            addresses.export(self)
        view = view.view()
        self.exports = (*(ref for ref in self.exports if ref() is not None), weakref.ref(view))
        return view

    def is_shared(self) -> bool:
        """Whether code that we do not see may touch it, so that work on it cannot be put off."""
        return self.borrowed or (bool(self.exports) and any(r() is not None for r in self.exports))


_FOREIGN = Block(np.empty(0), 0)
_FOREIGN.size, _FOREIGN.borrowed, _FOREIGN.exported = -1, True, True


def block_at(address: int) -> Block:
    """The exported block that holds a real address, or the one for all that is not ours."""
    block = addresses.block_at(address)
    return block if type(block) is Block else _FOREIGN
