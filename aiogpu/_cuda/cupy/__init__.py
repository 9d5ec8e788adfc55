"""Every reach into CuPy."""
