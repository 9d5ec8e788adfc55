"""Graphs and pipelines, against the loops that one would write by hand."""

import asyncio

import numpy as np
import scipy.fft
from harness import compare, now, row, seconds_each, us

import aiogpu

GPU = aiogpu.backend() == "cuda"
if GPU:
    import cupy
    import cupyx
    from cupyx.scipy import fftpack


def chain(xp, x, length):
    for _ in range(length):
        x = xp.sin(x)
    return x


def graph_of_chains():
    for chains, length, size in ((8, 25, 1024), (3, 7, 50_000)):

        def inputs(chains=chains, size=size):
            return [cupy.ones(size, "f") for _ in range(chains)]

        async def mine(length=length):
            async def one(x):
                return chain(cupy, x, length)

            @aiogpu.graph
            async def tree(xs):
                return await asyncio.gather(*map(one, xs))

            xs = inputs()
            return await seconds_each(lambda: tree(xs), 300)

        async def eager(length=length):
            async def call():
                _ = [chain(cupy, x, length) for x in xs]
                cupy.cuda.get_current_stream().synchronize()

            xs = inputs()
            return await seconds_each(call, 30)

        async def one_stream(length=length):
            async def call():
                graph.launch(stream)
                stream.synchronize()

            xs = inputs()
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                _ = [chain(cupy, x, length) for x in xs]
                graph = stream.end_capture()
            return await seconds_each(call, 300)

        seconds, plain, captured = compare(mine, eager, one_stream, rounds=3)
        ratios = f"{plain / seconds:.1f}x eager", f"{captured / seconds:.2f}x a one-stream graph"
        row(f"Graph of {chains} chains of {length}, {size:,} elements", us(seconds), *ratios)


def pipeline():
    for count, shape, rounds in ((32, (1, 1 << 23), 1), (200, (96, 4096), 7)):
        distinct = [np.ones(shape, "F") for _ in range(8)]
        chunks = [distinct[n % 8] for n in range(count)]

        def timed(loop, chunks=chunks):
            async def main():
                await loop(chunks[:16])
                start = now()
                await loop(chunks)
                return now() - start

            return main

        peers = {"the plain loop": plain_loop}
        peers |= {"several streams": streams} if GPU else {"a SciPy loop": scipy_loop}
        mine, *theirs = compare(timed(mapped), *map(timed, peers.values()), rounds=rounds)
        ratios = (f"{t / mine:.2f}x {name}" for name, t in zip(peers, theirs, strict=True))
        row(
            f"{count} chunks of {chunks[0].nbytes >> 20} MiB, FFT of {shape[1]:,}",
            f"{mine * 1e3:.0f} ms",
            *ratios,
        )


async def mapped(chunks):
    async def transform(chunk):
        x = await aiogpu.upload(chunk)
        return await aiogpu.download(await aiogpu.launch(aiogpu.xp.fft.fft, x))

    async for _ in aiogpu.map(transform, chunks):
        pass


async def plain_loop(chunks):
    for chunk in chunks:
        cupy.fft.fft(cupy.asarray(chunk)).get() if GPU else np.fft.fft(chunk)


async def scipy_loop(chunks):
    for chunk in chunks:
        scipy.fft.fft(chunk)


async def streams(chunks):
    """Four streams in turn, each with a plan and a pinned buffer for its results."""
    if getattr(streams, "shape", None) != chunks[0].shape:
        streams.shape, like = chunks[0].shape, cupy.asarray(chunks[0])
        streams.lanes = [
            (
                cupy.cuda.Stream(non_blocking=True),
                fftpack.get_fft_plan(like, axes=1),
                cupyx.empty_like_pinned(chunks[0]),
            )
            for _ in range(4)
        ]
    for n, chunk in enumerate(chunks):
        stream, plan, out = streams.lanes[n % 4]
        stream.synchronize()
        with stream, plan:
            cupy.fft.fft(cupy.asarray(chunk)).get(out=out, blocking=False)
    cupy.cuda.runtime.deviceSynchronize()


BENCHMARKS = [graph_of_chains, pipeline] if GPU else [pipeline]
