"""Compiles LLVM's IR for this machine, and loads it."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from aiogpu._compiler import cache

_lock = threading.RLock()


class Library:
    """Has the address of each function, by its name. Their code is freed with it."""

    def __init__(self, linked: Any, linker: Any) -> None:
        self._linked, self._linker = linked, linker

    def __getitem__(self, name: str) -> int:
        return self._linked[name]  # type: ignore[no-any-return]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # llvmlite cannot free code by then, and does not know it if an exit handler imported it.
        if is_finalizing():
            self._linked.detach()


@functools.lru_cache(32)
def load(source: str, *names: str) -> Library:
    with _lock:
        llvm, machine, target = _toolchain()
        code = cache.compiled(f"{target} {source}", lambda: _compile(llvm, machine, source))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        linker = llvm.create_lljit_compiler()  # a shared one would keep 9 KiB of every kernel
        return Library(builder.link(linker, "library"), linker)


@functools.cache
def _toolchain() -> tuple[Any, Any, str]:
    import llvmlite.binding as llvm  # only those who use kernels pay for this

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=3, reloc="pic", jit=True)
    described = f"{llvm.llvm_version_info} {machine.triple} {cpu} {features}"
    return llvm, machine, described


def _compile(llvm: Any, machine: Any, source: str) -> bytes:
    head = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    # A context of its own, since a context keeps every constant that it has seen.
    with llvm.create_context() as context, llvm.parse_assembly(head + source, context) as module:
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.slp_vectorization = True
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        llvm.newpassmanagers.NewPassManager._dispose(passes)  # its own `close` frees nothing
        passes.detach()
        code: bytes = machine.emit_object(module)
    return code
