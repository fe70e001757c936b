"""Single-label classification. Metrics follow scikit-learn's definitions."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError
from partrain.models import presets
from partrain.ops.loss import ClassificationLoss, Loss, LossName
from partrain.shapes import Shape
from partrain.tasks.base import Column, FloatArray, IndexArray, Metric, MetricsAccumulator, Scores, Task
from partrain.tasks.calibration import compute_calibration_error

MAX_JSON_MATRIX_CLASSES = 1000
"""With more classes, the JSON has only the nonzero cells of the confusion matrix."""
MAX_RETAINED_OUTPUTS = 2**25
"""The number of output values (samples × classes) up to which macro AUC is exact: 128 MiB."""


@dataclass(frozen=True)
class ClassScores:
    """The metrics of one class, which has `records` samples. A metric is None if its denominator is 0."""

    name: str
    records: int
    precision: float | None
    recall: float | None
    f1: float | None


class Confusion(NamedTuple):
    """One cell of the confusion matrix: two class indices and the number of samples."""

    actual: int
    predicted: int
    records: int


@dataclass(frozen=True)
class ClassificationScores(Scores):
    """The metrics of a classifier."""

    accuracy: float
    accuracy_interval: tuple[float, float]
    """The 95% Wilson score interval."""
    largest_class_share: float
    """The accuracy of always predicting the most frequent class."""
    balanced_accuracy: float
    """The mean recall of the classes that occur."""
    macro_auc: float | None
    """The mean one-vs-rest ROC AUC of the classes that occur; None if only one occurs."""
    expected_calibration_error: float
    """The mean gap between confidence and accuracy, over 15 equal-width bins of confidence."""
    per_class: tuple[ClassScores, ...] = field(repr=False)
    confusions: tuple[Confusion, ...] = field(repr=False)
    """The nonzero cells of the confusion matrix, largest first."""

    @property
    def confusion_matrix(self) -> NDArray[np.int64]:
        """Sample counts, (actual class, predicted class)."""
        matrix = np.zeros((len(self.per_class),) * 2, np.int64)
        for actual, predicted, sample_count in self.confusions:
            matrix[actual, predicted] = sample_count
        return matrix

    @property
    def mistakes(self) -> list[Confusion]:
        """The nonzero off-diagonal cells of the confusion matrix, largest first."""
        return [cell for cell in self.confusions if cell.actual != cell.predicted]

    @property
    @override
    def score(self) -> float:
        return self.accuracy

    @override
    def get_summary(self) -> list[Metric]:
        return [
            Metric("accuracy", self.accuracy, is_fraction=True, interval=self.accuracy_interval),
            Metric("largest class's share", self.largest_class_share, is_fraction=True),
            Metric("balanced accuracy", self.balanced_accuracy, is_fraction=True),
            Metric("macro AUC", self.macro_auc),
            Metric("calibration error", self.expected_calibration_error),
        ]

    @override
    def to_json(self) -> dict[str, Any]:
        matrix = self.confusion_matrix.tolist() if len(self.per_class) <= MAX_JSON_MATRIX_CLASSES else None
        return super().to_json() | {"classes": [row.name for row in self.per_class], "confusion_matrix": matrix}


class ClassificationMetrics(MetricsAccumulator):
    """Stores a few numbers per sample, and at most MAX_RETAINED_OUTPUTS output values.

    AUC compares each class's positives with its negatives. A sample is a positive of one class, so all positives are
    stored. It is a negative of every other class, so above the limit the negatives come from a seeded uniform
    subsample, which makes macro AUC an unbiased estimate. All other metrics are always exact.
    """

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__()
        self._class_names = class_names
        self._actual: list[IndexArray] = []
        self._predicted: list[IndexArray] = []
        self._positive_outputs: list[FloatArray] = []
        self._confidences: list[FloatArray] = []
        self._subsample: list[tuple[NDArray[np.float64], IndexArray, FloatArray]] = []
        """Per chunk, the random keys, labels and outputs of the samples whose key is below `_sampling_rate`."""
        self._sampling_rate = 1.0
        self._rng = np.random.default_rng(0)

    @override
    def _accumulate(self, outputs: FloatArray, targets: NDArray[Any]) -> None:
        actual = targets.astype(np.intp)
        self._actual.append(actual)
        self._predicted.append(outputs.argmax(axis=1))
        self._positive_outputs.append(outputs[np.arange(len(actual)), actual])
        self._confidences.append(outputs.max(axis=1))
        keys = self._rng.random(len(actual))
        retained = keys < self._sampling_rate
        self._subsample.append((keys[retained], actual[retained], outputs[retained]))
        while sum(chunk_outputs.size for _, _, chunk_outputs in self._subsample) > MAX_RETAINED_OUTPUTS:
            self._sampling_rate /= 2
            for index, (keys, labels, chunk_outputs) in enumerate(self._subsample):
                retained = keys < self._sampling_rate
                self._subsample[index] = keys[retained], labels[retained], chunk_outputs[retained]

    @override
    def compute_score(self) -> float:
        return float(np.mean(np.concatenate(self._actual) == np.concatenate(self._predicted)))

    @override
    def compute(self) -> ClassificationScores:
        actual, predicted = np.concatenate(self._actual), np.concatenate(self._predicted)
        class_count, sample_count = len(self._class_names), len(actual)
        actual_counts, predicted_counts, correct_counts = (
            np.bincount(labels, minlength=class_count).tolist()
            for labels in (actual, predicted, actual[actual == predicted])
        )
        per_class = tuple(
            ClassScores(
                name,
                records=support,
                precision=correct / selected if selected else None,
                recall=correct / support if support else None,
                f1=2 * correct / (support + selected) if support + selected else None,
            )
            for name, support, selected, correct in zip(
                self._class_names, actual_counts, predicted_counts, correct_counts, strict=True
            )
        )
        cells, counts = np.unique(actual * class_count + predicted, return_counts=True)
        confusions = (
            Confusion(*divmod(cell, class_count), count)
            for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
        )
        return ClassificationScores(
            records=sample_count,
            loss=self.compute_loss(),
            accuracy=self.compute_score(),
            accuracy_interval=_compute_wilson_interval(sum(correct_counts), sample_count),
            largest_class_share=max(actual_counts) / sample_count,
            balanced_accuracy=statistics.fmean(row.recall for row in per_class if row.recall is not None),
            macro_auc=self._compute_macro_auc(actual),
            expected_calibration_error=compute_calibration_error(
                np.concatenate(self._confidences), actual == predicted
            ),
            per_class=per_class,
            confusions=tuple(sorted(confusions, key=lambda cell: -cell.records)),
        )

    def _compute_macro_auc(self, actual: IndexArray) -> float | None:
        """Average over classes the probability that a positive outranks a negative. A tie counts as one half."""
        positive_outputs = np.concatenate(self._positive_outputs)
        _, labels, outputs = (np.concatenate(arrays) for arrays in zip(*self._subsample, strict=True))
        areas = []
        for label in np.unique(actual):
            positives, negatives = positive_outputs[actual == label], np.sort(outputs[labels != label, label])
            if len(negatives):
                rank_sums = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
                areas.append(float(rank_sums.mean()) / (2 * len(negatives)))
        return sum(areas) / len(areas) if areas else None


def _compute_wilson_interval(correct_count: int, sample_count: int) -> tuple[float, float]:
    z = statistics.NormalDist().inv_cdf(0.975)
    center = (correct_count + z**2 / 2) / (sample_count + z**2)
    variance = correct_count * (sample_count - correct_count) / sample_count
    half_width = z * math.sqrt(variance + z**2 / 4) / (sample_count + z**2)
    return max(0.0, center - half_width), min(1.0, center + half_width)


@dataclass(frozen=True)
class Classification(Task):
    """Predicts one class per sample. Targets are int32 class indices, (samples,)."""

    class_names: tuple[str, ...]
    """In output order."""
    labels: tuple[int | float | bool | str, ...]
    """The same classes, in the type that the training data used."""

    has_accuracy = True
    caption_description = "label, then the model's prediction"
    worst_samples_title = "The most confident mistakes"

    @property
    @override
    def class_count(self) -> int:
        return len(self.class_names)

    @override
    def select_preset(self, input_shape: Shape, sample_count: int) -> presets.Preset:
        return presets.select_scratch_preset(input_shape, sample_count, self.class_count)

    @override
    def validate_output_shape(self, output_shape: Shape) -> None:
        if output_shape != (self.class_count, 1, 1):
            raise InputError(
                f"The model's output shape is {output_shape}, but {self.class_count:,} classes require "
                f"{self.class_count}x1x1. End it with dense(classes)."
            )

    @override
    def build_loss(self, name: LossName, label_smoothing: float, class_weights: tuple[float, ...] | None) -> Loss:
        if name == "dice":
            raise InputError("--loss dice requires masks, but the task is classification. Pass --loss cross-entropy.")
        return ClassificationLoss(name, label_smoothing, class_weights)

    @override
    def encode_targets(self, targets: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        return targets

    @override
    def get_public_shape(self, output_shape: Shape) -> tuple[int, ...]:
        return (output_shape.size,)

    @override
    def decode_outputs(self, outputs: FloatArray) -> NDArray[Any]:
        return np.asarray(np.take(self.labels, outputs.argmax(axis=1)))

    @override
    def create_metrics(self) -> ClassificationMetrics:
        return ClassificationMetrics(self.class_names)

    @override
    def build_columns(self, escape: Callable[[str], str]) -> dict[str, Column]:
        names = np.array([escape(name) for name in self.class_names], object)
        return {
            "prediction": Column(lambda outputs: names[outputs.argmax(axis=1)]),
            "confidence": Column(lambda outputs: outputs.max(axis=1).astype(str)),
        }

    @override
    def get_probability_titles(self) -> Sequence[str]:
        return self.class_names

    @override
    def select_examples(self, targets: NDArray[Any], count: int) -> IndexArray:
        """Take the first sample of each class, then the second of each, and so on."""
        order = np.argsort(targets, kind="stable")
        index_in_class = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
        return np.asarray(order[np.argsort(index_in_class, kind="stable")[:count]])

    @override
    def select_worst_samples(self, outputs: FloatArray, losses: FloatArray, targets: NDArray[Any]) -> IndexArray:
        wrong = np.flatnonzero(outputs.argmax(axis=1) != targets)
        order: IndexArray = np.lexsort((-losses[wrong], -outputs[wrong].max(axis=1)))
        return wrong[order]

    @override
    def format_target(self, target: NDArray[Any]) -> str:
        return self.class_names[int(target)]

    @override
    def format_prediction(self, output: FloatArray, loss: float, loss_name: str) -> tuple[str, str]:
        confidence = f"{output.max():.1%} confidence" if loss_name == "cross-entropy" else f"output {output.max():.2f}"
        return self.class_names[output.argmax()], confidence
