"""Checks what the backend assumes against the real CuPy, with no GPU needed."""

import inspect
import re
from pathlib import Path

import pytest

from tests.helpers import python

cupy = pytest.importorskip("cupy", reason="needs CuPy, which imports without a GPU")

CUFFT_SOURCE = Path(cupy.__file__).parent / "cuda" / "cufft.pyx"  # the module needs the library


def test_cufft_plans_have_one_work_area_and_an_fft_method():
    source, fields = CUFFT_SOURCE.read_text(), CUFFT_SOURCE.with_suffix(".pxd").read_text()
    for plan in ("Plan1d", "PlanNd", "XtPlanNd"):
        assert (
            "def fft(self, a, out, direction)"
            in source.split(f"class {plan}:")[1].split("\ncdef class")[0]
        )
        declared = fields.split(f"class {plan}:")[1].split("\ncdef class")[0]
        assert all(
            re.search(rf"readonly \w+ {name}", declared) for name in ("handle", "work_area", "gpus")
        )


def test_random_state_draws_under_its_lock():
    lines = inspect.getsource(cupy.random.RandomState).splitlines()
    draws = [n for n, line in enumerate(lines) if re.search(r"\bself\._generator, \w+\.data", line)]
    assert len(draws) >= 5
    assert all("with self._lock:" in "".join(lines[n - 3 : n]) for n in draws)


def test_cuda_without_a_device_names_the_cause():
    program = """
        import aiogpu
        from aiogpu import _startup
        _startup.driver_version = lambda: 13
        aiogpu.backend()
    """
    result = python(program, AIOGPU_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert "AIOGPU_BACKEND is 'cuda', but CUDA finds no usable GPU: cudaError" in result.stderr
