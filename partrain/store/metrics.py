"""metrics.h5: the history as plain columns, for users' own plots."""

import dataclasses

import numpy as np

from partrain.store.hdf5 import Hdf5Builder
from partrain.store.history import EpochMetrics, History


def encode_metrics(history: History) -> list[memoryview]:
    """Return the byte chunks of metrics.h5 for `history`. A metric that was not measured is NaN."""
    with Hdf5Builder({}) as builder:
        for field in dataclasses.fields(EpochMetrics):
            column = np.array([getattr(epoch, field.name) for epoch in history.epochs], float)
            # Only a task without an accuracy has a score.
            if not (field.name.endswith("_score") and np.isnan(column).all()):
                builder.add_array(f"epochs/{field.name}", column)
        builder.add_array("steps/step", np.array(history.point_steps, np.int64))
        builder.add_array("steps/train_loss", np.array([point.loss for point in history.points], float))
        builder.add_array("steps/rate", np.array([point.rate for point in history.points], float))
        return builder.build_chunks()
