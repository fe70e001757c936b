"""Benchmarks the data readers: python -m tests.benchmarks.loading --mnist DIR --cifar DIR --peers PYTHON

Each measurement is a new process, and the loaders are interleaved. Timing starts after NumPy, or torchvision, is
imported. partrain's time includes all work before training: reading, splitting, statistics and the fingerprint.
"""

import argparse
import gzip
import os
import struct
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from tests.benchmarks.processes import run_process
from tests.benchmarks.tables import format_median, print_header, print_row

TIMING_TEMPLATE = """
import sys, time, numpy
{}
path, start_time = sys.argv[1], time.perf_counter()
{}
print(time.perf_counter() - start_time)
print(next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1000)
"""
PARTRAIN_SCRIPT = TIMING_TEMPLATE.format(
    "from partrain.data.dataset import load_dataset",
    "dataset = load_dataset(path); dataset.normalization('standard'); dataset.fingerprint",
)
GZIP_SCRIPT = TIMING_TEMPLATE.format(
    "import glob, gzip", "[gzip.open(name).read() for name in glob.glob(path + '/*.gz')]"
)
LOADTXT_SCRIPT = TIMING_TEMPLATE.format("", "numpy.loadtxt(path, numpy.uint8, delimiter=',')")
TORCHVISION_SCRIPT = TIMING_TEMPLATE.format(
    "import os, torch, torchvision",
    """
for split in ("train", "test"):
    dataset = torchvision.datasets.ImageFolder(f"{path}/{split}", torchvision.transforms.PILToTensor())
    core_count = os.process_cpu_count()
    loader = torch.utils.data.DataLoader(dataset, 512, num_workers=core_count, multiprocessing_context="fork")
    torch.cat([images for images, _ in loader])
""",
)


def write_mnist_copies(mnist, output_directory):
    """Write the training split of the directory `mnist` to `output_directory` as IDX and CSV, at 1x and 10x size."""
    images = gzip.decompress((mnist / "train-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((mnist / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    rows = np.c_[np.frombuffer(labels, np.uint8), np.frombuffer(images, np.uint8).reshape(len(labels), -1)]
    decimal_strings = np.array([str(value) for value in range(256)], object)
    text = "".join(",".join(decimal_strings[row]) + "\n" for row in rows)
    for copy_count in (1, 10):
        (idx_directory := output_directory / str(copy_count)).mkdir()
        sample_count = copy_count * len(labels)
        (idx_directory / "images.idx").write_bytes(
            struct.pack(">4I", 0x803, sample_count, 28, 28) + images * copy_count
        )
        (idx_directory / "labels.idx").write_bytes(struct.pack(">2I", 0x801, sample_count) + labels * copy_count)
        with (output_directory / f"{copy_count}.csv").open("w") as file:
            file.writelines([text] * copy_count)


def compare_loaders(title, partrain_loader, baseline_name, baseline_loader, round_count):
    """Print the row `title`: seconds and peak MB of two loaders, over `round_count` rounds.

    `partrain_loader` and `baseline_loader` are (interpreter, script, data path); `baseline_name` labels the second.
    """
    seconds, megabytes = ([], []), ([], [])
    # The first round only fills the page cache.
    for round_index in range(round_count + 1):
        for loader_index, (python, script, path) in enumerate((partrain_loader, baseline_loader)):
            values = list(map(float, run_process([python, "-c", script, path], {})[0].split()))
            if round_index:
                seconds[loader_index].append(values[0])
                megabytes[loader_index].append(values[1])
    cells = [
        (format_median(times, ".2f"), f"{median(peaks):,.0f}") for times, peaks in zip(seconds, megabytes, strict=True)
    ]
    print_row(title, *cells[0], baseline_name, *cells[1], f"{median(seconds[0]) / median(seconds[1]):.2f}")


def main():
    """Print a row for each data set that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="a directory of MNIST's four gzipped IDX files")
    parser.add_argument("--cifar", type=Path, help="a directory of train/CLASS/*.jpg and test/CLASS/*.jpg")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has torchvision")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    def create_loader(path):
        return sys.executable, PARTRAIN_SCRIPT, path.absolute()

    columns = "data set", "partrain, s", "MB", "baseline", "s", "MB", "ratio of times"
    print_header(f"Loading on {os.process_cpu_count()} cores; MB is the main process's peak", *columns)
    if mnist := options.mnist:
        gzip_loader = sys.executable, GZIP_SCRIPT, mnist.absolute()
        compare_loaders(
            "MNIST, gzipped IDX", create_loader(mnist), "decompressing with gzip", gzip_loader, options.rounds
        )
        with tempfile.TemporaryDirectory() as name:
            write_mnist_copies(mnist, output_directory := Path(name))
            numpy_loader = sys.executable, LOADTXT_SCRIPT, output_directory / "1.csv"
            compare_loaders(
                "MNIST, CSV", create_loader(output_directory / "1.csv"), "numpy.loadtxt", numpy_loader, options.rounds
            )
            for file_format, suffix in (("IDX", ""), ("CSV", ".csv")):
                original, tenfold = (
                    create_loader(output_directory / f"{copy_count}{suffix}") for copy_count in (1, 10)
                )
                compare_loaders(f"ten times MNIST, {file_format}", tenfold, "MNIST once", original, options.rounds)
    if cifar := options.cifar:
        torchvision_loader = options.peers, TORCHVISION_SCRIPT, cifar.absolute()
        compare_loaders(
            "CIFAR-10, 60,000 JPEGs",
            create_loader(cifar),
            "torchvision's ImageFolder",
            torchvision_loader,
            options.rounds,
        )


if __name__ == "__main__":
    main()
