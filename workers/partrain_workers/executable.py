"""Programs with their memory layout, driver table and object code."""

from collections.abc import Mapping, Sequence

from partrain_workers import system
from partrain_workers.arena import Layout
from partrain_workers.buffers import Buffer
from partrain_workers.compiler import compile_functions, compute_symbol
from partrain_workers.driver import stage_driver
from partrain_workers.dtypes import DType
from partrain_workers.program import Program
from partrain_workers.protocol import MAX_STEPS, MAX_WORK_ITEMS, MAX_WORKERS, PADDED_WORDS, ControlField, WorkerField
from partrain_workers.table import build_table
from partrain_workers.target import Target


class Executable:
    """`programs` compiled for `target`. It is plain data, so it can be pickled and cached.

    `sources` maps each call's symbol to its LLVM IR. `persistent_buffers` get addresses even if no call uses them.
    A kernel sets the int64 `halt_flag` to discard its step. Of `worker_count` processes, the master included,
    `slot_count` run at once. `guarded` puts a guard page after every buffer.

    Raises InsufficientMemoryError, before compiling, if the arena does not fit in memory.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        sources: Mapping[str, str],
        target: Target,
        *,
        persistent_buffers: Sequence[Buffer],
        halt_flag: Buffer,
        worker_count: int,
        slot_count: int,
        guarded: bool = False,
    ) -> None:
        self.programs, self.worker_count, self.slot_count = programs, worker_count, slot_count
        self.calls = [call for program in programs for call in program.calls]
        work_item_count = max(program.max_work_item_count for program in programs)
        if work_item_count >= MAX_WORK_ITEMS:
            raise ValueError(f"A phase has {work_item_count:,} work items, but the limit is {MAX_WORK_ITEMS - 1:,}.")
        if worker_count > MAX_WORKERS:
            raise ValueError(f"worker_count is {worker_count:,}, but the limit is {MAX_WORKERS:,}.")

        field_count = WorkerField.CALL_NANOSECONDS + len(self.calls)
        self.worker_field_count = field_count + -field_count % PADDED_WORDS
        sizes = ControlField.SIZE, worker_count * self.worker_field_count, work_item_count * PADDED_WORDS, MAX_STEPS
        control, worker_fields, work_items, batch_sizes = (Buffer(size, DType.INT64, persistent=True) for size in sizes)
        buffers = [control, worker_fields, work_items, batch_sizes, halt_flag, *persistent_buffers]
        self.layout = Layout(programs, buffers, slot_count, guarded=guarded)

        driver_sources = stage_driver(target, max(len(call.buffers) for call in self.calls))
        self.master_symbol, self.worker_symbol = (compute_symbol(source, target) for source in driver_sources)
        sources = {**sources, self.master_symbol: driver_sources[0], self.worker_symbol: driver_sources[1]}
        function_indices = {symbol: index for index, symbol in enumerate(sources, 1 + len(self.layout.externals))}
        self.table = build_table(programs, self.layout.addresses, function_indices)
        table_buffer = Buffer(len(self.table), DType.INT64, persistent=True)
        self.layout.append_buffers([table_buffer])
        self.driver_buffers = [control, worker_fields, work_items, table_buffer, batch_sizes, halt_flag]
        """In the order of the driver's arguments."""

        system.require_memory(self.layout.size)
        self.objects = compile_functions(sources, target)
