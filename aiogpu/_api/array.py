"""`aiogpu.Array`. The stub beside this file lists its methods."""

from aiogpu._startup import started


class _OfTheBackend(type):
    def __instancecheck__(cls, value: object) -> bool:
        return cls.__subclasscheck__(type(value))

    def __subclasscheck__(cls, kind: type) -> bool:
        # Until the backend has started there are no such arrays, and asking must not start it.
        runtime = started()
        return kind is cls or (runtime is not None and issubclass(kind, runtime.backend.xp.ndarray))


class Array(metaclass=_OfTheBackend):
    """A device array of either backend, for annotations and `isinstance`.

    ::

        def normalize(x: aiogpu.Array) -> aiogpu.Array:
            return x / xp.linalg.norm(x)
    """

    __module__ = "aiogpu"

    def __init__(self, *args: object) -> None:
        raise TypeError("aiogpu.Array is only a type: write xp.empty(shape) or aiogpu.upload(host)")
