"""The native loop over steps, phases and work items. It is staged like a kernel, and interprets the program's table.

The master opens a phase by publishing a new sequence number in PHASE_SIGNAL. A process claims a work item by a
compare-and-swap of that number into the item's state. A claim succeeds only while its phase is open, so a late or
descheduled worker cannot run a stale item.
"""

from collections.abc import Callable

from partrain_workers.dtypes import DType
from partrain_workers.protocol import (
    MAX_WORK_ITEMS,
    MAX_WORKERS,
    PADDED_WORDS,
    ControlField,
    Outcome,
    ProcessField,
    WorkerField,
    encode_claim,
)
from partrain_workers.staging.control import IndexVariable, emit_block, loop, when
from partrain_workers.staging.function import Function
from partrain_workers.staging.indices import UNBOUNDED, Bool, Int, is_equal, max_index, min_index, negate
from partrain_workers.staging.memory import Memory, StackArray
from partrain_workers.staging.processor import call_function, emit_spin_hint, flush_denormals
from partrain_workers.table import ADDRESS_SIZE, CallRow, PhaseRow
from partrain_workers.target import LANES, Target

# A waiting process spins, then yields its core, then sleeps.
_SPIN_NANOSECONDS = 30_000
_YIELD_NANOSECONDS = 2_000_000
_TIME_SLICE_NANOSECONDS = 80_000_000
"""How long the master runs before it returns to Python, which handles signals and dead workers."""


def stage_driver(target: Target, max_buffer_count: int) -> tuple[str, str]:
    """Return the LLVM IR of the master's and the workers' function, for calls of up to `max_buffer_count` buffers."""
    # Rounding up lets nearly all programs share one cached driver.
    pointer_count = max(256, 1 << (max_buffer_count - 1).bit_length())
    sources = []
    for emit_loop in (_Driver.emit_master_loop, _Driver.emit_worker_loop):
        memories = [Memory(DType.INT64) for _ in range(7)]
        function = Function(target, memories)
        with function.activate(), flush_denormals():
            emit_loop(_Driver(memories, pointer_count))
        sources.append(function.render())
    return sources[0], sources[1]


class _Driver:
    """`memories` are the process's fields, then `Executable.driver_buffers`."""

    def __init__(self, memories: list[Memory], pointer_count: int) -> None:
        self.process, self.control, self.workers, self.work_items, self.table, self.batch_sizes, self.halt_flag = (
            memories
        )
        self.worker_index = self.process.load_index(ProcessField.WORKER_INDEX)
        self.own_row = self.get_worker_row(self.worker_index)
        self.timespec, self.pointers = StackArray(2, DType.INT64), StackArray(pointer_count, DType.INT64)

    def get_worker_row(self, worker_index: Int) -> Int:
        return worker_index * self.process.load_index(ProcessField.WORKER_FIELD_COUNT)

    def read_clock(self) -> Int:
        """Return the monotonic time in nanoseconds."""
        clock_gettime = self.process.load_index(ProcessField.CLOCK_GETTIME)
        call_function(clock_gettime, self.process.load_index(ProcessField.CLOCK_ID), self.timespec)
        return self.timespec.load_index(0) * 10**9 + self.timespec.load_index(1)

    def emit_backoff(self, waited_nanoseconds: Int) -> None:
        emit_spin_hint()
        for _ in when(waited_nanoseconds > _SPIN_NANOSECONDS):
            call_function(self.process.load_index(ProcessField.SCHED_YIELD))

    def load_phase_field(self, field: PhaseRow) -> Int:
        return self.table.load_index(self.control.load_index(ControlField.PHASE) * len(PhaseRow) + field)

    def increment_worker_field(self, index: Int, amount: Int) -> None:
        self.workers.store_index(index, self.workers.load_index(index) + amount)

    def run_work_item(self, item_index: Int, slot_index: Int) -> None:
        """Make the calls of work item `item_index` of the open phase, with the scratch memory of `slot_index`."""
        table, control = self.table, self.control
        part_count = self.load_phase_field(PhaseRow.PART_COUNT)
        group_index = item_index // part_count
        # In the order of the fields of Address, from `offset` on.
        factors = [1, group_index, slot_index, *map(control.load_index, (ControlField.PARITY, ControlField.STEP))]
        start_time = self.read_clock()
        last_time = IndexVariable(start_time)
        part_row = self.load_phase_field(PhaseRow.FIRST_PART) + 2 * (item_index - group_index * part_count)
        for call_index in loop(table.load_index(part_row + 1)):
            row = table.load_index(part_row) + call_index * len(CallRow)
            function, timer, start, stop, first_address, buffer_count = (table.load_index(row + f) for f in CallRow)
            for buffer_index in loop(buffer_count):
                address_row = first_address + buffer_index * ADDRESS_SIZE
                block, *strides = (table.load_index(address_row + field, -UNBOUNDED) for field in range(ADDRESS_SIZE))
                offset = sum(stride * factor for stride, factor in zip(strides, factors, strict=True))
                self.pointers.store_index(buffer_index, self.process.load_index(ProcessField.BLOCKS + block) + offset)
            call_function(self.process.load_index(ProcessField.BLOCKS + function), self.pointers, start, stop)
            now = self.read_clock()
            self.increment_worker_field(self.own_row + WorkerField.CALL_NANOSECONDS + timer, now - last_time.get())
            last_time.set(now)
        self.increment_worker_field(self.own_row + WorkerField.WORK_ITEM_COUNT, 1)
        maximum = self.own_row + WorkerField.MAX_WORK_ITEM_NANOSECONDS
        self.workers.store_index(maximum, max_index(self.workers.load_index(maximum), last_time.get() - start_time))

    def run_unclaimed_items(
        self, sequence: Int, item_count: Int, slot_index: Int, after_item: Callable[[], None] = lambda: None
    ) -> None:
        """Claim and run the free work items of phase `sequence`, starting with those whose data the slot has cached."""
        slot_count = self.control.load_index(ControlField.SLOT_COUNT)
        start, stop = slot_index * item_count // slot_count, (slot_index + 1) * item_count // slot_count
        claim = encode_claim(sequence, self.worker_index)
        for attempt in loop(item_count):
            # The direction alternates, so that each phase starts with the group that the previous one left in cache.
            position = start + attempt + sequence % 2 * (item_count + stop - 1 - start - 2 * attempt)
            item_index = position - position // item_count * item_count
            state = self.work_items.load_index(item_index * PADDED_WORDS)
            for _ in when(state // (2 * MAX_WORKERS) < sequence):
                for _ in when(self.work_items.compare_exchange(item_index * PADDED_WORDS, state, claim)):
                    self.run_work_item(item_index, slot_index)
                    self.work_items.store_index(item_index * PADDED_WORDS, claim + 1)
                    after_item()

    def emit_worker_loop(self) -> None:
        """Run work items until the worker has no slot or has been idle for `_YIELD_NANOSECONDS`."""
        last_signal, idle_since = IndexVariable(0), IndexVariable(self.read_clock())
        with emit_block(repeat=True) as break_if:
            # Slots change only between phases, so one read after the signal is valid for any claim that succeeds.
            signal = self.control.load_index(ControlField.PHASE_SIGNAL)
            slot_index = self.workers.load_index(self.own_row + WorkerField.SLOT_INDEX, -1)
            break_if(slot_index < 0)
            for _ in when(signal > last_signal.get()):
                self.run_unclaimed_items(signal // MAX_WORK_ITEMS, signal % MAX_WORK_ITEMS, slot_index)
                last_signal.set(signal)
                idle_since.set(self.read_clock())
            waited_nanoseconds = self.read_clock() - idle_since.get()
            break_if(waited_nanoseconds > _YIELD_NANOSECONDS)
            self.emit_backoff(waited_nanoseconds)
        self.workers.store_index(self.own_row + WorkerField.ASLEEP, 1)

    def emit_master_loop(self) -> None:
        """Run phases until there is an `Outcome`. All state is in shared memory, so the next call continues."""
        load, store = self.control.load_index, self.control.store_index
        deadline = self.read_clock() + _TIME_SLICE_NANOSECONDS
        with emit_block(repeat=True) as break_if:

            def return_if(outcome: Outcome, condition: Bool) -> None:
                for _ in when(condition):
                    store(ControlField.OUTCOME, outcome)
                    break_if(True)

            for _ in when(is_equal(load(ControlField.PHASE), load(ControlField.END_PHASE))):
                return_if(Outcome.HALTED, self.halt_flag.load_index(0) > 0)
                store(ControlField.PARITY, (load(ControlField.PARITY) + load(ControlField.SWAPS_BUFFERS)) % 2)
                store(ControlField.STEP, load(ControlField.STEP) + 1)
                store(ControlField.PHASE, load(ControlField.FIRST_PHASE))
                return_if(Outcome.FINISHED, is_equal(load(ControlField.STEP), load(ControlField.STEP_COUNT)))
            part_count = self.load_phase_field(PhaseRow.PART_COUNT)
            batch_size = self.batch_sizes.load_index(load(ControlField.STEP))
            return_if(Outcome.EXCHANGE, is_equal(part_count, 0))
            count_variable = IndexVariable(part_count)
            for _ in when(is_equal(self.load_phase_field(PhaseRow.PER_BATCH), 0)):
                count_variable.set(part_count * ((batch_size + LANES - 1) // LANES))
            item_count = count_variable.get()
            self.open_phase(item_count)
            sequence = load(ControlField.PHASE_SEQUENCE)
            self.run_unclaimed_items(
                sequence, item_count, 0, lambda: return_if(Outcome.PAUSED, self.read_clock() > deadline)
            )
            self.wait_for_items(item_count, lambda now: return_if(Outcome.WAITING, now > deadline))
            for item_index in loop(item_count * self.load_phase_field(PhaseRow.COUNTS_SAMPLES)):
                row = self.get_worker_row(self.work_items.load_index(item_index * PADDED_WORDS) // 2 % MAX_WORKERS)
                sample_count = min_index(LANES, batch_size - item_index // part_count * LANES)
                self.increment_worker_field(row + WorkerField.SAMPLE_COUNT, sample_count)
            store(ControlField.IS_OPEN, 0)
            store(ControlField.PHASE, load(ControlField.PHASE) + 1)

    def open_phase(self, item_count: Int) -> None:
        """Open the current phase unless it is open, and wake the workers that have a slot if `item_count` > 1."""
        control, workers = self.control, self.workers
        for _ in when(is_equal(control.load_index(ControlField.IS_OPEN), 0)):
            sequence = control.load_index(ControlField.PHASE_SEQUENCE) + 1
            control.store_index(ControlField.PHASE_SEQUENCE, sequence)
            control.store_index(ControlField.IS_OPEN, 1)
            for _ in when(item_count > 1):
                control.store_index(ControlField.PHASE_SIGNAL, sequence * MAX_WORK_ITEMS + item_count)
                for worker_index in loop(1, control.load_index(ControlField.WORKER_COUNT)):
                    row = self.get_worker_row(worker_index)
                    is_asleep = workers.load_index(row + WorkerField.ASLEEP) > 0
                    for _ in when(is_asleep & (workers.load_index(row + WorkerField.SLOT_INDEX, -1) > 0)):
                        workers.store_index(row + WorkerField.ASLEEP, 0)
                        write = self.process.load_index(ProcessField.WRITE)
                        # Any one byte wakes the worker.
                        call_function(write, workers.load_index(row + WorkerField.WAKEUP_DESCRIPTOR), self.timespec, 1)

    def wait_for_items(self, item_count: Int, check_deadline: Callable[[Int], None]) -> None:
        """Wait until `item_count` work items are done, passing the time to `check_deadline` on each poll."""
        start_time = self.read_clock()
        for item_index in loop(item_count):
            with emit_block(repeat=True) as break_if:
                break_if(negate(is_equal(self.work_items.load_index(item_index * PADDED_WORDS) % 2, 0)))
                now = self.read_clock()
                check_deadline(now)
                self.emit_backoff(now - start_time)
                for _ in when(now - start_time > _YIELD_NANOSECONDS):
                    call_function(self.process.load_index(ProcessField.USLEEP), 50)
