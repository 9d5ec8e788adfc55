"""Runs any of NumPy's and SciPy's functions on device arrays, in the stream's order."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from aiogpu._cpu import jobs, pool, stencils, trials
from aiogpu._cpu.arrays import check_dtype, ndarray, own, promise, uses_of
from aiogpu._cpu.calls import Call, arrays_in, found_in
from aiogpu._cpu.jobs import BRIEF, NOT_NOW
from aiogpu._cpu.memory import Block, running
from aiogpu._cpu.refusals import SETTINGS
from aiogpu._cpu.traits import FACTS, SOMETIMES_VIEWS, VIEWS_OF_MANY, Traits
from aiogpu._errors import AiogpuError
from aiogpu._runtime import filters, hazards, reductions, watchers
from aiogpu._runtime.blocks import Use
from aiogpu._runtime.current import current
from aiogpu._runtime.failures import Outcome
from aiogpu._runtime.state import State
from aiogpu._runtime.threads import Untracked

LATER: Any = object()
"""Returned for a call that will give its launch a value when it has run."""
_BRIEF_IF_MIXED = 4096  # elements
_LONG_LIST = 64  # which no shape or list of axes is
# Their results are usually sliced next, and a result that has a view would have to be copied there.
_MADE_IN_PLACE: dict[object, Any] = {
    np.copy: None,
    np.ndarray.copy: None,
    np.ones_like: np.ones,
    np.zeros_like: np.zeros,
}


class Operation:
    """One function. `own_use` is of its object's state, such as a random generator's.

    `stand_in` is what trials call in its place.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        traits: Traits,
        own_use: Use | None = None,
        stand_in: Callable[..., Any] | None = None,
    ) -> None:
        self.function, self.traits, self.own_use = function, traits, own_use
        self.stand_in = stand_in or function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.start(args, kwargs)

    def start(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], launch: Outcome | None = None
    ) -> Any:
        """With `launch`, the call is all of that launch, so nobody needs its result yet."""
        traits = self.traits
        traits.rules.check(args, kwargs)
        if traits.rules.converts and not traits.takes_host:
            args, kwargs = self._with_uploads(args, kwargs)
        call = Call(args, kwargs, traits.takes_host)
        call.keeps_order = traits.keeps_order
        state = current.state or current.find()
        if traits.view and self._is_view(call):
            return self._view(state, call)

        def compute() -> Any:
            return call.wrap(call.run(self.function))

        uses, written = uses_of(call.arrays, False), []
        if kwargs or len(args) > traits.harmless:
            written = arrays_in(traits.written(call.args, call.kwargs))
            uses += uses_of(written, True)
            if self.function is np.copyto and len(call.arrays) <= len(args) == 2 and written:
                del uses[: all(written[0].shape)]  # it reads nothing of what it overwrites
        call.copies = traits.keeps_arrays and not written
        if call.states:
            uses += [(block, None, True) for block in call.states]
        if self.own_use:
            uses.append(self.own_use)
        creates = traits.name in watchers.CREATION and watchers.adopters
        if not uses and (call.foreign or not self._is_worth_queueing(call, launch)):
            return watchers.offer(self._view(state, call)) if creates else self._view(state, call)
        if creates:
            made = self._compute(state, call, uses, written, None, compute)
            return watchers.offer(watchers.heir(uses)(made))
        if not watchers.exist:
            return self._compute(state, call, uses, written, launch, compute)
        name = traits.name

        def result() -> Any:
            """The grid has to mark it now, so no launch may put it off."""
            return self._compute(state, call, uses, written, None, compute)

        if name in reductions.ALONG_LINES or (
            name in reductions.NAMES and any(block.watcher or block.share for block, _, _ in uses)
        ):
            is_scratch = any(key.startswith("overwrite") for key in kwargs)
            out = written[0] if written and not is_scratch else None
            mark = reductions.heir(name, args, kwargs, out)
            if name not in stencils.NAMES:
                return mark(watchers.heir(uses)(result()))
        if name in stencils.NAMES and watchers.among(use[0] for use in uses):
            finish = stencils.heir(name, args, kwargs, uses)
            return finish(result())
        if name in filters.NAMES and (trim := filters.heir(self.function, args, kwargs)):
            return trim(watchers.heir(uses)(result()))
        if name == "roll" or (traits.scipys and _reads_neighbours(self.function)):
            watchers.tell(uses, watchers.UNBOUNDED)
        heir = watchers.heir(uses)
        return heir(self._compute(state, call, uses, written, launch, lambda: heir(compute())))

    def _compute(
        self,
        state: State,
        call: Call,
        uses: list[Use],
        written: list[ndarray],
        launch: Outcome | None,
        compute: Callable[[], Any],
    ) -> Any:
        traits = self.traits
        if call.foreign or traits.runs_users_code:
            jobs.wait_for(state, uses, _nothing)
            return self._call_here(call)
        result = jobs.try_now(state, uses, compute, brief := self._is_brief(call))
        if result is not NOT_NOW:
            return result
        if launch is not None:
            launch.outputs = written
            call.detach()
            work = weakref.ref(launch), compute
            jobs.queue(state, traits.name, uses, _give_value, work, brief=brief)
            return LATER
        forecast = self._forecast(call, written)
        if (forecast is trials.VIEW and traits.name in SOMETIMES_VIEWS) or not (forecast or uses):
            return compute()
        if forecast is None or forecast is trials.VIEW:
            return state.read_back(uses, lambda: jobs.wait_for(state, uses, compute))
        return self._queue(state, call, uses, forecast, brief)

    def _with_uploads(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Copy the host arrays that CuPy would convert. `Call` refuses any that are left.

        Long lists become arrays too, or a trial would take each of their numbers for a size.
        """
        if not any(map(_is_host_data, (*args, *kwargs.values()))):
            return args, kwargs
        rules, written = self.traits.rules, self.traits.written(args, kwargs)

        def upload(parameter: str | None, value: Any) -> Any:
            if parameter in SETTINGS and type(value) is np.ndarray:
                return value.tolist()
            converts = _is_host_data(value) and rules.takes_host(parameter)
            if not converts or any(value is output for output in written):
                return value
            check_dtype((data := np.array(value)).dtype)
            return own(data, running.device)

        names = itertools.chain(self.traits.parameters or (), itertools.repeat(None))
        return tuple(map(upload, names, args)), {k: upload(k, v) for k, v in kwargs.items()}

    def _is_view(self, call: Call) -> bool:
        """Its other arguments, such as the places to split at, would have to be read."""
        arrays = call.arrays
        alone = len(arrays) == 1 and (not call.args or call.args[0] is arrays[0])
        return alone or self.traits.name in VIEWS_OF_MANY

    def _view(self, state: State, call: Call) -> Any:
        """Make a call that reads no device array's values."""
        if type(state) is not Untracked and state.several_devices:
            state.enter()
        if self.traits.name in FACTS:  # which must not make a queued result take memory early
            fact = call.wrap(call.run(self.function, lambda array: array._layout))
            return watchers.heir(uses_of(call.arrays, True))(fact) if watchers.exist else fact
        result = self._call_here(call)
        if self.traits.name == "diagonal":  # CuPy's can be written
            result._data.flags.writeable = call.arrays[0]._data.flags.writeable
        return result

    def _call_here(self, call: Call) -> Any:
        if call.foreign and self.traits.calls_back:
            call.args = _with_callbacks(call.args, call.arrays)
            call.kwargs = {name: _with_callbacks(v, call.arrays) for name, v in call.kwargs.items()}
        return call.wrap(call.run(self.function))

    def _is_worth_queueing(self, call: Call, launch: Outcome | None) -> bool:
        """For a call without arrays, which need not wait for anything."""
        if self.traits.scipys and launch is not None:
            return True
        return self.traits.maker and not self._is_brief(call)

    def _is_brief(self, call: Call) -> bool:
        size, limit, shape = 0, self.traits.brief, None
        for array in call.arrays:
            layout = array._view
            if layout is None:
                if array._block.guessed:
                    return False
                layout = array._block.root
            if layout.ndim and layout.shape != shape:
                if shape is not None:  # the result may be as large as their product
                    limit = min(limit, _BRIEF_IF_MIXED)
                shape = layout.shape
            size += layout.size
        if not self.traits.grows:
            return size <= limit
        numbers = [_volume(value) for value in (*call.args, *call.kwargs.values())]
        if self.traits.name == "arange":
            return max(numbers, default=0) <= BRIEF * min([1, *filter(None, numbers)])
        volume = math.prod([max(n, 1) for n in (size, *numbers)])
        return volume ** (2 if self.traits.name in ("eye", "identity", "tri") else 1) <= BRIEF

    def _forecast(self, call: Call, written: list[ndarray]) -> trials.Forecast | None:
        traits = self.traits
        if not traits.has_trial or any(array._block.is_shared() for array in call.arrays):
            return None
        exact = traits.is_exact(call.args, call.kwargs, len(call.arrays))
        checks = traits.checks_only_layouts and not (traits.draws and call.arrays)
        forecast = trials.forecast(self.stand_in, call.frozen(written), exact, checks)
        if forecast is None and any(array._block.guessed for array in call.arrays):
            for array in call.arrays:
                array._block.layout()
            return self._forecast(call, written)
        if forecast and forecast.pack is list and not exact:  # its length may depend on values
            return None
        return forecast

    def _queue(
        self, state: State, call: Call, uses: jobs.Uses, forecast: trials.Forecast, brief: bool
    ) -> Any:
        state.prepare()
        values: list[Any] = []
        made: dict[int, Block] = {}
        outputs: dict[int, int] = {}  # from a result's position to an argument's
        for position, leaf in enumerate(forecast.leaves):
            if type(leaf) is trials.Sketch:
                check_dtype(leaf.dtype)
                values.append(promise(_blank(leaf, call.keeps_order), running.device, leaf.guessed))
                made[position] = values[-1]._block
            elif type(leaf) is trials.Argument:
                outputs[position] = leaf.position
                values.append(call.arrays[leaf.position])
            else:
                values.append(None)
        function, name, count = self.function, self.traits.name, len(values)

        def work() -> None:
            results = trials.leaves_of(call.run(function))
            if len(results) != count or any(results[position] is None for position in made):
                raise AiogpuError(f"{name}() cannot be queued: call it in aiogpu.to_thread()")
            taken = [array._data for array in call.arrays]
            for position, argument in outputs.items():
                if results[position] is not taken[argument]:  # `overwrite_x` only allows it
                    np.copyto(taken[argument], results[position])
            for position, block in made.items():
                data = np.asarray(results[position])
                if not (call.keeps_order or data.flags.c_contiguous):
                    data = pool.copy(data, data.dtype)
                elif not data.flags.writeable or any(np.may_share_memory(data, t) for t in taken):
                    data = data.copy("K")
                taken.append(data)
                block.deliver(data)

        def fill() -> None:
            target, like = made[0].pin(), _MADE_IN_PLACE[function]
            np.copyto(target, call.arrays[0]._data if like is None else like((), target.dtype))

        fills = function in _MADE_IN_PLACE and not made[0].guessed
        call.detach()
        jobs.queue(state, name, uses, fill if fills else work, (), list(made.values()), brief=brief)
        return forecast.pack(values)


def read(array: ndarray, reader: Callable[[Any], Any]) -> Any:
    """Call `reader` on an array's values, blocking until they are ready."""
    state = current.state or current.find()
    view = array._view
    if view is not None and view.size <= BRIEF and jobs.is_idle(state):
        with hazards.lock:
            if jobs.is_quiet(state, array._block, False):
                return reader(view)
    uses = uses_of([array], False)
    return state.read_back(uses, lambda: jobs.wait_for(state, uses, lambda: reader(array._data)))


def _give_value(launch: weakref.ref[Outcome], compute: Callable[[], Any]) -> None:
    value = compute()
    if (kept := launch()) is not None:
        kept.value = value


def _is_host_data(value: Any) -> bool:
    if type(value) is list and len(value) > _LONG_LIST:
        return {int, float}.issuperset(map(type, value))
    return type(value) is np.ndarray


def _with_callbacks(value: Any, arrays: list[ndarray]) -> Any:
    """The user's functions take and return device arrays. `arrays` are those of the call."""
    if type(value) in (tuple, list):
        return type(value)(_with_callbacks(item, arrays) for item in value)
    if not callable(value) or isinstance(value, type | np.ufunc):
        return value

    def callback(*args: Any, **kwargs: Any) -> Any:
        given = [_borrow(arg, arrays) if type(arg) is np.ndarray else arg for arg in args]
        return _on_the_host(value(*given, **kwargs))

    return callback


def _borrow(data: Any, arrays: list[ndarray]) -> ndarray:
    """A device array over memory that other code goes on using, be it NumPy or these arrays."""
    if (found := found_in(arrays, data)) is not None:
        return found
    check_dtype(data.dtype)
    array = own(data, running.device)
    array._block.borrowed = True
    return array


def _on_the_host(result: Any) -> Any:
    if type(result) is ndarray:
        return read(result, np.copy)
    return type(result)(map(_on_the_host, result)) if type(result) in (tuple, list) else result


def _blank(leaf: trials.Sketch, keeps_order: bool) -> Any:
    if not leaf.guessed:
        return leaf.make(leaf.shape, pool.blank) if keeps_order else pool.blank(*leaf[:2])
    # Only its shape matters, which may be far too large to allocate.
    shape = leaf.shape if math.prod(leaf.shape) < 1 << 48 else (1,) * len(leaf.shape)
    return np.broadcast_to(np.empty((), leaf.dtype), shape)


def _volume(value: Any) -> float:
    if type(value) in (tuple, list):
        return math.prod(max(_volume(item), 1) for item in value[:32])
    return abs(float(value)) if isinstance(value, int | float | np.integer | np.floating) else 1


def _reads_neighbours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("scipy.ndimage", "scipy.signal"))


def _nothing() -> None:
    pass
