"""Puts softgpu under pytest where there is no NVIDIA driver, and fails a test that races."""

import contextlib
from importlib import metadata

import pytest

from aiogpu._startup import driver_version
from tests import softgpu
from tests.softgpu.install import install, why_not
from tests.softgpu.race_log import race_log

NEW_RACES = pytest.StashKey()


def pytest_configure(config):
    if not driver_version() and not why_not():
        install()
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    config.stash[NEW_RACES] = stack.enter_context(race_log())


def pytest_report_header():
    if softgpu.active():
        return f"CUDA: softgpu, under CuPy {metadata.version('cupy-cuda13x')}"
    return f"CUDA: {'the NVIDIA driver' if driver_version() else f'none, since {why_not()}'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("softgpu") and not softgpu.active():
        pytest.skip("needs softgpu's controls" if driver_version() else why_not())
    lacking = item.get_closest_marker("hardware")
    if lacking and item.get_closest_marker("gpu") and softgpu.active():
        pytest.skip(f"softgpu does not have {lacking.args[0]}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    races = item.config.stash[NEW_RACES]()
    if races and not item.get_closest_marker("racy"):
        pytest.fail(races, pytrace=False)
    return result


pytest_runtest_teardown = pytest_runtest_call  # work can still be running when a test returns
