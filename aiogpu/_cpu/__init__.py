"""The CPU backend: streams on threads, and device arrays over NumPy."""
