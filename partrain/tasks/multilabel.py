"""Multi-label classification. Metrics follow scikit-learn's definitions."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError
from partrain.models import presets
from partrain.ops.loss import Loss, LossName, MultiLabelLoss
from partrain.shapes import Shape
from partrain.tasks.base import (
    Column,
    FloatArray,
    IndexArray,
    Metric,
    MetricsAccumulator,
    Scores,
    Task,
    select_diverse_samples,
)
from partrain.tasks.calibration import DEFAULT_THRESHOLD

LABEL_SEPARATOR = ";"


@dataclass(frozen=True)
class LabelScores:
    """The metrics of one label, which `records` samples have. A metric is None if its denominator is 0."""

    name: str
    records: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: float | None
    threshold: float
    """The lowest probability at which the label is predicted."""


@dataclass(frozen=True)
class MultiLabelScores(Scores):
    """The metrics of a multi-label classifier. As in scikit-learn, an undefined value counts as 0 in a mean."""

    mean_average_precision: float
    macro_f1: float
    micro_f1: float
    subset_accuracy: float
    """The fraction of the samples whose labels are all predicted correctly."""
    per_class: tuple[LabelScores, ...] = field(repr=False)
    accuracy: None = field(default=None, repr=False)

    @property
    @override
    def score(self) -> float:
        return self.mean_average_precision

    @override
    def get_summary(self) -> list[Metric]:
        return [
            Metric("mean average precision", self.mean_average_precision, is_fraction=True),
            Metric("macro F1", self.macro_f1, is_fraction=True),
            Metric("micro F1", self.micro_f1, is_fraction=True),
            Metric("subset accuracy", self.subset_accuracy, is_fraction=True),
        ]

    @override
    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"classes": [row.name for row in self.per_class]}


def _compute_average_precision(probabilities: FloatArray, is_positive: NDArray[np.bool]) -> float | None:
    """Return the mean, over the positives, of the precision among the samples that rank at least as high."""
    positives = np.sort(probabilities[is_positive])
    true_counts, selected_counts = (
        len(values) - values.searchsorted(positives) for values in (positives, np.sort(probabilities))
    )
    return float((true_counts / selected_counts).mean()) if len(positives) else None


class MultiLabelMetrics(MetricsAccumulator):
    """Stores 5 bytes per sample and label, because average precision depends on the rank of every probability."""

    def __init__(self, task: MultiLabel) -> None:
        super().__init__()
        self._task = task
        self._probabilities: list[FloatArray] = []
        self._targets: list[NDArray[np.bool]] = []

    @override
    def _accumulate(self, outputs: FloatArray, targets: NDArray[Any]) -> None:
        self._probabilities.append(outputs)
        self._targets.append(targets.reshape(outputs.shape) > 0)

    @override
    def compute_score(self) -> float:
        return self.compute().mean_average_precision

    @override
    def compute(self) -> MultiLabelScores:
        probabilities, actual = np.concatenate(self._probabilities), np.concatenate(self._targets)
        predicted = self._task.apply_thresholds(probabilities)
        supports, selected, correct = (mask.sum(axis=0).tolist() for mask in (actual, predicted, actual & predicted))
        per_class = tuple(
            LabelScores(
                name,
                records=supports[i],
                precision=correct[i] / selected[i] if selected[i] else None,
                recall=correct[i] / supports[i] if supports[i] else None,
                f1=2 * correct[i] / (supports[i] + selected[i]) if supports[i] + selected[i] else None,
                average_precision=_compute_average_precision(probabilities[:, i], actual[:, i]),
                threshold=self._task.thresholds[i] if self._task.thresholds else DEFAULT_THRESHOLD,
            )
            for i, name in enumerate(self._task.class_names)
        )
        return MultiLabelScores(
            records=len(actual),
            loss=self.compute_loss(),
            mean_average_precision=statistics.fmean(row.average_precision or 0 for row in per_class),
            macro_f1=statistics.fmean(row.f1 or 0 for row in per_class),
            micro_f1=2 * sum(correct) / max(sum(supports) + sum(selected), 1),
            subset_accuracy=float((actual == predicted).all(axis=1).mean()),
            per_class=per_class,
        )


@dataclass(frozen=True)
class MultiLabel(Task):
    """Predicts any subset of the labels `class_names`. Targets are uint8 0 or 1, (samples, labels)."""

    class_names: tuple[str, ...]
    thresholds: tuple[float, ...] | None = None
    """The lowest probability at which each label is predicted. None stands for DEFAULT_THRESHOLD."""

    has_accuracy = False
    score_name, score_key = "mean average precision", "mean_average_precision"
    caption_description = "labels, then the model's prediction"
    worst_samples_title = "The mistakes with the highest loss"

    @property
    @override
    def class_count(self) -> int:
        return len(self.class_names)

    def apply_thresholds(self, probabilities: FloatArray) -> NDArray[np.bool]:
        """Return which labels are predicted from `probabilities`, which are (..., labels)."""
        return probabilities >= np.array(self.thresholds or DEFAULT_THRESHOLD)

    @override
    def select_preset(self, input_shape: Shape, sample_count: int) -> presets.Preset:
        # Smoothing would outweigh the positives of a rare label.
        return presets.select_scratch_preset(input_shape, sample_count, self.class_count) | {"label_smoothing": 0.0}

    @override
    def validate_output_shape(self, output_shape: Shape) -> None:
        if output_shape != (self.class_count, 1, 1):
            raise InputError(
                f"The model's output shape is {output_shape}, but {self.class_count:,} labels require "
                f"{self.class_count}x1x1. End it with dense(classes)."
            )

    @override
    def build_loss(self, name: LossName, label_smoothing: float, class_weights: tuple[float, ...] | None) -> Loss:
        if name != "cross-entropy":
            raise InputError(f"--loss {name} does not apply to multi-label data. Pass --loss cross-entropy.")
        if class_weights is not None:
            raise InputError(
                "--class-weights does not apply to multi-label data, where each label gets a threshold. Remove it."
            )
        return MultiLabelLoss(name, label_smoothing)

    @override
    def encode_targets(self, targets: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        return targets.reshape(-1, *output_shape)

    @override
    def get_public_shape(self, output_shape: Shape) -> tuple[int, ...]:
        return (output_shape.size,)

    @override
    def decode_outputs(self, outputs: FloatArray) -> NDArray[Any]:
        return self.apply_thresholds(outputs).astype(np.uint8)

    @override
    def create_metrics(self) -> MultiLabelMetrics:
        return MultiLabelMetrics(self)

    @override
    def build_columns(self, escape: Callable[[str], str]) -> dict[str, Column]:
        def format_cells(outputs: FloatArray) -> NDArray[Any]:
            return np.array([escape(self._join_labels(row)) for row in self.apply_thresholds(outputs)], object)

        return {"prediction": Column(format_cells)}

    @override
    def get_probability_titles(self) -> Sequence[str]:
        return self.class_names

    @override
    def select_examples(self, targets: NDArray[Any], count: int) -> IndexArray:
        return select_diverse_samples(targets.reshape(len(targets), -1) > 0, count)

    @override
    def select_worst_samples(self, outputs: FloatArray, losses: FloatArray, targets: NDArray[Any]) -> IndexArray:
        predicted = self.apply_thresholds(outputs.reshape(len(outputs), -1))
        wrong = np.flatnonzero((predicted != targets.reshape(predicted.shape)).any(axis=1))
        return wrong[np.argsort(-losses[wrong], kind="stable")]

    @override
    def format_target(self, target: NDArray[Any]) -> str:
        return self._join_labels(target)

    @override
    def format_prediction(self, output: FloatArray, loss: float, loss_name: str) -> tuple[str, str]:
        return self._join_labels(self.apply_thresholds(output.reshape(-1))), f"loss {loss:.3g}"

    def _join_labels(self, is_present: NDArray[Any]) -> str:
        return LABEL_SEPARATOR.join(self.class_names[index] for index in np.flatnonzero(is_present))
