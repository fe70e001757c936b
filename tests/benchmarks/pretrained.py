"""Fine-tuning and inference of pretrained models, compared with timm in PyTorch, ONNX Runtime and OpenVINO."""

import json
import os
import sys
import time
from functools import partial
from statistics import mean

from tests.benchmarks.latency import PREDICTION_WORKLOADS, export_untrained_run
from tests.benchmarks.processes import run_process
from tests.benchmarks.runner import PEER_MALLOC_ENVIRONMENT, format_flags
from tests.benchmarks.tables import find_fastest, format_median, format_ratio, print_header, print_row
from tests.benchmarks.throughput import BFLOAT16_PEERS, has_bfloat16, measure_server_memory
from tests.benchmarks.workloads import PretrainedWorkload, write_samples

FLOAT32_PEERS = "torch-channels-last", "torch-compile"
INFERENCE_PEERS = {"float32": ("onnxruntime", "openvino"), "bfloat16": ("openvino-bf16",)}
"""By precision. ONNX Runtime has no bfloat16 convolution on x86."""
INFERENCE_COLUMNS = "precision", "partrain", "onnxruntime", "openvino", "partrain's speed over the faster"

RECIPE_MODEL_NAME = "mobilenetv3_large_100"
RECIPE_OPTIONS = {
    "freeze": 0.5,
    "freeze_batchnorm": "no",
    "optimizer": "adam",
    "lr": 5e-4,
    "schedule": "one-cycle",
    "weight_decay": 0.01,
    "batch_size": 32,
    "epochs": 5,
    "augment": "crop(0.7) flip",
}
"""The recipe of peers/timm_recipe.py."""

FIRST_STEP_SCRIPT = """
import os, time
from partrain.cli.main import main
from partrain.engine.engine import Engine

def print_time_and_exit(*_):
    print(time.time(), flush=True)
    os._exit(0)

Engine.train = print_time_and_exit
raise SystemExit(main())
"""
"""partrain's command line, which prints the time and exits where it would run its first step."""


def select_training_peers(runner):
    """Return the PyTorch variants that the CPU supports and the command line selects."""
    return runner.select_peers(*FLOAT32_PEERS, *(BFLOAT16_PEERS if has_bfloat16(runner) else ()))


def describe_training(workload, worker_count=None):
    """Return partrain's job of training `workload` on `worker_count` workers (default: one per core)."""
    worker_count = worker_count or os.process_cpu_count()
    return {"model_name": workload.name, "batch_size": workload.batch_size, "worker_count": worker_count}


def benchmark_training(runner):
    """Throughput of fine-tuning all layers, compared with timm in PyTorch."""
    peers = select_training_peers(runner)
    float32_peers = [name for name in peers if name in FLOAT32_PEERS]
    peer_groups = {"float32": float32_peers} | ({"any precision": peers} if peers != float32_peers else {})
    print_header(
        "Fine-tuning all layers at 224x224, batch 32, in images per second.",
        *("model", "partrain", *peers, *(f"over the fastest in {name}" for name in peer_groups)),
    )
    for workload in map(PretrainedWorkload, runner.model_names):
        # The peers restart for each model, because they never return freed memory.
        with (
            runner.start_server("train", describe_training(workload)) as measure,
            runner.start_peers(peers) as prepare_peers,
        ):
            results = runner.run_rounds({"partrain": measure}, prepare_peers(workload.job))
        cells = (format_median(results.get(name), ",.1f") for name in ("partrain", *peers))
        ratios = (format_ratio(results, "partrain", find_fastest(results, names)) for names in peer_groups.values())
        print_row(workload.name, *cells, *ratios)


def benchmark_memory(runner):
    """Peak memory of fine-tuning all layers, compared with timm in PyTorch."""
    peers = select_training_peers(runner)
    print_header("Peak PSS of all processes, in MB.", "model", "partrain", *peers, "share of the smallest")
    for workload in map(PretrainedWorkload, runner.model_names):
        peak_bytes = []
        for name, job in ({"train": describe_training(workload)} | dict.fromkeys(peers, workload.job)).items():
            if name == "train" or "compile" in name:
                # The first run fills the kernel cache, so that the second excludes the compiler's memory.
                measure_server_memory(runner, name, job)
            peak_bytes.append(measure_server_memory(runner, name, job))
        share = f"{peak_bytes[0] / min(peak_bytes[1:]):.0%}" if peers else ""
        print_row(workload.name, *(f"{size / 1e6:,.0f}" for size in peak_bytes), share)


def benchmark_workers(runner):
    """Throughput of fine-tuning with two workers over one, at batch 16 and 32."""
    print_header("Fine-tuning, in images per second.", "model", "batch", "1 worker", "2 workers", "2 over 1")
    for workload in (PretrainedWorkload(name, batch_size) for name in runner.model_names for batch_size in (16, 32)):
        with (
            runner.start_server("train", describe_training(workload, 1)) as measure_one,
            runner.start_server("train", describe_training(workload, 2)) as measure_two,
        ):
            results = runner.run_rounds({1: measure_one, 2: measure_two})
        cells = (format_median(throughputs, ",.1f") for throughputs in results.values())
        print_row(workload.name, workload.batch_size, *cells, format_ratio(results, 2, 1))


def compare_inference(runner, workload, paths, batch_size, precision):
    """Print the milliseconds per batch of `batch_size` images of `workload` in `precision`, as one row.

    `paths` has partrain's "model" and the peers' "onnx".
    """
    data_path = write_samples(workload, runner.create_directory() / "samples.npz", batch_size)
    job = paths | {"data": str(data_path), "batch_sizes": [batch_size]}
    job["load_options"] = {"precision": precision}
    peers = runner.select_peers(*INFERENCE_PEERS[precision])
    with runner.start_server("predict", job) as measure, runner.start_peers(peers) as prepare_peers:
        results = runner.run_rounds({"partrain": measure}, prepare_peers(job))
    cells = dict.fromkeys(("partrain", "onnxruntime", "openvino"), "")
    for name in ("partrain", *peers):
        milliseconds = [1e3 * batch_size / throughput for throughput in results.get(name, [])]
        cells[name.removesuffix("-bf16")] = format_median(milliseconds, ",.3f" if batch_size == 1 else ",.1f")
    ratio = format_ratio(results, "partrain", find_fastest(results, peers))
    print_row(workload.name.split("-")[0], batch_size, precision, *cells.values(), ratio)


def benchmark_inference(runner):
    """Inference of pretrained models on 32 images and on one, compared with ONNX Runtime and OpenVINO."""
    print_header("Inference at 224x224, in milliseconds per batch.", "model", "batch", *INFERENCE_COLUMNS)
    batch_sizes = 32, 1
    for workload in map(PretrainedWorkload, runner.model_names):
        paths = {"model": workload.model_id, "onnx": f"{runner.create_directory()}/{{batch_size}}.onnx"}
        arguments = "-m", "tests.benchmarks.peers.timm_export", workload.fetch_directory(), paths["onnx"], *batch_sizes
        run_process([runner.peer_python, *arguments], runner.environment)
        for batch_size in batch_sizes:
            for precision in INFERENCE_PEERS if has_bfloat16(runner) else ["float32"]:
                compare_inference(runner, workload, paths, batch_size, precision)


def benchmark_preset_latency(runner):
    """Inference of the presets on one image, compared with ONNX Runtime and OpenVINO."""
    print_header("Inference, in milliseconds per image.", "network", "batch", *INFERENCE_COLUMNS)
    for workload in runner.select_workloads(PREDICTION_WORKLOADS):
        compare_inference(runner, workload, export_untrained_run(runner, workload, workload.batch_size), 1, "float32")


def benchmark_startup(runner):
    """The time from the command to the first step of fine-tuning, with a cold and a warm kernel cache."""

    def time_first_step(options, cache_environment=None):
        environment = runner.environment | (cache_environment or runner.create_cache_environment())
        flags = format_flags(options | {"run": runner.create_directory() / "run", "json": True})
        start_time = time.time()
        output, _ = run_process([sys.executable, "-c", FIRST_STEP_SCRIPT, *flags], environment)
        return float(output) - start_time

    print_header("From the command to the first step on 32 decoded images, in seconds.", "model", "cold", "warm")
    for workload in map(PretrainedWorkload, runner.model_names):
        workload.fetch_directory()
        data_path = write_samples(workload, runner.create_directory() / "samples.npz", workload.batch_size)
        options = RECIPE_OPTIONS | {"model": workload.model_id, "freeze": "none", "data": data_path, "test": 0}
        time_warm_start = partial(time_first_step, options, runner.create_cache_environment())
        time_warm_start()
        results = runner.run_rounds({"cold": partial(time_first_step, options), "warm": time_warm_start})
        print_row(workload.name, *(format_median(seconds, ".2f") for seconds in results.values()))


def benchmark_reference_recipe(runner):
    """Fine-tuning as a whole process with a cold kernel cache, compared with a PyTorch script (needs --photos)."""
    workload = PretrainedWorkload(RECIPE_MODEL_NAME)
    model_directory = workload.fetch_directory()

    def train_in_partrain(options):
        cold_runner = runner.extend_environment(runner.create_cache_environment())
        return cold_runner.run_training({"data": runner.photo_directory} | options)

    def train_in_pytorch(dtype_name):
        arguments = "-m", "tests.benchmarks.peers.timm_recipe", model_directory, runner.photo_directory, dtype_name
        output, seconds = run_process([runner.peer_python, *arguments], runner.environment | PEER_MALLOC_ENVIRONMENT)
        return json.loads(output) | {"process_seconds": seconds}

    dtype_names = ["float32", "bfloat16"] if has_bfloat16(runner) else ["float32"]
    peers = {
        f"PyTorch, {name}": partial(train_in_pytorch, name) for name in dtype_names if runner.select_peers("torch")
    }
    measurements = {
        "partrain, no options": partial(train_in_partrain, {}),
        "partrain, the recipe as options": partial(train_in_partrain, RECIPE_OPTIONS | {"model": workload.model_id}),
    }
    results = runner.run_rounds(measurements | peers)
    speeds = {name: [1 / run["process_seconds"] for run in runs] for name, runs in results.items()}
    print_header(
        f"Fine-tuning on {runner.photo_directory.name} as a whole process.",
        *("trainer", "training images", "seconds", "mean accuracy", "speed over PyTorch"),
    )
    for name, runs in results.items():
        seconds = format_median([run["process_seconds"] for run in runs], ".1f")
        accuracy, ratio = (
            mean(run["test_accuracy"] for run in runs),
            format_ratio(speeds, name, find_fastest(speeds, peers)),
        )
        print_row(name, f"{runs[0]['train_records']:,}", seconds, f"{accuracy:.1%}", ratio)
