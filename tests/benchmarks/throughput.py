"""Training throughput and memory, compared with the peers."""

import os
import sys
from pathlib import Path
from statistics import median

from tests.benchmarks.processes import measure_peak_memory, run_process
from tests.benchmarks.tables import find_fastest, format_median, format_ratio, print_header, print_row
from tests.benchmarks.workloads import MATMUL_WORKLOADS, PRESET_WORKLOADS, generate_random_workloads

FLOAT32_PEERS = "torch-contiguous", "torch-channels-last", "torch-compile", "keras-graph", "keras-xla", "jax"
CPU_INFO = Path("/proc/cpuinfo").read_text()
BFLOAT16_PEERS = "torch-bf16", "torch-bf16-compile"

AVX2_ENVIRONMENT = {
    "PARTRAIN_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def has_bfloat16(runner):
    """Return whether the CPU has bfloat16 instructions and `runner` is not limited to AVX2."""
    return "bf16" in CPU_INFO and runner.environment.get("PARTRAIN_TARGET") != "avx2"


def measure_server_memory(runner, name, job):
    """Return the peak PSS in bytes of new processes that prepare and run `job` as the peer or variant `name`.

    Call this while no other server runs: PSS divides a shared library among the processes that map it.
    PEER_MALLOC_ENVIRONMENT is omitted, as retaining freed memory would inflate a peer's peak.
    """

    def run_job():
        with runner.start_server(name, job) as measure:
            measure()

    return measure_peak_memory(run_job)


def compare_throughput(runner, title, workloads, bfloat16_peers=(), *, api=True):
    """Print the table `title` for `workloads`, and return (workload, calibrated options) pairs.

    `bfloat16_peers` adds columns for the fastest of those peers, and `api` a column for partrain's Python API.
    """
    lane_count = 16 if "avx512f" in CPU_INFO and runner.environment.get("PARTRAIN_TARGET") != "avx2" else 8
    peak_flops = float(run_process([sys.executable, "-m", "tests.benchmarks.peak", lane_count], {})[0])
    float32_peers, bfloat16_peers = runner.select_peers(*FLOAT32_PEERS), runner.select_peers(*bfloat16_peers)
    interfaces = {"partrain": {}} | ({"partrain's API": {"api": True}} if api else {})
    print_header(
        f"{title}, in samples per second. Ratios are for partrain's command line. Its share of the peak counts the "
        f"operations of direct convolution, against a measured {peak_flops / 1e9:.0f} GFLOP/s per core.",
        *("network-batch", *interfaces, *float32_peers, "fastest in float32", "ratio", "share of peak"),
        *(["torch in bfloat16", "ratio"] if bfloat16_peers else []),
    )
    calibrated_runs = []
    with runner.start_peers(float32_peers + bfloat16_peers) as prepare_peers:
        for workload in workloads:
            peer_measurements, options = prepare_peers(workload.job), runner.calibrate_options(workload)
            measurements = {name: runner.create_measurement(options, **flags) for name, flags in interfaces.items()}
            results = runner.run_rounds(measurements, peer_measurements)
            fastest = find_fastest(results, float32_peers)
            flops = median(results["partrain"]) * workload.flops_per_sample
            cells = [format_median(results.get(name)) for name in [*interfaces, *float32_peers]]
            cells += [fastest or "", format_ratio(results, "partrain", fastest)]
            cells.append(f"{flops / (peak_flops * os.process_cpu_count()):.0%}")
            if bfloat16_peers:
                fastest = find_fastest(results, bfloat16_peers)
                cells += [format_median(results.get(fastest)), format_ratio(results, "partrain", fastest)]
            print_row(workload.name, *cells)
            calibrated_runs.append((workload, options))
    return calibrated_runs


def compare_memory(runner, calibrated_runs):
    """Print the peak memory of partrain and eager PyTorch for each (workload, options) in `calibrated_runs`."""
    peer = "torch-channels-last"
    if not runner.select_peers(peer):
        return
    print_header(
        "Peak PSS of all processes, in MB. partrain holds the whole data set; eager PyTorch holds one batch.",
        *("network-batch", "partrain", "of which samples", peer, "share"),
    )
    for workload, options in calibrated_runs:
        partrain_bytes = measure_peak_memory(runner.create_measurement(options))
        pytorch_bytes = measure_server_memory(runner, peer, workload.job)
        sizes = partrain_bytes, options["data"].stat().st_size, pytorch_bytes
        print_row(workload.name, *(f"{size / 1e6:,.0f}" for size in sizes), f"{partrain_bytes / pytorch_bytes:.0%}")


def benchmark_presets(runner):
    """Throughput and memory of the presets, compared with every peer."""
    workloads = runner.select_workloads(PRESET_WORKLOADS)
    bfloat16_peers = BFLOAT16_PEERS if has_bfloat16(runner) else ()
    compare_memory(runner, compare_throughput(runner, "Training", workloads, bfloat16_peers))


def benchmark_random_networks(runner):
    """Throughput and memory of random networks, compared with every float32 peer."""
    workloads = runner.select_workloads(generate_random_workloads(runner.seed, runner.network_count))
    print_header(
        f"Random networks of `--seed {runner.seed}`.", "network", "input", "batch", "optimizer", "weights", "layers"
    )
    for workload in workloads:
        graph, optimizer = workload.graph, workload.options["optimizer"]
        print_row(
            workload.name, workload.shape, workload.batch_size, optimizer, f"{graph.parameter_count:,}", f"`{graph}`"
        )
    compare_memory(runner, compare_throughput(runner, "Training random networks", workloads, api=False))


def benchmark_matmul_networks(runner):
    """Throughput of networks dominated by large matrix products."""
    workloads = runner.select_workloads(MATMUL_WORKLOADS)
    compare_throughput(runner, "Training on large matrix products", workloads, api=False)


def benchmark_avx2(runner):
    """Throughput of the presets with every framework limited to AVX2."""
    workloads = runner.select_workloads(PRESET_WORKLOADS)
    compare_throughput(runner.extend_environment(AVX2_ENVIRONMENT), "Training limited to AVX2", workloads, api=False)
