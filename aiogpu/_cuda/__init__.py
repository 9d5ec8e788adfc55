"""The CUDA backend: all that knows CuPy. `hooks` lists every change that it makes to CuPy."""
