"""Checks and redoes what a grid has noted about its fields, which no line of the user's shows."""

from collections.abc import Collection
from typing import TypeAlias
from weakref import ref

from aiogpu._api.graph.inputs import Inputs
from aiogpu._errors import Unreplayable
from aiogpu._runtime.blocks import Block
from aiogpu._runtime.capture import Notes
from aiogpu._runtime.layouts import Region
from aiogpu._runtime.script import Script

Frozen: TypeAlias = dict["ref[Block]", frozenset[Region]]

_SUBJECT = "which halos are out of date"


def redo(notes: Notes, before: Notes, script: Script, inputs: Inputs, made: list[Block]) -> str:
    """The line that changes them as the function did. `made` has the blocks of its results."""
    moving = [given for given in inputs.arrays if given.stand_in is not None]
    if any(given.block in before or given.stand_in_block in notes for given in moving):
        raise Unreplayable("a step leaves a halo out of date in a field that keeps changing")
    if any(block in notes for block in made):
        raise Unreplayable("a step leaves a halo out of date in a new field")
    table, old = script.weak(notes), script.constant(_frozen(before))
    script.require(f"{script.constant(_are)}({table}, {old})", _SUBJECT)
    if before and moving:
        blocks = f"{script.constant(inputs.describe)}([{', '.join(g.source for g in moving)}])[2]"
        script.require(f"not any(map({table}.__contains__, {blocks}))", _SUBJECT)
    if (after := _frozen(notes)) == _frozen(before):
        return "pass"
    return f"{script.constant(_replace)}({table}, {script.constant(after)})"


def restore(notes: Notes, before: Notes) -> None:
    _replace(notes, _frozen(before))


def _frozen(notes: Notes) -> Frozen:
    return {ref(block): frozenset(regions) for block, regions in notes.items()}


def _alive(frozen: Frozen) -> Collection[tuple[Block, frozenset[Region]]]:
    return [(block, regions) for weak, regions in frozen.items() if (block := weak())]


def _are(notes: Notes, frozen: Frozen) -> bool:
    return not (notes or frozen) or dict(notes) == dict(_alive(frozen))


def _replace(notes: Notes, frozen: Frozen) -> None:
    notes.clear()
    notes.update({block: set(regions) for block, regions in _alive(frozen)})
