"""What every loop and thread of the process shares."""

import threading

from aiogpu._runtime.backend import Backend, Place, Stream
from aiogpu._runtime.dependencies import Dependencies


class Runtime:
    """A backend, and the streams that closed loops have left for later ones."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.dependencies = Dependencies()
        self._unowned: list[Stream] = []
        self._lock = threading.RLock()

    def lease(self, place: Place) -> Stream:
        """An idle stream that no loop owns."""
        with self._lock:
            for stream in self._unowned:
                if stream.place == place and not stream.busy():
                    self._unowned.remove(stream)
                    return stream
        return self.backend.new_stream(place)

    def restock(self, streams: list[Stream]) -> None:
        with self._lock:
            self._unowned += streams
