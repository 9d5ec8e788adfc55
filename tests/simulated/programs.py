"""Stands in for running generated kernels.

It reads a launch's packed arguments by the struct in the CUDA source, and has the CPU backend's
code for the same program do the work. Where NVRTC is installed, it compiles that source too.
"""

import ctypes
import functools
import math
import re
import struct
from types import SimpleNamespace

import numpy as np

from aiogpu._compiler import ir
from aiogpu._cpu import kernels
from tests.simulated import runtime as rt

gate = None
"""A `threading.Event` that compilation waits for."""

_programs = {}
_loaded = [None]
_MOVER = -1


def remembering(generate):
    def source(program, flat):
        code = generate(program, flat)
        _programs[code] = program
        return code

    return source


@functools.cache
def nvrtc():
    try:
        from cuda import pathfinder

        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError):
        return None


@functools.cache
def compile_for_cuda(code):
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    library.nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernel.cu", 0, None, None)
    options = (ctypes.c_char_p * 2)(b"-arch=compute_75", b"--std=c++17")
    failed = library.nvrtcCompileProgram(program, 2, options)
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    library.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    library.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log.value.decode()


def load(code):
    if code not in _programs:
        return _MOVER if "aiogpu_move" in code else 0
    assert gate is None or gate.wait(20)
    if nvrtc():
        compile_for_cuda(code)
    fields = re.findall(r"(\S+) (\w+);", re.search(r"struct Arguments \{(.*?)\};", code)[1])
    _loaded.append((_programs[code], fields))
    return len(_loaded) - 1


def launchKernel(
    f,
    grid_dim_x,
    grid_dim_y,
    grid_dim_z,
    block_dim_x,
    block_dim_y,
    block_dim_z,
    shared_mem_bytes,
    stream,
    kernel_params,
    extra,
):
    rt.check()
    if f == _MOVER:
        return _move(ctypes.c_size_t.from_address(kernel_params).value, grid_dim_y, stream)
    program, fields = _loaded[f]
    codes = "".join({"int64": "q", "float64": "d"}.get(kind, "Q") for kind, _ in fields)
    packed = ctypes.string_at(ctypes.c_size_t.from_address(kernel_params).value, 8 * len(codes))
    given = dict(zip((name for _, name in fields), struct.unpack(codes, packed), strict=True))
    axes = range(program.ndim)
    starts, extents, groups = (
        [given[f"{w}{n}"] for n in axes] for w in ("start", "extent", "groups")
    )
    block = (block_dim_z, block_dim_y, block_dim_x)
    assert math.prod(block) == math.prod(program.group or block) <= 1024 and block_dim_z <= 64
    assert grid_dim_x * grid_dim_y * grid_dim_z == math.prod(groups)
    assert max(grid_dim_y, grid_dim_z) <= 65535
    group = program.group or block[-program.ndim :]
    assert groups == [-(-extent // size) for extent, size in zip(extents, group, strict=True)]

    args = [_argument(parameter, given) for parameter in program.parameters]
    dense = tuple(getattr(arg, "flags", None) and arg.flags.c_contiguous for arg in args)
    with kernels._building:
        function = program.built.get(dense) or kernels._compile(program, dense)
        program.built[dense] = function
    args = (1, math.prod(groups), *args, *starts, *extents, *group)
    rt.gpu.queue(rt.gpu.stream(stream), lambda: function(np.zeros(1, np.int64), *args))


def _move(address, count, stream):
    """The graphs' copying kernel."""
    moves = list(struct.iter_unpack("3Q", ctypes.string_at(address, 24 * count)))

    def move():
        for target, source, size in moves:
            ctypes.memmove(target, source if size else struct.pack("Q", source), size or 8)

    reads = [rt.gpu.locate(source, size) for _, source, size in moves if size]
    writes = [rt.gpu.locate(target, size or 8) for target, _, size in moves]
    rt.gpu.queue(rt.gpu.stream(stream), move, reads=reads, writes=writes)


def _argument(parameter, given):
    name, dtype = parameter.name, parameter.dtype
    if isinstance(parameter, ir.Var):
        return (
            given[name] if name in given else complex(given[f"{name}_real"], given[f"{name}_imag"])
        )
    axes = range(parameter.ndim)
    interface = {
        "data": (given[name] or 8, False),
        "shape": tuple(given.get(f"{name}_size{n}", 1 << 20) for n in axes),
        "strides": tuple(given.get(f"{name}_stride{n}", 1) * dtype.itemsize for n in axes),
        "typestr": dtype.str,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
