"""Runs a module on the stand-in: python -m tests.simulated MODULE [argument ...]"""

import runpy
import sys

from aiogpu import _startup
from aiogpu._runtime.runtime import Runtime
from tests import simulated

backend = simulated.backend()
_startup.replace(Runtime(backend))
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
assert backend.gpu.violations == []
