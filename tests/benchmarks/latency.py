"""The wall time of whole processes, and prediction throughput."""

import json
import sys
from functools import partial
from statistics import mean

import numpy as np
from PIL import Image

from partrain.models.presets import PRESETS
from tests.benchmarks.processes import run_process
from tests.benchmarks.runner import PEER_MALLOC_ENVIRONMENT
from tests.benchmarks.tables import find_fastest, format_median, format_ratio, print_header, print_row
from tests.benchmarks.workloads import MNIST_SHAPE, Workload, create_preset_workload, write_samples

PYTORCH_RECIPE = {
    "model": "conv(24,5) maxpool(2) relu conv(32,3) maxpool(2) relu dense(256) relu dense(10)",
    "lr": 0.01,
    "momentum": 0.7,
    "beta2": 0.9,
    "weight_decay": 0.01,
    "batch_size": 256,
    "epochs": 1,
}
"""A recipe that reaches 99% on MNIST quickly in PyTorch."""

PREDICTION_WORKLOADS = [create_preset_workload(name, 128) for name in ("lenet", "convnet", "vgg")]
PREDICTION_BATCH_SIZES = [16, 128, 1024]
"""Each peer is measured at its fastest of these batch sizes."""


def run_pytorch_script(runner, command, job, *paths):
    """Run `command` of peers/torch_script.py on `job` and `paths`. Return its stdout and wall time in seconds."""
    arguments = ["-m", "tests.benchmarks.peers.torch_script", command, json.dumps(job), *paths]
    return run_process([runner.peer_python, *arguments], runner.environment | PEER_MALLOC_ENVIRONMENT)


def run_partrain(runner, *arguments):
    """Run partrain's command line with `arguments`. Return its stdout and wall time in seconds."""
    return run_process([sys.executable, "-m", "partrain", *arguments], runner.environment)


def benchmark_time_to_accuracy(runner):
    """The time from process start to 99% on MNIST (needs --mnist)."""

    def train_in_pytorch(options):
        job = Workload("", MNIST_SHAPE, options).job
        output, seconds = run_pytorch_script(runner, "train", job, runner.mnist_directory)
        return json.loads(output) | {"process_seconds": seconds}

    baseline = "partrain, `--model fast`"
    measurements = {
        baseline: partial(runner.run_training, {"data": runner.mnist_directory, "model": "fast"}),
        "PyTorch, the same recipe": partial(train_in_pytorch, PRESETS["fast"]),
    }
    if PRESETS["fast"] != PYTORCH_RECIPE:
        measurements["PyTorch, its own recipe"] = partial(train_in_pytorch, PYTORCH_RECIPE)
    # Warm-up runs fill the kernel cache and the page cache.
    measurements[baseline]()
    train_in_pytorch(PYTORCH_RECIPE | {"model": "dense(10)"})
    results = runner.run_rounds(measurements)
    seconds = {name: [run["process_seconds"] for run in runs] for name, runs in results.items()}
    print_header("MNIST as a whole process, with a warm cache.", "trainer", "seconds", "mean accuracy", "over partrain")
    for name, runs in results.items():
        accuracy = mean(run["test_accuracy"] for run in runs)
        print_row(name, format_median(seconds[name], ".2f"), f"{accuracy:.2%}", format_ratio(seconds, name, baseline))


def benchmark_cold_start(runner):
    """The time to the first step with an empty kernel cache."""
    columns = "partrain, cold cache", "partrain, warm cache", "eager PyTorch", "cold over PyTorch"
    print_header("A whole process that trains for one step, in seconds.", "network-batch", *columns)
    for workload in runner.select_workloads([create_preset_workload("lenet", 128), create_preset_workload("vgg", 128)]):
        data_path = write_samples(workload, runner.create_directory() / "samples.npz", workload.batch_size)
        options = workload.options | {"data": data_path, "test": 0, "epochs": 1}

        def time_partrain(environment=None, options=options):
            environment = environment or runner.create_cache_environment()
            return runner.extend_environment(environment).run_training(options)["process_seconds"]

        def time_pytorch(job=workload.job | {"epochs": 1}, data_path=data_path):
            return run_pytorch_script(runner, "train", job, data_path)[1]

        time_warm_partrain = partial(time_partrain, runner.create_cache_environment())
        time_warm_partrain()
        time_pytorch()
        results = runner.run_rounds({"cold": time_partrain, "warm": time_warm_partrain, "torch": time_pytorch})
        cells = (format_median(seconds, ".2f") for seconds in results.values())
        print_row(workload.name, *cells, format_ratio(results, "cold", "torch"))


def create_untrained_run(runner, workload, sample_count):
    """Return a directory with `sample_count` samples in samples.npz, and the initial weights of `workload` in run/."""
    directory = runner.create_directory()
    data_path = write_samples(workload, directory / "samples.npz", sample_count)
    options = workload.options | {"data": data_path, "test": 0, "epochs": 0, "run": directory / "run"}
    runner.run_training(options, monitor=False)
    return directory


def export_untrained_run(runner, workload, sample_count):
    """Return the paths "model", "data" and "onnx" of an untrained run of `workload` with `sample_count` samples."""
    directory = create_untrained_run(runner, workload, sample_count)
    paths = {"model": f"{directory}/run", "data": f"{directory}/samples.npz", "onnx": f"{directory}/model.onnx"}
    run_partrain(runner, "export", paths["model"], "--output", paths["onnx"])
    return paths


def benchmark_batch_prediction(runner):
    """Prediction throughput on many samples, compared with PyTorch and ONNX Runtime."""
    pytorch_peers = runner.select_peers("torch-contiguous", "torch-channels-last", "torch-compile")
    peers = pytorch_peers + runner.select_peers("onnxruntime")
    print_header(
        "Prediction, in samples per second.", "network", "partrain", *peers, "over PyTorch", "over ONNX Runtime"
    )
    with runner.start_peers(peers) as prepare_peers:
        for workload in runner.select_workloads(PREDICTION_WORKLOADS):
            paths = export_untrained_run(runner, workload, 4096)
            peer_measurements = prepare_peers(workload.job | paths | {"batch_sizes": PREDICTION_BATCH_SIZES})
            with runner.start_server("predict", paths) as measure:
                results = runner.run_rounds({"partrain": measure}, peer_measurements)
            cells = (format_median(results.get(name)) for name in ("partrain", *peers))
            baselines = find_fastest(results, pytorch_peers), "onnxruntime"
            print_row(
                workload.name.split("-")[0], *cells, *(format_ratio(results, "partrain", name) for name in baselines)
            )


def benchmark_single_image(runner):
    """The time to predict one image from the command line, compared with a PyTorch script."""
    print_header("One image as a whole process, in seconds.", "network", "partrain", "PyTorch", "partrain over PyTorch")
    for workload in runner.select_workloads(PREDICTION_WORKLOADS):
        directory = create_untrained_run(runner, workload, workload.batch_size)
        image_path, model_path = directory / "image.png", directory / "model.pt"
        Image.fromarray(np.load(directory / "samples.npz")["x"][0].transpose(1, 2, 0).squeeze()).save(image_path)
        run_pytorch_script(runner, "train", workload.job | {"epochs": 1}, directory / "samples.npz", model_path)
        measurements = {
            "partrain": partial(run_partrain, runner, "predict", directory / "run", "--data", image_path),
            "torch": partial(run_pytorch_script, runner, "predict", workload.job, model_path, image_path),
        }
        measurements["partrain"]()  # Fills the kernel cache.
        results = {name: [seconds for _, seconds in runs] for name, runs in runner.run_rounds(measurements).items()}
        cells = (format_median(seconds, ".2f") for seconds in results.values())
        print_row(workload.name.split("-")[0], *cells, format_ratio(results, "partrain", "torch"))
