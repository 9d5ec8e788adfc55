"""What every loop and thread of the process shares."""

import threading

from aiogpu._runtime.backend import Backend
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.places import Place
from aiogpu._runtime.streams import Stream


class Runtime:
    """A backend, and the streams that closed loops and ended threads have left for later ones."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.host = Block()
        """All host memory, in which transfers use regions."""
        self.active: object = None
        """The state that began the latest operation, if its next needs no preparation."""
        self._unowned: list[Stream] = []
        self._lock = threading.RLock()

    def take_stream(self, place: Place) -> Stream:
        """An idle stream that no loop or thread owns."""
        with self._lock:
            for stream in self._unowned:
                if stream.place == place and not stream.busy():
                    self._unowned.remove(stream)
                    return stream
        return self.backend.new_stream(place)

    def restock(self, streams: list[Stream]) -> None:
        with self._lock:
            self._unowned += streams
