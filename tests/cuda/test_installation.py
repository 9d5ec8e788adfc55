"""The table of hooks fits this CuPy, goes on whole or not at all, and comes off again."""

import importlib
import inspect
import re
import sys
import tomllib

import pytest

import aiogpu
from aiogpu import _startup
from aiogpu._errors import CUPY_RANGE
from tests.helpers import ROOT, python

pytestmark = pytest.mark.backends("cuda")

NEED_A_LIBRARY = ("cutensor", "cupyx._cusolver", "nccl", "_nccl_comm")
SUPPORTED = r"aiogpu supports CuPy 14\.2 and 14\.3"


def hooked_names(by_module):
    """Each owner and name in the table, of the modules that import on this machine."""
    for path, hooks in by_module.items():
        try:
            module = importlib.import_module(path)
        except (ImportError, UserWarning, DeprecationWarning):
            assert path.endswith(NEED_A_LIBRARY)
            continue
        for hook in hooks:
            yield from (
                (owner, name) for owner in hook.owners(module) for name in hook.names_in(module)
            )


def snapshot(names):
    return [inspect.getattr_static(owner, name) for owner, name in names]


@pytest.fixture
def names(backend):
    return list(hooked_names(backend._hooks.by_module))


def test_every_hook_goes_on_and_comes_off(names, xp):
    hooked, imported = snapshot(names), xp.asfortranarray
    _startup.replace(None)
    assert [name for name, a, b in zip(names, hooked, snapshot(names), strict=True) if a is b] == []
    assert xp.asfortranarray is getattr(imported, "__wrapped__", imported)
    assert "aiogpu" not in repr(xp.cuda.get_allocator())


@pytest.mark.parametrize(
    ("path", "name"),
    [("cupy._core._fusion_trace", "trace"), ("cupy.cublas", "syrk"), ("cupy.cuda.graph", "Graph")],
)
def test_a_name_that_has_gone_leaves_nothing_on(names, xp, monkeypatch, path, name):
    _startup.replace(None)
    before = snapshot(names), list(sys.meta_path), xp.cuda.get_allocator()
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules[path], name)
        with pytest.raises(aiogpu.AiogpuError, match=f"{SUPPORTED}.*{name}"):
            _startup.start("cuda")
    assert (snapshot(names), sys.meta_path, xp.cuda.get_allocator()) == before


@pytest.mark.gpu
def test_a_name_that_the_backend_imports_has_gone():
    program = "import aiogpu, cupy; del cupy._core._carray.mdspan; aiogpu.backend()"
    assert re.search(f"{SUPPORTED}.*mdspan", python(program, AIOGPU_BACKEND="cuda").stderr)


def test_the_extras_allow_only_the_supported_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for cuda in ("cuda12", "cuda13"):
        assert project["optional-dependencies"][cuda] == [f"cupy-{cuda}x{CUPY_RANGE}"]


def test_every_draw_of_a_generator_is_hooked(names, xp):
    kind = xp.random.Generator
    draws = {name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))}
    assert draws == {name for owner, name in names if owner is kind}


def test_compiled_code_reaches_cub_through_the_hooks(xp, monkeypatch):
    """It would not if CuPy made these calls in C. Nothing runs, so softgpu can check it."""
    accelerators, cub = xp._core._accelerator, xp.cuda.cub
    x, before = xp.ones((4, 4)), accelerators.get_routine_accelerators()
    calls = {
        "device_reduce": x.sum,
        "device_segmented_reduce": lambda: x.max(1),
        "device_scan": x.cumsum,
        "device_histogram": lambda: xp.histogram(x, xp.arange(3.0)),
    }
    accelerators.set_routine_accelerators(["cub"])
    try:
        for name, call in calls.items():
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(cub, name, lambda *args: 1 / 0)
                call()
    finally:
        accelerators.set_routine_accelerators(before)


def test_a_wrapper_that_somebody_has_kept_passes_calls_on(xp):
    add, join = xp.add.__call__, xp._core.concatenate_method
    _startup.replace(None)
    x = xp.ones(2)
    assert add(x, x).tolist() == [2, 2]
    assert join([x, x], 0).size == 4
