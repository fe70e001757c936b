"""Computes a task's metrics from arrays."""

import numpy as np

from partrain.tasks.classification import ClassificationMetrics
from partrain.tasks.regression import RegressionMetrics


def accumulate_chunks(metrics, outputs, targets, losses, chunk_size):
    losses = np.ones(len(outputs), "f4") if losses is None else losses
    chunk_size = chunk_size or len(outputs)
    for start in range(0, len(outputs), chunk_size):
        metrics.update(*(array[start : start + chunk_size] for array in (outputs, losses, targets)))
    return metrics.compute()


def score_classification(outputs, targets, class_names=None, losses=None, chunk_size=None):
    class_names = class_names or [str(index) for index in range(outputs.shape[1])]
    return accumulate_chunks(ClassificationMetrics(class_names), outputs, targets, losses, chunk_size)


def score_regression(outputs, targets, chunk_size=None):
    return accumulate_chunks(RegressionMetrics(outputs[0].size), outputs, targets, None, chunk_size)
