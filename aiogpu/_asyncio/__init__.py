"""Ties lanes to asyncio's tasks: all that knows the internals of asyncio and anyio."""
