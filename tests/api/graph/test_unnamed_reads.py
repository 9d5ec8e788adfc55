"""A replay sees changes to what Python or a library reads, though no line names it."""

import collections.abc
import dataclasses
import functools
import math
import os
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import aiogpu
from tests.api.graph.both_ways import compare, plain, replayed


@replayed
async def test_default_arguments(graph, xp):
    @graph
    async def apply(force, x):
        return force(x)

    arrays = [xp.full(2, n) for n in range(6)]
    for n, w in enumerate(arrays):
        yield await apply(lambda x, a=n, *, b=n / 2, w=w: a * x + b * w, xp.ones(2))


@replayed(captures=4)
async def test_the_defaults_of_a_special_method(graph, xp):
    class Force:
        def __call__(self, x, *, k=0):
            return k * x

    @graph
    async def apply(force, x):
        return force(x)

    x = xp.ones(2)
    for n in range(6):
        Force.__call__.__kwdefaults__["k"] = n % 3
        yield await apply(Force(), x)


@replayed(captures=6)
async def test_attributes_that_numpy_reads(graph, xp):
    class Shared:
        shape = (1,)

    @dataclasses.dataclass(slots=True)
    class Slotted:
        dtype: np.dtype

    @graph
    async def zeros(mesh, shared, slotted):
        return xp.zeros((np.size(mesh), *np.shape(shared)), np.result_type(slotted))

    for size, length, code in [(1, 1, "f"), (2, 1, "f"), (2, 2, "f"), (2, 2, "d")] * 2:
        Shared.shape = (length,)
        yield await zeros(SimpleNamespace(size=size), Shared(), Slotted(np.dtype(code)))


@replayed(captures=4)
async def test_a_namespace_that_is_formatted_or_searched_for(graph, xp):
    @graph
    async def formatted(x):
        return x * len("%s" % a)  # noqa: UP031

    @graph
    async def searched(x):
        return x * [a].count(b)

    a, b, x = SimpleNamespace(), SimpleNamespace(k=10), xp.ones(2)
    for a.k in (1, 10) * 3:
        yield await formatted(x), await searched(x)


@replayed(captures=3)
async def test_questions_about_special_methods(graph, xp):
    @graph
    async def step(x, k, table):
        answers = hasattr(k, "__index__"), isinstance(table, collections.abc.Hashable)
        return x * k * table[0], answers

    x = xp.ones(2)
    for n in range(6):
        yield await step(x, n / 2, [n] * 20)


@plain("local.dt")
async def test_an_attribute_that_an_unchecked_object_gains(graph, xp):
    @graph
    async def step(x):
        return x * getattr(local, "dt", 1.0)

    local, x = threading.local(), xp.ones(2)
    yield await step(x)
    local.dt = 2.0
    yield await step(x)


@replayed(captures=4)
async def test_the_environment(graph, xp):
    @graph
    async def item(x):
        return x * float(os.environ["SOLVER_DT"])

    @graph
    async def getenv(x):
        return x * float(os.getenv("SOLVER_DT", "0"))

    x = xp.ones(2)
    for text in "121212":
        with mock.patch.dict(os.environ, SOLVER_DT=text):
            yield await item(x), await getenv(x)


@plain("changes os.environ")
async def test_a_change_to_the_environment(graph, xp):
    @graph
    async def step():
        os.environ["SOLVER_STEPS"] = os.environ.get("SOLVER_STEPS", "") + "."

    with mock.patch.dict(os.environ):
        for _ in range(3):
            await step()
            yield os.environ["SOLVER_STEPS"]


@plain("tofile")
async def test_a_host_array_that_writes_a_file(graph, xp):
    @graph
    async def save(name):
        np.ones(2).tofile(name)  # here

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ones")
        for _ in range(3):
            await save(str(path))
            yield path.exists()
            path.unlink()


@replayed
async def test_dataclasses_that_are_made_and_compared(graph, xp):
    @dataclasses.dataclass(frozen=True)
    class Step:
        dt: float
        notes: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            object.__setattr__(self, "half", self.dt / 2)

    @graph
    async def advance(x, dt):
        return x if Step(dt) == Step(0.0) else x * Step(dt).half

    x = xp.ones(2)
    for n in range(1, 7):
        yield await advance(x, n / 4)


@replayed
async def test_an_array_of_numbers_that_change(graph, xp):
    @graph
    async def rotate(x, angle):
        c, s = math.cos(angle), math.sin(angle)
        return xp.array([[c, -s], [s, c]]) @ x, xp.array((1, angle), "float32", ndmin=2)

    x = xp.arange(2.0)
    for n in range(6):
        yield await rotate(x, n / 4)


@replayed
async def test_an_element_of_a_row(graph, xp):
    @graph
    async def step(x):
        return x * table[1][0]

    table, x = np.zeros((2, 2)), xp.ones(2)
    for _ in range(6):
        table += 1
        yield await step(x)


@replayed
async def test_a_row_of_a_large_host_array_that_is_unpacked(graph, xp):
    @graph
    async def step(x, n):
        u, v = wind[n]
        return x * u + v

    wind, x = np.arange(400_000.0).reshape(-1, 2), xp.ones(2)
    for n in range(6):
        yield await step(x, n)


@replayed(captures=3)
async def test_an_int_whose_size_decides_a_dtype(graph, xp):
    @graph
    async def make(n):
        return xp.array([n, 1]), xp.full(2, n)

    for n in (1, 2**63, 4, -5, 2**63 + 2048):
        yield await make(n)


@replayed
async def test_the_arguments_of_a_partial(graph, xp):
    @graph
    async def apply(force, x):
        return force(x), force

    def linear(a, w, x, b):
        return a * x + b * w

    for n, w in enumerate([xp.full(2, n) for n in range(6)]):
        force = functools.partial(linear, n, w, b=n / 2)
        result, same = await apply(force, xp.ones(2))
        yield result, same is force


@replayed(captures=3)
async def test_whether_a_string_that_changes_is_a_scalar(graph, xp):
    @graph
    async def step(x, label):
        return x * np.isscalar(label)

    x = xp.ones(2)
    for n in range(6):
        yield await step(x, str(n % 2))


@replayed
async def test_an_operator_that_a_class_gains(graph, xp):
    class Vector:
        def __add__(self, x):
            return x + 1

    @graph
    async def step(v, x):
        v += x
        return v

    x = xp.ones(2)
    for n in range(4):
        if n == 2:
            Vector.__iadd__ = lambda self, x: x - 1
        yield await step(Vector(), x)


@plain("datetime64")
async def test_numpys_clock(graph, xp):
    @graph
    async def step():
        return np.datetime64("now").astype(int) > 0  # here

    yield await step()


@replayed(captures=4)
async def test_state_that_is_kept_by_id(graph, xp):
    @graph
    async def update(weights):
        momentum[id(weights)] += weights
        weights += momentum[id(weights)]

    layers = [xp.full(2, n + 1.0) for n in range(2)]
    momentum = {id(weights): xp.zeros(2) for weights in layers}
    for weights in layers * 4:
        await update(weights)
        yield layers


@replayed
async def test_the_hash_of_an_object(graph, xp):
    class Mesh:
        pass

    @graph
    async def is_the_first(mesh):
        return hash(mesh) == first

    meshes = Mesh(), Mesh()
    first = hash(meshes[0])
    for mesh in meshes * 2:
        yield await is_the_first(mesh)


@plain("id of an object that it has made")
async def test_the_id_of_a_new_object(graph, xp):
    @graph
    async def make():
        return (x := xp.ones(2)), id(x)

    for _ in range(2):
        x, address = await make()
        yield id(x) == address


@replayed(captures=5)
async def test_whether_arrays_share_memory(graph, xp):
    @graph
    async def overlap(a, b):
        return aiogpu.xp.may_share_memory(a, b)

    x = xp.zeros(8)
    pairs = [(x[:2], x[2:4]), (x[4:6], x[6:]), (x[:2], x[1:3])]
    for a, b in pairs * 2:
        yield await overlap(a, b)


class Patch:
    def step(self):
        pass


@dataclasses.dataclass(frozen=True)
class Face:
    patch: Patch


class Labelled(Patch):
    def __repr__(self):
        return f"labelled {super().__repr__()}"


TEMPLATE = "%s"
KEYS = {
    "repr": lambda patch: repr(patch),
    "a formatted list": lambda patch: f"{[patch]}",
    "a template": lambda patch: TEMPLATE % patch,
    "str of a method": lambda patch: "".join(map(str, [patch.step])),
    "repr of a function": lambda patch: repr(patch.force),
    "an inherited repr": lambda patch: repr(patch.labelled),
    "repr of a bare object": lambda patch: ascii(patch.token),
    "hash of a tuple": lambda patch: hash((1, (patch,))),
    "hash of a frozenset": lambda patch: hash(frozenset([patch])),
    "hash of a method": lambda patch: hash(patch.step),
    "hash of a dataclass": lambda patch: hash(Face(patch)),
    "a mapped hash": lambda patch: max(map(hash, [patch])),
    "a special method": lambda patch: patch.__hash__(),
}


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("key", KEYS)
async def test_state_that_is_kept_by_an_address(installed, key):
    async def program(graph, xp):
        @graph
        async def update(patch):
            totals[key_of(patch)] += 1

        key_of, patches = KEYS[key], [Patch(), Patch()]
        for patch in patches:
            patch.force, patch.labelled, patch.token = lambda: 0, Labelled(), object()
        totals = {key_of(patch): xp.zeros(1) for patch in patches}
        for patch in patches * 2:
            await update(patch)
            yield [*totals.values()]

    stats, caught = await compare(program)
    assert not (caught or stats.plain_runs or "__repr__" in vars(Patch))


@replayed(captures=1)
async def test_instances_share_a_capture_that_formats_no_address(graph, xp):
    @graph
    async def scale(patch):
        return scales[f"level {patch.level}"] * xp.ones(2)

    scales = {"level 1": 2.0}
    for patch in [Patch() for _ in range(3)]:
        patch.level = 1
        yield await scale(patch)


@replayed
async def test_new_objects_that_are_told_apart_by_id(graph, xp):
    @graph
    async def backward(x):
        a, b = Patch(), x * 2
        gradients = {id(a): 1.0, id(b): 2.0}
        return b * gradients[id(b)], id(a) == id(b), id(x) in gradients

    x = xp.ones(2)
    for _ in range(4):
        yield await backward(x)


@plain("id of an object that it has made")
async def test_the_repr_of_a_new_object(graph, xp):
    @graph
    async def make():
        return (patch := Patch()), repr(patch)  # here

    for _ in range(2):
        patch, text = await make()
        yield repr(patch) == text
