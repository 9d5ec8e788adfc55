"""`lang.random` and `lang.normal`."""

import numpy as np
import pytest
from scipy import stats

import aiogpu
from aiogpu import lang
from aiogpu._random import philox
from tests.helpers import run_kernel

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]

KNOWN_ANSWERS = np.array(  # of Random123: a counter of four words, a key of two, and the result
    [
        [0] * 6 + [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xFFFFFFFF] * 6 + [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [
            *(0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0),
            *(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ],
    ]
)


async def test_philox_gives_its_known_answers():
    @aiogpu.kernel
    def encrypt(out, rows):
        words = tuple(rows[lang.index()].tolist())
        out[lang.index()] = philox(words[:4], words[4:6])

    out, _ = await run_kernel(encrypt, np.zeros((3, 4), int), KNOWN_ANSWERS, ndrange=3)
    for got, row in zip(out.tolist(), KNOWN_ANSWERS.tolist(), strict=True):
        assert got == list(philox(row[:4], row[4:6])) == row[6:]


def draws(seed, i):
    return (
        *(lang.random(seed, i), lang.random(seed, i, 0), lang.random(seed + 1, i)),
        *(lang.random(seed, -i, np.int8(-1), 2**40), lang.normal(seed, i), lang.normal(seed, 0, i)),
    )


@aiogpu.kernel
def draw(out, seed):
    out[lang.index()] = draws(seed, lang.index())


@pytest.mark.parametrize("seed", [1, 2**64 - 2])
async def test_the_same_bits_as_in_python_however_the_range_is_cut(xp, seed):
    out = xp.zeros((5000, 6))
    for part in (range(77), range(77, 5000)):
        draw(out, seed, ndrange=part)
    out = await aiogpu.download(out)
    assert out[:150].tolist() == [list(draws(seed, i)) for i in range(150)]
    for column, law in zip(out.T, ["uniform"] * 4 + ["norm"] * 2, strict=True):
        assert stats.kstest(column, law).pvalue > 1e-3
    assert abs(np.corrcoef(out.T) - np.eye(6)).max() < 0.06
