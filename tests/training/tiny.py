"""A small training problem with all state that a resume must restore. Tests share it, so that it compiles once."""

import signal
from unittest import mock

import h5py
import numpy as np
import pytest

import partrain

MODEL = "conv(6,3,bias=none) batchnorm relu maxpool(2) dropout(0.2) dense(classes)"
OPTIONS = {"model": MODEL, "augment": "shift(1) cutout(3)", "batch_size": 64, "validation": 0.15}
STEPS_PER_EPOCH = 7
"""The 600 samples split into 408 training, 72 validation and 120 test samples, so the last batch is partial."""


def create_samples(count=600, seed=0):
    """Return noise images and labels. The label is the index of a brighter band of rows."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 3
    bands = np.arange(12)[None, :, None] // 4 == y[:, None, None]
    return (rng.integers(0, 200, (count, 12, 12)) + 55 * bands).astype(np.uint8), y


def save_dataset(path, seed=0):
    x, y = create_samples(seed=seed)
    np.savez(path, x=x, y=y)
    return path


def train_model(data, **options):
    return partrain.train(data, **{"workers": 1, "epochs": 3} | OPTIONS | options)


def interrupt_at_step(start, step, signal_number=signal.SIGINT, expected_error=KeyboardInterrupt):
    """Call `start` with one step per engine call, raise the signal after `step` steps, and return the exception."""
    from partrain.training.loop import TrainingLoop

    train_steps = TrainingLoop.train_steps

    def train_one_step(loop, seconds):
        train_steps(loop, 0)
        if loop.state.step == step:
            signal.raise_signal(signal_number)

    with mock.patch.object(TrainingLoop, "train_steps", train_one_step), pytest.raises(expected_error) as caught:
        start()
    return caught.value


def read_metrics(run_directory):
    """Return the bytes of every series in metrics.h5 that does not measure time."""
    with h5py.File(run_directory / "metrics.h5") as file:
        return {
            f"{group}/{name}": series[...].tobytes()
            for group in file
            for name, series in file[group].items()
            if name != "seconds"
        }


def read_outcome(run_directory):
    """Return what identical runs must share: the digests of the last and best weights, and the metrics."""
    digests = [partrain.load(run).checkpoint.weights_sha256 for run in (run_directory / "checkpoint.h5", run_directory)]
    return digests, read_metrics(run_directory)
