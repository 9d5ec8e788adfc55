"""MPI and halo exchange, on real ranks."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import ROOT, python

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
)
pytestmark = [
    pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec, as from the mpich wheel"),
    pytest.mark.timeout(400),
]
each_backend = pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
OPEN_MPI = {  # lets it run in a container, with more ranks than cores
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


PROGRAMS = ["collectives", "messages", "fields", "steps", "checkpoints"]


def on_ranks(name, ranks, *arguments, cwd=ROOT):
    return subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, *arguments],
        env={
            **os.environ,
            **OPEN_MPI,
            "AIOGPU_BACKEND": name,
            "AIOGPU_CPU_DEVICES": "2",
            "AIOGPU_MPI_STAGING": str(int(ranks == 2)),  # so that both ways are tested
            "MPIEXEC_TIMEOUT": "300",
            "PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)]),
        },
        cwd=cwd,
        capture_output=True,
        text=True,
    )


def assert_all_passed(result, programs):
    assert result.returncode == 0 and not re.search("Traceback|Warning", result.stderr), (
        result.stderr
    )
    assert result.stdout.split() == [
        f"{program}.{check}"
        for program in programs
        for check in re.findall(
            r"^async def (check_\w+)",
            (ROOT / f"tests/halo/programs/{program}.py").read_text(),
            re.M,
        )
    ]


@pytest.mark.parametrize("ranks", [1, 2, 4])
@each_backend
def test_programs(name, ranks):
    assert_all_passed(on_ranks(name, ranks, "-m", "tests.halo.on_ranks", *PROGRAMS), PROGRAMS)


def test_programs_on_a_number_of_ranks_that_is_no_power_of_two():
    assert_all_passed(on_ranks("cpu", 3, "-m", "tests.halo.on_ranks", *PROGRAMS), PROGRAMS)


@pytest.mark.parametrize(
    ("name", "ranks", "programs"),
    [
        ("cpu", 1, ["reads", "filters", "ports", "levels", "far", "reductions"]),
        ("cpu", 3, ["reads", "filters", "ports", "levels", "far", "reductions", "solvers"]),
        pytest.param(
            "cuda",
            2,
            ["reads", "filters", "ports", "levels", "far", "reductions", "solvers"],
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_halos_that_are_out_of_date(name, ranks, programs):
    assert_all_passed(on_ranks(name, ranks, "-m", "tests.halo.on_ranks", *programs), programs)


@each_backend
def test_without_mpi4py_a_program_is_one_rank(name):
    programs = ["collectives", "steps", "checkpoints"]
    code = f"""
        import sys
        sys.modules["mpi4py"], sys.argv[1:] = None, {programs}
        import tests.halo.on_ranks
    """
    assert_all_passed(python(code, AIOGPU_BACKEND=name), programs)


def test_mpiexec_without_mpi4py_is_refused():
    result = on_ranks("cpu", 2, "-c", "import sys; sys.modules['mpi4py'] = None; import aiogpu.mpi")
    assert "pip install mpi4py" in result.stderr


def two_ranks(first, second):
    """Runs a line on each rank, with plain asyncio."""
    code = f"""
        import asyncio, sys
        from aiogpu import mpi, xp
        from aiogpu.halo import Grid

        copy = mpi.MPI.COMM_WORLD.Dup()

        async def case(n):
            await asyncio.sleep(0.01 * abs(n - 2 * mpi.rank()))
            return await mpi.allreduce(n)

        async def named(name):
            return await mpi.allgather(name)

        def from_any():
            return mpi.recv(None, mpi.MPI.ANY_SOURCE, dtype=float)

        async def late_barrier():
            await asyncio.sleep(3)
            await mpi.barrier()

        async def main():
            {"grid = Grid(8); await grid.update(u := grid.zeros())" * ("grid" in first)}
            if mpi.rank() == 0:
                {first}
            else:
                {second}

        asyncio.run(main())
    """
    return on_ranks("cpu", 2, "-c", textwrap.dedent(code))


@pytest.mark.parametrize(
    ("waits", "fails", "says"),
    [
        ("await mpi.barrier()", "raise KeyError(7)", r"(?s)Rank 1 of 2 failed.*KeyError: 7"),
        ("await asyncio.sleep(999)", "sys.exit('bad config')", r"(?s)bad config.*exited early"),
        ("await mpi.allreduce(1)", "raise SystemExit(3)", r"rank 1 has exited.* in allreduce"),
        ("await mpi.recv(None, 1, dtype=int)", "raise SystemExit('no')", r"1 has exited.* in recv"),
        ("await mpi.barrier(copy)", "exit(3)", r"rank 1 has exited.* in barrier"),
        ("await grid.update(u)", "return", "Rank 1 of 2 exited early"),
        ("await asyncio.gather(from_any(), from_any())", "return", "that could send has exited"),
    ],
)
def test_the_job_ends_when_one_rank_does(waits, fails, says):
    result = two_ranks(waits, fails)
    assert result.returncode != 0 and re.search(says, result.stderr), result.stderr


def test_a_rank_that_is_left_alone_may_still_send_to_itself():
    late = "await asyncio.sleep(3); await mpi.send(xp.ones(1), 0); await receiving"
    result = two_ranks(f"receiving = asyncio.create_task(from_any()); {late}", "return")
    assert result.returncode == 0, result.stderr


def test_a_call_on_one_rank_only_ends_the_job():
    result = two_ranks("await grid.gather(u); await grid.update(u)", "await grid.update(u)")
    says = "rank 0 calls gather() where rank 1 calls update()"
    assert result.returncode != 0 and says in result.stderr, result.stderr


def test_a_call_may_come_late_from_another_task():
    result = two_ranks(
        "await mpi.barrier(); await grid.update(u)",
        "t = asyncio.create_task(late_barrier()); await grid.update(u); await t",
    )
    assert result.returncode == 0, result.stderr


def test_a_rank_may_come_late_to_a_communicators_first_call():
    result = two_ranks("await mpi.barrier(copy)", "await asyncio.sleep(3); await mpi.barrier(copy)")
    assert result.returncode == 0, result.stderr


def test_a_rank_may_finish_first():
    late = "await asyncio.sleep(2.5); print('plotted')"
    caught = "import contextlib\n                with contextlib.suppress(SystemExit): sys.exit(1)"
    result = two_ranks(late, f"{caught}\n                sys.exit(0)")
    assert (result.returncode, result.stdout) == (0, "plotted\n"), result.stderr


def test_tasks_that_began_before_the_first_call_meet_their_twins():
    sweep = "assert await asyncio.gather(*map(case, range(3))) == [0, 2, 4]"
    result = two_ranks(sweep, sweep)
    assert result.returncode == 0, result.stderr


def test_cases_in_another_order_that_began_before_the_first_call_meet_their_twins():
    sweep = "assert await asyncio.gather(*map(named, '{0}')) == [[name] * 2 for name in '{0}']"
    result = two_ranks(sweep.format("abc"), sweep.format("cab"))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_examples_agree_with_numpy(ranks, tmp_path):
    pytest.importorskip("matplotlib")
    paths = [str(ROOT / f"examples/{example}.py") for example in ("stokes", "boltzmann")]
    code = f"import runpy\nfor path in {paths}: runpy.run_path(path)"
    result = on_ranks("cpu", ranks, "-c", code, "8", cwd=tmp_path)
    assert result.returncode == 0 and result.stdout.count("from NumPy's result") == 2, result.stderr
