"""Streams that overlap never share a library's handle."""

import asyncio

import numpy as np
import pytest

import aiogpu
from aiogpu.testing import Latch, delay
from tests.helpers import SLOW

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.backends("cuda")]

MATRIX = np.eye(4) * 4 + 1


async def test_factorisations_that_overlap_are_right(xp):
    matrices = [await aiogpu.upload(MATRIX * n) for n in range(1, 5)]
    await aiogpu.download(xp.linalg.cholesky(matrices[0]))

    async def factorise(matrix):
        delay(SLOW)
        return await aiogpu.download(xp.linalg.cholesky(matrix))

    factors = await asyncio.gather(*map(factorise, matrices))
    np.testing.assert_allclose(factors, [np.linalg.cholesky(MATRIX * n) for n in range(1, 5)])


@pytest.mark.parametrize("library", ["cublas", "cusolver"])
async def test_busy_streams_have_a_handle_each_and_idle_ones_pass_theirs_on(xp, library):
    latches = []

    async def handle(stay_busy):
        found = getattr(xp.cuda.Device(), f"{library}_handle")
        if stay_busy:
            latches.append(Latch())
        return found

    async def user_stream():
        with xp.cuda.Stream():
            return await handle(False)

    tasks = [asyncio.create_task(handle(True)) for _ in range(3)]
    while len(latches) < 3:
        await asyncio.sleep(0)
    for latch in latches:
        latch.release()
    handles = set(await asyncio.gather(*tasks))
    assert len(handles) == 3
    assert {await asyncio.create_task(user_stream()) for _ in range(8)} <= handles
