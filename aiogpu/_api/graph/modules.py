"""Finds what a function takes from libraries' modules, and refuses what is not pure."""

import functools
import os
from typing import Any

import numpy as np

from aiogpu._api.graph import libraries
from aiogpu._api.graph.inputs import StandIns
from aiogpu._api.graph.kinds import is_constant
from aiogpu._api.graph.names import Chain
from aiogpu._api.graph.objects import Objects
from aiogpu._api.graph.walk import Walk
from aiogpu._errors import Unreplayable


class Modules:
    def __init__(self, walk: Walk, objects: Objects) -> None:
        self._walk = walk
        self._objects = objects
        self._opened: set[int] = set()

    def add(self, value: Any, source: str, subject: str) -> None:
        """A function, a class or a constant, which is taken to stay what it is."""
        if libraries.full_name(value) in libraries.REFLECTIVE:
            self._objects.reflect()
        elif value is type:
            self._walk.inputs.forbid(StandIns.NUMBERS, "it looks at the types of numbers")
        elif value is hash:  # which no shadow has replaced
            self._walk.addresses.may_take_any()
        elif value is os.getenv:
            self._walk.inputs.environment()
        elif not libraries.is_pure(value):
            raise Unreplayable(f"it uses {subject}, which a replay could not do again")
        elif getattr(value, "__name__", "") == "get_array_module":
            self.open(np, ())
        if name := libraries.where_it_wraps(value):
            inner = self._walk.script.assign(f"{source}.{name}", subject)
            self._walk.visit(getattr(value, name), inner, subject)

    def open(self, module: Any, chain: tuple[str, ...]) -> None:
        if chain:
            self._library_attribute(module, chain[0], chain[1:])
        elif id(module) not in self._opened:
            self._opened.add(id(module))
            self._walk.attributes.add(functools.partial(self._in_module, module, set(dir(module))))

    def _in_module(self, module: Any, names: set[str], name: str, chain: Chain) -> None:
        if name in names:
            self._library_attribute(module, name, chain or ())

    def _library_attribute(self, module: Any, name: str, chain: tuple[str, ...]) -> None:
        value, subject = getattr(module, name, None), f"{module.__name__}.{name}"
        if libraries.is_library_module(value):
            self.open(value, chain)
            return
        if is_constant(value) and libraries.is_pure(value):
            self.add(value, self._walk.script.constant(value), subject)
        elif value is not None:
            read = self._walk.script.assign(f"{self._walk.script.constant(module)}.{name}", subject)
            self._walk.visit(value, read, subject)
        for n, attribute in enumerate(chain):
            self._walk.attributes.use(attribute, chain[n + 1 :])
