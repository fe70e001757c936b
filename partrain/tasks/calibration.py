"""Temperature scaling and the expected calibration error (Guo et al., 2017), and the thresholds of labels."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.05, 50.0
BIN_COUNT = 15
DEFAULT_THRESHOLD = 0.5
_BISECTION_COUNT = 14
_THRESHOLD_CANDIDATES = np.r_[0.001, 0.002, 0.005, np.arange(1, 100) / 100]


class Calibration(NamedTuple):
    """What is fitted to a model's finished weights. See the `Checkpoint` fields of these names."""

    temperature: float | None = None
    thresholds: tuple[float, ...] | None = None


def fit_temperature(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return the T that minimizes the cross-entropy of softmax(`logits` / T), to 3 significant digits.

    `logits` are finite, (samples, classes), and `labels` are class indices, (samples,). As in Platt scaling, the
    targets are smoothed by 1 / (samples + 2): otherwise samples that are all correct would drive T to 0.
    """
    logits = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float64)
    smoothing = 1 / (len(labels) + 2)
    target_logit = (1 - smoothing) * logits[np.arange(len(labels)), labels].mean() + smoothing * logits.mean()
    # The loss is convex in 1 / T, and its derivative is the mean expected logit less `target_logit`.
    low, high = MIN_TEMPERATURE, MAX_TEMPERATURE
    for _ in range(_BISECTION_COUNT):
        temperature = math.sqrt(low * high)
        weights = np.exp(logits / temperature)
        expected_logit = ((weights * logits).sum(axis=1) / weights.sum(axis=1)).mean()
        low, high = (temperature, high) if expected_logit > target_logit else (low, temperature)
    return float(f"{math.sqrt(low * high):.3g}")


def fit_label_calibration(logits: NDArray[Any], targets: NDArray[Any], *, fits_temperature: bool) -> Calibration:
    """Return the thresholds of a multi-label model and, if it `fits_temperature`, the temperature that they assume.

    `logits` are finite and `targets` are 0 or 1, both (samples, labels). Each threshold maximizes its label's F1. With
    few samples that maximum is mostly noise, so the F1 is smoothed over nearby thresholds, by a width that shrinks
    with the number of positives. A label that all samples have, or none, gets DEFAULT_THRESHOLD.
    """
    pairs = np.column_stack([np.zeros(logits.size), logits.ravel()])
    temperature = fit_temperature(pairs, targets.ravel().astype(np.intp)) if fits_temperature else None
    candidate_logits = np.log(_THRESHOLD_CANDIDATES / (1 - _THRESHOLD_CANDIDATES))[:, None]
    thresholds = []
    for label_logits, is_positive in zip(logits.T / (temperature or 1), targets.T > 0, strict=True):
        if is_positive.all() or not is_positive.any():
            thresholds.append(DEFAULT_THRESHOLD)
            continue
        width = min(label_logits.std(), 3) * is_positive.sum() ** -0.25 + 1e-6
        is_selected = (1 + np.tanh((label_logits - candidate_logits) / width)) / 2
        f1 = 2 * is_selected[:, is_positive].sum(axis=1) / (is_selected.sum(axis=1) + is_positive.sum())
        # Rounding removes the differences between processors, and makes the thresholds of a perfect model tie.
        best = np.flatnonzero(f1.round(4) == f1.round(4).max())
        thresholds.append(float(min(_THRESHOLD_CANDIDATES[best], key=lambda value: abs(value - DEFAULT_THRESHOLD))))
    return Calibration(temperature, tuple(thresholds))


def compute_calibration_error(confidences: NDArray[Any], is_correct: NDArray[np.bool]) -> float:
    """Return the mean gap between confidence and accuracy in BIN_COUNT equal-width bins, weighted by sample count."""
    confidences = confidences.astype(np.float64)
    bin_indices = np.searchsorted(np.linspace(0, 1, BIN_COUNT + 1)[1:-1], confidences)
    return float(np.abs(np.bincount(bin_indices, confidences - is_correct)).sum() / len(confidences))
