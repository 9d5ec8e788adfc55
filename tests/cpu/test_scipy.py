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


@pytest.mark.backends("cpu")
async def test_results_with_names_and_methods_hold_device_arrays(xp):
    signal, x = aiogpu.scipy.signal, xp.asarray([0.0, 2.0, 1.0, 3.0, 0.0])
    peaks, properties = signal.find_peaks(x, height=1)
    system, counted = signal.dlti(x[1:3], x[1:4] / 2), xp.unique_counts(x)
    x += 10  # an object keeps the values that it was given
    results = [peaks, properties["peak_heights"], system.num, counted.counts.max()]
    assert all(isinstance(result, xp.ndarray) for result in results)
    assert [result.tolist() for result in results] == [[1, 3], [2, 3], [2, 1], 2]


@pytest.mark.parametrize("axis", [0, 1])
async def test_a_filters_state_is_its_last_inputs_and_outputs(xp, axis):
    host = np.random.default_rng(0).random((12, 12))
    b, a, lfilter = np.array([1, 0.5, 0.2]), np.array([2, -0.5]), aiogpu.scipy.signal.lfilter
    expected = scipy.signal.lfilter(b, a, host, axis)
    state, pieces = xp.zeros((12, 3) if axis else (3, 12)), []
    for chunk in np.split(host, 2, axis):
        piece, state = lfilter(xp.asarray(b), xp.asarray(a), xp.asarray(chunk), axis, state)
        pieces.append(piece.get())
    np.testing.assert_allclose(np.concatenate(pieces, axis), expected)
    latest = [host.take([-2, -1], axis), expected.take([-1], axis)]
    np.testing.assert_allclose(state.get(), np.concatenate(latest, axis))

    sos = np.array([[1, 0.2, 0.3, 1, -0.5, 0.1], [2, 0.1, 0.3, 1, -0.2, 0.3]])
    state = xp.zeros((2, 12, 4) if axis else (2, 4, 12))
    for chunk in np.split(host, 2, axis):
        piece, state = aiogpu.scipy.signal.sosfilt(xp.asarray(sos), xp.asarray(chunk), axis, state)
    expected = np.split(scipy.signal.sosfilt(sos, host, axis), 2, axis)[1]
    np.testing.assert_allclose(piece.get(), expected)


@pytest.mark.hardware("most of cuSOLVER")
async def test_filters_start_in_their_steady_state(xp):
    signal, host = aiogpu.scipy.signal, np.random.default_rng(0).random(20)
    sos, (b, a) = scipy.signal.butter(4, 0.2, output="sos"), scipy.signal.butter(2, 0.2)
    for name, taps in ("sosfilt", [sos]), ("lfilter", [b, a]):
        start = getattr(scipy.signal, f"{name}_zi")(*taps)
        expected, _ = getattr(scipy.signal, name)(*taps, host, zi=start)
        taps = [xp.asarray(tap) for tap in taps]
        state = getattr(signal, f"{name}_zi")(*taps)
        for part in slice(0, 9), slice(9, 20):
            piece, state = getattr(signal, name)(*taps, xp.asarray(host[part]), zi=state)
            np.testing.assert_allclose(piece.get(), expected[part])


async def test_a_spline_that_overshoots_an_integer_type_is_clipped(xp):
    host = np.array([0, 0, 255, 255, 0, 255], np.uint8)
    result = aiogpu.scipy.ndimage.shift(xp.asarray(host), 0.3).get()
    np.testing.assert_array_equal(result, scipy.ndimage.shift(host, 0.3), strict=True)
