"""The cases of the accuracy table, in order of increasing training time."""

import shutil
from collections.abc import Callable
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import numpy as np

import partrain

SEED_COUNT = 5


class AccuracyResult(NamedTuple):
    """The formatted `target` and `measured` values, whether the target `is_met`, and the median `seconds` per run."""

    target: str
    measured: str
    is_met: bool
    seconds: float


class AccuracyCase(NamedTuple):
    """One table row. `measure` takes a TrainingRunner."""

    title: str
    data_option: str | None
    """The command-line option that gives the data directory, or None if the case needs none."""
    measure: Callable[..., AccuracyResult]


def _get_median_seconds(runs):
    return median(run["process_seconds"] for run in runs)


def measure_accuracy(runner, target, seed_count=1, **options):
    """Train with `options` for `seed_count` seeds, and compare the mean test accuracy with the fraction `target`."""
    runs = [runner.run_training(seed=seed, **options) for seed in range(seed_count)]
    accuracies = [run["test_accuracy"] for run in runs]
    measured = f"{mean(accuracies):.2%}" + f" ({min(accuracies):.2%} to {max(accuracies):.2%})" * (seed_count > 1)
    return AccuracyResult(f"{target:.1%}", measured, round(mean(accuracies), 9) >= target, _get_median_seconds(runs))


def measure_score(runner, key, target, path=".", **options):
    """Train on `path` in the data directory with `options`, and compare the result `key` with `target`."""
    run = runner.run_training(data=runner.data_directory / path, **options)
    return AccuracyResult(f"{target:.3f}", f"{run[key]:.3f}", run[key] >= target, run["process_seconds"])


def measure_regression_error(runner, target):
    """Fit the tutorial's single sample for 20,000 steps, and compare the mean maximum absolute error with `target`."""
    image = np.tile(np.arange(1, 8, dtype=np.float32), (1, 1, 7, 1))
    expected = np.float32([[[[1, 4, 7], [2, 5, 8], [3, 6, 9]]]])
    data = runner.temporary_directory / "tutorial.npz"
    np.savez(data, x=image.repeat(20_000, 0), y=expected.repeat(20_000, 0))
    options = {
        "model": "conv(1,3,stride=2,pad=fit,bias=position,init=xavier_normal,update=normalized)",
        "loss": "mse",
        "optimizer": "sgd",
        "momentum": 0,
        "lr": 0.001,
        "schedule": "constant",
        "normalize": "none",
        "batch_size": 1,
        "epochs": 1,
        "test": 0,
    }
    runs = [runner.run_training(data=data, seed=seed, **options) for seed in range(SEED_COUNT)]
    errors = []
    for run in runs:
        with partrain.load(run["run"]) as model:
            errors.append(np.abs(model.outputs(image) - expected).max())
    measured = f"{mean(map(float, errors)):.1e} ({min(errors):.1e} to {max(errors):.1e})"
    return AccuracyResult(f"largest error {target:.0e}", measured, np.mean(errors) <= target, _get_median_seconds(runs))


TUNED_OPTIONS = {"model": "resnet", "epochs": 30, "batch_size": 32, "lr": 0.003, "augment": "shift(3) flip"}
"""The best tuned preset on a small photo data set, selected on samples held out from the training split."""


def compare_on_subset(runner, classes, **split_sizes):
    """Compare `auto` with TUNED_OPTIONS on the first images of `classes`. `split_sizes` gives samples per split."""
    data = runner.temporary_directory / "photos"
    for class_index, name in enumerate(classes):
        source_files = {
            split: iter(sorted((runner.data_directory / split / name).glob("*.jpg"))) for split in ("train", "test")
        }
        for split, sample_count in split_sizes.items():
            class_directory = data / split / name
            class_directory.mkdir(parents=True)
            for _ in range(class_index, sample_count, len(classes)):
                shutil.copy(next(source_files["test" if split == "test" else "train"]), class_directory)
    auto_run, tuned_run = runner.run_training(data=data), runner.run_training(data=data, **TUNED_OPTIONS)
    accuracy, target = auto_run["test_accuracy"], tuned_run["test_accuracy"]
    return AccuracyResult(
        f"{target:.1%} (tuned `{TUNED_OPTIONS['model']}`)",
        f"{accuracy:.1%}",
        accuracy >= target,
        _get_median_seconds([auto_run]),
    )


CASES = {
    "regression": AccuracyCase(
        "the 7x7 regression, 20,000 steps, 5 seeds", None, partial(measure_regression_error, target=2e-3)
    ),
    "fast": AccuracyCase(
        "`fast`, MNIST, 5 seeds", "mnist", partial(measure_accuracy, target=0.99, seed_count=SEED_COUNT, model="fast")
    ),
    "digits": AccuracyCase("no options: `auto`, the bundled digits", None, partial(measure_accuracy, target=0.975)),
    "classic": AccuracyCase(
        "`classic`, MNIST split 80/20, 5 seeds",
        "mnist",
        partial(measure_accuracy, target=0.982, seed_count=SEED_COUNT, model="classic", test=0.2),
    ),
    "small": AccuracyCase(
        "`auto`, 300 each of 3 CIFAR-10 classes",
        "cifar",
        partial(compare_on_subset, classes=("airplane", "automobile", "bird"), train=900, test=3000),
    ),
    "split": AccuracyCase(
        "`auto`, 3 CIFAR-10 classes split 600/200/100",
        "cifar",
        partial(compare_on_subset, classes=("frog", "horse", "ship"), train=600, val=200, test=100),
    ),
    "mnist": AccuracyCase("`auto`, MNIST", "mnist", partial(measure_accuracy, target=0.994)),
    "membrane": AccuracyCase(
        "no options, membrane: test mean IoU", "membrane", partial(measure_score, key="test_mean_iou", target=0.81)
    ),
    "fashion": AccuracyCase(
        "`vgg --epochs 8 --augment flip`, Fashion-MNIST",
        "fashion",
        partial(measure_accuracy, target=0.938, model="vgg", epochs=8, augment="flip"),
    ),
    "scenes": AccuracyCase(
        "no options, scenes: test mean average precision",
        "scenes",
        partial(measure_score, key="test_mean_average_precision", target=0.975, path="miml_labels_1.csv"),
    ),
    # The target is 0.04 above the score of tests.benchmarks.peers.torch_segmentation.
    "camvid": AccuracyCase(
        "`--ignore-index 11`, CamVid: validation mean IoU",
        "camvid",
        partial(measure_score, key="validation_mean_iou", target=0.702, ignore_index=11),
    ),
    "vgg": AccuracyCase("`vgg`, the CIFAR-10 JPEGs", "cifar", partial(measure_accuracy, target=0.85, model="vgg")),
    "resnet": AccuracyCase(
        "`resnet`, the CIFAR-10 JPEGs", "cifar", partial(measure_accuracy, target=0.88, model="resnet")
    ),
}
