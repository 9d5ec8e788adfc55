"""Which stream a task's work goes to, and what it waits for. Knows neither asyncio nor CuPy."""
