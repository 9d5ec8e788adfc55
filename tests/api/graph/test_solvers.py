"""Programs as the authors of solvers and models write them."""

import collections
import copy
import datetime
import functools
import logging
import math
import threading
import types
import typing
import weakref

import numpy as np

import aiogpu
from tests.api.graph.both_ways import compare, replayed


@replayed(captures=3)
async def test_training_with_adam(graph, xp):
    class Linear:
        def __init__(self, inputs, outputs):
            self.w = xp.sin(xp.arange(float(inputs * outputs))).reshape(inputs, outputs)
            self.b = xp.zeros(outputs)

        def __call__(self, x):
            self.x = x
            return x @ self.w + self.b

        def backward(self, g):
            self.grad_w, self.grad_b = self.x.T @ g, g.sum(0)
            return g @ self.w.T

    class Adam:
        def __init__(self):
            self.t, self.rate, self.m, self.v = 0, 0.01, {}, {}

        def update(self, layer, name):
            g, key = getattr(layer, f"grad_{name}"), (layer, name)
            m = self.m[key] = 0.9 * self.m.get(key, 0) + 0.1 * g
            v = self.v[key] = 0.99 * self.v.get(key, 0) + 0.01 * g * g
            change = m / (1 - 0.9**self.t) / (xp.sqrt(v / (1 - 0.99**self.t)) + 1e-8)
            setattr(layer, name, getattr(layer, name) - self.rate * change)

    @graph
    async def train(x, y):
        for layer in layers:
            x = layer(x)
        g, adam.t = x - y, adam.t + 1
        for layer in reversed(layers):
            g = layer.backward(g)
            adam.update(layer, "w")
            adam.update(layer, "b")
        return ((x - y) ** 2).mean()

    layers, adam = [Linear(3, 4), Linear(4, 2)], Adam()
    for n in range(8):
        adam.rate *= 0.9
        yield await train(xp.full((2, 3), n / 7), xp.ones((2, 2))), layers[0].w


@replayed
async def test_attention_over_a_growing_cache(graph, xp):
    @graph
    async def decode(query):
        cache.keys[cache.length] = query
        cache.length += 1
        scores = xp.where(xp.arange(16) < cache.length, cache.keys @ query, -xp.inf)
        weights = xp.exp(scores - scores.max())
        return weights / weights.sum() @ cache.keys

    cache = types.SimpleNamespace(keys=xp.zeros((16, 4)), length=0)
    for n in range(12):
        yield await decode(xp.arange(4.0) / (n + 1))


@replayed(captures=3)
async def test_runge_kutta_on_a_named_tuple(graph, xp):
    class State(typing.NamedTuple):
        u: object
        t: float

    def slope(t, u):
        return t**2 - u * math.sin(t)

    @graph
    async def step(state, dt):
        u, t = state
        dt = np.clip(min(dt, 9 - t), 0, 0.08)
        if math.isclose(t, 5.0, abs_tol=1e-9):
            return state
        return State(u + dt * slope(t + dt / 2, u + dt / 2 * slope(t, u)), t + dt)

    state = State(xp.ones(3), 0.0)
    for n in range(10):
        yield (state := await step(state, 0.1 / (n + 1)))


@replayed
async def test_tables_on_the_host(graph, xp):
    wavelet, rates = np.sin(np.arange(300_000.0)), [n / 4 for n in range(20)]
    params = np.zeros((2, 2))

    @graph
    async def step(u, n, dt):
        u += wavelet[n] * rates[-n] + params[1, 0] * float(dt) + len(wavelet)

    u = xp.zeros(2)
    for n in range(12):
        params[1, 0], rates[3] = n / 2, float(n)
        await step(u, n, np.array(n / 8))
        yield u


@replayed(captures=3)
async def test_a_dict_with_a_history_and_a_label(graph, xp):
    @graph
    async def step(state):
        state["u"] = state["u"].astype(state["dtype"]) + state["dt"]
        state["sums"].append(state["u"].sum())

    state = {"u": xp.zeros(2), "dt": 0.0, "sums": [], "times": [], "label": "", "dtype": "d"}
    for n in range(12):
        await step(state)
        state["times"].append(n)
        state.update(label=f"step {n}", dt=n / 4, dtype="float64")
    yield state


@replayed(captures=4)
async def test_a_list_that_changes_and_is_matched(graph, xp):
    @graph
    async def step(x, terms):
        match terms:
            case [first, *_]:
                return x * first
        return x

    x = xp.ones(2)
    for terms in ([2.0], [3.0, 1.0], [], [4.0]) * 2:
        yield await step(x, terms)


@replayed(captures=1)
async def test_an_object_with_much_that_the_step_does_not_use(graph, xp):
    class Solver:
        def __init__(self):
            self.lock, self.log = threading.Lock(), logging.getLogger("its solver")
            self.rng, self.times, self.u = np.random.default_rng(0), [], xp.ones(2)

        @graph
        async def step(self):
            self.u *= 2.0

    solver = Solver()
    for n in range(4):
        await solver.step()
        solver.times.append(n)
        yield solver.u


@replayed
async def test_a_module_that_keeps_its_attributes_elsewhere(graph, xp):
    class Module:
        def __init__(self):
            object.__setattr__(self, "_values", collections.ChainMap())

        def __setattr__(self, name, value):
            self._values[name] = value

        def __getattr__(self, name):
            if name not in self._values:
                raise AttributeError(name)
            return self._values[name]

        @graph
        async def forward(self):
            self.u = self.u * self.parent().k + getattr(self, "bias", 0.0)

    module, parent = Module(), Module()
    module.u, module.parent = xp.ones(2), weakref.ref(parent)
    for parent.k in (2.0, 3.0, 4.0, 5.0):
        await module.forward()
        yield module.u


@replayed(captures=4)
async def test_copies_dispatch_and_stacks(graph, xp):
    class State:
        pass

    @functools.singledispatch
    def scaled(k, u):
        return u

    @graph
    async def step(state):
        mine = copy.deepcopy(state)
        mine.u += 1
        return xp.stack([scaled(mine.k, mine.u) + n for n in range(20)])

    state = State()
    state.u = xp.ones(2)
    for state.k in (2.0, 3.0, 4.0, 5.0, 6.0):
        if state.k == 5:
            scaled.register(float, lambda k, u: u * k)
        yield await step(state), state.u


@replayed(captures=6)
async def test_what_python_reads_without_a_name(graph, xp):
    class Flag:
        pass

    @graph
    async def compares(x):
        return x * (a == b), bool(flag)

    @graph
    async def formats(x):
        return x * float(template.format(flag))

    x, flag, template = xp.ones(2), Flag(), "{0.k}"
    a, b = types.SimpleNamespace(k=1), types.SimpleNamespace(k=1)
    for n, a.k in enumerate((1, 2, 1, 2, 1, 2, 1, 2)):
        flag.k = a.k
        if n == 4:
            Flag.__bool__ = lambda self: False
        yield await compares(x), await formats(x)


async def test_arguments_that_sometimes_overlap(installed):
    async def program(graph, xp):
        @graph
        async def shift(a, b):
            a += 1
            return b * 1

        @graph
        async def shares(a, b):
            return bool(xp.may_share_memory(a, b)), a + b

        for n in range(6):
            whole = xp.zeros(8)
            a, b = whole[:4], whole[n:][:4] if n % 3 == 2 and n < 5 else xp.zeros(4)
            yield await shift(a, b), await shares(a, b), whole

    await compare(program)


async def test_a_cached_helper_needs_one_plain_run(installed):
    async def program(graph, xp):
        @functools.cache
        def wavenumbers(n):
            return xp.arange(float(n))

        @graph
        async def step(x):
            return x * wavenumbers(len(x))

        for n in range(6):
            yield await step(xp.full(3, float(n))), wavenumbers(3)
            wavenumbers(3)[0] += 1
            if n == 3:
                wavenumbers.cache_clear()

    stats, caught = await compare(program)
    assert not caught and stats.plain_runs == (1 if aiogpu.backend() == "cuda" else 6)


@replayed(captures=4)
async def test_histories_that_grow(graph, xp):
    class Solver:
        def __init__(self):
            self.states, self.times, self.norms, self.snapshots = [xp.ones(2)], [0.0], [], {}
            self.recent, self.steps = collections.deque(maxlen=8), 0
            self.dt = datetime.timedelta(seconds=0.5)

        @graph
        async def step(self):
            self.states.append(self.states[-1] * 0.5 + wind.item(1))
            self.times.extend([self.times[-1] + self.dt.total_seconds()])
            self.norms += [abs(self.states[-1]).max()]
            self.recent.append(self.times[-1])
            self.snapshots[self.steps] = self.states[-1] + 1
            self.steps += 1

    solver, wind = Solver(), np.zeros(2)
    for wind[1] in range(14):
        await solver.step()
    yield vars(solver)
