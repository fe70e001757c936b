"""Compiles LLVM IR text to object code, and links object code into this process."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import llvmlite.binding as llvm

from partrain_workers.cache import FileCache
from partrain_workers.target import Target

_OPTIONS = ("-enable-misched=false", "-disable-lsr", "-disable-machine-sink")
"""Kernels are already scheduled and strength-reduced. These passes would only add spills and compile time."""
_SOURCE_DIGEST = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]
"""Part of each object's cache key, because the passes and options in this file change the object code."""


@functools.cache
def _initialize_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in _OPTIONS:
        llvm.set_option("partrain", option)


def _create_target_machine(target: Target) -> llvm.TargetMachine:
    _initialize_llvm()
    llvm_target = llvm.Target.from_triple(target.triple)
    return llvm_target.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def compute_symbol(source: str, target: Target) -> str:
    """Return a function name that is a hash of the LLVM IR `source`, `target` and the LLVM version."""
    return "f" + hashlib.sha256(f"{target} {llvm.llvm_version_info} {_OPTIONS} {source}".encode()).hexdigest()[:40]


def compile_functions(sources: Mapping[str, str], target: Target) -> dict[str, bytes]:
    """Compile `sources`, LLVM IR by symbol, to object code by symbol, in the same order. Cached objects are reused."""
    cache = FileCache()
    objects = {symbol: cache.read(f"{symbol}-{_SOURCE_DIGEST}") for symbol in sources}
    if missing_symbols := [symbol for symbol, code in objects.items() if not code]:
        machine = _create_target_machine(target)
        for symbol in missing_symbols:
            module = llvm.parse_assembly(sources[symbol].replace("@function", f"@{symbol}", 1))
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
            objects[symbol] = machine.emit_object(module)
            cache.write(f"{symbol}-{_SOURCE_DIGEST}", objects[symbol])
        cache.evict_entries()
    return objects


class Library:
    """`objects` linked into this process until this is collected. Raises OSError if executable memory is denied."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        llvm.check_jit_execution()
        machine = _create_target_machine(Target.from_name("host"))
        # LLVM's default memory manager may map an object's sections farther apart than 32-bit relocations reach.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def get_address(self, symbol: str) -> int:
        """Return the address of the function `symbol`."""
        return int(self._engine.get_function_address(symbol))
