"""Prints the tables of docs/cluster.md: `python -m tests.cluster.scaling`. The last one is a model."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np

from partrain_workers.exchange import Exchanger
from partrain_workers.program import Exchange
from partrain_workers.ranks import Ranks
from partrain_workers.target import LANES
from tests.benchmarks.engines import create_engine
from tests.benchmarks.tables import print_header, print_row
from tests.benchmarks.workloads import create_preset_workload, write_samples
from tests.cluster.jobs import Job
from tests.survival.processes import build_command

WORKLOADS = [create_preset_workload(name, 128) for name in ("lenet", "convnet", "vgg")]
LINKS = {"10 Gbit/s": (1.25e9, 30e-6), "100 Gbit/s": (12.5e9, 2e-6)}
"""The bandwidth in bytes per second, and the latency of one hop in seconds."""
EXCHANGE_SECONDS, MESSAGE_SECONDS, COPY_BANDWIDTH = 30e-6, 1e-6, 5e9
"""The master's own cost: per exchange, per message, and in bytes per second of copying and adding."""


def measure_group_seconds(workload):
    """Return the seconds that one core takes for one group of `workload`, in the fastest of 40 steps."""
    step_seconds = []
    with create_engine(workload, worker_count=1) as engine:
        for step in range(40):
            start_time = time.process_time()
            engine.train(step, 0)
            step_seconds.append(time.process_time() - start_time)
    return min(step_seconds) * LANES / workload.batch_size


def list_exchanges(workload):
    """Return (value count, dtype) for each exchange in a step of `workload`."""
    with create_engine(workload, worker_count=1, ranks=Ranks(0, 2)) as engine:
        exchanges = [phase.buffer_pairs for phase in engine.trainer.program.phases if isinstance(phase, Exchange)]
    return [(sum(total.size for _, total in pairs), np.dtype(pairs[0][1].dtype)) for pairs in exchanges]


def plan_reductions(exchanges, rank_count):
    """Return the ReductionPlan of rank 0 for each of `exchanges`, among `rank_count` ranks with one group each."""
    return [Exchanger(Ranks(0, rank_count), rank_count).get_plan(size, dtype, rank_count) for size, dtype in exchanges]


def measure_exchange_bytes(workload, rank_count):
    """Return the bytes that rank 0 sends in one step of `workload`, in an MPI job of `rank_count` ranks."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = write_samples(workload, Path(directory, "samples.npz"), workload.batch_size)
        options = {"data": data_path, "run": Path(directory, "run"), "test": 0, "epochs": 1, "workers": 1}
        with Job([build_command(**workload.options | options, mpi=True, json=True)] * rank_count) as job:
            job.process.wait()
            return job.read_results()["exchange_bytes"]


def estimate_exchange_seconds(plan, rank_count, bandwidth, hop_seconds):
    """Return the modeled seconds of `plan` among `rank_count` ranks, on a link of `bandwidth` and `hop_seconds`."""
    latency = plan.round_count * (hop_seconds * math.log2(rank_count) + MESSAGE_SECONDS * (rank_count - 1))
    return EXCHANGE_SECONDS + plan.total.nbytes / COPY_BANDWIDTH + latency + plan.bytes_sent / bandwidth


def main():
    """Print the measured traffic, then the modeled speed-up."""
    rows = [(workload, list_exchanges(workload), measure_group_seconds(workload)) for workload in WORKLOADS]

    columns = "exchanges", "weights", "2 ranks", "4 ranks", "64 ranks, computed", "a group on one core, ms"
    print_header("Bytes that rank 0 sends in a step.", "network-batch", *columns)
    for workload, exchanges, group_seconds in rows:
        counts = (
            len(exchanges),
            4 * workload.graph.parameter_count,
            measure_exchange_bytes(workload, 2),
            measure_exchange_bytes(workload, 4),
            sum(plan.bytes_sent for plan in plan_reductions(exchanges, 64)),
        )
        print_row(workload.name, *(f"{count:,}" for count in counts), f"{1000 * group_seconds:.2f}")

    machine_counts = 4, 16, 64
    title = "Modeled speed-up over one machine, with one group per core and with four."
    print_header(title, "network", "link", *(f"{count} machines" for count in machine_counts))
    for workload, exchanges, group_seconds in rows:
        for link_name, link in LINKS.items():
            cells = []
            for count in machine_counts:
                seconds = sum(
                    estimate_exchange_seconds(plan, count, *link) for plan in plan_reductions(exchanges, count)
                )
                speedups = (count / (1 + seconds / (group_count * group_seconds)) for group_count in (1, 4))
                cells.append(", ".join(f"{speedup:.1f}" for speedup in speedups))
            print_row(workload.name.partition("-")[0], link_name, *cells)


if __name__ == "__main__":
    main()
