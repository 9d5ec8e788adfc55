"""Turns a kernel's Python into a small program, and prints that for each backend."""
