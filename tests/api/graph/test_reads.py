"""A replay sees the current value of all that its function reads."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import math
import operator
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np

import aiogpu
from aiogpu import lang
from tests.api.graph.both_ways import replayed

VALUES = (0.25, 0.75, 3.0, -1.5, 0.25, 8.0)
RATE, RATES, TABLE = 1.0, [1.0, 1.0], {"dt": 1.0}
SCALE = contextvars.ContextVar("scale", default=1.0)
Point = namedtuple("Point", "x y")


def rate():
    return RATE


@replayed(captures=3)
async def test_nested_attributes(graph, xp):
    class Solver:
        params = types.SimpleNamespace(time=types.SimpleNamespace(dt=0.0))

        @graph
        async def step(self, u):
            u += self.params.time.dt

    solver, u = Solver(), xp.zeros(4)
    for solver.params.time.dt in VALUES:
        await solver.step(u)
        yield u
    solver.params = types.SimpleNamespace(time=types.SimpleNamespace(dt=9.0))
    await solver.step(u)
    yield u


@replayed
async def test_globals_and_their_items(graph, xp):
    global RATE

    @graph
    async def step(u):
        return u * RATES[1] + TABLE["dt"] - rate()

    u = xp.arange(4.0)
    for value in VALUES:
        RATES[1], TABLE["dt"], RATE = value, value * 3, value * 7
        yield await step(u)


@replayed
async def test_slots_properties_class_attributes_and_methods(graph, xp):
    class Base:
        __slots__ = ("_c", "a", "d")
        b = 0.0

        def other(self):
            return self.d

    class Solver(Base):
        __slots__ = ()

        @property
        def c(self):
            return self._c * 2

        def other(self):
            return super().other() + 1

        @graph
        async def step(self, u):
            return u * self.a + self.b, u * self.c, u * self.other()

    solver, u = Solver(), xp.arange(4.0)
    for value in VALUES:
        solver.a, Base.b, solver._c, solver.d = value, value + 1, value + 2, value + 3
        yield await solver.step(u)


@replayed
async def test_under_another_decorator(graph, xp):
    def passing(function):
        @functools.wraps(function)
        async def wrapper(*args, **kwargs):
            return await function(*args, **kwargs)

        return wrapper

    class Solver:
        @passing
        @graph
        @passing
        async def step(self, u):
            return u * self.dt

    solver, u = Solver(), xp.arange(4.0)
    for solver.dt in VALUES:
        yield await solver.step(u)


@replayed(captures=4)
async def test_an_attribute_that_comes_to_hide_another(graph, xp):
    class Base:
        def factor(self):
            return 2.0

    class Model(Base):
        @graph
        async def forward(self, x):
            return x * self.factor()

    model, x = Model(), xp.arange(4.0)
    for change in (
        lambda: None,
        lambda: setattr(Base, "factor", lambda self: 3.0),
        lambda: setattr(Model, "factor", lambda self: 4.0),
        lambda: setattr(model, "factor", lambda: 5.0),
        lambda: delattr(model, "factor"),
    ):
        change()
        yield await model.forward(x), await model.forward(x)


@replayed(captures=10)
async def test_flags_matches_types_and_enums(graph, xp):
    class Mode(enum.IntEnum):
        ONE = 1
        TWO = 2

    @graph
    async def choose(x, k):
        match k:
            case Mode.TWO if k is Mode.TWO:
                x = x + 100.0
            case bool():
                x = x + (200.0 if k is True else 300.0)
            case int():
                x = x + 400.0
            case float() | None:
                x = x + 500.0
        return x + (1000.0 if type(k) is int else 0.0), isinstance(k, Mode), k

    x = xp.zeros(4)
    for k in (True, 1, Mode.ONE, 3, 1.0, Mode.TWO, False, 7, 4.0, None, True, 1):
        yield await choose(x, k), await choose(x, k)


@replayed(captures=4)
async def test_numbers_and_strings_that_are_told_by_identity(graph, xp):
    modes = types.SimpleNamespace(fast=1, name="fast")

    @graph
    async def choose(x, k, name):
        return x * (2.0 if k is modes.fast else 3.0) + (name is modes.name)

    x = xp.ones(2)
    for k, name in [(1, "fast"), (2, "slow"), (7, "other")] * 2:
        yield await choose(x, k, name)


@replayed
async def test_other_uses_of_is_leave_numbers_free_to_change(graph, xp):
    class Mode(enum.Enum):
        FAST = 1

    @graph
    async def choose(x, y, k, mode):
        is_usual = mode is Mode.FAST and type(k) is float and x is not y and k is not True
        return x * k + is_usual, k is None

    x, y = xp.ones(2), xp.ones(2)
    for k in VALUES:
        yield await choose(x, y, k, Mode.FAST)


@replayed
async def test_closures_defaults_and_partials(graph, xp):
    def scaled(x, factors=[1.0], *, shift={"by": 0.0}):  # noqa: B006
        return x * factors[0] + shift["by"] + offset

    bound = functools.partial(operator.mul, 2.0)

    @graph
    async def step(x):
        return bound(scaled(x))

    x = xp.arange(4.0)
    for offset in VALUES:
        scaled.__defaults__[0][0], scaled.__kwdefaults__["shift"]["by"] = offset + 1, offset * 5
        yield await step(x)


@replayed
async def test_a_module_of_settings(graph, xp):
    sys.modules["its_settings"] = settings = types.ModuleType("its_settings")

    @graph
    async def step(x):
        from its_settings import b

        return x * settings.a + b

    x = xp.arange(4.0)
    for settings.a in VALUES:
        settings.b = settings.a * 3
        yield await step(x)
    del sys.modules["its_settings"]


@replayed
async def test_attributes_that_no_line_names(graph, xp):
    @dataclasses.dataclass
    class Params:
        a: float
        b: float

    class Fields(dict):
        def __getattr__(self, name):
            return self[name]

    @graph
    async def step(x, first, second, third, fourth, fields):
        for name in ("a", "b"):
            x = x * getattr(first, name)
        match second:
            case Params(a, b=b):
                x = x + a - b
        return x * sum(vars(third).values()) + operator.attrgetter("b")(fourth) + fields.c

    x = xp.arange(4.0)
    for value in VALUES:
        yield await step(x, *(Params(value + n, value * 3) for n in range(4)), Fields(c=value))


@replayed
async def test_special_methods(graph, xp):
    class Vector:
        def __init__(self, data, weight):
            self.data, self.weight = data, weight

        def __rmul__(self, factor):
            return Vector(self.data * factor * self.weight, 1.0)

        def __call__(self, x):
            return x + self.data

        def __iter__(self):
            yield self.weight

    @graph
    async def step(x, vector, dt):
        return (dt * vector)(x) + sum(vector)

    x, vector = xp.arange(4.0), Vector(xp.ones(4), 0.0)
    for vector.weight in VALUES:
        yield await step(x, vector, vector.weight + 1)


@replayed(captures=6)
async def test_context_variables_and_managers(graph, xp):
    state = types.SimpleNamespace(factor=1.0, doubling=2.0)

    @contextlib.contextmanager
    def doubled():
        old, state.factor = state.factor, state.factor * state.doubling
        try:
            yield
        finally:
            state.factor = old

    @graph
    async def step(x):
        with doubled():
            return x * state.factor + SCALE.get()

    x = xp.arange(4.0)
    for state.doubling in VALUES * 2:
        token = SCALE.set(state.doubling * 3)
        yield await step(x), state.factor
        SCALE.reset(token)


@replayed(captures=3)
async def test_containers_of_every_kind(graph, xp):
    @graph
    async def step(x, ordered, default, counter, queue, point, tags):
        x = x * ordered["a"] + default["a"] + counter["a"] + counter["z"] + queue[-1] + point.y
        return x + ("twice" in tags)

    x = xp.arange(4.0)
    for n, value in enumerate(VALUES):
        containers = OrderedDict(a=value), defaultdict(float, a=value), Counter(a=n)
        tags = {"twice"} if n % 2 else {"once"}
        yield await step(x, *containers, deque([0, value]), Point(1, value), tags)


@replayed(captures=3)
async def test_a_host_array_that_changes_now_and_then(graph, xp):
    weights = np.ones(3)

    @graph
    async def step(x):
        return x * weights[1] + xp.asarray(weights), xp.array([[1, 2], [3, 4]])[[1, 0]]

    x = xp.arange(3.0)
    for weights[1] in (1.0, 1.0, 2.0, 2.0, 5.0, 1.0):
        results = await step(x)
        yield results
        results[1].fill(0)


@replayed(captures=4)
async def test_objects_that_are_sometimes_the_same(graph, xp):
    @graph
    async def step(x, a, b):
        a.n += 1
        return x + b.n

    x, a, b = xp.zeros(2), types.SimpleNamespace(n=0), types.SimpleNamespace(n=0)
    for pair in [(a, b), (a, a), (b, a), (b, b)] * 3:
        yield await step(x, *pair), a.n, b.n


@replayed(captures=3)
async def test_objects_that_are_only_compared(graph, xp):
    import pathlib

    @graph
    async def step(x, path):
        return x + len(f"{path}")

    x, paths = xp.zeros(2), [pathlib.PurePath("a"), pathlib.PurePath("abc")]
    for path in paths * 3:
        yield await step(x, path)


@replayed
async def test_bound_methods_and_graphs_inside_graphs(graph, xp):
    class Solver:
        def __init__(self):
            self.step, self.half = graph(self._step), graph(functools.partial(self._half, 0.5))

        async def _half(self, share, u):
            u += self.dt * share

        async def _step(self, u):
            await self.half(u)
            await self.half(u)

    solver, u = Solver(), xp.zeros(4)
    for solver.dt in VALUES:
        await solver.step(u)
        yield u


@replayed(captures=3)
async def test_a_kernels_constants(graph, xp):
    params, repeats = types.SimpleNamespace(dt=0.0), 1

    def amount():
        return params.dt * repeats

    @aiogpu.kernel
    def advance(u):
        u[lang.index()] += amount()

    @graph
    async def step(u):
        advance(u)

    u = xp.zeros(4)
    for repeats in (1, 2):  # noqa: B007
        for params.dt in VALUES:
            await step(u)
            yield u


@replayed(captures=4)
async def test_a_kernels_constant_that_the_function_changes(graph, xp):
    clock, other = types.SimpleNamespace(t=0.0), types.SimpleNamespace(t=100.0)

    @aiogpu.kernel
    def force(u):
        u[lang.index()] += clock.t

    @graph
    async def step(u, its_clock):
        for _ in range(2):
            its_clock.t += 0.5
            force(u)

    u = xp.zeros(4)
    for its_clock in [clock] * 5 + [other] * 3 + [clock] * 2:
        await step(u, its_clock)
        yield u, clock.t, other.t


@replayed(captures=3)
async def test_what_a_kernel_takes_out_of_its_arguments(graph, xp):
    @dataclasses.dataclass
    class Physics:
        dt: float
        source: object

        @aiogpu.kernel
        def advance(self, u, shape):
            i = lang.index()
            u[i] += self.dt * shape(self.source[i])

    def make(height):
        return lambda x: x * height

    @graph
    async def step(u, physics, shape):
        physics.advance(u, shape, ndrange=4)

    u, physics = xp.zeros(4), Physics(0.0, None)
    for physics.dt in VALUES:
        physics.source = xp.arange(4.0) + physics.dt
        await step(u, physics, make(math.floor(physics.dt) + 0.5))
        yield u
