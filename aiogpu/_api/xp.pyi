"""What type checkers and editors know of `xp`: all of CuPy's names, and no others."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as _np
from numpy.typing import DTypeLike, NDArray

from aiogpu._api.array import Array, Operation

_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

class _Ufunc(Operation, Protocol):
    accumulate: Operation
    outer: Operation
    reduce: Operation
    reduceat: Operation
    def at(self, a: Array, indices: Any, b: Any = None, /) -> None: ...

_ufunc: _Ufunc
_operation: Operation
_function: Callable[..., Any]
_any: Any

ndarray = Array

def array(obj: Any, dtype: DTypeLike | None = None, **options: Any) -> Array: ...
def asarray(
    a: Any, dtype: DTypeLike | None = None, order: str | None = None, **options: Any
) -> Array: ...
def asnumpy(a: Any, stream: Any = None, order: str = "C", out: Any = None) -> NDArray[Any]: ...
def empty(shape: _Shape, dtype: DTypeLike | None = ..., order: str = "C") -> Array: ...
def full(
    shape: _Shape, fill_value: Any, dtype: DTypeLike | None = None, order: str = "C"
) -> Array: ...
def ones(shape: _Shape, dtype: DTypeLike | None = ..., order: str = "C") -> Array: ...
def zeros(shape: _Shape, dtype: DTypeLike | None = ..., order: str = "C") -> Array: ...

bool = _np.bool_
bool_ = _np.bool_
complex128 = _np.complex128
complex64 = _np.complex64
complexfloating = _np.complexfloating
dtype = _np.dtype
e = _np.e
euler_gamma = _np.euler_gamma
finfo = _np.finfo
float16 = _np.float16
float32 = _np.float32
float64 = _np.float64
floating = _np.floating
iinfo = _np.iinfo
index_exp = _np.index_exp
inf = _np.inf
int16 = _np.int16
int32 = _np.int32
int64 = _np.int64
int8 = _np.int8
integer = _np.integer
intp = _np.intp
nan = _np.nan
newaxis = _np.newaxis
number = _np.number
pi = _np.pi
s_ = _np.s_
uint16 = _np.uint16
uint32 = _np.uint32
uint64 = _np.uint64
uint8 = _np.uint8

abs = absolute = acos = acosh = add = arccos = arccosh = arcsin = arcsinh = arctan = _ufunc
arctan2 = arctanh = asin = asinh = atan = atan2 = atanh = bitwise_and = bitwise_count = _ufunc
bitwise_invert = bitwise_left_shift = bitwise_not = bitwise_or = bitwise_right_shift = _ufunc
bitwise_xor = cbrt = ceil = conj = conjugate = copysign = cos = cosh = deg2rad = degrees = _ufunc
divide = equal = exp = exp2 = expm1 = fabs = float_power = floor = floor_divide = fmax = _ufunc
fmin = fmod = gcd = greater = greater_equal = heaviside = hypot = invert = isfinite = isinf = _ufunc
isnan = lcm = ldexp = left_shift = less = less_equal = log = log10 = log1p = log2 = _ufunc
logaddexp = logaddexp2 = logical_and = logical_not = logical_or = logical_xor = matmul = _ufunc
maximum = minimum = mod = multiply = negative = nextafter = not_equal = positive = pow = _ufunc
power = rad2deg = radians = reciprocal = remainder = right_shift = rint = sign = signbit = _ufunc
sin = sinh = sqrt = square = subtract = tan = tanh = true_divide = trunc = _ufunc

all = allclose = amax = amin = angle = any = append = apply_along_axis = _operation
apply_over_axes = arange = argmax = argmin = argpartition = argsort = argwhere = around = _operation
array_equal = array_equiv = asanyarray = asarray_chkfinite = ascontiguousarray = _operation
asfortranarray = astype = bartlett = bincount = blackman = broadcast_to = choose = clip = _operation
column_stack = compress = concat = concatenate = convolve = copy = corrcoef = correlate = _operation
count_nonzero = cov = cross = cumprod = cumsum = cumulative_prod = cumulative_sum = _operation
delete = diag = diagflat = diagonal = diff = digitize = dot = dstack = ediff1d = einsum = _operation
empty_like = expand_dims = extract = eye = fix = flatnonzero = flip = fliplr = flipud = _operation
from_dlpack = frombuffer = fromfile = fromfunction = fromiter = fromstring = full_like = _operation
genfromtxt = hamming = hanning = hstack = i0 = identity = imag = inner = interp = _operation
isclose = iscomplex = isin = isneginf = isposinf = isreal = kaiser = kron = lexsort = _operation
linspace = loadtxt = logspace = matrix_transpose = max = mean = median = min = moveaxis = _operation
nan_to_num = nanargmax = nanargmin = nancumprod = nancumsum = nanmax = nanmean = _operation
nanmedian = nanmin = nanprod = nanstd = nansum = nanvar = ones_like = outer = packbits = _operation
pad = partition = percentile = permute_dims = piecewise = polyadd = polymul = polysub = _operation
polyval = prod = ptp = quantile = ravel = ravel_multi_index = real = real_if_close = _operation
repeat = require = reshape = resize = roll = rollaxis = roots = rot90 = round = _operation
searchsorted = select = setdiff1d = setxor1d = sinc = sort = sort_complex = _operation
squeeze = stack = std = sum = swapaxes = take = take_along_axis = tensordot = tile = _operation
trace = transpose = trapezoid = tri = tril = trim_zeros = triu = union1d = _operation
unique_values = unpackbits = unwrap = vander = var = vdot = vstack = zeros_like = _operation

# These give several arrays, or none.
array2string = array_repr = array_split = array_str = atleast_1d = atleast_2d = _function
atleast_3d = average = base_repr = binary_repr = broadcast_arrays = broadcast_shapes = _function
can_cast = common_type = copyto = diag_indices = diag_indices_from = divmod = dsplit = _function
fill_diagonal = format_float_positional = format_float_scientific = frexp = _function
get_printoptions = gradient = histogram = histogram2d = histogramdd = hsplit = indices = _function
intersect1d = iscomplexobj = isdtype = isfortran = isrealobj = isscalar = issubdtype = _function
iterable = ix_ = load = mask_indices = may_share_memory = meshgrid = min_scalar_type = _function
mintypecode = modf = ndim = nonzero = place = poly = polyfit = printoptions = _function
promote_types = put = put_along_axis = putmask = result_type = save = savetxt = savez = _function
savez_compressed = set_printoptions = shape = shares_memory = show_config = size = split = _function
tril_indices = tril_indices_from = triu_indices = triu_indices_from = typename = unique = _function
unique_all = unique_counts = unique_inverse = unravel_index = vsplit = where = _function

class fft:
    fft = fft2 = fftfreq = fftn = fftshift = hfft = ifft = ifft2 = ifftn = ifftshift = _operation
    ihfft = irfft = irfft2 = irfftn = rfft = rfft2 = rfftfreq = rfftn = _operation
    config = _any

class linalg:
    cholesky = cond = cross = det = eigvals = eigvalsh = inv = matmul = matrix_power = _operation
    matrix_rank = matrix_transpose = norm = pinv = solve = tensorinv = _operation
    tensorsolve = _operation
    eig = eigh = lstsq = qr = slogdet = svd = _function
    LinAlgError = tensordot = _any

class random:
    beta = binomial = chisquare = choice = dirichlet = exponential = f = gamma = _operation
    geometric = gumbel = hypergeometric = laplace = logistic = lognormal = logseries = _operation
    multinomial = multivariate_normal = negative_binomial = noncentral_chisquare = _operation
    noncentral_f = normal = pareto = permutation = poisson = power = rand = randint = _operation
    randn = random = random_integers = random_sample = ranf = rayleigh = sample = _operation
    standard_cauchy = standard_exponential = standard_gamma = standard_normal = _operation
    standard_t = triangular = uniform = vonmises = wald = weibull = zipf = _operation
    bytes = default_rng = seed = shuffle = _function
    BitGenerator = Generator = MRG32k3a = Philox4x3210 = RandomState = XORWOW = _any
    get_random_state = reset_states = set_random_state = _any

# The rest of CuPy's names. The CPU backend lacks many, such as `cuda`.
AxisError = ComplexWarning = DataSource = ElementwiseKernel = Inf = Infinity = _any
ModuleDeprecationWarning = NAN = NINF = NZERO = NaN = PINF = PZERO = RankWarning = RawKernel = _any
RawModule = ReductionKernel = TooHardError = VisibleDeprecationWarning = alltrue = asfarray = _any
broadcast = byte = byte_bounds = c_ = cdouble = cfloat = clear_memo = complex_ = csingle = _any
cublas = cuda = cumproduct = disable_experimental_feature_warning = disp = double = _any
exceptions = find_common_type = flatiter = float_ = format_parser = fromDlpack = fuse = _any
generic = get_array_module = get_array_wrap = get_default_memory_pool = _any
get_default_pinned_memory_pool = half = in1d = inexact = infty = int_ = intc = is_available = _any
issctype = issubclass_ = issubsctype = lib = long = longlong = make_aligned_dtype = memoize = _any
mgrid = msort = ndindex = obj2sctype = ogrid = poly1d = polynomial = product = r_ = round_ = _any
row_stack = safe_eval = sctype2char = set_string_function = short = signedinteger = single = _any
singlecomplex = sometrue = testing = trapz = typing = ubyte = ufunc = uint = uintc = uintp = _any
ulong = ulonglong = unsignedinteger = ushort = vectorize = who = _any
