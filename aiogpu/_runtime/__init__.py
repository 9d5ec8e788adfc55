"""Which stream work goes to, and what it waits for. Knows neither asyncio nor CuPy."""
