"""Semantic segmentation. Metrics follow scikit-learn's definitions, over the labelled pixels of all images."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError
from partrain.models import presets
from partrain.ops.loss import Loss, LossName
from partrain.ops.pixel_loss import SegmentationLoss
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


@dataclass(frozen=True)
class RegionScores:
    """The metrics of one class, which has `pixels` pixels in `records` images. They are None if undefined."""

    name: str
    records: int
    pixels: int
    iou: float | None
    dice: float | None


@dataclass(frozen=True)
class SegmentationScores(Scores):
    """The metrics of a segmentation model. `loss` is the mean cross-entropy of the labelled pixels."""

    mean_iou: float
    """The mean intersection over union of the classes that occur in the masks or in the predictions."""
    mean_dice: float
    pixel_accuracy: float
    per_class: tuple[RegionScores, ...] = field(repr=False)
    image_ious: tuple[float | None, ...] = field(repr=False)
    """The `mean_iou` of each image by itself, or None if it has no labelled pixel."""
    accuracy: None = field(default=None, repr=False)

    @property
    @override
    def score(self) -> float:
        return self.mean_iou

    @override
    def get_summary(self) -> list[Metric]:
        return [
            Metric("mean IoU", self.mean_iou, is_fraction=True),
            Metric("mean Dice", self.mean_dice, is_fraction=True),
            Metric("pixel accuracy", self.pixel_accuracy, is_fraction=True),
        ]

    @override
    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"classes": [row.name for row in self.per_class]}


def score_image(
    bands: Iterable[tuple[FloatArray, NDArray[np.uint8]]], class_count: int
) -> tuple[NDArray[np.int64], float]:
    """Return one image's pixel counts and its mean cross-entropy, from `bands` that together cover it.

    A band is probabilities (classes, rows, width) and their mask (rows, width), in which an index of `class_count` or
    more is ignored. The counts are (3, classes): actual, predicted and correctly predicted.
    """
    counts, loss_sum = np.zeros((3, class_count), np.int64), 0.0
    for probabilities, mask in bands:
        is_labelled = mask < class_count
        actual, predicted = mask[is_labelled], find_likeliest_classes(probabilities)[is_labelled]
        for row, labels in zip(counts, (actual, predicted, actual[actual == predicted]), strict=True):
            row += np.bincount(labels, minlength=class_count)
        likelihoods = np.take_along_axis(probabilities, np.where(is_labelled, mask, 0)[None], axis=0)[0][is_labelled]
        loss_sum -= float(np.log(np.maximum(likelihoods, np.finfo(np.float32).tiny), dtype=np.float64).sum())
    return counts, loss_sum / max(int(counts[0].sum()), 1)


def find_likeliest_classes(probabilities: FloatArray) -> NDArray[np.uint8]:
    """Return `probabilities.argmax(axis=0)`, without the transposed copy that NumPy makes for it."""
    largest, classes = probabilities[0].copy(), np.zeros(probabilities.shape[1:], np.uint8)
    for index in range(1, len(probabilities)):
        np.maximum(classes, (probabilities[index] > largest) * np.uint8(index), out=classes)
        np.maximum(largest, probabilities[index], out=largest)
    return classes


def _average_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None


def _compute_ious(counts: NDArray[np.int64]) -> list[float | None]:
    return [
        both / (actual + selected - both) if actual + selected else None for actual, selected, both in counts.T.tolist()
    ]


class SegmentationMetrics(MetricsAccumulator):
    """Takes the counts of `score_image` as each image's outputs, and stores three numbers per image."""

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__()
        self._class_names = class_names
        self._counts, self._image_counts = np.zeros((3, len(class_names)), np.int64), np.zeros(len(class_names), int)
        self._pixel_counts: list[int] = []
        self._image_ious: list[float | None] = []

    @override
    def _accumulate(self, outputs: NDArray[Any], targets: NDArray[Any]) -> None:
        for counts in outputs.reshape(-1, *self._counts.shape):
            self._counts += counts
            self._image_counts += counts[0] > 0
            self._pixel_counts.append(int(counts[0].sum()))
            self._image_ious.append(_average_defined(_compute_ious(counts)))

    @override
    def compute_loss(self) -> float:
        return float((np.concatenate(self._losses) * self._pixel_counts).sum() / max(sum(self._pixel_counts), 1))

    @override
    def compute_score(self) -> float | None:
        return _average_defined(_compute_ious(self._counts))

    @override
    def compute(self) -> SegmentationScores:
        if (mean_iou := self.compute_score()) is None:
            raise InputError("Every pixel of these masks has the ignored value. Pass masks with labelled pixels.")
        actual_counts, _, correct_counts = self._counts.tolist()
        per_class = tuple(
            RegionScores(name, image_count, pixel_count, iou, iou and 2 * iou / (1 + iou))
            for name, image_count, pixel_count, iou in zip(
                self._class_names, self._image_counts.tolist(), actual_counts, _compute_ious(self._counts), strict=True
            )
        )
        return SegmentationScores(
            records=len(self._image_ious),
            loss=self.compute_loss(),
            mean_iou=mean_iou,
            mean_dice=_average_defined(row.dice for row in per_class) or 0.0,
            pixel_accuracy=sum(correct_counts) / sum(actual_counts),
            per_class=per_class,
            image_ious=tuple(self._image_ious),
        )


@dataclass(frozen=True)
class Segmentation(Task):
    """Predicts one of `class_names` per pixel, in crops of `crop_shape`. A split's targets are its pixel counts."""

    class_names: tuple[str, ...]
    crop_shape: Shape

    has_accuracy, is_dense = False, True
    score_name, score_key = "mean IoU", "mean_iou"
    caption_description = "classes, then the model's loss"
    worst_samples_title = "The images with the highest loss"

    @property
    @override
    def class_count(self) -> int:
        return len(self.class_names)

    @override
    def select_preset(self, input_shape: Shape, sample_count: int) -> presets.Preset:
        return presets.select_segmentation_preset({}, input_shape, sample_count, self.class_count, None) | {
            "model": presets.format_segmentation_encoder(input_shape)
        }

    @override
    def validate_output_shape(self, output_shape: Shape) -> None:
        if output_shape != (expected := self.crop_shape._replace(channels=self.class_count)):
            raise InputError(
                f"The model's output shape is {output_shape}, but {self.class_count} classes in crops of "
                f"{self.crop_shape} require {expected}. Keep the size with pad=same, and end it with conv(classes,1)."
            )

    @override
    def build_loss(self, name: LossName, label_smoothing: float, class_weights: tuple[float, ...] | None) -> Loss:
        if name == "mse":
            raise InputError("--loss mse does not apply to masks. Pass --loss dice or --loss cross-entropy.")
        return SegmentationLoss(name, label_smoothing, class_weights)

    @override
    def encode_targets(self, targets: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        return targets

    @override
    def get_public_shape(self, output_shape: Shape) -> tuple[int, ...]:
        return tuple(output_shape)

    @override
    def decode_outputs(self, outputs: FloatArray) -> NDArray[Any]:
        return find_likeliest_classes(outputs.swapaxes(0, 1))

    @override
    def create_metrics(self) -> SegmentationMetrics:
        return SegmentationMetrics(self.class_names)

    @override
    def build_columns(self, escape: Callable[[str], str]) -> dict[str, Column]:
        return {}

    @override
    def get_probability_titles(self) -> Sequence[str]:
        raise InputError("--probabilities does not apply to masks. In Python, `Model.outputs` returns them.")

    @override
    def select_examples(self, targets: NDArray[Any], count: int) -> IndexArray:
        return select_diverse_samples(targets > 0, count)

    @override
    def select_worst_samples(self, outputs: FloatArray, losses: FloatArray, targets: NDArray[Any]) -> IndexArray:
        return np.argsort(-losses, kind="stable")

    @override
    def format_target(self, target: NDArray[Any]) -> str:
        return ", ".join(self.class_names[index] for index in np.flatnonzero(target))

    @override
    def format_prediction(self, output: FloatArray, loss: float, loss_name: str) -> tuple[str, str]:
        return "", f"loss {loss:.3g}"
