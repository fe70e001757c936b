"""Runs an executable's programs from the master process, with a pool of workers."""

import pickle
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from partrain_workers import system
from partrain_workers.arena import Arena
from partrain_workers.buffers import Buffer
from partrain_workers.memory import Block, locate_array
from partrain_workers.process import PrestartedWorkers
from partrain_workers.program import Exchange, Program
from partrain_workers.protocol import ControlField, DriverFunction, Outcome, WorkerConfig, WorkerField, encode_claim
from partrain_workers.worker_pool import WorkerPool

if TYPE_CHECKING:
    from partrain_workers.executable import Executable

WORK_ITEM_TIMEOUT_SECONDS = 5.0
"""A work item times out after this, plus 20 times the longest work item that the master has run."""


class Executor:
    """Allocates the arena of `executable` and runs its programs.

    `external_arrays` back the external buffers, by index. `notify` receives a message when a worker is replaced.
    Raises InsufficientMemoryError, before allocating, unless the arena and `reserved_bytes` fit in memory.
    """

    def __init__(
        self,
        executable: Executable,
        external_arrays: Sequence[NDArray[Any]] = (),
        *,
        reserved_bytes: int = 0,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        system.require_memory(executable.layout.size + reserved_bytes)
        self.executable, self.notify, self.arena = executable, notify, Arena(executable.layout)
        driver_arrays = map(self.arena.get_array, executable.driver_buffers)
        self.control, fields, self.work_items, table, self.batch_sizes, self.halt_flag = driver_arrays
        self.worker_fields = fields.reshape(executable.worker_count, executable.worker_field_count)
        table[:] = executable.table
        self.control[ControlField.SLOT_COUNT] = executable.slot_count
        self.control[ControlField.WORKER_COUNT] = executable.worker_count

        blocks, block_offsets = zip((self.arena.block, 0), *map(locate_array, external_arrays), strict=True)
        driver_offsets = [executable.layout.addresses[buffer].offset for buffer in executable.driver_buffers]
        self.config = WorkerConfig(
            executable.objects, executable.worker_symbol, executable.worker_field_count, block_offsets, driver_offsets
        )
        block_addresses = [self.arena.mapping.address, *(block.address for block in blocks[1:])]
        self.run_driver = DriverFunction(self.config, executable.master_symbol, 0, block_addresses)
        config_block = Block.create(len(pickled_config := pickle.dumps(self.config)))
        config_block.write(pickled_config)
        self.pool = WorkerPool(self.worker_fields, executable.slot_count, [config_block, *blocks])
        self.prestarted_workers: PrestartedWorkers | None = None
        """While None, the master runs alone. Otherwise `run` starts the workers, taking these first."""
        self.run_count = 0
        """The calls of `run` so far."""
        weakref.finalize(self, self.pool.stop_workers)

    def get_array(self, buffer: Buffer) -> NDArray[Any]:
        """Return a view of the persistent `buffer` as the next step will read it. See `Arena.get_array`."""
        return self.arena.get_array(buffer, int(self.control[ControlField.PARITY]))

    @property
    def completed_step_count(self) -> int:
        """The steps that the current or latest `run` has completed."""
        return int(self.control[ControlField.STEP])

    def get_call_seconds(self, program: Program) -> tuple[list[Hashable], NDArray[np.float64]]:
        """Return the labels of the calls of `program`, and the seconds spent in them, of shape (workers, calls)."""
        calls = program.calls
        first = WorkerField.CALL_NANOSECONDS + self.executable.calls.index(calls[0])
        return [call.label for call in calls], self.worker_fields[:, first : first + len(calls)] / 1e9

    def get_sample_counts(self, program: Program) -> list[int]:
        """Return the samples of `program` that each worker has computed. The master gets the rounding remainder."""
        part_totals, part_count = self.worker_fields[:, WorkerField.SAMPLE_COUNT], program.largest_phase.part_count
        worker_counts = (part_totals[1:] // part_count).tolist()
        return [int(part_totals.sum()) // part_count - sum(worker_counts), *worker_counts]

    def run(
        self,
        program: Program,
        batch_sizes: NDArray[np.int64],
        exchange: Callable[[Exchange], None] | None = None,
        phases: range | None = None,
    ) -> None:
        """Run one step of `program` for each of `batch_sizes`, stopping at the first step that sets the halt flag.

        `exchange` performs each `Exchange` phase. With `phases`, a step runs only those, swaps no buffers and counts no
        samples. Raises WorkerError if workers cannot be started or keep failing.
        """
        self.run_count += 1
        control, programs = self.control.data, self.executable.programs
        first_phase = sum(len(other.phases) for other in programs[: programs.index(program)])
        selected = phases or range(len(program.phases))
        control[ControlField.PHASE] = control[ControlField.FIRST_PHASE] = first_phase + selected.start
        control[ControlField.END_PHASE] = first_phase + selected.stop
        control[ControlField.STEP] = control[ControlField.IS_OPEN] = 0
        control[ControlField.STEP_COUNT] = len(batch_sizes)
        control[ControlField.SWAPS_BUFFERS] = program.swaps_buffers and not phases
        sample_counts = self.worker_fields[:, WorkerField.SAMPLE_COUNT].copy()
        self.batch_sizes[: len(batch_sizes)], self.halt_flag[0] = batch_sizes, 0
        try:
            if self.prestarted_workers is not None:
                self.pool.start_workers(self.prestarted_workers)
                self.pool.replace_failed_workers((), self._release_work_items, self.notify)
                self.pool.assign_slots()
            while self._run_phases() == Outcome.EXCHANGE:
                phase = program.phases[control[ControlField.PHASE] - first_phase]
                assert exchange is not None and isinstance(phase, Exchange)
                exchange(phase)
                control[ControlField.PHASE] += 1
        except BaseException:
            # Workers may be inside a phase that will never close.
            self.pool.stop_workers()
            control[ControlField.PHASE_SIGNAL] = 0
            raise
        if phases:
            self.worker_fields[:, WorkerField.SAMPLE_COUNT] = sample_counts
        self.arena.check_guards()

    def _run_phases(self) -> Outcome:
        """Run the driver until it finishes, halts or reaches an exchange. Replace failed workers between its calls."""
        waited_seconds, previous_sequence = 0.0, -1
        while True:
            start_time = time.monotonic()
            self.run_driver()
            outcome = Outcome(int(self.control[ControlField.OUTCOME]))
            if outcome not in (Outcome.PAUSED, Outcome.WAITING):
                return outcome
            sequence = int(self.control[ControlField.PHASE_SEQUENCE])
            is_stalled = outcome == Outcome.WAITING and sequence == previous_sequence
            # Without the cap, every worker would time out after the job is suspended with Ctrl-Z.
            waited_seconds = waited_seconds + min(0.1, time.monotonic() - start_time) if is_stalled else 0
            previous_sequence = sequence
            longest_seconds = self.worker_fields[0, WorkerField.MAX_WORK_ITEM_NANOSECONDS] / 1e9
            timed_out = []
            if waited_seconds > WORK_ITEM_TIMEOUT_SECONDS + 20 * longest_seconds:
                timed_out = [index for index in range(1, len(self.worker_fields)) if self._find_claims(index).any()]
            self.pool.replace_failed_workers(timed_out, self._release_work_items, self.notify)

    def _find_claims(self, worker_index: int) -> NDArray[np.bool]:
        claim = encode_claim(int(self.control[ControlField.PHASE_SEQUENCE]), worker_index)
        mask: NDArray[np.bool] = self.work_items == claim
        return mask

    def _release_work_items(self, worker_index: int) -> None:
        unclaimed = encode_claim(int(self.control[ControlField.PHASE_SEQUENCE]) - 1, 0)
        self.work_items[self._find_claims(worker_index)] = unclaimed
