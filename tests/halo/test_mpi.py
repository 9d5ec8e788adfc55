"""MPI and halo exchange, on real ranks."""

import functools
import os
import shutil
import subprocess
import sys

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


@functools.cache
def on_ranks(name, ranks, *arguments):
    staging = str(ranks % 2)  # so that both ways are tested
    return subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, *arguments],
        env={
            **os.environ,
            **OPEN_MPI,
            "AIOGPU_BACKEND": name,
            "AIOGPU_CPU_DEVICES": "2",
            "AIOGPU_MPI_STAGING": staging,
        },
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=180,
    )


def output(name, ranks, *programs):
    result = on_ranks(name, ranks, "-m", "tests.halo.on_ranks", *programs)
    assert result.returncode == 0, result.stderr
    return result.stdout


def without_mpi4py(name, code):
    return python(f"import sys; sys.modules['mpi4py'] = None\n{code}", AIOGPU_BACKEND=name)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@each_backend
def test_fields_are_bit_identical_to_one_ranks(name, ranks):
    assert output(name, ranks, "fields", "regions") == output(name, 1, "fields", "regions") != ""


@pytest.mark.parametrize("ranks", [2, 3])
@each_backend
def test_messages_cancellation_and_mistakes(name, ranks):
    assert output(name, ranks, "devices", "messages", "cancellation", "mistakes", "large") == ""


@pytest.mark.gpu
def test_staged_messages_on_cuda_give_the_cpus_fields():
    assert output("cuda", 3, "fields", "regions") == output("cpu", 1, "fields", "regions")


@each_backend
def test_an_error_on_one_rank_aborts_all(name):
    result = on_ranks(name, 3, "-m", "tests.halo.on_ranks", "one_rank_fails")
    assert result.returncode != 0
    assert "Rank 1 of 3 failed" in result.stderr and "KeyError: 'only here'" in result.stderr


@each_backend
def test_without_mpi4py_a_grid_is_one_rank(name):
    result = without_mpi4py(
        name, "sys.argv[1:] = ['fields', 'regions']; import tests.halo.on_ranks"
    )
    assert result.stdout == output(name, 1, "fields", "regions"), result.stderr


@each_backend
def test_mpiexec_without_mpi4py_is_refused(name):
    result = on_ranks(name, 2, "-c", "import sys; sys.modules['mpi4py'] = None; import aiogpu.mpi")
    assert "pip install mpi4py" in result.stderr
