"""The result of cross-validation: metrics with their interval, and the samples by how doubtful their labels are."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit, ProgressCallback
from partrain.tasks.base import FloatArray, Metric, Scores
from partrain.tasks.classification import Classification, ClassificationScores
from partrain.tasks.multilabel import MultiLabel, MultiLabelScores
from partrain.tasks.segmentation import SegmentationScores
from partrain.training.model import Model
from partrain.training.spec import RunSpec

type Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """Every sample's prediction by the model of the fold that held it out."""

    scores: Scores
    """The metrics over all samples."""
    interval: tuple[float, float]
    """The 95% confidence interval of the main metric, the first of `scores.get_summary()`."""
    fold_scores: tuple[Scores, ...] = field(repr=False)
    samples: Columns = field(repr=False)
    """The columns of --output by name, with the most doubtful label first."""
    fold_indices: NDArray[np.intp] = field(repr=False)
    """(samples,): each sample's fold, from 0, in input order."""
    outputs: FloatArray | None = field(repr=False)
    """(samples, outputs): as `Model.outputs`, in input order. None if the model outputs images."""
    results: dict[str, Any] = field(repr=False)
    """The object that --json prints."""


def get_main_metric(scores: Scores) -> Metric:
    """Return the accuracy, root mean squared error, mean average precision or mean IoU in `scores`."""
    return scores.get_summary()[0]


def compute_interval(metric: Metric, fold_values: Sequence[float]) -> tuple[float, float]:
    """Return Student's 95% interval around `metric` for its `fold_values`, widened to cover the metric's own interval.

    A few folds can agree by chance, or all be perfect, and their spread alone would then promise too much.
    """
    assert metric.value is not None
    degree_count = len(fold_values) - 1
    # With t = sqrt(degree_count) * tan(angle), the density of the angle is proportional to a power of its cosine.
    angles = np.linspace(0, math.pi / 2, 100_001)
    masses = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degree_count - 1))]
    quantile = math.sqrt(degree_count) * math.tan(np.interp(0.95 * masses[-1], masses, angles))
    half_width = quantile * statistics.stdev(fold_values) / math.sqrt(len(fold_values))
    low, high = metric.interval or (metric.value, metric.value)
    low, high = min(low, metric.value - half_width), max(high, metric.value + half_width)
    return max(low, 0.0), min(high, 1.0) if metric.is_fraction else high


class OutOfFoldResults:
    """Collects the predictions for the training samples of `spec`, whose folds are `fold_indices`."""

    def __init__(self, spec: RunSpec, fold_indices: NDArray[np.intp]) -> None:
        self._spec, self._fold_indices = spec, fold_indices
        self._fold_scores: list[Scores] = []
        self._metrics = spec.task.create_metrics()
        self._losses = np.empty(len(fold_indices), np.float32)
        shape = spec.task.get_public_shape(spec.graph.output_shape)
        self._outputs = np.empty((len(fold_indices), *shape), np.float32) if len(shape) == 1 else None
        self._decisions = np.empty((len(fold_indices), *shape), np.uint8) if isinstance(spec.task, MultiLabel) else None
        """The predicted labels, which depend on the thresholds of each fold."""

    def add_fold(self, model: Model, split: DatasetSplit, progress: ProgressCallback) -> Scores:
        """Predict the next fold's samples, `split`, with `model`, and return their metrics."""
        positions = np.flatnonzero(self._fold_indices == len(self._fold_scores))
        fold_metrics = model.task.create_metrics()
        for chunk in model.iterate_results(split, progress):
            rows, positions = np.split(positions, [len(chunk.indices)])
            for metrics in self._metrics, fold_metrics:
                metrics.update(chunk.outputs, chunk.losses, chunk.targets)
            self._losses[rows] = chunk.losses
            if self._outputs is not None:
                self._outputs[rows] = chunk.outputs
            if self._decisions is not None:
                self._decisions[rows] = model.task.decode_outputs(chunk.outputs)
        self._fold_scores.append(fold_metrics.compute())
        return self._fold_scores[-1]

    def build_result(self, seconds: float) -> CrossValidation:
        """Return the result of all folds, which took `seconds`."""
        spec, scores = self._spec, self._metrics.compute()
        samples = spec.dataset.train
        assert samples.targets is not None
        targets = samples.targets[samples.index]
        if isinstance(scores, MultiLabelScores):
            scores = self._score_decisions(scores, targets)
        if isinstance(scores, SegmentationScores):
            positions = self._fold_indices.argsort(kind="stable").argsort()
            scores = replace(scores, image_ious=tuple(scores.image_ious[position] for position in positions))
        metric = get_main_metric(scores)
        fold_values = [get_main_metric(fold).value or 0.0 for fold in self._fold_scores]
        interval = compute_interval(metric, fold_values)
        if isinstance(scores, ClassificationScores):
            scores = replace(scores, accuracy_interval=interval)

        columns, confidences = self._describe_samples(scores, targets)
        # Probabilities underflow to 0, where the loss still tells them apart.
        order = np.lexsort((-self._losses, confidences))
        records = np.array([samples.names[index] for index in samples.index], object)
        key = spec.task.score_key if scores.score is not None else "root_mean_squared_error"
        results = {
            "model": str(spec.graph),
            "folds": len(fold_values),
            **scores.to_json(),
            f"{key}_interval": interval,
            "fold_accuracies": fold_values if spec.task.has_accuracy else None,
            "fold_scores": fold_values,
            "fold_records": [fold.records for fold in self._fold_scores],
            "seconds": seconds,
        }
        ranked = {name: values[order] for name, values in {"record": records, **columns}.items()}
        return CrossValidation(
            scores, interval, tuple(self._fold_scores), ranked, self._fold_indices, self._outputs, results
        )

    def _score_decisions(self, scores: MultiLabelScores, targets: NDArray[Any]) -> MultiLabelScores:
        """Return `scores` with the precision, recall and F1 that each fold's own thresholds give."""
        assert self._decisions is not None
        metrics = self._spec.task.create_metrics()
        metrics.update(self._decisions.astype(np.float32), self._losses, targets)
        decided, *folds = cast(list[MultiLabelScores], [metrics.compute(), *self._fold_scores])
        per_class = tuple(
            replace(
                row,
                average_precision=scores.per_class[index].average_precision,
                threshold=statistics.fmean(fold.per_class[index].threshold for fold in folds),
            )
            for index, row in enumerate(decided.per_class)
        )
        return replace(decided, mean_average_precision=scores.mean_average_precision, per_class=per_class)

    def _describe_samples(self, scores: Scores, targets: NDArray[Any]) -> tuple[Columns, NDArray[Any]]:
        """Return the task's columns in input order, and for each sample a value that is lower for a doubtful label."""
        task, outputs, rows = self._spec.task, self._outputs, np.arange(len(targets))
        if isinstance(scores, SegmentationScores):
            # An image without labeled pixels gets NaN, which sorts last.
            ious = np.array(scores.image_ious, np.float32)
            return {"mean_iou": ious, "loss": self._losses}, ious
        if outputs is None:
            return {"loss": self._losses}, -self._losses
        if isinstance(task, Classification):
            probabilities = outputs[rows, targets]
            columns = {"label": np.take(task.labels, targets), "prediction": task.decode_outputs(outputs)}
            return columns | {"label_probability": probabilities}, probabilities
        if isinstance(task, MultiLabel):
            assert self._decisions is not None
            agreements = np.where(targets > 0, outputs, 1 - outputs)
            probabilities = agreements.min(axis=1)
            return {
                "label": np.array([task.format_target(row) for row in targets], object),
                "prediction": np.array([task.format_target(row) for row in self._decisions], object),
                "label_probability": probabilities,
                "doubtful_label": np.take(task.class_names, agreements.argmin(axis=1)),
            }, probabilities
        suffixes = [f"_{index}" for index in range(outputs.shape[1])] if outputs.shape[1] > 1 else [""]
        columns = {
            f"{name}{suffix}": values
            for name, array in (("label", targets.reshape(outputs.shape)), ("prediction", outputs))
            for suffix, values in zip(suffixes, array.T, strict=True)
        }
        return columns | {"loss": self._losses}, -self._losses
