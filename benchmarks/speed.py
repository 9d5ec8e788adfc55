"""aiogpu beside the other ways to await array work: python benchmarks/speed.py [--uvloop] [word]"""

import platform
import sys

import kernels
import on_any
import streaming
from harness import new_event_loop

import aiogpu

if aiogpu.backend() == "cuda":
    import on_gpu as on_backend
else:
    import on_cpu as on_backend

words = [word for word in sys.argv[1:] if not word.startswith("-")]
loop = new_event_loop.__module__.partition(".")[0]
print(f"{on_backend.hardware()}, Python {platform.python_version()}, {loop}")
for benchmark in (
    *on_backend.BENCHMARKS,
    *on_any.BENCHMARKS,
    *kernels.BENCHMARKS,
    *streaming.BENCHMARKS,
):
    if not words or any(word in benchmark.__name__ for word in words):
        benchmark()
