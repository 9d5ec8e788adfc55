"""Prices options from random paths. Each strike is a task, so they run side by side.

A path's numbers depend only on the seed, the path and the step. So every strike sees the same
paths, and so does every backend.

The argument is the number of paths. A quick run: python monte_carlo.py 2000
"""

import asyncio
import dataclasses
import math
import statistics
import sys

import aiogpu
from aiogpu import lang, xp

PATHS = int(sys.argv[1]) if sys.argv[1:] else 200_000
STEPS, SEED = 12, 2024


@dataclasses.dataclass
class Call:
    strike: float
    spot: float = 100.0
    rate: float = 0.03
    volatility: float = 0.2
    years: float = 1.0

    def payoff(self, path):
        dt, price = self.years / STEPS, self.spot
        for step in range(STEPS):
            shock = self.volatility * math.sqrt(dt) * lang.normal(SEED, path, step)
            price *= math.exp((self.rate - self.volatility**2 / 2) * dt + shock)
        return math.exp(-self.rate * self.years) * max(price - self.strike, 0.0)

    def black_scholes(self):
        spread, cdf = self.volatility * math.sqrt(self.years), statistics.NormalDist().cdf
        strike = self.strike * math.exp(-self.rate * self.years)
        d = math.log(self.spot / strike) / spread + spread / 2
        return self.spot * cdf(d) - strike * cdf(d - spread)


@aiogpu.kernel
def add_payoffs(sums, option):
    payoff = option.payoff(lang.index())
    of_group = lang.group_sum((payoff, payoff**2))
    if lang.local_index() == 0:
        lang.atomic_add(sums, ..., of_group)


async def price(option):
    add_payoffs(sums := xp.zeros(2), option, ndrange=PATHS)
    mean, mean_square = await aiogpu.download(sums) / PATHS
    error, exact = math.sqrt((mean_square - mean**2) / PATHS), option.black_scholes()
    assert abs(mean - exact) < 4 * error
    return f"Strike {option.strike:3.0f}: {mean:6.3f} ± {error:.3f}, and {exact:6.3f} by formula"


async def main():
    options = [Call(strike) for strike in (80.0, 100.0, 120.0)]
    print(*await asyncio.gather(*map(price, options)), sep="\n")


aiogpu.run(main())
