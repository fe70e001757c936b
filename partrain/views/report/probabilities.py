"""What a classifier's probabilities show: doubtful labels, reliability, and precision against recall."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.tasks.base import FloatArray
from partrain.tasks.calibration import BIN_COUNT
from partrain.training.inference import Chunk

MAX_RETAINED_OUTPUTS = 2**24
"""Above this many samples × classes, the curves use evenly spaced samples."""
MAX_LABEL_PROBABILITY = 0.1
"""A label is doubtful if the model gives it a lower probability than this, and less than a fifth of the largest."""
_MAX_CURVE_POINTS = 200


class DoubtfulLabel(NamedTuple):
    """The sample at `sample_index`, whose label has the low `probability`. The model suggests `class_index` instead.

    With multiple labels, `class_index` is the label whose presence or absence the model contradicts.
    """

    probability: float
    sample_index: int
    class_index: int


class ReliabilityBin(NamedTuple):
    """The mean `confidence` and the `accuracy` of `prediction_count` predictions of similar confidence."""

    confidence: float
    accuracy: float
    prediction_count: int


class PrecisionRecallCurve(NamedTuple):
    """The one-vs-rest curve of the class `class_index`, in ascending order of recall."""

    average_precision: float
    class_index: int
    recalls: list[float]
    precisions: list[float]


class ProbabilityCollector:
    """Collects chunks of results for `sample_count` samples of `class_count` classes, in bounded memory."""

    def __init__(self, sample_count: int, class_count: int) -> None:
        self.stride = math.ceil(sample_count * class_count / MAX_RETAINED_OUTPUTS)
        self.doubtful_labels: list[DoubtfulLabel] = []
        self._probabilities: list[FloatArray] = []
        self._is_positive: list[NDArray[np.bool]] = []
        self._is_multilabel = False

    def update(self, chunk: Chunk) -> None:
        """Add `chunk`, whose outputs are probabilities and whose targets are class indices or rows of 0 and 1."""
        outputs, rows = chunk.outputs, np.arange(len(chunk.outputs))
        self._is_multilabel = chunk.targets.ndim > 1
        if self._is_multilabel:
            is_positive = chunk.targets.reshape(outputs.shape) > 0
            agreements = np.where(is_positive, outputs, 1 - outputs)
            suggestions, probabilities = agreements.argmin(axis=1), agreements.min(axis=1)
            limits: Any = MAX_LABEL_PROBABILITY
        else:
            is_positive = chunk.targets[:, None] == np.arange(outputs.shape[1])
            suggestions, probabilities = outputs.argmax(axis=1), outputs[rows, chunk.targets]
            # Among many classes, an undecided model gives every label a low probability.
            limits = np.minimum(MAX_LABEL_PROBABILITY, outputs.max(axis=1) / 5)
        self.doubtful_labels += (
            DoubtfulLabel(float(probabilities[row]), int(chunk.indices[row]), int(suggestions[row]))
            for row in rows[probabilities < limits]
        )
        self._probabilities.append(outputs[:: self.stride].copy())
        self._is_positive.append(is_positive[:: self.stride].copy())

    def compute_reliability(self) -> list[ReliabilityBin]:
        """Return the nonempty ones of BIN_COUNT equal-width bins: of the top class, or else of every label."""
        confidences, is_correct = np.concatenate(self._probabilities), np.concatenate(self._is_positive)
        if not self._is_multilabel:
            top_classes = np.arange(len(confidences)), confidences.argmax(axis=1)
            confidences, is_correct = confidences[top_classes], is_correct[top_classes]
        bins = np.searchsorted(np.linspace(0, 1, BIN_COUNT + 1)[1:-1], confidences.ravel())
        sums = (np.bincount(bins, weights).tolist() for weights in (confidences.ravel(), is_correct.ravel(), None))
        return [
            ReliabilityBin(confidence_sum / count, correct_count / count, count)
            for confidence_sum, correct_count, count in zip(*sums, strict=True)
            if count
        ]

    def compute_curves(self, max_count: int) -> list[PrecisionRecallCurve]:
        """Return the curves of the `max_count` classes with the lowest average precision, in that order."""
        probabilities, is_positive = np.concatenate(self._probabilities), np.concatenate(self._is_positive)
        curves = []
        for class_index in np.flatnonzero(is_positive.any(axis=0)).tolist():
            values = probabilities[:, class_index]
            thresholds = np.sort(values[is_positive[:, class_index]])
            true_counts, selected_counts = (
                (len(ranked) - ranked.searchsorted(thresholds))[::-1] for ranked in (thresholds, np.sort(values))
            )
            recalls, precisions = true_counts / len(thresholds), true_counts / selected_counts
            points = np.linspace(0, len(recalls) - 1, min(len(recalls), _MAX_CURVE_POINTS)).astype(int)
            curves.append(
                PrecisionRecallCurve(
                    float(precisions.mean()), class_index, recalls[points].tolist(), precisions[points].tolist()
                )
            )
        return sorted(curves)[:max_count]
