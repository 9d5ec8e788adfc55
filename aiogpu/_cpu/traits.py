"""What has to be known of NumPy's and SciPy's functions before they run. The tables go by name."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._cpu.jobs import BRIEF
from aiogpu._cpu.names import words
from aiogpu._cpu.refusals import Rules

# They look only at their arrays' layouts.
FACTS = words("""
    can_cast common_type empty_like iscomplexobj isfortran isrealobj isscalar iterable ndim
    result_type shape size
""")
VIEWS = FACTS | words("""
    array_split as_strided atleast_1d atleast_2d atleast_3d broadcast_arrays broadcast_to diagonal
    dsplit expand_dims flip fliplr flipud hsplit imag matrix_transpose may_share_memory
    moveaxis permute_dims real rollaxis rot90 shares_memory sliding_window_view split squeeze
    swapaxes transpose view vsplit
""")
VIEWS_OF_MANY = words("""
    atleast_1d atleast_2d atleast_3d broadcast_arrays can_cast common_type may_share_memory
    result_type shares_memory
""")
WRITES_FIRST = words("""
    at copyto fill fill_diagonal place put put_along_axis putmask setitem shuffle
""")
METHODS_THAT_WRITE = words("partition sort")  # the functions of these names copy
OUTPUTS = words("distances out output")
TAKES_HOST = words("""
    array asanyarray asarray ascontiguousarray asfortranarray frombuffer fromfile genfromtxt load
    loadtxt save savez savez_compressed
""")
_ASKS = FACTS - {"empty_like"}
# CuPy gives their callbacks device arrays.
CALLS_BACK = words("apply_along_axis apply_over_axes fromfunction mask_indices pad piecewise")
# CuPy's other functions give C order, whatever their arguments have.
_KEEPS_ORDER = TAKES_HOST | words("""
    astype byteswap copy empty empty_like eye full full_like gradient nan_to_num ones ones_like
    pad require roll tile unwrap zeros zeros_like
""")

# Given its arrays' layouts, no value in them changes the layout of such a function's result.
EXACT = words("""
    accumulate all allclose amax amin angle any append argmax argmin argpartition argsort around
    array array_equal array_equiv astype average choose clip column_stack concat concatenate
    conj conjugate convolve copy copyto corrcoef correlate count_nonzero cov cross cumprod cumsum
    cumulative_prod cumulative_sum diagflat diff digitize dot dstack ediff1d einsum fill
    fill_diagonal fix flatten getitem gradient hstack i0 inner interp isclose iscomplex isin
    isneginf isposinf isreal kron lexsort matmul max mean median meshgrid min nan_to_num
    nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod
    nanstd nansum nanvar outer partition percentile place polyval prod ptp put
    put_along_axis putmask quantile reduce reduceat roll round searchsorted select setitem shuffle
    sinc sort sort_complex stack std sum take take_along_axis tensordot trace trapezoid tril triu
    unpackbits unwrap vander var vdot vstack at
    cholesky cond det eigh eigvalsh inv matrix_power norm pinv qr slogdet
    solve svd expm lu_factor lu_solve solve_triangular
    affine_transform binary_closing binary_dilation binary_erosion binary_fill_holes binary_opening
    convolve1d correlate1d distance_transform_edt gaussian_filter gaussian_filter1d
    gaussian_gradient_magnitude gaussian_laplace grey_closing grey_dilation grey_erosion
    grey_opening laplace map_coordinates maximum_filter maximum_filter1d median_filter
    minimum_filter minimum_filter1d percentile_filter prewitt rank_filter shift sobel spline_filter
    uniform_filter uniform_filter1d
    convolve2d correlate2d detrend fftconvolve hilbert lfilter medfilt oaconvolve
    entropy log_softmax logsumexp softmax zmap zscore
    binary_hit_or_miss binary_propagation black_tophat block_diag circulant fourier_ellipsoid
    fourier_gaussian fourier_shift fourier_uniform hankel hilbert2 lambertw lu medfilt2d polygamma
    morphological_gradient morphological_laplace resample row_stack sawtooth sosfilt square
    spline_filter1d toeplitz white_tophat wiener zeta filtfilt sosfiltfilt savgol_filter
""")
# These give views or copies, whatever the values and the strides.
SOMETIMES_VIEWS = words("around einsum meshgrid round")
EXACT_FOR_ONE_ARRAY = words("pad repeat resize tile")
# Their numbers say how large the result is.
MAKERS = words("""
    arange bartlett blackman eye fftfreq full hamming hanning identity indices kaiser
    linspace logspace ones rfftfreq tri tril_indices triu_indices
""")
_GROWS = MAKERS | words("""
    affine_transform bincount full_like histogram ones_like pad repeat resample resample_poly resize
    tile zoom
""")
# They take about a nanosecond an element.
SIMPLE = words("""
    absolute add all amax amin any astype bitwise_and bitwise_or bitwise_xor conjugate copy divide
    dot equal greater greater_equal invert less less_equal logical_and logical_not logical_or matmul
    max maximum mean min minimum multiply negative not_equal square subtract sum vdot where
    clip concatenate diff flatten hstack roll stack vstack
""")
_QUADRATIC = words("""
    convolve corrcoef correlate cov diag diagflat einsum inner isin kron meshgrid outer polyval
    roots tensordot vander
""")
# A trial run would have effects, or could not tell whether the result is a view.
_NO_TRIAL = words(
    "dump real_if_close require save savetxt savez savez_compressed tofile trim_zeros"
)

# NumPy has signatures for its compiled functions only from 2.4.
_PARAMETERS = {
    "accumulate": "array axis dtype out",
    "bincount": "x weights minlength",
    "concatenate": "arrays axis out",
    "copyto": "dst src casting where",
    "dot": "a b out",
    "outer": "A B",
    "reduce": "array axis dtype out",
    "reduceat": "array indices axis dtype out",
    "where": "condition x y",
    **dict.fromkeys(words("empty zeros"), "shape dtype order"),
    **dict.fromkeys(words("inner vdot"), "a b"),
    **dict.fromkeys(words("packbits putmask unpackbits"), "a"),
    **dict.fromkeys(words("array asarray astype at flatten lexsort ravel_multi_index"), ""),
    **dict.fromkeys(words("ascontiguousarray asfortranarray unravel_index"), ""),
}


class Traits:
    """What the tables and its signature say of one function."""

    def __init__(self, function: Callable[..., Any], module: str, draws: bool = False) -> None:
        self.name = name = getattr(function, "__name__", type(function).__name__)
        self.draws = draws  # from a random generator
        method = getattr(function, "__objclass__", None) is np.ndarray
        numpys = not module.startswith("scipy")
        fft = ".fft" in module
        self.view = numpys and name in VIEWS
        self.writes_first = name in WRITES_FIRST or (method and name in METHODS_THAT_WRITE)
        self.takes_host = (numpys and name in TAKES_HOST | _ASKS) or ".testing" in module
        self.calls_back = numpys and name in CALLS_BACK
        self.keeps_order = fft or module.endswith(("linalg", "object")) or name in _KEEPS_ORDER
        self.keeps_order &= not isinstance(function, np.ufunc) and name != "norm"
        self.maker = draws or not numpys or name in MAKERS
        self.grows = draws or fft or name in _GROWS or ".windows" in module
        self.exact = draws or fft or ".windows" in module
        self.exact |= name in EXACT or isinstance(function, np.ufunc)
        self.keeps_arrays = module == "object" and not self.exact
        self.has_trial = not (name in _NO_TRIAL or ".testing" in module or self.keeps_arrays)
        self.runs_users_code = False
        # SciPy's functions check values too, so their errors on stand-ins prove nothing.
        self.checks_only_layouts = (numpys or fft) and name != "place"
        self.scipys = not numpys
        costly = ".linalg" in module or name in _QUADRATIC or not (numpys or fft)
        self.brief = BRIEF // 16 if costly else BRIEF // 4  # elements, in all of its arrays
        if numpys and name in SIMPLE:
            self.brief = BRIEF * 4
        self.parameters = _parameters(function, name)
        if self.parameters is None and method and hasattr(np, name):
            self.parameters = _parameters(getattr(np, name), name)
        self.rules = Rules(function, module, self.parameters or ())
        self.outputs = OUTPUTS | {"indices"} if name.startswith("distance_") else OUTPUTS

        risky = (n for n, p in enumerate(self.parameters or ()) if p in self.outputs or _is_flag(p))
        self.harmless = next(risky, sys.maxsize) if self.parameters is not None else 0
        """How many arguments a call can have by position and be sure to write none."""
        if self.writes_first:
            self.harmless = 0

    def is_exact(self, args: tuple[Any, ...], kwargs: dict[str, Any], arrays: int) -> bool:
        name = self.name
        if name == "where":
            return len(args) == 3
        if name == "diag":  # any but the main one may end at either edge
            return len(args) == 1 and not kwargs
        if name == "arange":
            return len(args) < 3 and set(kwargs) <= {"dtype"} and all(type(n) is int for n in args)
        if name.startswith("histogram"):
            return arrays == 1 or name == "histogram"
        if name in MAKERS:
            return not name.endswith("_indices") and (not arrays or name in ("full", "linspace"))
        return self.exact or (name in EXACT_FOR_ONE_ARRAY and arrays == 1)

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments that a call may write."""
        if self.parameters is None:
            return [*args, *kwargs.values()]
        first = args[:1] or [kwargs.get(name) for name in self.parameters[:1]]
        found = list(first) if self.writes_first else []
        for name, value in (*zip(self.parameters, args, strict=False), *kwargs.items()):
            if name in self.outputs:
                found.append(value)
            elif name.startswith("overwrite") and value:
                return [*args, *kwargs.values()]
            elif (name == "inplace" and value) or (name == "copy" and self._in_place(value)):
                found += first
        return found

    def _in_place(self, copy: object) -> bool:
        return self.name == "nan_to_num" and not copy


def _is_flag(parameter: str) -> bool:
    return parameter.startswith("overwrite") or parameter in ("copy", "inplace")


def _parameters(function: Callable[..., Any], name: str) -> tuple[str, ...] | None:
    """The names of those that can be given by position. None if they cannot be found."""
    if isinstance(function, np.ufunc):
        return (*[f"x{n}" for n in range(function.nin)], *["out"] * function.nout)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return tuple(_PARAMETERS[name].split()) if name in _PARAMETERS else None
    names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    # Some compiled methods take `out` by position although their signatures do not say so.
    return names if any(p.kind == p.VAR_POSITIONAL for p in parameters) else (*names, *["out"] * 3)
