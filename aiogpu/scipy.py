"""SciPy's functions over device arrays: `cupyx.scipy` on a GPU, and SciPy itself on the CPU.

Both backends offer the functions that CuPy has. ::

    from aiogpu.scipy import ndimage

    blurred = await aiogpu.launch(ndimage.gaussian_filter, image, 2.0)
"""

import sys
from types import ModuleType
from typing import Any

from aiogpu._startup import runtime

__all__ = ["fft", "linalg", "ndimage", "signal", "special", "stats"]
__path__: list[str] = []  # so that `import aiogpu.scipy.fft` finds the modules below


class _Submodule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._target(), name)

    def __dir__(self) -> list[str]:
        return dir(self._target())

    def _target(self) -> Any:
        return runtime().backend.scipy(self.__name__.rpartition(".")[2])


def _submodule(name: str) -> Any:
    return sys.modules.setdefault(f"{__name__}.{name}", _Submodule(f"{__name__}.{name}"))


fft, linalg, ndimage, signal, special, stats = map(_submodule, __all__)
