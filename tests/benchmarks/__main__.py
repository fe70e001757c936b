"""Benchmarks partrain against its peers on Linux, in interleaved rounds, and prints Markdown tables.

A result is the median of its rounds, ± half their range. A ratio is the median of the ratios within each round.
A result without a range is from a peer that was less than half as fast as the best, and skipped the remaining rounds.
To use fewer cores, run this under taskset.
"""

import argparse
import os
import platform
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import platformdirs
import psutil

from tests.benchmarks import cores, latency, pretrained, scaling, segmentation, throughput
from tests.benchmarks.runner import PEER_MODULES, BenchmarkRunner
from tests.benchmarks.workloads import PRETRAINED_MODEL_IDS

SUITES = {
    "named": throughput.benchmark_presets,
    "random": throughput.benchmark_random_networks,
    "hard": throughput.benchmark_matmul_networks,
    "avx2": throughput.benchmark_avx2,
    "workers": scaling.benchmark_workers,
    "overheads": scaling.benchmark_overheads,
    "cores": cores.benchmark_modeled_cores,
    "mpi": scaling.benchmark_mpi,
    "finish": latency.benchmark_time_to_accuracy,
    "cold": latency.benchmark_cold_start,
    "prediction": latency.benchmark_batch_prediction,
    "image": latency.benchmark_single_image,
    "latency": pretrained.benchmark_preset_latency,
    "finetune": pretrained.benchmark_training,
    "finetune-memory": pretrained.benchmark_memory,
    "finetune-workers": pretrained.benchmark_workers,
    "finetune-cores": cores.benchmark_modeled_efficiency,
    "forward": pretrained.benchmark_inference,
    "startup": pretrained.benchmark_startup,
    "recipe": pretrained.benchmark_reference_recipe,
    "segmentation": segmentation.benchmark_training_step,
}
DEFAULT_MODEL_NAMES = "mobilenetv3_large_100 efficientnet_b0 resnet18 resnet50 convnext_atto convnext_tiny"
PEER_PACKAGES = "torch", "timm", "tensorflow", "keras", "jax", "onnxruntime", "openvino"
VERSIONS_SCRIPT = """
import sys, importlib.metadata
versions = {package.name: package.version for package in importlib.metadata.distributions()}
print(*(f"{name} {versions[name]}" for name in sys.argv[1:] if name in versions), sep=", ")
"""


def install_peers():
    """Install the peers' latest releases, and return the interpreter of their virtual environment.

    It is separate from the project's because TensorFlow and OpenVINO require older releases of h5py and NumPy.
    """
    environment_directory = platformdirs.user_cache_path("partrain-peers")
    python = environment_directory / "bin/python"
    subprocess.run(["uv", "venv", "--allow-existing", "--python", sys.executable, environment_directory], check=True)
    subprocess.run(
        [
            "uv",
            "pip",
            "install",
            "--upgrade",
            "--compile-bytecode",
            "--python",
            python,
            *PEER_PACKAGES,
            "onnxscript",
            "pillow",
            "scikit-learn",
            "numpy<2.6",
        ],
        check=True,
    )
    return python


def print_machine_description(python):
    """Print the CPU, the memory, and the package versions of this interpreter and of the interpreter `python`."""
    cpu_model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name_command = [sys.executable, "-c", "import llvmlite.binding as llvm; print(llvm.get_host_cpu_name())"]
    cpu_name = subprocess.check_output(cpu_name_command, text=True).strip()
    project_versions = ", ".join(f"{name} {version(name)}" for name in ("partrain", "llvmlite", "numpy"))
    peer_versions = subprocess.check_output([python, "-c", VERSIONS_SCRIPT, *PEER_PACKAGES], text=True).strip()
    print(
        f"{cpu_model[1] if cpu_model else platform.machine()} ({cpu_name}), "
        f"{os.process_cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB. "
        f"Python {platform.python_version()}, {project_versions}; {peer_versions}."
    )


def main():
    """Run the suites that the command line names."""
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:18}{suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument, frameworks = parser.add_argument, {name.split("-")[0] for name in PEER_MODULES}
    add_argument("suites", nargs="+", choices=SUITES, metavar="SUITE")
    add_argument(
        "--peers",
        metavar="PYTHON",
        help="an interpreter that has the peers (default: install them with uv)",
    )
    add_argument(
        "--rows",
        dest="workload_names",
        nargs="+",
        default=[],
        metavar="ROW",
        help="only these, such as classic, vgg-16 or random-7",
    )
    add_argument(
        "--models",
        dest="model_names",
        nargs="+",
        default=DEFAULT_MODEL_NAMES.split(),
        choices=PRETRAINED_MODEL_IDS,
        metavar="MODEL",
        help=f"pretrained models, of: %(choices)s (default: {DEFAULT_MODEL_NAMES})",
    )
    add_argument("--no-compile", dest="skips_compiled_peers", action="store_true", help="omit torch.compile")
    add_argument("--avx2", action="store_true", help="limit partrain and all peers but ONNX Runtime to AVX2")
    add_argument(
        "--only",
        dest="peer_names",
        nargs="+",
        default=[],
        choices=sorted({*PEER_MODULES, *frameworks, "none"}),
        metavar="PEER",
        help="only these of: %(choices)s",
    )
    add_argument(
        "--rounds", dest="round_count", type=int, default=3, help="measurements per framework (default: %(default)s)"
    )
    add_argument(
        "--turn",
        dest="peer_seconds",
        type=float,
        default=0.4,
        help="seconds per measurement of a peer (default: %(default)s)",
    )
    add_argument(
        "--run-seconds", type=float, default=1.5, help="seconds of training per run of partrain (default: %(default)s)"
    )
    add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="seed of the random networks (default: random)"
    )
    add_argument(
        "--count", dest="network_count", type=int, default=20, help="number of random networks (default: %(default)s)"
    )
    add_argument(
        "--mnist",
        dest="mnist_directory",
        type=lambda text: Path(text).resolve(),
        help="the directory of MNIST's four gzipped IDX files",
    )
    add_argument(
        "--photos",
        dest="photo_directory",
        type=lambda text: Path(text).resolve(),
        help="a directory of train/CLASS/ and test/CLASS/ images, such as TrashNet",
    )
    add_argument(
        "--mpiexec", default="mpiexec", help="the launcher of the MPI that mpi4py loads (default: %(default)s)"
    )
    options = vars(parser.parse_args())
    suites, peers = options.pop("suites"), options.pop("peers")
    if "finish" in suites and not options["mnist_directory"]:
        parser.error("the suite finish needs --mnist")
    if "recipe" in suites and not options["photo_directory"]:
        parser.error("the suite recipe needs --photos")
    options["environment"] = throughput.AVX2_ENVIRONMENT if options.pop("avx2") else {}
    # Timed processes are in separate process groups, which are killed only if the stack unwinds.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    python = Path(peers).absolute() if peers else install_peers()
    print_machine_description(python)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in suites:
            SUITES[name](BenchmarkRunner(python, Path(temporary_directory), **options))


if __name__ == "__main__":
    main()
