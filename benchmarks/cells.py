"""aiogpu on a real ipykernel: python benchmarks/cells.py"""

import sys
import time
from pathlib import Path

from harness import now, row, us

sys.path.append(str(Path(__file__).parent.parent))
from tests.integrations.kernel_client import notebook

AWAITS = """
import time
x = aiogpu.xp.ones(1024)
for _ in range(2):
    start = time.perf_counter()
    for _ in range(2000):
        await aiogpu.launch(aiogpu.xp.sin, x, x)
print((time.perf_counter() - start) / 2000)
"""

with notebook() as cells:
    cells.run("import aiogpu")
    row("Launch and await xp.sin in a cell", us(float(cells.run(AWAITS).text)))

    interrupt, sent = cells.manager.interrupt_kernel, []
    # At varied times, by which the loop has gone to sleep.
    cells.manager.interrupt_kernel = lambda: (
        time.sleep(0.03 + 0.003 * len(sent)),
        sent.append(now()),
        interrupt(),
    )
    delays = []
    for _ in range(10):
        cells.run("latch = aiogpu.testing.Latch()\nprint('now')\nawait latch", interrupt_at="now")
        delays.append(now() - sent[-1])
        cells.run("latch.release()")
    first, slowest = delays[0] * 1e3, max(delays[1:]) * 1e3
    row("From an interrupt to the cell's reply", f"{slowest:.0f} ms", f"the first {first:.0f} ms")
