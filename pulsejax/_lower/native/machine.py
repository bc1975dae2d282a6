"""From LLVM's text to machine code, and into this process. The only file that needs llvmlite."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding as llvm  # type: ignore[import-untyped]

from pulsejax import _cache
from pulsejax._lower.native.generate import ENTRY
from pulsejax._lower.native.target import Target

_numbers = itertools.count()


class Loaded(NamedTuple):
    run: Callable[[ctypes.c_void_p], None]  # ctypes releases the GIL around it
    owner: object  # the code is freed with this


@functools.cache
def host() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The vectors are explicit, and LLVM would otherwise split 512-bit ones on some processors.
    features = f"{target.features},-prefer-256-bit" if target.vector_bytes == 64 else target.features
    relocation = "static" if target.is_wasm else "pic"  # a WebAssembly module is placed by its linker
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, features, 2, relocation, "small")


def object_code(text: str, target: Target) -> bytes:
    """A position-independent object file. Loops are already tiled and unrolled, so few passes have work to do."""
    with llvm.create_context() as context, _machine(target) as machine, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


@functools.cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_machine(host()), use_jit_link=True)


@functools.lru_cache(maxsize=16)
def load(text: str, target: Target) -> Loaded:
    """The text holds no weights but scalars, so a function that is planned again finds its code here."""
    source = f"{llvm.llvm_version_info} {target}\n{text}"
    if (code := _cache.read(source)) is None:
        _cache.write(source, code := object_code(text, target))
    library = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(ENTRY)
    owner = library.link(_linker(), f"pulsejax{next(_numbers)}")
    return Loaded(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(owner[ENTRY]), owner)
