"""Collective calls."""

import asyncio
import math
from collections import namedtuple
from dataclasses import make_dataclass
from fractions import Fraction
from http import HTTPStatus
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu import mpi, xp
from aiogpu._mpi.world import MPI
from aiogpu.testing import delay
from tests.halo.programs import LAST, RANK, SIZE
from tests.helpers import cancel, fill_slowly, read, turns

Pair = namedtuple("Pair", "count mass")
Case = make_dataclass("Case", ["mesh", "viscosity"], frozen=True)


async def check_numbers_are_promoted():
    for last, others, op, expected in [
        (1.5, 0, "sum", 1.5),
        (2j, 1, "prod", 2j),
        (True, True, "sum", SIZE),
        (True, False, "max", True),
        (np.int8(100), np.int8(100), "sum", 100 * SIZE),
        (np.float32(0.5), 1, "min", 0.5),
        (2**63, 1, "sum", 2**63 + LAST),
        (2**30, 2**30, "prod", 2 ** (30 * SIZE)),
        (Fraction(1, 3), 1, "sum", Fraction(1, 3) + LAST),
        (-0.5, -3, "max", -0.5),
        (-math.inf, 3.0, "min", -math.inf),
        (0.25, 0, "any", True),
        (False, 7, "all", False),
    ]:
        result = await mpi.allreduce(last if RANK == LAST else others, op)
        assert (result, type(result)) == (expected, type(expected))
    assert await read(await mpi.allreduce(sum([xp.full((), 1.5)] * (RANK == LAST)))) == 1.5


async def check_a_number_that_does_not_fit_the_others_arrays():
    for number, dtype in [
        (1000, "u1"),
        (-1, "u8"),
        (2**70, "i8"),
        (1e300, "f4"),
        (Fraction(1, 3), "i8"),
    ] * (SIZE > 1):
        with pytest.raises(OverflowError, match=f"cannot fit .* into the {np.dtype(dtype)}"):
            await mpi.allreduce((1, number if RANK == LAST else xp.ones((), dtype)), "min")
    assert await mpi.allreduce(255 if RANK == LAST else np.ones((), "u1"), "max") == 255


async def check_the_ops_of_mpi4py():
    if not MPI:
        return
    for value, op, expected in [
        (5, MPI.LAND, True),
        (1.5, MPI.LOR, True),
        (2 + RANK, MPI.LXOR, SIZE % 2 == 1),
        (True, MPI.BAND, True),
        (True, MPI.BXOR, SIZE % 2 == 1),
        (1 << RANK, MPI.BOR, 2**SIZE - 1),
        (1 if RANK else 2**63 + 1, MPI.BOR, 2**63 + 1),
        (2**70, MPI.BAND, 2**70),
    ]:
        result = await mpi.allreduce(value, op)
        assert (result, type(result)) == (expected, type(expected))
    assert_array_equal(await mpi.allreduce(np.arange(2.0), MPI.LAND), [False, True], strict=True)
    for value in (1.5, np.ones(2), Fraction(1, 2)):
        with pytest.raises(TypeError, match="BOR takes integers or bools"):
            await mpi.allreduce(value if RANK == LAST else 1, MPI.BOR)
    for op in (MPI.MAXLOC, MPI.MINLOC, MPI.REPLACE, MPI.NO_OP, MPI.OP_NULL):
        with pytest.raises(ValueError, match="allgather"):
            await mpi.allreduce((1.0, RANK), op)

    def add(theirs, ours, _):
        np.frombuffer(ours)[...] += np.frombuffer(theirs)

    own = MPI.Op.Create(add, commute=True)
    assert await mpi.allreduce(1.5, own) == 1.5 * SIZE
    with pytest.raises(TypeError, match="no such type"):
        await mpi.allreduce(2**70, own)
    own.Free()


async def check_a_nan_on_one_rank_is_nan_on_all():
    for op in ("min", "max", "sum", *([MPI.MAX] if MPI else [])):
        for culprit in range(SIZE):
            ours = -math.nan if culprit == RANK else RANK
            assert math.isnan(await mpi.allreduce(ours, op))
    for dtype in ("f2", ">f4", "f8"):
        rows = np.random.default_rng(0).normal(size=(SIZE, 20)).astype(dtype)
        rows[-1, 0] = rows[0, 1] = math.nan
        for op in ("min", "max"):
            assert_array_equal(await mpi.allreduce(rows[RANK], op), getattr(np, op)(rows, 0))


async def check_arrays_and_tuples():
    for shape in ((), (0,), (2, 3)):
        fill_slowly(array := xp.empty(shape, np.float32), RANK)
        total, most = await asyncio.gather(mpi.allreduce(array.T), mpi.allreduce(array, op="max"))
        assert_array_equal(await aiogpu.download(total), np.full(shape[::-1], sum(range(SIZE))))
        assert_array_equal(await aiogpu.download(most), np.full(shape, LAST))
    flags = np.array([True, RANK == 0, False])
    assert_array_equal(await mpi.allreduce(flags), [SIZE, 1, 0], strict=True)
    assert_array_equal(await mpi.allreduce(flags, "all"), [True, SIZE == 1, False], strict=True)
    assert_array_equal(flags, [True, RANK == 0, False])
    result = await mpi.allreduce(Pair(1, 0.5))
    assert (result, type(result.count)) == (Pair(SIZE, SIZE / 2), int)
    number, halves, other = await mpi.allreduce([2.0, np.ones(2, "f2"), 3.0])
    assert (number, other) == (2 * SIZE, 3 * SIZE)
    assert_array_equal(halves, np.full(2, SIZE, "f2"), strict=True)


async def check_broadcast_and_allgather():
    assert await mpi.broadcast({"steps": RANK}, LAST) == {"steps": LAST}
    assert await read(await mpi.broadcast(xp.full(3, 2.0) if RANK == 0 else None)) == 2
    assert await mpi.allgather("x" * RANK) == ["x" * rank for rank in range(SIZE)]
    arrays = await mpi.allgather(xp.full((RANK, 3), RANK, np.int16))
    for rank, array in enumerate(arrays):
        assert_array_equal(
            await aiogpu.download(array), np.full((rank, 3), rank, "i2"), strict=True
        )


async def check_a_barrier_waits_for_the_device():
    queued = delay(0.01 * RANK)
    await mpi.barrier()
    assert queued.done()


async def check_each_call_meets_its_twin():
    async def inner(value):
        await asyncio.sleep(0.002 * ((value + RANK) % 3))
        return await mpi.allreduce(value)

    async def case(number):
        await asyncio.sleep(0.003 * (number if RANK % 2 else 5 - number))
        own = await mpi.allreduce(number)
        return [own, *await asyncio.gather(inner(10 * number), inner(100 * number))]

    if RANK == 0:  # which must not shift the others
        await asyncio.create_task(asyncio.sleep(0))
    expected = [[n * SIZE, 10 * n * SIZE, 100 * n * SIZE] for n in range(6)]
    cases = asyncio.gather(*map(case, range(6)))
    await asyncio.sleep(0.008 * RANK)
    assert await mpi.allreduce(-1) == -SIZE
    assert await cases == expected
    assert [row async for row in aiogpu.map(case, range(6), limit=3)] == expected


async def check_a_sweep_with_as_completed():
    async def case(number):
        return await asyncio.create_task(mpi.allgather(number)) == [number] * SIZE

    made = {n: case(n) for n in range(12)[:: -1 if RANK else 1]}  # at other addresses on each rank
    calls = [made[n] for n in range(12)]
    assert all([await result for result in asyncio.as_completed(calls + calls, timeout=60)])
    for result in asyncio.as_completed({case(number) for number in range(3)}):
        with pytest.raises(aiogpu.AiogpuError, match="pass them in a list"):
            await result
    for result in asyncio.as_completed({asyncio.create_task(case(n)) for n in range(3)}):
        assert await result
    for result in asyncio.as_completed({asyncio.sleep(0, True), asyncio.sleep(0, True)}):
        assert await result


async def check_a_sweep_over_a_set():
    async def case(name, _ours):
        return await asyncio.create_task(inner(repr(name)))

    async def inner(text):
        return await mpi.allgather(text) == [text] * SIZE

    for names in (
        ["fine", "coarse", "middling"],
        [("fine", 1), ("fine", 2), Pair("coarse", 1)],
        [Case("fine", 1.0), Case("fine", 2.0), Path("fine"), HTTPStatus.OK, int],
    ):
        shuffled = names[RANK % 3 :] + names[: RANK % 3]  # as a set may be
        assert all(await asyncio.gather(*[case(name, RANK) for name in shuffled]))


async def check_arguments_that_are_a_ranks_own_leave_the_order_alone():
    async def case(_ours):
        number = next(numbers)
        await asyncio.sleep(0.002 * ((number + RANK) % 3))
        return await mpi.allreduce(number)

    for arguments in ([(n + RANK) % 3 for n in range(3)], [f"{n * RANK}-{n}" for n in range(3)]):
        numbers = iter(range(3))
        assert await asyncio.gather(*map(case, arguments)) == [0, SIZE, 2 * SIZE]


async def check_a_call_that_waits_for_another_tasks():
    """Rank 0 can offer its second call only when the first is over, and the others offer both."""
    first_is_over = asyncio.Event()

    async def first():
        await asyncio.sleep(0.01 if RANK else 0)
        total = await mpi.allreduce(1)
        first_is_over.set()
        return total

    async def second():
        if RANK == 0:
            await first_is_over.wait()
        return await mpi.allreduce(2)

    assert await asyncio.gather(first(), second()) == [SIZE, 2 * SIZE]


async def check_ranks_that_run_different_tasks():
    async def manager():
        return [await mpi.allreduce(n) for n in (1, 2)]

    async def worker():
        return [await mpi.allreduce(n) for n in (1, 2)]

    for others in (worker, lambda: asyncio.create_task(worker())):
        assert await (asyncio.create_task(manager()) if RANK == 0 else others()) == [SIZE, 2 * SIZE]


async def check_a_cancelled_call_still_takes_part():
    delay(0.01)
    call = asyncio.create_task(mpi.allreduce(xp.ones(2)))
    if RANK == 0:
        await turns()
        await cancel(call)
    else:
        assert await read(await call) == SIZE
    assert await mpi.allreduce(2) == 2 * SIZE


async def check_mistakes_raise_on_every_rank():
    with pytest.raises(TypeError, match="not a str"):
        await mpi.allreduce("1" if RANK == LAST else 1)
    with pytest.raises(TypeError, match="complex numbers have no max"):
        await mpi.allreduce(1j, "max")
    with pytest.raises(TypeError, match="not a timedelta64"):
        await mpi.allreduce(np.timedelta64(1, "ns"))
    with pytest.raises(TypeError, match="pickle"):
        await mpi.broadcast(n for n in ())
    if SIZE == 1:
        return
    for odd_one in (np.zeros(3), np.zeros(2, np.int64), 0):
        with pytest.raises(ValueError, match="same size, shape and dtype on every rank"):
            await mpi.allreduce(odd_one if RANK == LAST else np.zeros(2))
    with pytest.raises(ValueError, match=r"shape \(2, 3\) on rank 0 but .* \(3, 2\)"):
        await mpi.allreduce(np.zeros((3, 2) if RANK == LAST else (2, 3)))
    assert (await mpi.allreduce(np.ones(6 if RANK == LAST else (2, 1, 3))) == SIZE).all()
    with pytest.raises(ValueError, match="as many values"):
        await mpi.allreduce((1,) * RANK)
    with pytest.raises(aiogpu.AiogpuError, match="the same collective calls"):
        await (mpi.allreduce(1) if RANK else mpi.barrier())
