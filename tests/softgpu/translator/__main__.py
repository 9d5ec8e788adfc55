"""Translates PTX to C and compiles it: python translator IN.ptx OUT.so

Every register is a uint64_t, which each instruction reads as its own type. Shared addresses are
offsets into the block's memory, and all others are the host's. Denormals are never flushed.
"""

import os
import subprocess
import sys

from module import Module

# PTX's arithmetic wraps, aliases and rounds exactly as it is written.
EXACT = ["-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-frounding-math"]
QUICK = ["-O1", "-w", "-pipe", "-nostartfiles", "-fno-asynchronous-unwind-tables"]

_, source, target = sys.argv
with open(source) as file:
    code = Module(file.read()).source()
built = f"{source}.so"
compiler = ["gcc", "-shared", "-fPIC", *EXACT, *QUICK, "-I", os.path.dirname(__file__)]
subprocess.run([*compiler, "-xc", "-", "-o", built, "-lm"], input=code, text=True, check=True)
os.replace(built, target)  # another process may be loading it
os.remove(source)
