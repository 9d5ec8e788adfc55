"""Refuses what NumPy takes and CuPy does not, so that a program tested here also runs on a GPU."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from aiogpu._cpu.arrays import ndarray
from aiogpu._cpu.names import SHARED, words

_AS_ON_A_GPU = "on a GPU, so the CPU backend refuses it too"


def _by_name(table: dict[str, str]) -> defaultdict[str, frozenset[str]]:
    found = defaultdict[str, frozenset[str]](frozenset)
    for names, text in table.items():
        for name in names.split():
            found[name] |= words(text)
    return found


_UFUNC_METHODS = {
    "accumulate": words("add multiply"),
    "at": words("add bitwise_and bitwise_or bitwise_xor maximum minimum subtract"),
    "reduce": words("add multiply"),
    "reduceat": words("add"),
}
_UFUNC_OPTIONS = words("order signature subok where")
_OPTIONS = words("correction initial like orthogonalize stable where workers")
_OPTIONS_BY_NAME = _by_name(
    {
        "arange array asanyarray asarray astype empty eye full full_like linspace": "device",
        "ones ones_like zeros zeros_like fftfreq rfftfreq": "device",
        "nanstd nanvar std var": "mean",
        "percentile quantile": "weights",
        "matrix_rank pinv svd": "hermitian rtol",
        "argpartition isin partition": "kind",
        "lexsort trim_zeros": "axis",
        "cholesky": "upper",
        "clip": "max min",
        "count_nonzero entropy trim_mean": "keepdims",
        "entropy trim_mean": "nan_policy",
        "gaussian_filter1d": "radius",
        "indices": "sparse",
        "take": "mode",
        "unique": "sorted",
        "unpackbits": "count",
    }
)

# Parameters of these names take device arrays only...
_OPERANDS = words("""
    A a a1 a2 a_max a_min ar ar1 ar2 array ary b condition element fp in1 in2 input labels m mask
    prototype src structure test_elements v weights x x1 x2 xp y z
""")
# ...but for these functions, which CuPy lets convert a list or a host array.
_CONVERT = words("""
    allclose array around asanyarray asarray asarray_chkfinite average bandwidth beta choice
    compress csd czt diag diff extract fftshift gauss_spline ifftshift imag isclose iscomplex
    iscomplexobj isreal isrealobj isscalar iterable iterate_structure lu_factor min_scalar_type ndim
    place polyval put real require resize round shape tile tril triu unwrap vander
    append block_diag chirp cross decimate einsum find_peaks label periodogram resample
    resample_poly spectrogram stft welch
""")
# It converts parameters of these names in any function...
_CONVERTED = words("bins footprint indices obj q zi")
SETTINGS = words("""
    axes indices_or_sections offset output_shape pad_width range reps s shape shift sigma size zoom
""")
"""It reads these on the host, from any sequence."""
# ...and never these.
_OPERANDS_BY_NAME = _by_name(
    {
        "affine_transform map_coordinates": "coordinates matrix",
        "center_of_mass mean standard_deviation sum sum_labels variance": "index",
        "choose": "choices",
        "compress": "a",
        "delete extract": "arr",
        "digitize": "bins",
        "entropy": "pk qk",
        "hilbert medfilt": "volume x",
        "label": "input",
        "lexsort": "keys",
        "lfilter lfilter_zi lfiltic sosfilt sosfilt_zi": "a b sos",
        "polyval": "p",
        "toeplitz": "c r",
    }
)
_REPEATED = words("binary_closing binary_dilation binary_erosion binary_opening")
_TAKE_NUMBERS = words("array_equiv kron")
_IS_STRICT = re.compile(r"numpy(\.fft|\.linalg)?|scipy\..*")
_OPERANDS_OF_SIGNAL = words("in1 in2")  # most of its functions convert


def _at(ufunc: str, a: Any, *_: Any) -> str | None:
    is_sum = ufunc == "add"
    types = "iI" if ufunc == "subtract" else "iIlLqQ" + "fd" * ("bit" not in ufunc) + "e" * is_sum
    if a.dtype.char in types:
        return None
    return f"{ufunc}.at() takes no {a.dtype} {_AS_ON_A_GPU}. Use add.at(), on 32 or 64 real bits"


def _morphology(function: Callable[..., Any], *args: Any, **kwargs: Any) -> str | None:
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if given.get("iterations", 1) == 1 or given.get("brute_force"):
        return None
    return f"`iterations` is not offered without brute_force=True {_AS_ON_A_GPU}"


def _convolution(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> str | None:
    if method != "auto" or np.ndim(in1) < 2:
        return None
    return f'there is no method="auto" for several axes {_AS_ON_A_GPU}. Pass "fft" or "direct"'


def _choice(a: Any, size: Any = None, replace: bool = True, p: Any = None) -> str | None:
    if size is not None and (replace or p is None):
        return None
    return f"choice() needs a size, and takes no `p` with replace=False, {_AS_ON_A_GPU}"


def check_name(owner: str, name: str) -> None:
    """`owner` is a module's name, or a class's."""
    if owner in SHARED and name not in SHARED[owner]:
        raise AttributeError(
            f"there is no {owner}.{name} for device arrays {_AS_ON_A_GPU}. "
            "Use the host's own on downloaded arrays"
        )


class Rules:
    """What CuPy's counterpart of one function does not take."""

    def __init__(
        self, function: Callable[..., Any], module: str, parameters: tuple[str, ...]
    ) -> None:
        self.name = name = getattr(function, "__name__", "")
        self.lacks: Callable[..., str | None] | None = None
        """Takes a call's arguments, and says why CuPy does not."""
        self.options = _OPTIONS | _OPTIONS_BY_NAME[name]
        operands = _OPERANDS_OF_SIGNAL if module.startswith("scipy.signal") else _OPERANDS
        owner = getattr(function, "__self__", None)
        if isinstance(function, np.ufunc):
            self.options, operands = _UFUNC_OPTIONS, frozenset(parameters)
        elif isinstance(owner, np.ufunc):
            operands = words("array")
            if name in _UFUNC_METHODS and owner.__name__ not in _UFUNC_METHODS[name]:
                self.lacks = lambda *_, **__: (
                    f"there is no {owner.__name__}.{name}() {_AS_ON_A_GPU}. Write it with other "
                    "functions, such as max() for maximum.reduce(), or as a kernel"
                )
            elif name == "at":
                self.lacks = partial(_at, owner.__name__)
        elif name in _CONVERT or not _IS_STRICT.fullmatch(module):
            operands = frozenset()
        if name in _REPEATED:
            self.lacks = partial(_morphology, function)
        elif name in ("convolve", "correlate") and module.startswith("scipy.signal"):
            self.lacks = _convolution
        elif name == "choice":
            self.lacks = _choice
        if module == "numpy.fft":
            self.options |= {"out"}
        elif name == "copyto":
            self.options -= {"where"}
        elif function is np.ndarray.clip:
            self.options -= {"max", "min"}
        if _IS_STRICT.fullmatch(module):
            operands |= _OPERANDS_BY_NAME[name]
        self.operands = operands - {"out"}
        self.converts_all = name in _CONVERT
        self.converts = self.converts_all or not (_CONVERTED | SETTINGS).isdisjoint(parameters)
        first = {*parameters[:1]} & self.operands
        self.needs_array = first <= {"a", "ar", "input"} and first and name not in _TAKE_NUMBERS
        self.counts = words({"numpy": "shape", "numpy.random": "size"}.get(module, ""))
        sorts = function in (np.ndarray.sort, np.ndarray.partition)
        self.in_place = parameters[0] if sorts else None
        watched = (
            self.operands | self.counts | self.options | {"bins", "kind", "mode", self.in_place}
        )
        self.positions = [(n, p) for n, p in enumerate(parameters) if p in watched]

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.lacks and (reason := self.lacks(*args, **kwargs)):
            raise NotImplementedError(reason)
        if self.needs_array and args and type(args[0]) in (int, float, complex, bool):
            raise TypeError(
                f"{self.name}() takes no number for an array {_AS_ON_A_GPU}. Write xp.asarray(n)"
            )
        for position, parameter in self.positions:
            if position >= len(args):
                break
            self._check(parameter, args[position])
        for parameter, value in kwargs.items():
            self._check(parameter, value)

    def takes_host(self, parameter: str | None) -> bool:
        return parameter not in self.operands and (self.converts_all or parameter in _CONVERTED)

    def _check(self, parameter: str, value: Any) -> None:
        if parameter in self.options:
            raise TypeError(f"{self.name}() takes no `{parameter}` {_AS_ON_A_GPU}")
        if parameter == self.in_place and not value.flags.c_contiguous:
            raise NotImplementedError(
                f"a non-contiguous array has no {self.name}() in place {_AS_ON_A_GPU}. "
                f"Write x[...] = xp.{self.name}(x)"
            )
        if parameter == "kind" and self.name.endswith("sort") and value not in (None, "stable"):
            raise ValueError(f"kind={value!r} is not offered {_AS_ON_A_GPU}. Every sort is stable")
        if type(value) is str and (parameter == "bins" or (self.name, value) == ("pad", "median")):
            raise ValueError(f"{parameter}={value!r} is not offered {_AS_ON_A_GPU}")
        if parameter in self.operands and type(value) in (list, tuple, range):
            raise TypeError(
                f"{self.name}() takes no {type(value).__name__} for an array {_AS_ON_A_GPU}. "
                "Write xp.asarray(values)"
            )
        if parameter in self.counts and ndarray in map(type, _items(value)):
            raise TypeError(
                f"{self.name}() takes no device array as its {parameter} {_AS_ON_A_GPU}. "
                "Write int(n), which waits for the value"
            )


def _items(value: Any) -> Any:
    return value if type(value) in (tuple, list) else [value]


def refuse_mixture(values: Any) -> None:
    """`values` are to become one array."""

    def on_device(value: Any) -> set[bool]:
        if {ndarray, tuple, list}.isdisjoint(map(type, _items(value))):
            return {False}
        return {True} if type(value) is ndarray else set().union(*map(on_device, value))

    if len(on_device(values)) > 1:
        raise TypeError(
            f"a list cannot mix device arrays with host values {_AS_ON_A_GPU}. "
            "Convert each value with xp.asarray()"
        )
