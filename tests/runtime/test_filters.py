"""The reach that a grid takes a filter to have, against what SciPy's filter does."""

import inspect

import numpy as np
import pytest
from scipy import ndimage, signal

from aiogpu._runtime import filters
from tests.helpers import each

CALLS = """
convolve(u, ones((5, 3))); correlate(u, ones((4, 1))); correlate(u, ones((3, 3)), origin=(1, 0))
convolve1d(u, ones(5), 0); correlate1d(u, ones(3)); correlate(u, ones(5), axes=1)
gaussian_filter(u, (0.5, 0)); gaussian_filter(u, 1, radius=(2, None)); gaussian_filter1d(u, 1, 0)
gaussian_laplace(u, 1, truncate=2); gaussian_gradient_magnitude(u, 0.5); laplace(u); sobel(u, 0)
prewitt(u); generic_filter(u, np.sum, (3, 5)); maximum_filter(u, footprint=ones((1, 5)))
maximum_filter1d(u, 5, 0); minimum_filter(u, 4); minimum_filter1d(u, 3); median_filter(u, 3)
percentile_filter(u, 90, 3); rank_filter(u, 0, (5, 3)); uniform_filter(u); uniform_filter1d(u, 7)
uniform_filter(u, 5, axes=(0,)); grey_dilation(u, 3); grey_erosion(u, (3, 5)); grey_opening(u, 3)
grey_closing(u, 3); white_tophat(u, 3); black_tophat(u, 3); morphological_gradient(u, 3)
morphological_laplace(u, 5); binary_dilation(u > 0.9, iterations=3); binary_erosion(u > 0.1)
binary_opening(u > 0.2); binary_closing(u > 0.8); signal.convolve(u, ones((5, 3)), "same")
signal.correlate2d(u, ones((3, 1)), "same"); signal.fftconvolve(u, ones((7, 3)), "same")
signal.medfilt(u); signal.medfilt2d(u, (5, 3)); signal.order_filter(u, ones((3, 5)), 0)
signal.wiener(u, 5, 0.01); signal.savgol_filter(u, 5, 2, axis=0); convolve(u, ones((4, 2)))
convolve1d(u, ones(3), origin=1); correlate1d(u, ones(2), 0, origin=-1); grey_dilation(u, (2, 4))
grey_erosion(u, 3, origin=1); grey_opening(u, 2); morphological_gradient(u, 4); median_filter(u, 4)
binary_dilation(u > 0.9, ones((2, 3)), origin=(0, 1)); uniform_filter(u, 4, origin=(-1, 1))
signal.convolve(u, ones((2, 4)), "same"); signal.correlate(u, ones((2, 4)), "same")
signal.convolve2d(u, ones((2, 4)), "same"); signal.correlate2d(u, ones((2, 4)), "same")
signal.oaconvolve(u, ones((2, 4)), "same"); np.roll(u, 2, 0); np.roll(u, (1, -3), (1, 0))
np.roll(u, 1, (0, 1)); np.roll(u, (1, 2), 1); shift(u, (1.5, -1), order=1)
"""
NAMES = {**vars(ndimage), "signal": signal, "np": np, "ones": np.ones}
CENTRE = 10


@pytest.mark.parametrize("call", each(CALLS))
def test_a_change_spreads_as_far_as_the_reach(call):
    name, _, arguments = call.partition("(")
    random, spread = np.random.default_rng(0), np.zeros((2, 2))
    for n in range(200):
        before = random.random((2 * CENTRE + 1,) * 2)
        after = before.copy()
        after[CENTRE, CENTRE] = 1000 * (-1) ** n
        results = [eval(call, NAMES | {"u": u}).astype(float) for u in (before, after)]
        for point in np.argwhere(~np.isclose(*results, atol=1e-9)):
            spread = np.maximum(spread, np.outer(point - CENTRE, (1, -1)))
    function = eval(name, NAMES)
    bound = eval(
        f"bind({arguments}", NAMES | {"u": before, "bind": inspect.signature(function).bind}
    )
    assert filters.reach_of(function.__name__, bound) == tuple(map(tuple, spread))
