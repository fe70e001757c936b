"""Scaling over workers and MPI ranks, and the overhead of optional features."""

import os
from functools import partial
from statistics import median

from tests.benchmarks.tables import find_fastest, format_median, format_ratio, print_header, print_row
from tests.benchmarks.workloads import create_preset_workload

WORKLOADS = [
    create_preset_workload("lenet", 128),
    create_preset_workload("convnet", 128),
    create_preset_workload("vgg", 128),
]


def benchmark_workers(runner):
    """Throughput with 1, 2 and 8 workers, including a batch of a single microbatch."""
    title = f"Workers on {os.process_cpu_count()} cores, in samples per second."
    print_header(title, "network-batch", "1 worker", "2 workers", "8 workers", "2 over 1", "8 over 2")
    for workload in runner.select_workloads([*WORKLOADS[1:], create_preset_workload("vgg", 16)]):
        # Seven worker processes take seconds to start, which would dominate a short run.
        options = runner.calibrate_options(workload, 2 * runner.run_seconds)
        results = runner.run_rounds(
            {count: runner.create_measurement(options | {"workers": count}) for count in (1, 2, 8)}
        )
        ratios = format_ratio(results, 2, 1), format_ratio(results, 8, 2)
        print_row(workload.name, *map(format_median, results.values()), *ratios)


def benchmark_overheads(runner):
    """The overhead of the monitor, checkpoints and augmentation."""
    options = runner.calibrate_options(WORKLOADS[0], 2 * runner.run_seconds)
    run_training = partial(runner.run_training, monitor=False)
    results = runner.run_rounds(
        {
            "nothing": partial(run_training, options),
            "the monitor": partial(run_training, options, monitor=True),
            "a checkpoint every second": partial(run_training, options | {"checkpoint_every": 1}),
            "`shift(2) flip cutout(8)`": partial(run_training, options | {"augment": "shift(2) flip cutout(8)"}),
        }
    )
    throughputs = {name: [run["records_per_second"] for run in runs] for name, runs in results.items()}
    seconds = {name: [run["process_seconds"] for run in runs] for name, runs in results.items()}
    print_header(
        f"Overheads on {WORKLOADS[0].name}.", "with", "samples per second", "cost", "whole process, seconds", "cost"
    )
    for name in results:
        step_overhead = median(throughputs["nothing"]) / median(throughputs[name]) - 1
        process_overhead = median(seconds[name]) / median(seconds["nothing"]) - 1
        step_cells = format_median(throughputs[name]), f"{step_overhead:+.1%}"
        print_row(name, *step_cells, format_median(seconds[name], ".2f"), f"{process_overhead:+.1%}")


def benchmark_mpi(runner):
    """Two ranks, compared with one rank and with DistributedDataParallel over gloo."""
    peers = runner.select_peers("torch-ddp-contiguous", "torch-ddp-channels-last")
    columns = "1 rank of 2 workers", "2 ranks of 1 worker", *peers, "2 ranks over 1", "2 ranks over DDP"
    print_header("Two processes on this machine, in samples per second.", "network-batch", *columns)
    rendezvous = {"rendezvous_path": str(runner.create_directory() / "rendezvous")}
    with runner.extend_environment({"GLOO_SOCKET_IFNAME": "lo"}).start_peers(peers, rank_count=2) as prepare_peers:
        for workload in runner.select_workloads(WORKLOADS):
            peer_measurements, options = prepare_peers(workload.job | rendezvous), runner.calibrate_options(workload)
            one_rank = runner.create_measurement(options | {"workers": 2}, monitor=False)
            two_ranks = runner.create_measurement(
                options | {"workers": 1, "mpi": True}, launcher=[runner.mpiexec, "-n", 2], monitor=False
            )
            results = runner.run_rounds({1: one_rank, 2: two_ranks}, peer_measurements)
            cells = (format_median(results.get(name)) for name in (1, 2, *peers))
            ratios = format_ratio(results, 2, 1), format_ratio(results, 2, find_fastest(results, peers))
            print_row(workload.name, *cells, *ratios)
