"""The kernel language's front end: from a Python function to a program for any backend."""
