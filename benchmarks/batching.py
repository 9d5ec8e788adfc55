"""The batcher alone, beside the `batched` package: python benchmarks/batching.py"""

import asyncio

import batched
from harness import compare, now, rate, row

import aiogpu


async def same(items):
    return items


def items_a_second(decorate, callers):
    async def caller(call, end):
        count = 0
        while now() < end:
            count += await call(1)
        return count

    async def main():
        call, start = decorate(same), now()
        counts = await asyncio.gather(*(caller(call, start + 0.5) for _ in range(callers)))
        return sum(counts) / (now() - start)

    return main


PEERS = {
    "batched": batched.aio.dynamically,
    "with no timeout": batched.aio.dynamically(timeout_ms=0),
}
for callers in (1, 64, 4096):
    mine, *peers = compare(
        *(items_a_second(way, callers) for way in (aiogpu.batch, *PEERS.values()))
    )
    ratios = (f"{mine / peer:.1f}x {name}" for name, peer in zip(PEERS, peers, strict=True))
    row(f"Batched items, {callers} callers", rate(mine), *ratios)
