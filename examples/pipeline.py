"""Stages joined by plain asyncio queues, with no await of the device between them.

The argument is the sampling rate, above 1568 Hz. A quick run: python pipeline.py 2048
"""

import asyncio
import sys

import numpy as np

import aiogpu
from aiogpu import xp

RATE = int(sys.argv[1]) if sys.argv[1:] else 4096
TONES = [440, 494, 523, 587, 659, 698, 784]


async def record(signals):
    time = np.arange(RATE) / RATE
    for tone in TONES:
        await signals.put(await aiogpu.upload(np.sin(2 * np.pi * tone * time)))


async def transform(signals, spectra):
    for _ in TONES:
        # The spectrum may be unfinished when it is put. Whoever gets it waits on the device.
        await spectra.put(xp.abs(xp.fft.rfft(await signals.get())))


async def listen(spectra):
    return [int(await aiogpu.download(xp.argmax(await spectra.get()))) for _ in TONES]


async def main():
    signals, spectra = asyncio.Queue(2), asyncio.Queue(2)
    *_, heard = await asyncio.gather(record(signals), transform(signals, spectra), listen(spectra))
    print("heard", heard, "Hz")
    assert heard == TONES


aiogpu.run(main())
