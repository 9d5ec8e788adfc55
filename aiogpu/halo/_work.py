"""Calls the kernel or the function of a step, and refuses what a cut would change."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType, MethodType
from typing import Any, NamedTuple

import aiogpu
from aiogpu._compiler.ir import Plan
from aiogpu._runtime.blocks import Reach, Use
from aiogpu._runtime.entries import Entry
from aiogpu._runtime.footprints import uses_of
from aiogpu._runtime.observers import KERNEL_OBSERVER
from aiogpu.halo._accesses import accesses_of
from aiogpu.halo._branches import Stray, checked
from aiogpu.halo._far import far_reads, refuse_lines, refuse_reversal
from aiogpu.halo._fields import kind_of
from aiogpu.halo._halos import Field, Listener, Touch, field_of, is_watched, put
from aiogpu.halo._launches import Calls, Pieces, Planned, run
from aiogpu.halo._layers import Layers
from aiogpu.halo._naming import named_arrays
from aiogpu.halo._partition import Cut, Ranges, as_box
from aiogpu.halo._planes import Effect
from aiogpu.halo._refusals import refusal
from aiogpu.halo._rehearsal import keeps_state, keeps_to_its_box

_RECIPES = 256


class Workshop:
    """What a grid has learnt from its steps so far."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self.part = layers, layers.part
        self.owned = functools.cache(self.part.owned)
        self.boxes: dict[aiogpu.Kernel, Ranges] = {}  # that kernels covered the last time
        # For each function, and each way in which its fields coincide: whether it may be cut.
        self.cuttable: dict[object, bool] = {}
        # For each function, the layers that it has read in each array that it names.
        self.stencils: defaultdict[object, dict[object, int]] = defaultdict(dict)
        self.called: set[object] = set()  # functions
        self.recipes: dict[object, _Recipe] = {}

    def prepare(
        self, fn: Any, identity: object, args: Sequence[Any], group: Any, fields: Sequence[Any]
    ) -> "Work | None":
        if isinstance(identity, aiogpu.Kernel):
            kwargs = {}
            if isinstance(fn, functools.partial):
                fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords
            if isinstance(fn, MethodType):
                args = (fn.__self__, *args)
            return _KernelWork(self, identity, args, kwargs, group)
        if group is not None:
            raise TypeError("step() passes group= to a kernel: in a function, give it to each one")
        return None if fn is None else _FunctionWork(self, fn, identity, args, fields)

    def is_field(self, array: Any) -> bool:
        """In one dimension, a table may happen to be as long as a field."""
        fits = self.layers.fits(array.shape) and 0 not in array.strides
        return fits and (len(self.part.axes) > 1 or is_watched(array))

    def plan(
        self, name: str, entry: Entry, values: Sequence[Any] = (), touches: Sequence[Touch] = ()
    ) -> Plan:
        """The plan to launch. Only the device can tell where a write under an `if` lands.

        Given the launch's `touches`, it also checks how far it reads.
        """
        assert entry.plan
        strays = set()
        for access in accesses_of(entry, self.layers, values):
            # In one dimension, a table that is indexed by data may be as long as a field.
            axes = access.displaced | access.scattered if self.part.axes[1:] else access.displaced
            for axis in axes if access.write else ():
                if access.is_certain:
                    raise ValueError(_DISPLACED.format(name, f" along axis {axis}"))
                strays.add(Stray(access.position, True, axis))
        far = set(far_reads(self.layers, entry.plan, touches)) if touches else set()
        if not (strays or far):
            return entry.plan
        causes = [_DISPLACED.format(name, "")] * bool(strays) + [_FAR.format(name)] * bool(far)
        return checked(entry.plan, self.part, frozenset(strays | far), ". Or ".join(causes))


class Work(Listener):
    """The computation of one step."""

    layers: Layers
    box: Ranges
    inputs: dict[object, tuple[Any, Field, int]]
    """The fields whose halos it may read, by names that all ranks share, each with those layers."""
    is_a_guess = False
    """Whether it may well read none of `inputs`."""

    def allows(self, cut: Cut) -> bool:
        """Whether its pieces give the same as the whole."""
        return True

    def compute(self, box: Ranges) -> None:
        raise NotImplementedError

    def compute_in_pieces(self, cut: Cut, pack: Calls, send: Callable[[], None]) -> None:
        """The slabs go first, which costs little on a device that either part would fill.

        The exchange then needs no kernel, so the interior cannot hold it up.
        """
        for box in cut.slabs:
            self.compute(box)
        run("pack_halos", *pack)
        send()
        self.compute(cut.interior)

    def finish(self) -> None:
        """Note what it has written, once all of its boxes are queued."""


class _Recipe(NamedTuple):
    """What holds for all steps of one plan whose fields lie alike in their blocks."""

    plan: Plan
    effects: list[tuple[int, Effect]]  # each with the position of its argument
    inputs: list[tuple[int, int, int]]  # a position, its planes, and the layers that are needed
    pieces: dict[Cut, Pieces]


class _KernelWork(Work):
    def __init__(
        self, shop: Workshop, kernel: aiogpu.Kernel, args: Any, kwargs: Any, group: Any
    ) -> None:
        self._shop, self._name = shop, kernel.__name__
        self.layers, self.frame = shop.layers, shop.part.cells
        self.box = shop.boxes.get(kernel, shop.part.cells)
        self._launch = planned = Planned(kernel, args, self.box, group, kwargs)
        if (recipe := shop.recipes.get(_key(planned))) is None:
            accesses = accesses_of(planned.entry, shop.layers)
            box = next((shop.owned(a.stagger) for a in accesses if a.write), shop.part.cells)
            if box != self.box:
                self.box = shop.boxes[kernel] = box
                self._launch = planned = Planned(kernel, args, box, group, kwargs)
            recipe, blocks = self._learn(planned)
        else:
            blocks = planned.blocks
        self._recipe, self._blocks = recipe, blocks
        self.inputs = {
            n: (planned.leaves[n], (blocks[n], ones), needs) for n, ones, needs in recipe.inputs
        }

    def compute(self, box: Ranges) -> None:
        self.apply(self._name, touches := self._touches())
        planned, plan = self._launch, self._recipe.plan
        if self.is_first:
            plan = self._shop.plan(self._name, planned.entry, touches=touches)
        run(self._name, planned.uses(), [(plan, planned.leaves, planned.addresses)])

    def compute_in_pieces(self, cut: Cut, pack: Calls, send: Callable[[], None]) -> None:
        self.apply(self._name, self._touches())
        planned, known = self._launch, self._recipe.pieces
        if (found := known.get(cut)) is None:
            found = known[cut] = planned.pieces(cut, self._shop.plan)
        slabs, interior, footprints = found
        leaves, addresses = planned.leaves, planned.addresses
        uses = uses_of(footprints, addresses, planned.blocks)
        run(self._name, uses + pack[0], [(plan, leaves, addresses) for plan in slabs] + pack[1])
        send()
        run(self._name, uses, [(interior, leaves, addresses)])

    def _touches(self) -> list[Touch]:
        blocks = self._blocks
        return [(blocks[n], effect) for n, effect in self._recipe.effects]

    def _learn(self, planned: Planned) -> tuple["_Recipe", list[Any]]:
        """A field in another library's memory has a block of ours, so it is learnt at each step."""
        shop, blocks = self._shop, list(planned.blocks)
        touches = self.of_kernel(self._name, planned.entry, planned.addresses, blocks)
        _refuse_races(self._name, touches)
        effects = []
        inputs: dict[int, tuple[int, int, int]] = {}
        for block, effect in touches:
            n = effect.access.position if effect.access else blocks.index(block)
            blocks[n] = block
            effects.append((n, effect))
            if effect.needs and effect.access and block.watcher.planes.layers is self.layers:
                _, ones, needs = inputs.get(n, (n, 0, 0))
                inputs[n] = n, ones | effect.ones, needs | block.watcher.planes.joined(effect.needs)
        recipe = _Recipe(shop.plan(self._name, planned.entry), effects, [*inputs.values()], {})
        if blocks == planned.blocks:
            if len(shop.recipes) > _RECIPES:
                shop.recipes.clear()
            shop.recipes[_key(planned)] = recipe
        return recipe, blocks


def _key(planned: Planned) -> object:
    return planned.plan, *[
        block and (block.share, block.watcher and (block.watcher[0], address - block.start()))
        for block, address in zip(planned.blocks, planned.addresses, strict=True)
    ]


class _FunctionWork(Work):
    """Each box is judged as if it were all that the rank owns, from the state before the step."""

    def __init__(
        self, shop: Workshop, fn: Any, identity: object, args: Any, fields: Sequence[Any]
    ) -> None:
        self._shop, self._fn, self._identity, self._args = shop, fn, identity, args
        self.layers = layers = shop.layers
        self.box = shop.owned(kind_of(shop.part, fields[0]).stagger) if fields else shop.part.cells
        # Until it has been called, it may read the neighbours in any field that it names.
        self.is_a_guess = identity not in shop.called
        self._stencils = stencils = shop.stencils[identity]
        guess = layers.all * self.is_a_guess
        self.inputs = {
            name: (array, field_of(layers, array), stencils.get(name, 0) | guess)
            for name, array in named_arrays(fn, args).items()
            if shop.is_field(array)
        }
        named = [field for _, field, _ in self.inputs.values()]
        self._key = identity, *map(named.index, named)
        self._before: dict[Any, int] = {}  # the state of each block that this box has written
        self._after: dict[Any, int] = {}  # and of those that earlier boxes have

    def allows(self, cut: Cut) -> bool:
        """It asks at each step, since a source may start late or move."""
        cuttable, box = self._shop.cuttable, as_box(self.box)
        code = self._identity  # or the class of a callable object
        code = getattr(code.__call__, "__code__", None) if isinstance(code, type) else code
        if not cuttable.get(self._key) or (type(code) is CodeType and keeps_state(code)):
            return False
        for axis, (inner, whole) in enumerate(zip(cut.interior, self.box, strict=True)):
            if inner != whole and not keeps_to_its_box(self._fn, self._args, box, axis):
                return False
        return True

    def compute(self, box: Ranges) -> None:
        cells = self.layers.part.cells
        self.frame = tuple([r[: c.stop - r.start] for r, c in zip(box, cells, strict=True)])
        self._reads: list[Touch] = []
        self._writes: list[tuple[str, Any, Effect]] = []
        self._shop.called.add(self._identity)
        token = KERNEL_OBSERVER.set(self)  # type: ignore[arg-type]
        try:
            result = self._fn(as_box(box), *self._args)
        finally:
            KERNEL_OBSERVER.reset(token)
            while self._before:
                block, state = self._before.popitem()
                self._after[block] = self._after.get(block, 0) | block.watcher.state
                put(block, state)
        if asyncio.iscoroutine(result):
            result.close()
            raise TypeError("step() takes a kernel or a plain function that launches kernels")
        if not self._shop.cuttable.setdefault(self._key, True) and box != self.box:
            raise ValueError(_CHANGED)

    def finish(self) -> None:
        for block, state in self._after.items():
            put(block, state)

    def hear(self, uses: Sequence[Use], reach: Reach) -> None:
        if self.is_first:
            refuse_reversal(self.layers, uses)
        super().hear(uses, reach)

    def working_along(self, name: str, array: Any, axes: set[int], is_near: bool) -> None:
        refuse_lines(self.layers, self.box, name, array, axes & self.layers.splittable, is_near)

    def launching(self, name: str, entry: Entry, addresses: Any, blocks: Any) -> Plan:
        touches = self.of_kernel(name, entry, addresses, blocks, addresses)
        plan = self._shop.plan(name, entry, addresses, touches if self.is_first else ())
        _refuse_races(name, touches)
        self.apply(name, touches)
        return plan

    def apply(self, kernel: str, touches: list[Touch]) -> None:
        reads = [(block, effect) for block, effect in touches if not effect.write]
        for block, effect in reads:
            self._learn(block, effect)
        for block, effect in touches:
            if effect.write:
                self._before.setdefault(block, block.watcher.state)
        super().apply(kernel, touches)
        for block, effect in touches:
            if effect.write:
                # A write past the box is repeated for the next box, so it must give the same again.
                for other, read in self._reads + reads * (effect.is_grown or not kernel):
                    meets = other is block and read.ones & effect.ones
                    if meets and (effect.is_grown or self._layers_in(read)):
                        self._shop.cuttable[self._key] = False
                # Nor may it undo another write, which the box beside it has made.
                for _, other, write in self._writes:
                    meets = other is block and write.ones & effect.ones
                    if meets and write.is_grown and write.box != effect.box:
                        self._shop.cuttable[self._key] = False
                self._writes.append((kernel, block, effect))
        self._reads += reads

    def check(self, kernel: str, block: Any, read: Effect) -> None:
        for writer, other, effect in self._writes:
            if other is block and read.meets(effect.sets & block.watcher.state):
                raise refusal(kernel, _TOO_SOON.format(f"kernel {writer}" if writer else "it"))
        super().check(kernel, block, read)

    def _layers_in(self, read: Effect) -> int:
        return (read.needs | read.carries) & self.layers.all * read.ones

    def _learn(self, block: Any, read: Effect) -> None:
        layers = self._layers_in(read)
        for _, other, write in self._writes if layers else ():
            layers &= ~write.clears if other is block else -1
        for name, (_, (other, ones), _) in self.inputs.items() if layers else ():
            if other is block and ones & read.ones:
                known = self._stencils.get(name, 0)
                self._stencils[name] = known | block.watcher.planes.joined(layers)


def _refuse_races(kernel: str, touches: list[Touch]) -> None:
    for block, read in touches:
        if (access := read.access) and access.displaced and access.fills and not read.write:
            for other, write in touches:
                if other is block and write.write and write.ones & read.ones:
                    raise ValueError(_IN_PLACE.format(kernel))


_TOO_SOON = (
    "a field that {} writes in the same step, and another rank may own those: run each in a step "
    "of its own, with the field in the first one's exchange="
)
_DISPLACED = (
    "kernel {} writes other cells than its own{}, and another rank may own those: "
    "have each item write its own cell, and read its neighbours"
)
_FAR = (
    "kernel {} reads cells that are farther than the halo is wide, and another rank may own those: "
    "give Grid a larger `width`, or keep that axis whole with a 1 in parts="
)
_IN_PLACE = (
    "kernel {} reads the neighbours in a field that it writes, so its result would depend on the "
    "order of the cells: write to a second field, or to one colour at a time under an `if`"
)
_CHANGED = (
    "this step's function overwrites a field whose neighbours it has read, which it did not do in "
    "its first step: use a second function for that, or a step for each kernel"
)
