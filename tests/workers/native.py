"""Runs staged functions on arrays, and builds small executables that need no model."""

import ctypes
import functools
from unittest import mock

from partrain_workers import compiler
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.executable import Executable
from partrain_workers.program import Call, Program
from partrain_workers.staging.function import PARTITION_SCALE, Function
from partrain_workers.staging.memory import Memory
from partrain_workers.target import Target

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def compile_function(emit_body, *dtypes):
    """Stage `emit_body` with a memory of each dtype. The result takes an array for each, `start` and `stop`."""
    memories = [Memory(DType(dtype)) for dtype in dtypes]
    function = Function(target := Target.get_default(), memories)
    with function.activate():
        emit_body(*memories)
    symbol = compiler.compute_symbol(source := function.render(), target)
    with mock.patch.object(compiler.FileCache, "write"):
        library = compiler.Library(compiler.compile_functions({symbol: source}, target).values())
    return functools.partial(_call_function, library, symbol)


def _call_function(library, symbol, *arrays, start=0, stop=PARTITION_SCALE):
    pointers = (ctypes.c_int64 * len(arrays))(*(array.ctypes.data for array in arrays))
    _SIGNATURE(library.get_address(symbol))(pointers, start, stop)


def run_function(emit_body, *arrays):
    compile_function(emit_body, *(array.dtype.name for array in arrays))(*arrays)


def build_executable(emitters, *, group_count=1, worker_count=1):
    """Return an executable whose one program has a per-group call for each function in `emitters`."""
    target, calls, sources = Target.get_default(), [], {}
    for index, emit_body in enumerate(emitters):
        function = Function(target)
        with function.activate():
            emit_body()
        symbol = compiler.compute_symbol(source := function.render(), target)
        sources[symbol] = source
        calls.append(Call(index, symbol, tuple(function.memories), frozenset(function.written), 1, False, False))
    return Executable(
        [Program(calls, group_count, worker_count, swaps_buffers=False)],
        sources,
        target,
        persistent_buffers=[],
        halt_flag=Buffer(1, DType.INT64, persistent=True),
        worker_count=worker_count,
        slot_count=worker_count,
    )
