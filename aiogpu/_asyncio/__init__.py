"""Gives each asyncio task a state of its own: all that knows asyncio's internals."""
