"""Keeps a large host array read-only while an upload has yet to read it."""

import contextlib
import mmap
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from aiogpu._compiler.ir import HostArray
from aiogpu._runtime.layouts import owner_of

_SAMPLES = 128
_holds: Counter[int] = Counter()  # by the id of each array that we made read-only
_lock = threading.RLock()


class ReadOnly:
    """Holds arrays, and those that they are views of, until `release`."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes  # of the upload
        self._held: dict[int, HostArray] = {}
        self._released = False

    def add(self, arrays: Iterable[HostArray]) -> None:
        with _lock:
            for array in () if self._released else (a for view in arrays for a in _chain(view)):
                if id(array) not in self._held and is_writable(array):
                    self._held[id(array)] = array
                    _holds[id(array)] += 1
                    array.flags.writeable = False

    def release(self, only_larger: bool = False) -> None:
        """With `only_larger`, release the arrays that have other elements than the upload's."""
        with _lock:
            self._released |= not only_larger
            for array in list(self._held.values()):
                if not only_larger or array.nbytes > self._nbytes:
                    del self._held[id(array)]
                    _holds[id(array)] -= 1
                    if not _holds[id(array)]:
                        del _holds[id(array)]
                        with _unlocked(array):
                            array.flags.writeable = True


def is_constant(host: HostArray) -> bool:
    """Whether no view can write it, as with a file that is mapped for reading."""
    memory = owner_of(host).base
    return isinstance(memory, bytes | mmap.mmap) and memoryview(memory).readonly


def sample(host: HostArray) -> bytes:
    """Some elements from all over it. Nothing if it cannot change, which spares a disk's wait."""
    if is_constant(host):
        return b""
    raw = host.view(f"V{host.itemsize}")  # a copy of a record would leave its padding to chance
    return raw.flat[:: host.size // _SAMPLES | 1].tobytes()


def can_be_held(host: HostArray) -> bool:
    """NumPy cannot make an array writable again if its memory's owner has no buffer protocol."""
    try:
        for array in _chain(host):
            if array.flags.writeable:
                with _lock, _unlocked(array):
                    array.flags.writeable = True
    except ValueError:
        return False
    return True


def is_writable(host: HostArray) -> bool:
    """Whether it would be, without our holds."""
    return host.flags.writeable or id(host) in _holds


def writable_view(host: HostArray) -> HostArray | None:
    """For a download, which the stream puts after the uploads that hold this memory."""
    if host.flags.writeable:
        return host.view()  # a later upload may hold the array itself
    with _lock:
        if not any(id(array) in _holds for array in _chain(host)):
            return None
        view = host.view()
        with _unlocked(view):
            view.flags.writeable = True
        return view


@contextlib.contextmanager
def _unlocked(view: HostArray) -> Iterator[None]:
    """NumPy makes a view writable only while its base is."""
    bases = [base for base in _chain(view)[1:] if id(base) in _holds]
    for base in reversed(bases):
        base.flags.writeable = True
    try:
        yield
    finally:
        for base in bases:
            base.flags.writeable = False


def _chain(array: object) -> list[HostArray]:
    chain = []
    while isinstance(array, np.ndarray):
        chain.append(array)
        array = array.base
    return chain
