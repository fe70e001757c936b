"""Prints one core's peak float32 FLOP/s: python -m tests.benchmarks.peak LANE_COUNT"""

import ctypes
import sys
import timeit

import llvmlite.binding as llvm
from llvmlite import ir

ACCUMULATOR_COUNT = 12
"""Enough independent accumulators to fill two FMA pipelines, and few enough for AVX2's 16 registers."""

ITERATION_COUNT = 10_000_000


def build_fma_module(lane_count):
    """Return an LLVM module whose function "peak" loops over fused multiply-adds on vectors of `lane_count` floats."""
    module, vector_type, int64 = ir.Module(), ir.VectorType(ir.FloatType(), lane_count), ir.IntType(64)
    fma = ir.Function(module, ir.FunctionType(vector_type, [vector_type] * 3), f"llvm.fma.v{lane_count}f32")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector_type.as_pointer()]), "peak")
    entry, loop, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    pointers = [builder.gep(function.args[0], [int64(index)]) for index in range(ACCUMULATOR_COUNT + 1)]
    factor, *initial_values = (builder.load(pointer, align=4) for pointer in pointers)
    builder.branch(loop)
    builder.position_at_end(loop)
    phis = [builder.phi(int64), *(builder.phi(vector_type) for _ in initial_values)]
    next_values = [
        builder.add(phis[0], int64(1)),
        *(builder.call(fma, [factor, factor, accumulator]) for accumulator in phis[1:]),
    ]
    for phi, initial_value, next_value in zip(phis, [int64(0), *initial_values], next_values, strict=True):
        phi.add_incoming(initial_value, entry)
        phi.add_incoming(next_value, loop)
    builder.cbranch(builder.icmp_unsigned("<", next_values[0], int64(ITERATION_COUNT)), loop, end)
    builder.position_at_end(end)
    for pointer, accumulator in zip(pointers[1:], next_values[1:], strict=True):
        builder.store(accumulator, pointer, align=4)
    builder.ret_void()
    return module


def main(lane_count):
    """Print the FLOP/s of the fastest of 10 runs, with vectors of `lane_count` floats."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    target_machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(build_fma_module(lane_count))), target_machine)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("peak"))
    vectors = (ctypes.c_float * (lane_count * (ACCUMULATOR_COUNT + 1)))()
    print(
        2
        * lane_count
        * ACCUMULATOR_COUNT
        * ITERATION_COUNT
        / min(timeit.repeat(lambda: function(vectors), number=1, repeat=10))
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
