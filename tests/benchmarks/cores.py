"""Models the speed-up on more cores than this machine has, from the measured time of each work item."""

import ctypes
import math
import time
from collections import defaultdict
from statistics import median
from timeit import repeat
from unittest import mock

import numpy as np

from partrain_workers import system
from partrain_workers.compiler import Library
from partrain_workers.memory import locate_array
from tests.benchmarks.engines import create_engine
from tests.benchmarks.tables import print_header, print_row
from tests.benchmarks.workloads import PretrainedWorkload, create_preset_workload

CORE_COUNTS = 2, 8, 16, 64
TRAIN_CALL_SECONDS = 0.06
"""The duration of one call of Engine.train, after which control returns to Python."""
MEMORY_BANDWIDTH = 10e9
"""The assumed memory bandwidth per core, in bytes per second."""
KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def create_planned_engine(workload, core_count):
    """Return an engine for `workload`, planned as on a machine with one worker on each of `core_count` cores."""
    batch_count = max(2, int(7e9 / workload.graph.flop_count / workload.batch_size))
    with mock.patch.object(system, "count_cores", lambda: core_count):
        return create_engine(workload, batch_count, worker_count=core_count)


def train_for_duration(engine, seconds):
    """Train `engine` for at least `seconds`, and return the number of steps."""
    step_count, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        step_count += len(engine.train(step_count, TRAIN_CALL_SECONDS).sample_counts)
    return step_count


def measure_barrier_seconds():
    """Return the mean wait per phase of each of two workers on a small network, including load imbalance."""
    with create_planned_engine(create_preset_workload("lenet", 32), 2) as engine:
        train_for_duration(engine, 1)
        wait_before, step_count = engine.get_profile()[-1].seconds, train_for_duration(engine, 1)
        return (engine.get_profile()[-1].seconds - wait_before) / 2 / step_count / len(engine.trainer.program.phases)


class StepModel:
    """Times every work item of `workload`, as planned for `core_count` cores, serially in this process."""

    def __init__(self, workload, core_count):
        self.core_count, self.engine = core_count, create_planned_engine(workload, core_count)
        executor = self.engine.executor
        executor.prestarted_workers = None
        train_for_duration(self.engine, 0.2)
        # Python costs a fixed time per call of Engine.train, plus a time per step that it feeds.
        trainer, step_count = self.engine.trainer, min(self.engine.trainer.inputs.step_count, 8)
        one_step_seconds, many_step_seconds = (
            min(repeat(lambda count=count: trainer._write_inputs(np.zeros(count, int), np.zeros(count)), number=1))
            for count in (1, step_count)
        )
        overhead_before = trainer.seconds - sum(self.engine.worker_seconds)
        self.engine.train(0, 0)
        self.call_overhead_seconds = trainer.seconds - sum(self.engine.worker_seconds) - overhead_before
        self.feed_seconds = max(0, many_step_seconds - one_step_seconds) / (step_count - 1)
        self.library = Library(executor.executable.objects.values())
        self.addresses = executor.executable.layout.addresses
        self.image_block, _ = locate_array(trainer.job.images)
        self.block_addresses = executor.arena.mapping.address, self.image_block.address
        self.program, self.item_seconds = self.engine.trainer.program, defaultdict(list)

    def measure_step(self):
        """Run every work item of one step, and record its seconds."""
        for phase_index, phase in enumerate(self.program.phases):
            for group, part in np.ndindex(1 if phase.per_batch else self.program.group_count, phase.part_count):
                self.item_seconds[phase_index, part].append(
                    sum(self.time_kernel(group, *partition) for partition in phase.get_partitions(part))
                )

    def time_kernel(self, group, call, start, stop):
        """Return the seconds that the kernel `call` takes on microbatch `group`, over the range `start` to `stop`."""
        buffer_refs = [self.addresses[buffer] for buffer in call.buffers]
        addresses = [self.block_addresses[ref.block] + ref.offset + group * ref.group for ref in buffer_refs]
        pointers = (ctypes.c_int64 * len(addresses))(*addresses)
        kernel, start_time = KERNEL_TYPE(self.library.get_address(call.symbol)), time.perf_counter()
        kernel(pointers, start, stop)
        return time.perf_counter() - start_time

    def estimate_step_seconds(self, barrier_seconds):
        """Return the modeled seconds per step. A barrier costs `barrier_seconds` per doubling of the workers.

        A phase takes the longer of its work items' schedule and the transfer of its shared buffers, plus a barrier.
        """
        step_seconds = self.feed_seconds
        for phase_index, phase in enumerate(self.program.phases):
            item_count = phase.part_count * (1 if phase.per_batch else self.program.group_count)
            max_item_seconds = max(median(self.item_seconds[phase_index, part]) for part in range(phase.part_count))
            shared_buffers = {
                buffer
                for call in phase.calls
                for buffer in call.buffers
                if not (self.addresses[buffer].slot or buffer.step_count)
            }
            shared_bytes = sum(buffer.total_byte_count for buffer in shared_buffers) if self.core_count > 1 else 0
            transfer_seconds = shared_bytes / (MEMORY_BANDWIDTH * self.core_count)
            step_seconds += max(math.ceil(item_count / self.core_count) * max_item_seconds, transfer_seconds)
            step_seconds += barrier_seconds * math.log2(min(item_count, self.core_count))
        return step_seconds + self.call_overhead_seconds * min(1, step_seconds / TRAIN_CALL_SECONDS)


def measure_step_models(workload, core_counts, round_count):
    """Return a StepModel of `workload` for each of `core_counts`, each timed in `round_count` interleaved rounds."""
    models = [StepModel(workload, count) for count in core_counts]
    for _ in range(round_count):
        for model in models:
            model.measure_step()
    return models


def benchmark_modeled_cores(runner):
    """The modeled speed-up on up to 64 cores."""
    barrier_seconds = measure_barrier_seconds()
    title = f"Modeled speed-up over one core. A barrier takes {barrier_seconds * 1e6:.1f} µs per doubling of workers."
    print_header(
        title, "network-batch", "one core, ms per step", "of which Python", *(f"{count} cores" for count in CORE_COUNTS)
    )
    for workload in runner.select_workloads(
        [create_preset_workload(name, batch_size) for name in ("lenet", "convnet", "vgg") for batch_size in (128, 1024)]
    ):
        models = measure_step_models(workload, (1, *CORE_COUNTS), runner.round_count)
        one_core_seconds, *many_core_seconds = (model.estimate_step_seconds(barrier_seconds) for model in models)
        python_fraction = models[0].feed_seconds / one_core_seconds
        python_fraction += models[0].call_overhead_seconds / max(one_core_seconds, TRAIN_CALL_SECONDS)
        print_row(
            workload.name,
            f"{one_core_seconds * 1e3:.1f}",
            f"{python_fraction:.1%}",
            *(f"{one_core_seconds / seconds:.1f}x" for seconds in many_core_seconds),
        )


def benchmark_modeled_efficiency(runner):
    """The modeled parallel efficiency of fine-tuning on 16 and 64 cores."""
    barrier_seconds, core_counts = measure_barrier_seconds(), (16, 64)
    print_header(
        "Modeled fine-tuning at batch 32: speed-up over one core, and efficiency. "
        f"A barrier takes {barrier_seconds * 1e6:.1f} µs per doubling of workers.",
        *("model", "one core, ms per step", *(f"{count} cores" for count in core_counts)),
    )
    for workload in map(PretrainedWorkload, runner.model_names):
        one_core_seconds, *many_core_seconds = (
            model.estimate_step_seconds(barrier_seconds)
            for model in measure_step_models(workload, (1, *core_counts), runner.round_count)
        )
        cells = (
            f"{one_core_seconds / seconds:.1f}x, {one_core_seconds / seconds / count:.0%}"
            for count, seconds in zip(core_counts, many_core_seconds, strict=True)
        )
        print_row(workload.name, f"{one_core_seconds * 1e3:,.0f}", *cells)
