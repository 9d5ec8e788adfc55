"""Finds a step's reads of cells that no halo would hold, along the axes that may be split."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from aiogpu._compiler import ir
from aiogpu._runtime.blocks import Use
from aiogpu._startup import runtime
from aiogpu.halo._branches import Stray
from aiogpu.halo._halos import Touch, halo_of, inside, is_watched
from aiogpu.halo._layers import Layers
from aiogpu.halo._partition import Ranges
from aiogpu.halo._refusals import with_the_line


def far_reads(layers: Layers, plan: ir.Plan, touches: Sequence[Touch]) -> Iterator[Stray]:
    """Those of a launch that may go too far. Only the device can tell whether they do."""
    axes = layers.part.axes
    accesses = [
        effect.access
        for block, effect in touches
        if effect.access and block.watcher.planes.layers is layers
    ]
    items_are_cells = any(a.write and a.follows_items and not a.displaced for a in accesses)
    shares_a_tile = any(isinstance(s, ir.Barrier) for s in ir.walk(plan.program.body))
    if shares_a_tile or not items_are_cells:
        return
    # On one rank without halos, a table of the whole grid has the shape of a field.
    may_be_tables = not any(axis.width for axis in axes)
    for access in accesses:
        for n in () if access.write else layers.splittable:
            allowed = axes[n].width, axes[n].width + access.stagger[n]
            if any(rates[n] != 1 for rates in access.rates):
                may_stray = not may_be_tables
            else:
                is_wide = any(map(operator.gt, access.reach()[n], allowed))
                is_out_of_bounds = access.is_certain and plan.log_words  # which is reported as that
                may_stray = n in access.scattered or (is_wide and not is_out_of_bounds)
            if may_stray:
                yield Stray(access.position, False, n, allowed)


def refuse_reversal(layers: Layers, uses: Sequence[Use]) -> None:
    """A shorter view may mirror the cells beside a wall."""
    part = layers.part
    for block, region, _ in uses:
        halo = halo_of(block)
        if halo and halo.planes.layers is layers and (view := inside(block, region)):
            for n, length in enumerate(halo.planes.lengths_backwards(view)):
                is_long = length >= max(len(part.cells[n]), part.axes[n].width + 1, 2)
                if is_long and n in layers.splittable:
                    raise with_the_line(
                        f"this step reverses a field along axis {n}, of which another rank may own "
                        "a part: keep that axis whole with a 1 in parts=, or gather the field"
                    )


def refuse_lines(
    layers: Layers, box: Ranges, name: str, array: Any, axes: set[int], is_near: bool
) -> None:
    """What has the shape of the box is taken to be its values, as `rho[box] * g` is.

    A function that `is_near` reads only neighbours, which a whole field has in its halo.
    """
    if not (axes and runtime().backend.has_a_shape(array)):
        return
    is_the_box = array.shape[: len(box)] == tuple(map(len, box))
    is_a_field = not is_near and layers.fits(array.shape)
    may_be_a_table = len(box) == 1 or not any(axis.width for axis in layers.part.axes)
    if (is_the_box or is_a_field) and (not may_be_a_table or is_watched(array)):
        advice = "give it the whole field" if is_near else "gather the field"
        raise with_the_line(
            f"this step calls {name} along axis {min(axes)}, of which another rank may own a part: "
            f"keep that axis whole with a 1 in parts=, or {advice}"
        )
