"""Regression onto a vector or an image. Metrics follow scikit-learn's definitions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.errors import InputError
from partrain.ir.graph import Graph
from partrain.models import presets
from partrain.ops.loss import Loss, LossName, RegressionLoss
from partrain.shapes import Shape
from partrain.tasks.base import Column, FloatArray, IndexArray, Metric, MetricsAccumulator, Scores, Task
from partrain.tasks.target_scaling import TargetScaling

_MAX_CAPTION_VALUES = 3


@dataclass(frozen=True)
class RegressionScores(Scores):
    """The metrics of a regressor, over every value of every sample. Errors are in the targets' units."""

    root_mean_squared_error: float
    mean_absolute_error: float
    largest_error: float
    r2: float | None
    """The variance-weighted coefficient of determination; None if the targets are constant."""
    accuracy: None = field(default=None, repr=False)

    @override
    def get_summary(self) -> list[Metric]:
        return [
            Metric("root mean squared error", self.root_mean_squared_error),
            Metric("mean absolute error", self.mean_absolute_error),
            Metric("largest error", self.largest_error),
            Metric("R squared", self.r2),
        ]


class RegressionMetrics(MetricsAccumulator):
    """Stores sums of the errors, and the mean and variance of each of a sample's `value_count` targets."""

    def __init__(self, value_count: int) -> None:
        super().__init__()
        self._sample_count = 0
        self._squared_error_sum = self._absolute_error_sum = self._max_error = 0.0
        self._target_mean = np.zeros(value_count)
        self._squared_deviation_sum = np.zeros(value_count)

    @override
    def _accumulate(self, outputs: FloatArray, targets: NDArray[Any]) -> None:
        targets = targets.reshape(outputs.shape).astype(np.float64)
        errors = np.abs(outputs - targets)
        self._squared_error_sum += float(np.square(errors).sum())
        self._absolute_error_sum += float(errors.sum())
        self._max_error = max(self._max_error, float(errors.max()))

        # Chan's pairwise update avoids the cancellation in E[x²] − E[x]² for targets far from 0.
        chunk_mean = targets.mean(axis=0)
        shift, chunk_weight = chunk_mean - self._target_mean, len(targets) / (self._sample_count + len(targets))
        self._squared_deviation_sum += np.square(targets - chunk_mean).sum(axis=0)
        self._squared_deviation_sum += np.square(shift) * self._sample_count * chunk_weight
        self._target_mean += shift * chunk_weight
        self._sample_count += len(targets)

    @override
    def compute(self) -> RegressionScores:
        value_count = self._sample_count * len(self._target_mean)
        mean_squared_error = self._squared_error_sum / value_count
        variance = float((self._squared_deviation_sum / self._sample_count).mean())
        return RegressionScores(
            records=self._sample_count,
            loss=self.compute_loss(),
            root_mean_squared_error=math.sqrt(mean_squared_error),
            mean_absolute_error=self._absolute_error_sum / value_count,
            largest_error=self._max_error,
            r2=(variance - mean_squared_error) / variance if variance else None,
        )


@dataclass(frozen=True)
class Regression(Task):
    """Predicts real values. Targets are float32, (samples, *target_shape)."""

    target_shape: Shape

    has_accuracy = False
    caption_description = "target, then the model's prediction, if each has at most three values"
    worst_samples_title = "The largest errors"

    @property
    @override
    def class_count(self) -> int | None:
        """The number of target values, so that presets, which end in `dense(classes)`, fit. None for images."""
        return self.target_shape.channels if self.target_shape[1:] == (1, 1) else None

    @override
    def fit_target_scaling(self, split: DatasetSplit, graph: Graph) -> TargetScaling | None:
        return TargetScaling.fit(split, graph)

    @override
    def select_preset(self, input_shape: Shape, sample_count: int) -> presets.Preset:
        return presets.select_scratch_preset(input_shape, sample_count, 0, self.target_shape)

    @override
    def validate_output_shape(self, output_shape: Shape) -> None:
        # A vector has no axes that could be transposed, so only its length must match.
        is_vector = self.target_shape.size in self.target_shape or output_shape.size in output_shape
        if output_shape != self.target_shape and not (is_vector and output_shape.size == self.target_shape.size):
            raise InputError(
                f"The model's output shape is {output_shape}, but the targets have shape {self.target_shape}. "
                "Change the last layer to match."
            )

    @override
    def build_loss(self, name: LossName, label_smoothing: float, class_weights: tuple[float, ...] | None) -> Loss:
        if name != "mse":
            raise InputError(f"--loss {name} requires class labels, but the task is regression. Pass --loss mse.")
        if label_smoothing or class_weights is not None:
            raise InputError("--label-smoothing and --class-weights do not apply to regression. Remove them.")
        return RegressionLoss()

    @override
    def encode_targets(self, targets: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        return targets.reshape(-1, *output_shape)

    @override
    def get_public_shape(self, output_shape: Shape) -> tuple[int, ...]:
        return (output_shape.size,) if output_shape.size == output_shape.channels else tuple(output_shape)

    @override
    def decode_outputs(self, outputs: FloatArray) -> NDArray[Any]:
        return outputs

    @override
    def create_metrics(self) -> RegressionMetrics:
        return RegressionMetrics(self.target_shape.size)

    @override
    def build_columns(self, escape: Callable[[str], str]) -> dict[str, Column]:
        return {"prediction": Column(lambda outputs: outputs.astype(str), self.target_shape.size)}

    @override
    def get_probability_titles(self) -> Sequence[str]:
        raise InputError("--probabilities requires a classifier, but this is a regression model. Remove the option.")

    @override
    def select_examples(self, targets: NDArray[Any], count: int) -> IndexArray:
        return np.arange(min(len(targets), count))

    @override
    def select_worst_samples(self, outputs: FloatArray, losses: FloatArray, targets: NDArray[Any]) -> IndexArray:
        return np.argsort(-losses, kind="stable")

    @override
    def format_target(self, target: NDArray[Any]) -> str:
        return ", ".join(f"{value:.3g}" for value in target.flat) if target.size <= _MAX_CAPTION_VALUES else ""

    @override
    def format_prediction(self, output: FloatArray, loss: float, loss_name: str) -> tuple[str, str]:
        return self.format_target(output), f"loss {loss:.3g}"
