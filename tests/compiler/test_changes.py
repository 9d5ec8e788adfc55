"""A kernel uses what Python would use now, and survives its cache."""

import gc
import importlib
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import aiogpu
from aiogpu import KernelError, download, lang
from aiogpu._compiler import cache
from tests.compiler.programs import define

pytestmark = [pytest.mark.usefixtures("installed"), pytest.mark.one_loop]


async def value_of(kernel, times=1):
    out = aiogpu.xp.zeros(1)
    for _ in range(times):
        await kernel(out)
    return (await download(out))[0]


@pytest.fixture
def helpers(tmp_path, monkeypatch):
    """An imported module, with a function that edits its file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(result):
        (tmp_path / "edited.py").write_text(f"def helper():\n    return {result}\n")

    edit(1)
    module = importlib.import_module("edited")
    module.edit = edit
    yield module
    del sys.modules["edited"]


def user_of(helpers):
    @aiogpu.kernel
    def user(out):
        out[0] = helpers.helper()

    return user


async def test_a_helper_is_the_imported_one_until_it_is_reloaded(helpers):
    user = user_of(helpers)
    helpers.edit(22)
    assert await value_of(user, 5) == 1
    importlib.reload(helpers)
    assert await value_of(user, 5) == 22
    helpers.helper.__code__ = define("def helper(): return 3")["helper"].__code__  # %autoreload
    assert await value_of(user) == 3


async def test_a_helper_that_was_edited_before_the_kernel_was_defined(helpers):
    helpers.edit(333)
    importlib.reload(helpers)
    helpers.edit(4444)
    with pytest.raises(KernelError, match="reload the module"):
        await value_of(user_of(helpers))


async def test_constants_that_are_replaced_or_only_seem_equal():
    config = types.SimpleNamespace(time=types.SimpleNamespace(dt=1.0), table=np.zeros(2))

    @aiogpu.kernel
    def use(out):
        dt = config.time.dt
        out[0] = np.copysign(dt + 10 * isinstance(dt, int), dt) + config.table[lang.index()]

    for dt, expected in ((2, 12), (2.0, 2), (0.0, 0.0), (-0.0, 0.0), (-3.0, -3)):
        config.time = types.SimpleNamespace(dt=dt)
        assert await value_of(use, 4) == expected
    config.table[0] = 100
    assert await value_of(use) == 97


async def test_the_sign_of_a_constant_zero():
    @aiogpu.kernel
    def sign(out):
        out[0] = np.copysign(1, zero)

    zero = 0.0
    assert await value_of(sign) == 1
    zero = -0.0
    assert await value_of(sign) == -1


@pytest.mark.parametrize("kind", [float, int])
async def test_a_number_that_changes_at_every_launch(kind, compilations):
    @aiogpu.kernel
    def clock(out):
        out[0] = now

    for n in range(30):
        now = kind(n)
        assert await value_of(clock) == n
    assert len(compilations) <= 5


async def test_an_int_that_keeps_changing_still_counts_from_the_end_and_has_any_size():
    table = np.arange(10)

    @aiogpu.kernel
    def last(out):
        out[0] = table[-back]

    @aiogpu.kernel
    def huge(out):
        out[0] = 2 ** (60 + back) / 2**60

    for back in range(1, 7):
        assert await value_of(huge) == 2**back
        assert await value_of(last) == 10 - back


async def test_programs_for_old_constants_are_freed(xp):
    @aiogpu.kernel
    def unrolled(out):
        out[0] = sum(terms)

    programs = []
    for n in range(3):
        terms = (1,) * (n + 1)
        assert await value_of(unrolled) == n + 1
        programs += [weakref.ref(entry.plan.program) for entry in unrolled._plans.values()]
    await aiogpu.synchronize()
    gc.collect()
    assert [program() is None for program in programs] == [True, True, False]


@pytest.mark.parametrize("damage", ["truncated", "not a folder"])
async def test_a_damaged_cache_only_costs_a_compilation(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("AIOGPU_CACHE_DIR", str(tmp_path / "cache"))
    assert cache.compiled("key", lambda: b"first") == b"first"
    assert cache.compiled("key", lambda: b"second") == b"first"
    (file,) = (tmp_path / "cache").iterdir()
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-1])
    else:  # root could write to a read-only one
        monkeypatch.setenv("AIOGPU_CACHE_DIR", str(file / "cache"))
    assert cache.compiled("key", lambda: b"third") == b"third"


async def test_a_module_with_the_name_of_one_of_pythons(tmp_path, monkeypatch):
    (tmp_path / "wave.py").write_text("SPEED = 2.0\ndef helper():\n    return SPEED\n")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules, wave=None):
        del sys.modules["wave"]
        wave = importlib.import_module("wave")
    monkeypatch.setitem(sys.modules, "wave", wave)
    kernel = user_of(wave)
    assert await value_of(kernel) == 2
    wave.SPEED = 3.0
    assert await value_of(kernel) == 3
