"""Builds softgpu, and makes it the CUDA driver of this process and of those that it starts."""

import ctypes
import hashlib
import importlib
import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import platformdirs

HERE = Path(__file__).resolve().parent
CACHE = platformdirs.user_cache_path("softgpu")
PACKAGES = ["cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-crt"]
# A fortified longjmp refuses to change stacks, which is what device/grid.cpp uses it for.
OPTIONS = ["-std=c++20", "-O2", "-Wall", "-fPIC", "-pthread", "-U_FORTIFY_SOURCE"]
DRIVER = "libcuda.so.1"
LIBRARIES = [
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcufft.so.12",
    "libcurand.so.10",
    "libcusolver.so.12",
    "libcusparse.so.12",
    "libnvJitLink.so.13",
    "libnvidia-ml.so.1",
]


def why_not():
    """What this machine lacks to run softgpu, if anything."""
    if sys.platform != "linux":
        return "softgpu needs Linux"
    if not shutil.which("g++"):
        return "softgpu needs g++"
    try:
        for name in PACKAGES:
            metadata.version(name)
    except metadata.PackageNotFoundError as error:
        return f"softgpu needs {error.name}: pip install -e '.[test]'"
    if _cupy_version() < (14, 3) and platform.machine() != "x86_64":
        return "softgpu needs CuPy 14.3 or later on this processor"
    return None


def _cupy_version():
    return tuple(map(int, metadata.version("cupy-cuda13x").split(".")[:2]))


def install():
    """Call this before CuPy is imported."""
    library = CACHE / f"library-{_digest('*/*.cpp', '*/*.h', 'exports.map', 'install.py')}"
    kernels = CACHE / f"kernels-{_digest('translator/*.py', 'translator/*.h')}"
    _build_once(library)
    kernels.mkdir(exist_ok=True)
    for name, path in (("LD_LIBRARY_PATH", library), ("PYTHONPATH", HERE / "site")):
        os.environ[name] = os.pathsep.join(filter(None, (str(path), os.environ.get(name))))
    os.environ.setdefault("SOFTGPU_DEVICES", "2")
    os.environ.update(
        CUDA_CACHE_DISABLE="1",
        CUPY_ACCELERATORS="nvmath" if _cupy_version() >= (14, 3) else "",  # anything but CUB
        CUPY_CACHE_DIR=str(CACHE / "cupy"),
        CUPY_COMPILE_WITH_PTX="1",
        SOFTGPU_KERNELS=str(kernels),
        SOFTGPU_PYTHON=sys.executable,
        SOFTGPU_TRANSLATOR=str(HERE / "translator"),
    )
    # This process has already read both search paths, so it is given their contents by hand.
    for name in (DRIVER, *LIBRARIES):
        ctypes.CDLL(library / name)
    importlib.import_module("tests.softgpu.site.sitecustomize")


def _files(*patterns):
    return sorted(path for pattern in patterns for path in HERE.glob(pattern))


def _digest(*patterns):
    return hashlib.sha1(b"".join(map(Path.read_bytes, _files(*patterns)))).hexdigest()[:12]


def _build_once(folder):
    import fcntl  # Windows has none, and imports this module to learn why it cannot run

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            _build(folder)
            (folder / "ready").touch()


def _build(folder):
    """The driver has every call. Each other library is empty, and depends on the driver."""

    def link(name, *inputs):
        linker = f"-Wl,-Bsymbolic,--no-as-needed,--version-script={HERE}/exports.map,-soname,{name}"
        subprocess.run(["g++", "-shared", linker, *inputs, "-o", name], cwd=folder, check=True)

    # One unit compiles faster than many, since it reads the standard headers once.
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in _files("*/*.cpp")))
    headers = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    link(DRIVER, *OPTIONS, "-isystem", headers, "all.cpp")
    for name in LIBRARIES:
        link(name, DRIVER)
