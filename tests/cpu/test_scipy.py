"""`aiogpu.scipy` gives SciPy's results, as device arrays."""

import aiogpu.scipy.special
import numpy as np
import pytest
import scipy

import aiogpu

pytestmark = [
    pytest.mark.backends("cpu", "cuda"),
    pytest.mark.usefixtures("installed"),
    pytest.mark.one_loop,
    pytest.mark.filterwarnings("ignore::FutureWarning"),  # CuPy's, about its experimental parts
]

PIPELINES = {
    "fft": lambda sp, x: sp.fft.dct(sp.fft.irfft(sp.fft.rfft(x))),
    "linalg": lambda sp, x: sp.linalg.lu_solve(sp.linalg.lu_factor(x), x[0]),
    "ndimage": lambda sp, x: sp.ndimage.label(sp.ndimage.gaussian_filter(x, 1.0) > 0.5)[0],
    "signal": lambda sp, x: sp.signal.fftconvolve(x[0], sp.signal.windows.hann(5), "same"),
    "special": lambda sp, x: sp.special.erf(x),
    "stats": lambda sp, x: sp.stats.zscore(x),
}
MARKS = {"linalg": pytest.mark.hardware("most of cuSOLVER")}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in PIPELINES])
async def test_matches_scipy(name, xp):
    host = np.random.default_rng(0).random((16, 16))
    result = await aiogpu.launch(PIPELINES[name], aiogpu.scipy, await aiogpu.upload(host))
    assert isinstance(result, xp.ndarray)
    np.testing.assert_allclose(
        await aiogpu.download(result), PIPELINES[name](scipy, host), atol=1e-9
    )
