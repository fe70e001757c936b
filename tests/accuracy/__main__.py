"""Trains each preset on public data, and prints the accuracy tables of the manual a row at a time.

The exit status is 1 if a target is missed. To use fewer cores, run this under taskset.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import llvmlite.binding as llvm

from tests.accuracy.cases import CASES
from tests.accuracy.runner import TrainingRunner
from tests.benchmarks.tables import print_header, print_row

DATA_OPTIONS = {
    "mnist": "the directory of MNIST's IDX files",
    "fashion": "the directory of Fashion-MNIST's IDX files",
    "cifar": "the directory of CIFAR-10 as JPEG files, in train/CLASS/ and test/CLASS/",
    "scenes": "the directory of the MIML scenes, with miml_labels_1.csv and images/",
    "membrane": "the directory of the ISBI 2012 images, in {train,test}/{image,label}/",
    "camvid": "the directory of SegNet's CamVid, in {train,val}/{images,masks}/",
}


def main(arguments=None):
    """Run the cases that the command-line `arguments` select, and return the exit status."""
    parser = argparse.ArgumentParser("python -m tests.accuracy", description=__doc__)
    parser.add_argument("rows", nargs="*", choices=CASES, metavar="ROW", help="only these of: %(choices)s")
    for name, help_text in DATA_OPTIONS.items():
        parser.add_argument(f"--{name}", type=Path, metavar="DIR", help=help_text)
    options = vars(parser.parse_args(arguments))
    cases = {name: CASES[name] for name in options["rows"] or CASES}
    for name, case in cases.items():
        if case.data_option and not (options[case.data_option] and options[case.data_option].is_dir()):
            parser.error(f"the row {name} needs --{case.data_option} with {DATA_OPTIONS[case.data_option]}")

    hardware = f"{os.process_cpu_count()} × {llvm.get_host_cpu_name()}"
    columns = "row", "run", "target", "measured", "met", "seconds", "cores"
    print_header("Seconds are the median of a row's runs, each a whole process.", *columns)
    has_missed_target = False
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            result = case.measure(TrainingRunner(options.get(case.data_option), Path(temporary_directory)))
        met_cell = "yes" if result.is_met else "**no**"
        print_row(f"`{name}`", case.title, result.target, result.measured, met_cell, f"{result.seconds:.1f}", hardware)
        has_missed_target |= not result.is_met
    return int(has_missed_target)


if __name__ == "__main__":
    sys.exit(main())
