"""Record how the fixtures in this directory were written. It requires partrain 0.1.0; never run it with another.

Usage: python generate.py SCRATCH_DIRECTORY
"""

import contextlib
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from datasets import DATA_WRITERS, read_inputs
from partrain.training.session import Session

import partrain

OPTIONS = {
    "classification": {
        "model": "conv(4,3) residual(conv(4,1) batchnorm relu) maxpool(2) dropout(0.1) dense(classes)",
        "validation": 0.2,
        "label_smoothing": 0.1,
        "class_weights": "balanced",
        "augment": "shift(1)",
    },
    "regression": {"model": "conv(2,3) tanh dense(2)", "loss": "mse", "optimizer": "sgd", "lr": 0.01},
    "photos": {"model": "conv(4,3) relu maxpool(all) dense(classes)", "shape": "3x12x12", "augment": "flip"},
}
train_steps = Session.train


def train_until_third_epoch(session, seconds):
    """Train one step, and send SIGINT after the first step of epoch 3."""
    train_steps(session, 0)
    if len(session.history.epochs) == 2:
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    scratch_directory = Path(sys.argv[1])
    for name, options in OPTIONS.items():
        data_path, run_path = DATA_WRITERS[name](scratch_directory), scratch_directory / "runs" / name
        with mock.patch.object(Session, "train", train_until_third_epoch), contextlib.suppress(KeyboardInterrupt):
            partrain.train(data_path, run=run_path, epochs=4, batch_size=16, workers=1, **options)
        fixture_path = Path(__file__).with_name(name)
        shutil.copytree(run_path, fixture_path, ignore=shutil.ignore_patterns(".lock", "previous.h5", "metrics.h5"))
        with partrain.load(run_path, workers=1) as model:
            outputs, predictions = model.outputs(read_inputs(data_path)), model.predict(read_inputs(data_path))
        resumed = partrain.resume(run_path, workers=1)
        np.savez_compressed(
            fixture_path / "expected.npz",
            outputs=outputs,
            predictions=np.array(predictions.tolist()),
            weights_sha256=resumed.results["weights_sha256"],
            **{f"resumed/{key}": values for key, values in resumed.checkpoint.weights.items()},
        )
