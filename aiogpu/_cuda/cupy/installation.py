"""Puts the table of hooks on CuPy, and takes it off again."""

import re
from collections import defaultdict
from types import ModuleType

import cupy

from aiogpu._cuda import devices
from aiogpu._cuda.context import Context, StandIn
from aiogpu._cuda.cupy import generators, hooks, lending, states
from aiogpu._cuda.cupy.allocators import Allocators
from aiogpu._cuda.cupy.arrays import DATA
from aiogpu._cuda.cupy.scopes import Scopes
from aiogpu._errors import UnsupportedCuPy
from aiogpu._patches import Patches
from aiogpu._runtime import unseen

VERSION = tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2]))


class Installation:
    """Modules that load a large library are hooked when the program imports them."""

    def __init__(self, context: Context, scopes: Scopes) -> None:
        self._patches = patches = Patches()
        self._allocators = Allocators(context)
        self.by_module: dict[str, list[hooks.Hook]] = defaultdict(list)
        for hook in hooks.table(context, scopes, self._allocators, patches):
            if hook.since <= VERSION:
                self.by_module[hook.owner.partition(":")[0]].append(hook)
        try:
            patches.set(cupy.ndarray, "_aiogpu_data", DATA)
            patches.set(cupy.cuda.stream._BaseStream, "ptr", lending.PTR)
            patches.when_imported(self.by_module, self._hook)
            patches.set(cupy.random.RandomState, "_lock", generators.LOCK)
            patches.follow_imports()
        except BaseException:
            patches.undo()
            raise
        self._allocators.wrap_those_in_use()
        cupy.cuda.Stream.null.__class__ = StandIn  # each step reads its `ptr`
        pool = cupy.get_default_memory_pool()
        unseen.start(older_arrays=bool(devices.count_if_initialised() and pool.used_bytes()))
        states.installed.append(self)

    def undo(self) -> None:
        if self in states.installed:
            states.installed.remove(self)
            self._patches.undo()
            self._allocators.unwrap_those_in_use()
            cupy.cuda.Stream.null.__class__ = cupy.cuda.Stream

    def _hook(self, module: ModuleType) -> None:
        try:
            for hook in self.by_module[module.__name__]:
                for owner in hook.owners(module):
                    for name in hook.names_in(module):
                        self._patches.wrap(owner, name, hook.wrapper)
        except AttributeError as error:
            raise UnsupportedCuPy(cupy.__version__, error) from error
