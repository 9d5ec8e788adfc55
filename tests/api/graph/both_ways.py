"""Runs a program with `@graph` and without it, and compares all that it saw."""

import dataclasses
import inspect
import warnings

import numpy as np

import aiogpu


def seen(value):
    """A copy on the host, in which types, dtypes and the order of keys count."""
    if isinstance(value, aiogpu.xp.ndarray):
        value = value.get()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, repr((value + 0).round(9).tolist())
    if dataclasses.is_dataclass(value):
        return type(value).__name__, seen(vars(value))
    if isinstance(value, dict):
        return type(value).__name__, [(key, seen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [seen(item) for item in value]
    return type(value).__name__, repr(value)


async def run(program, decorate):
    """A program takes a decorator and `xp`, and yields what it sees."""
    return [seen(value) async for value in program(decorate, aiogpu.xp)]


async def compare(program):
    """Returns the stats of its first graph function, and the warnings."""
    graphs = []

    def decorate(function):
        graphs.append(aiogpu.graph(function))
        return graphs[-1]

    # The graph goes first, so that it meets each kernel and each plan for the first time.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = await run(program, decorate)
    expected = await run(program, lambda function: function)
    assert expected and got == expected
    return graphs[0].stats, caught


def replayed(program=None, *, captures=2):
    """A test that each call is a replay, and that there are no more captures than this."""
    if program is None:
        return lambda program: replayed(program, captures=captures)

    async def test(installed):
        stats, caught = await compare(program)
        assert [str(warning.message) for warning in caught] == []
        if aiogpu.backend() == "cuda":
            assert not stats.plain_runs and 1 <= stats.captures <= captures < stats.replays
        else:
            assert stats.plain_runs and not stats.captures and not stats.replays

    return test


def plain(reason):
    """A test that it warns once, with this reason. The line may be marked `# here`."""

    def decorate(program):
        async def test(installed):
            stats, caught = await compare(program)
            assert stats.plain_runs
            if aiogpu.backend() == "cpu":
                assert not caught
                return
            (warning,) = caught
            assert warning.category is RuntimeWarning and reason in str(warning.message)
            lines, first = inspect.getsourcelines(program)
            marked = [first + n for n, line in enumerate(lines) if line.endswith("# here\n")]
            assert warning.filename == program.__code__.co_filename
            assert marked in ([], [warning.lineno])

        return test

    return decorate
