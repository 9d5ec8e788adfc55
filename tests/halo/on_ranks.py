"""Runs the checks of some modules of `programs`: mpiexec python -m tests.halo.on_ranks fields

`module.check_name` runs one. Rank 0 prints the name of each that has passed on every rank.
"""

import importlib
import sys

import aiogpu
from aiogpu import mpi
from aiogpu.halo import _stepping

_stepping.WORTH_HIDING = {"cpu": 0, "cuda": 0}  # so that small grids are cut into slabs too


async def run(check):
    await check()
    await mpi.barrier()


for argument in sys.argv[1:]:
    module, _, prefix = argument.partition(".")
    for name, check in vars(importlib.import_module(f"tests.halo.programs.{module}")).items():
        if name.startswith(prefix or "check_"):
            aiogpu.run(run(check))
            if mpi.rank() == 0:
                print(f"{module}.{name}", flush=True)
