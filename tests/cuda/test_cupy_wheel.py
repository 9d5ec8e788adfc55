"""Checks what the backend and its stand-in assume against the real CuPy, with no GPU needed."""

import contextlib
import functools
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from aiogpu._patches import Patches
from aiogpu._startup import driver_version
from tests import simulated
from tests.helpers import python

cupy = pytest.importorskip("cupy", reason="needs CuPy, which imports without a GPU")

CUFFT_SOURCE = Path(cupy.__file__).parent / "cuda" / "cufft.pyx"  # the module needs the library
NAMES = [
    (path, name)
    for path, names in simulated.NAMES.items()
    for name in names.split()
    if path != "cupy.cuda.cufft"
]


def parameters(function):
    """Its parameters' names, which Cython leaves on the first line of the docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        declared = re.match(r"[\w.]+\((.*?)\)( ->.*)?$", function.__doc__.splitlines()[0])[1]
        return [part.split("=")[0].split()[-1] for part in declared.split(",") if part]


@pytest.mark.parametrize(("path", "name"), NAMES)
def test_the_stand_in_has_cupys_names_and_signatures(path, name):
    real, fake = pkgutil.resolve_name(f"{path}.{name}"), simulated.stand_in(name)
    if inspect.isfunction(fake):
        assert parameters(fake) == parameters(real)[: len(parameters(fake))]
    elif inspect.isclass(fake):
        members = {member for member in dir(fake) if not member.startswith("_")}
        assert members - set(dir(real)) <= {"status"}
    elif isinstance(fake, int):
        assert fake == real


def test_cufft_plans_have_one_work_area_and_an_fft_method():
    source, fields = CUFFT_SOURCE.read_text(), CUFFT_SOURCE.with_suffix(".pxd").read_text()
    for plan in simulated.NAMES["cupy.cuda.cufft"].split():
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


def test_every_hook_goes_on_and_comes_off():
    from aiogpu._cuda.cupy import accesses, hooks
    from aiogpu._cuda.cupy.scopes import Visits

    backend = SimpleNamespace(device_count=2, reclaimer=None)
    table = list(hooks.hooks(backend, Visits(backend)))
    current = lambda: [inspect.getattr_static(hook.owner, hook.name) for hook in table]  # noqa: E731
    before, patches = current(), Patches()
    try:
        hooks.install(backend, Visits(backend), patches)
        accesses.report_to(None, patches)
        assert not set(map(id, before)) & set(map(id, current()))
    finally:
        patches.undo()
    assert current() == before


@pytest.fixture
def guarded():
    """An array on memory that does not exist, and the number of waits that using it has made."""
    from aiogpu._cuda.cupy import guards
    from aiogpu._cuda.memory import allocator

    if driver_version():
        pytest.skip("a GPU would touch the memory; test_real_gpu.py covers this there")
    block, waits = allocator.Block(), []
    block.reclaimer = SimpleNamespace(drop=lambda *_: None)
    block.ptr, block.size, block.born, block.key = 4096, 64, 0, None
    allocator._wrapped[id(block)] = None
    block.ready = SimpleNamespace(block=functools.partial(waits.append, 1))
    patches = Patches()
    patches.set(cupy.ndarray, "__new__", guards.watch_births(cupy.ndarray.__new__))
    patches.wrap(cupy.ufunc, "__call__", guards.check_keywords)
    patches.wrap(cupy.cuda.Function, "__call__", guards.check_raw_arguments)
    x = cupy.ndarray(8, memptr=cupy.cuda.MemoryPointer(block, 0))
    guards._guard(x)
    yield x, waits
    patches.undo()


@pytest.mark.parametrize(
    "use",
    ["x.shape", "x[1:]", "len(x)", "x + 1", "1 - x", "cupy.sin(x)", "cupy.add(1, 1, out=x)"],
)
def test_a_real_array_trips_its_guard(guarded, use):
    x, waits = guarded
    assert type(x) is not cupy.ndarray
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # the kernel cannot run
        eval(use, {"x": x, "cupy": cupy})
    assert (waits, type(x)) == ([1], cupy.ndarray)


def test_views_are_made_through_new(guarded):
    from aiogpu._cuda.cupy import guards

    x, _ = guarded
    views = [x[::2], x.T, x.view(), x.reshape(2, 4)]
    assert all(guards.unfiled[id(view)]() is view for view in views)
    assert guards.addresses(views[0]).strides == (16,)
    assert guards.guard_target(views[0], SimpleNamespace())
    assert not any(type(view) is cupy.ndarray for view in views)


def test_cuda_without_a_device_names_the_cause():
    program = """
        import aiogpu
        from aiogpu import _startup
        _startup.driver_version = lambda: 13
        aiogpu.backend()
    """
    result = python(program, AIOGPU_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert "AIOGPU_BACKEND is 'cuda', but CUDA finds no usable GPU: cudaError" in result.stderr
