"""The `aiogpu_xp` fixture, for users' tests."""

import asyncio
import functools
import inspect
from typing import Any

import pytest

import aiogpu
from aiogpu import _startup
from aiogpu._patches import Function
from aiogpu._runtime.runtime import Runtime


@pytest.fixture
def aiogpu_xp(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Any:
    """`aiogpu.xp`, with the test in a task that has its own stream and ends with its work.

    Parametrize it indirectly with "cpu" or "cuda" to choose a backend.
    """
    wanted = getattr(request, "param", None)
    if wanted not in (None, "cpu", "cuda"):
        raise ValueError(f"aiogpu_xp takes 'cpu' or 'cuda', not {wanted!r}")
    running = _startup.started()
    if wanted and not (running and running.backend.name == wanted):
        try:
            _startup.replace(Runtime(_startup.start(wanted)))
        except aiogpu.AiogpuError as error:
            pytest.skip(f"needs a GPU, but {error}")
    if inspect.iscoroutinefunction(test := request.node.obj):
        monkeypatch.setattr(request.node, "obj", _in_a_task(test))
    return aiogpu.xp


def _in_a_task(test: Function) -> Function:
    @functools.wraps(test)
    async def run(*args: Any, **kwargs: Any) -> Any:
        aiogpu.install()
        return await asyncio.create_task(test(*args, **kwargs))

    return run
