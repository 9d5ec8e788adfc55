"""A replay has its function's effects, and its results are what the function's would be."""

import dataclasses
import functools
import types
from collections import OrderedDict, deque

from tests.api.graph.both_ways import replayed

STEPS = 0


@replayed
async def test_an_item_of_a_dict(graph, xp):
    @graph
    async def step(state):
        state["u"] = state["u"] + 1

    state = {"u": xp.zeros(4)}
    for _ in range(5):
        await step(state)
        yield state


@replayed
async def test_a_swap_in_another_method(graph, xp):
    class Solver:
        def swap(self):
            self.a, self.b = self.b, self.a

        @graph
        async def step(self):
            for _ in range(3):
                xp.add(self.a, 1.0, out=self.b)
                self.swap()

    solver = Solver()
    first, _ = solver.a, solver.b = xp.zeros(4), xp.zeros(4)
    for _ in range(6):
        await solver.step()
        yield solver.a, solver.b, solver.a is first


@replayed(captures=3)
async def test_three_levels_that_rotate(graph, xp):
    @graph
    async def step(levels):
        old, now, new = levels
        new[...] = 2 * now - old + 1
        levels[:] = now, new, old

    levels = [xp.zeros(4) for _ in range(3)]
    for _ in range(8):
        await step(levels)
        yield levels


@replayed
async def test_a_stored_result_is_new_each_time(graph, xp):
    class Model:
        @graph
        async def forward(self, x):
            self.out = x + 1

    model, kept = Model(), []
    for n in range(5):
        await model.forward(xp.full(4, float(n)))
        kept.append(model.out)
    yield kept


@replayed
async def test_views_of_arguments_and_of_results(graph, xp):
    @graph
    async def split(x):
        y = x * 2
        return x[1:, ::-2], x.T, x, y[0], y.T, y, y[:0], xp.broadcast_to(y[1], (2, 4))

    for n in range(4):
        x = xp.arange(12.0).reshape(3, 4) + n
        corner, turned, same, row, columns, y, empty, repeated = results = await split(x)
        corner += 100
        turned[0] = -1
        row -= 7
        columns[1] = 0
        yield x, results, same is x, [array.strides for array in (corner, y, repeated)], empty.shape


@replayed
async def test_counters_globals_cells_and_classes(graph, xp):
    global STEPS
    STEPS, t = 0, 0.0

    class Solver:
        __slots__ = ("n",)
        calls = 0

        @graph
        async def step(self, u):
            global STEPS
            nonlocal t
            STEPS, t = STEPS + 1, t + 0.25
            self.n += 2
            type(self).calls += 3
            u += t * self.n
            return STEPS / 2

    solver, u = Solver(), xp.zeros(4)
    solver.n = 0
    for _ in range(6):
        yield await solver.step(u), u, STEPS, t, solver.n, Solver.calls


@replayed(captures=5)
async def test_histories_that_grow_and_roll(graph, xp):
    @graph
    async def step(self):
        self.u = self.u + sum(self.recent)
        self.recent.append(self.u * 0.5)
        self.sums.append(self.u.sum())

    self = types.SimpleNamespace(u=xp.ones(4), sums=[], recent=deque(maxlen=2))
    for _ in range(20):
        await step(self)
    yield self.u, self.sums, list(self.recent)


@replayed(captures=3)
async def test_what_is_made_on_first_use(graph, xp):
    class Model:
        bias = None

        @functools.cached_property
        def grid(self):
            return xp.arange(4.0)

        @graph
        async def forward(self, x):
            if self.bias is None:
                self.bias = xp.ones_like(x)
            self.bias += self.grid
            return x + self.bias

    x = xp.zeros(4)
    for model in (Model(), Model()):
        for _ in range(3):
            yield await model.forward(x), list(vars(model))


@replayed(captures=3)
async def test_deleting_and_reordering(graph, xp):
    @graph
    async def step(x, cache, seen, holder):
        cache.move_to_end(next(iter(cache)))
        seen.add("x")
        del holder.scratch
        return x + 1

    x, cache, seen = xp.zeros(2), OrderedDict(a=1, b=2), set()
    for _ in range(6):
        holder = types.SimpleNamespace(scratch=1, other=2)
        yield await step(x, cache, seen, holder), cache, seen, vars(holder)


@replayed(captures=3)
async def test_a_write_of_what_was_there_already(graph, xp):
    @graph
    async def step(x, self):
        self.dirty = False
        return x + 1

    x, self = xp.zeros(2), types.SimpleNamespace()
    for self.dirty in (False, False, True, False, True):
        yield await step(x, self), self.dirty


@replayed
async def test_new_objects(graph, xp):
    @dataclasses.dataclass(frozen=True)
    class State:
        u: object
        t: float
        log: list

    @graph
    async def step(state):
        return dataclasses.replace(state, u=state.u + state.t, t=state.t + 1, log=[state.t])

    states = [State(xp.zeros(4), 0.0, [0.5])]
    for _ in range(5):
        states.append(await step(states[-1]))
    yield states, len({id(state.log) for state in states})


@replayed(captures=3)
async def test_many_solvers_share_a_capture(graph, xp):
    class Solver:
        def __init__(self, n):
            self.u, self.dt = xp.full(4, float(n)), n / 8

        @graph
        async def step(self):
            self.u *= self.dt

    solvers = list(map(Solver, range(40)))
    for solver in solvers:
        await solver.step()
    yield [solver.u for solver in solvers]
