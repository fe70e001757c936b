"""The master's view of its workers: it assigns execution slots and replaces workers that fail."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from partrain_workers.memory import Block
from partrain_workers.process import PrestartedWorkers, WorkerProcess
from partrain_workers.protocol import WorkerField

MAX_CONSECUTIVE_FAILURES = 25
"""How many processes in a row may fail at one worker index without completing a work item."""
MAX_STOPPED_POLLS = 12
"""A worker that is stopped in this many polls in a row has failed. A limit in seconds would expire during Ctrl-Z."""
SLOT_ROTATION_SECONDS = 0.1
"""How long a worker keeps its slot when there are more workers than slots."""


class WorkerError(RuntimeError):
    """A worker cannot be started, or its replacements keep failing."""


@dataclass
class _Worker:
    process: WorkerProcess
    initial_work_item_count: int
    """The WORK_ITEM_COUNT of its worker index when the process started."""
    consecutive_failure_count: int
    stopped_poll_count: int = 0

    def detect_failure(self) -> str | None:
        """Return how the process has failed, as the predicate of a sentence, or None."""
        try:
            status = self.process.poll_status()
        except ChildProcessError:
            return "exited"
        self.stopped_poll_count = self.stopped_poll_count + 1 if status and status.si_code == os.CLD_STOPPED else 0
        if status is None or self.stopped_poll_count:
            return "was stopped" if self.stopped_poll_count >= MAX_STOPPED_POLLS else None
        if status.si_code == os.CLD_EXITED:
            return f"exited with status {status.si_status}"
        return f"was killed by signal {status.si_status} ({signal.strsignal(status.si_status)})"


class WorkerPool:
    """The workers with indices from 1: one for each row of `worker_fields` after the master's.

    At most `slot_count` processes run at once, the master included; the slots rotate among the workers. Each worker
    receives `blocks`, in the order of `WorkerProcess.send_config`.
    """

    def __init__(self, worker_fields: NDArray[np.int64], slot_count: int, blocks: Sequence[Block]) -> None:
        self.worker_fields, self.slot_count, self.blocks = worker_fields, slot_count, blocks
        self._workers: dict[int, _Worker] = {}
        self._rotation, self._rotation_time, self._master_pid = 0, 0.0, os.getpid()

    @property
    def pids(self) -> list[int]:
        """The process IDs of the started workers, by worker index."""
        return [worker.process.pid for _, worker in sorted(self._workers.items())]

    def start_workers(self, prestarted_workers: PrestartedWorkers) -> None:
        """Start the missing workers, taking `prestarted_workers` first. Does not wait until they are ready."""
        for index in range(1, len(self.worker_fields)):
            if index not in self._workers:
                self._start_worker(index, prestarted_workers.pop(0) if prestarted_workers else None)

    def _start_worker(self, index: int, process: WorkerProcess | None, failure_count: int = 0) -> None:
        try:
            process = process or WorkerProcess()
            fields = self.worker_fields[index]
            fields[WorkerField.READY] = fields[WorkerField.ASLEEP] = 0
            fields[WorkerField.WAKEUP_DESCRIPTOR] = process.connection.fileno()
            self._workers[index] = _Worker(process, int(fields[WorkerField.WORK_ITEM_COUNT]), failure_count)
            process.send_config(index, [block.descriptor for block in self.blocks])
        except OSError as error:
            raise WorkerError(
                f"Cannot start worker {index}: {error.strerror}. Use fewer workers, or raise the limit (ulimit -a)."
            ) from error

    def assign_slots(self) -> None:
        """Assign the `slot_count` slots, ready workers first. Others get slot index −1. Call only between phases."""
        if time.monotonic() > self._rotation_time + SLOT_ROTATION_SECONDS:
            self._rotation, self._rotation_time = self._rotation + self.slot_count - 1, time.monotonic()
        is_ready = self.worker_fields[:, WorkerField.READY].tolist()
        queue = sorted(
            self._workers, key=lambda index: (not is_ready[index], (index - self._rotation) % len(self._workers))
        )
        slots = {index: slot_index for slot_index, index in enumerate([0, *queue][: self.slot_count])}
        self.worker_fields[:, WorkerField.SLOT_INDEX] = [slots.get(index, -1) for index in range(len(is_ready))]

    def replace_failed_workers(
        self, timed_out: Sequence[int], release_work_items: Callable[[int], None], notify: Callable[[str], None]
    ) -> None:
        """Replace the workers that have exited, are stopped, or whose index is in `timed_out`, and `notify` of each.

        `release_work_items(index)` is called once the old process is reaped, so that it can no longer write.
        """
        for index, worker in list(self._workers.items()):
            if failure := worker.detect_failure() or ("timed out" if index in timed_out else None):
                self._kill_workers([index])
                release_work_items(index)
                made_progress = self.worker_fields[index, WorkerField.WORK_ITEM_COUNT] > worker.initial_work_item_count
                failure_count = 0 if made_progress else worker.consecutive_failure_count + 1
                if failure_count > MAX_CONSECUTIVE_FAILURES:
                    raise WorkerError(f"Worker {index} {failure}, after {MAX_CONSECUTIVE_FAILURES} failures in a row.")
                self._start_worker(index, None, failure_count)
                notify(f"Worker {index} {failure}. It was restarted, and no work is lost.")

    def _kill_workers(self, indices: Sequence[int]) -> None:
        WorkerProcess.kill_all([self._workers.pop(index).process for index in indices])
        self.worker_fields[indices, WorkerField.ASLEEP] = 0

    def stop_workers(self) -> None:
        """Kill all workers. Does nothing in a forked copy of the master."""
        if os.getpid() == self._master_pid:
            self._kill_workers(list(self._workers))
