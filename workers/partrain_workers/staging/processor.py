"""Staged function calls, spin hints and the floating-point mode."""

import contextlib
from collections.abc import Iterator

from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Condition, Int, format_operand
from partrain_workers.staging.memory import Memory
from partrain_workers.staging.vectors import Vector


def call_function(address: Int, *arguments: Int | Memory) -> None:
    """Call the C function at `address`, passing indices as int64 and memories as pointers. Its result is ignored."""
    function = get_current_function()
    values = [
        f"ptr {argument.get_pointer()}" if isinstance(argument, Memory) else f"i64 {format_operand(argument)}"
        for argument in arguments
    ]
    function.emit_statement(
        f"call void {function.emit(f'inttoptr i64 {format_operand(address)} to ptr')}({', '.join(values)})"
    )


def emit_spin_hint() -> None:
    """Emit the processor's hint for a spin-wait loop."""
    function = get_current_function()
    hint = ("llvm.aarch64.hint", ("i32", "1")) if function.target.is_arm else ("llvm.x86.sse2.pause",)
    function.emit_statement(function.format_call("void", *hint))


def is_any_lane_set(mask: Vector) -> Condition:
    """Return whether any lane of the bool vector `mask` is true."""
    function = get_current_function()
    bits = function.emit(f"bitcast {mask.type} {mask.name} to i{mask.width}")
    return Condition(function.emit(f"icmp ne i{mask.width} {bits}, 0"))


@contextlib.contextmanager
def flush_denormals() -> Iterator[None]:
    """Round to nearest and flush denormals, which are many times slower, to 0. Restore the mode on exit."""
    function = get_current_function()
    if function.target.is_arm:
        saved_mode = function.emit(function.format_call("i64", "llvm.aarch64.get.fpcr"))
        function.emit_statement(function.format_call("void", "llvm.aarch64.set.fpcr", ("i64", str(1 << 24))))
        yield
        function.emit_statement(function.format_call("void", "llvm.aarch64.set.fpcr", ("i64", saved_mode)))
    else:
        saved_mode, flush_mode = function.allocate_stack("i32"), function.allocate_stack("i32")
        function.emit_statement(function.format_call("void", "llvm.x86.sse.stmxcsr", ("ptr", saved_mode)))
        function.emit_statement(f"store i32 {0x9FC0}, ptr {flush_mode}")
        function.emit_statement(function.format_call("void", "llvm.x86.sse.ldmxcsr", ("ptr", flush_mode)))
        yield
        function.emit_statement(function.format_call("void", "llvm.x86.sse.ldmxcsr", ("ptr", saved_mode)))
