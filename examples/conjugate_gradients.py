"""Conjugate gradients for Poisson's equation, with ten iterations to each replay of a graph.

The iteration is plain array code. Its scalars stay on the device, so nothing in it waits for the
host, which tests for convergence between replays.

A quick run: python conjugate_gradients.py 12
"""

import sys
import time

import aiogpu
from aiogpu import lang, xp

ITERATIONS = 10  # to a replay
TOLERANCE = 1e-8


@aiogpu.kernel
def laplacian(out, u):
    """Of minus u, with zeros beyond the edges."""
    i, j = lang.index()
    rows, columns = u.shape
    total = 4 * u[i, j]
    total -= (u[i - 1, j] if i > 0 else 0.0) + (u[i + 1, j] if i < rows - 1 else 0.0)
    total -= (u[i, j - 1] if j > 0 else 0.0) + (u[i, j + 1] if j < columns - 1 else 0.0)
    out[i, j] = total


def apply(u):
    laplacian(out := xp.empty_like(u), u)
    return out


class Solver:
    def __init__(self, b):
        self.x, self.r, self.p = xp.zeros_like(b), b.copy(), b.copy()
        self.rr = xp.vdot(b, b)
        self.iterations = 0

    @aiogpu.graph
    async def iterate(self):
        """Returns the norm of the residual."""
        for _ in range(ITERATIONS):
            ap = apply(self.p)
            alpha = self.rr / xp.maximum(xp.vdot(self.p, ap), 1e-300)  # it may converge half-way
            self.x += alpha * self.p
            self.r -= alpha * ap
            before, self.rr = self.rr, xp.vdot(self.r, self.r)
            self.p *= self.rr / xp.maximum(before, 1e-300)
            self.p += self.r
            self.iterations += 1
        return xp.sqrt(self.rr)


async def main(n):
    ramp = xp.linspace(0.0, 1.0, n)
    b = xp.exp(-40 * ((ramp[:, None] - 0.3) ** 2 + (ramp - 0.6) ** 2))
    solver, goal = Solver(b), TOLERANCE * await aiogpu.download(xp.linalg.norm(b))

    start = time.perf_counter()
    while await aiogpu.download(await solver.iterate()) > goal:
        pass
    seconds = time.perf_counter() - start

    residual = await aiogpu.download(xp.linalg.norm(b - apply(solver.x)))
    assert residual < 10 * goal
    print(f"{n} x {n} on {aiogpu.backend()}: {solver.iterations} iterations in {seconds:.2f} s")
    print(f"residual {residual:.1e}, {Solver.iterate.stats}")


aiogpu.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 128))
