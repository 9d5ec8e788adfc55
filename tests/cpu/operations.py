"""Everyday operations, as expressions over the arrays of `operands`."""

import numpy as np

READS = """
x + y; 2 * x; -x; x > y; x ** 2; divmod(x, y); x + v[:14]; xp.sin(x); xp.add(x, y, dtype="f")
x @ y.T; x.T @ y; xp.dot(v, v); xp.einsum("ij,kj->ik", x, y); xp.tensordot(x, y, 2); xp.outer(v, v)
x.sum(); x.mean(0); x.max(1, keepdims=True); x.argmin(0); x.std(ddof=1); xp.add.reduce(x); xp.ptp(x)
xp.median(x, 0); xp.percentile(x, [10, 90], 1); xp.linalg.norm(x); xp.allclose(x, y); np.sum(x, 1)
x.cumsum(); xp.cumprod(x, 0); xp.multiply.accumulate(x); xp.diff(x, 2); xp.gradient(x); xp.sort(x)
x.argsort(0); xp.partition(v, 20); xp.searchsorted(v, x); x.copy(); x.astype("f"); x.flatten("F")
xp.copy(x.T); x[::2].copy("F"); xp.zeros_like(x); xp.ones_like(x, bool, shape=(9, 2))
x.T.reshape(-1, 7) + 0; x.T.ravel() + 0; xp.asarray(x, "f"); xp.array([x, y]); xp.roll(x, 11, 0)
xp.concatenate([x, y]); xp.stack([x, y], 1); xp.hstack([v, v[:11]]); xp.pad(x, 12); xp.tile(v, 3)
xp.where(x > y, x, 0); x.clip(0.2, y); x.round(2); xp.triu(x, -10); x.repeat(2, 0)
x[i]; x[i, 1:]; x[[1, 20], [2, 13]]; x.take(i); xp.interp(x, v, v); xp.convolve(v, v[:12], "valid")
xp.fft.fft(x); xp.fft.rfft(v); xp.fft.irfft(x, 45); xp.fft.fftn(x + 1j); xp.fft.fftshift(x)
xp.linalg.solve(s, s); xp.linalg.inv(s); xp.linalg.svd(x, False); xp.linalg.eigh(s); xp.linalg.qr(x)
xp.linalg.cholesky(s); xp.linalg.slogdet(s); xp.histogram(x, 30); xp.meshgrid(v, x[0]); xp.cov(x)
sp.ndimage.gaussian_filter(x, 2); sp.ndimage.median_filter(x, 3); sp.fft.dct(x); sp.special.erf(x)
sp.signal.fftconvolve(x, y); sp.linalg.lu_factor(s); sp.stats.zscore(x); xp.full_like(x, x[0, 0])
sp.signal.filtfilt(v[:3], v[3:4], v); sp.special.logsumexp(x, 0); xp.nan_to_num(x)
xp.histogram(x, v); xp.histogram(x, np.linspace(0, 1, 30)); xp.allclose(x, np.ones(14)); xp.diag(x)
xp.take(x, list(range(99))); xp.quantile(x, [n / 99 for n in range(99)])
"""
# Their shapes are waited for.
SHAPED_LATER = """
x[x > 0.5]; xp.nonzero(x > y); xp.unique(x); xp.bincount(i, v[:25]); xp.kron(x, y); xp.append(s, s)
sp.ndimage.zoom(x, 1.5); xp.sort(x[x > 0.5] * 2).cumsum(); xp.linalg.eigvals(s); x.flat[3:40:2]
xp.packbits(x > y); sp.signal.welch(v, nperseg=16); xp.unique(x, return_counts=True)
xp.diag(v, -12); xp.diag(x, -9); xp.diag(x.T, 10); xp.diag(x, k=-6)
"""
# What they return is known only when they have run.
WAIT = """
sp.ndimage.label(x > 0.5); sp.signal.find_peaks(v, height=0.1)
xp.apply_along_axis(lambda row: row.max() - row, 1, x); x.tolist()
xp.vectorize(lambda a: a + 1)(x); sp.ndimage.center_of_mass(x, x > 0.5, xp.unique(i)[1:2])
"""
WRITES = """
x.__iadd__(y); xp.add(y, 1, x); xp.add(y, 1, out=(x,))
xp.divmod(y, 0.3, y.copy(), x); xp.add.at(x, i, 1); xp.add.accumulate(y, 0, None, x); x.fill(3)
xp.add.reduce(y, 0, None, x[0]); y.sum(0, None, x[1]); xp.cumsum(y, 0, out=x); y.clip(0, 0.5, x)
xp.matmul(y, s, out=x); x.__imatmul__(s); xp.concatenate([y[:3], y[3:]], 0, x); y.round(1, x)
xp.take(y, i[:21], 0, x); xp.einsum("ij->ij", y, out=x); np.multiply(y, 2, out=x)
x.put(i, 5); xp.put(x, i, 5); xp.place(x, y > 0.5, 2); xp.putmask(x, y > 0.5, y)
xp.copyto(x, y); xp.copyto(dst=x, src=y, where=y > 0.5); xp.fill_diagonal(x, 7); x.byteswap(True)
xp.put_along_axis(x, i[:14][None], 9, 0); x.__setitem__(2, y[0]); x.__setitem__(i, 4)
x.__setitem__(y > 0.5, 0); x.__setitem__(np.s_[::2, 1], v[:11]); x.flat.__setitem__(3, 8)
setattr(x, "flat", 6); setattr(x, "real", y); x.T[1:].fill(2)
xp.random.RandomState(1).shuffle(x)
sp.ndimage.gaussian_filter(y, 1, output=x); sp.ndimage.laplace(y, x); sp.special.erf(y, x)
xp.median(x, overwrite_input=True, axis=1); xp.asarray(x).fill(1)
xp.astype(x, float, copy=False).fill(1); xp.nan_to_num(x.__itruediv__(y > 0.5), False, 0, 5)
"""
WRITES_IN_C_ORDER = "x.sort(); x.sort(0); x.partition(3)"


def operands(layout="C", seed=0):
    random = np.random.default_rng(seed)
    x, y = (random.random((21, 14)).copy(layout) for _ in range(2))
    s = random.random((14, 14))
    v, i = np.sort(random.random(37)), random.integers(0, 14, 25)
    return {"x": x, "y": y, "s": s @ s.T + np.eye(14), "v": v, "i": i}
