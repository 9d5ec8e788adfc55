"""Runs a command on softgpu, and fails if it races: python -m tests.softgpu python script.py"""

import os
import subprocess
import sys

from tests.softgpu.install import HERE, install, why_not
from tests.softgpu.race_log import race_log

if problem := why_not() if sys.argv[1:] else __doc__:
    sys.exit(problem)
install()
os.environ["PYTHONPATH"] += f"{os.pathsep}{HERE.parent.parent}"  # for `from tests import softgpu`
os.environ["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
with race_log() as new_races:
    status = subprocess.call(sys.argv[1:])
    sys.exit(status or ("softgpu saw a race" if new_races() else 0))
