"""A cluster of stars under its own gravity, written with small vectors.

The argument is the number of stars. A quick run: python nbody.py 48
"""

import sys
from typing import Any, NamedTuple

import numpy as np

import aiogpu
from aiogpu import lang, xp

STARS = int(sys.argv[1]) if sys.argv[1:] else 1024
STEPS, DT, SOFTENING = 100, 0.005, 0.1


class Stars(NamedTuple):
    position: Any
    velocity: Any
    mass: Any


@aiogpu.kernel
def scatter(stars, seed):
    i = lang.index()
    stars.position[i] = [lang.normal(seed, i, axis) for axis in range(3)]
    stars.velocity[i] = np.cross((0, 0, 0.3), stars.position[i])


@aiogpu.kernel
def kick(stars, dt):
    i = lang.index()
    acceleration = np.zeros(3)
    for there, mass in zip(stars.position, stars.mass, strict=True):
        r = there - stars.position[i]
        square = np.dot(r, r) + SOFTENING**2
        acceleration += r * (mass / (square * np.sqrt(square)))
    stars.velocity[i] += dt * acceleration


@aiogpu.kernel
def drift(stars, dt):
    i = lang.index()
    stars.position[i] += dt * stars.velocity[i]


@aiogpu.kernel
def add_energy(total, stars):
    i = lang.index()
    potential = 0.0
    for j in range(i):
        r = stars.position[j] - stars.position[i]
        potential -= stars.mass[j] / np.sqrt(np.dot(r, r) + SOFTENING**2)
    kinetic = np.dot(stars.velocity[i], stars.velocity[i]) / 2
    lang.atomic_add(total, 0, stars.mass[i] * (kinetic + potential))


async def energy(stars):
    add_energy(total := xp.zeros(1), stars, ndrange=STARS)
    return (await aiogpu.download(total))[0]


async def main():
    stars = Stars(xp.empty((STARS, 3)), xp.empty((STARS, 3)), xp.full(STARS, 1 / STARS))
    scatter(stars, seed=1, ndrange=STARS)
    before = await energy(stars)
    for _ in range(STEPS):  # leapfrog
        drift(stars, DT / 2, ndrange=STARS)
        kick(stars, DT, ndrange=STARS)
        await drift(stars, DT / 2, ndrange=STARS)
    after = await energy(stars)

    print(f"{STARS} stars, {STEPS} steps: the energy went from {before:.6f} to {after:.6f}")
    np.testing.assert_allclose(after, before, rtol=1e-4)


aiogpu.run(main())
