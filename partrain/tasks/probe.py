"""A linear probe: softmax, logistic or ridge regression on fixed features, with the same bits on any processor.

BLAS sums in an order that depends on the processor and its threads. Both operands of each product are therefore rounded
to integers that are small enough for every partial sum to be exact in float64.
"""

import math
from collections import deque
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Matrix = NDArray[np.float64]
type Activation = Literal["softmax", "sigmoid", "identity"]

_FEATURE_BITS = 18
_MIN_FEATURE_STD = 0.02
"""Features that barely vary, as in an untrained network, would otherwise get huge weights."""
_MAX_ITERATION_COUNT = 100
_HISTORY_SIZE = 10
_GRADIENT_TOLERANCE = 3e-4
"""Relative to the norm of the first gradient."""
_MAX_LINE_SEARCH_COUNT = 20


class LinearHead(NamedTuple):
    """outputs = `kernel` @ features + `bias`, with the shapes (outputs, features) and (outputs,)."""

    kernel: Matrix
    bias: Matrix

    def compute_outputs(self, features: NDArray[Any]) -> Matrix:
        """Return (samples, outputs) for `features`, which are (samples, features)."""
        integers, unit = _round_to_integers(features.astype(np.float64), _FEATURE_BITS)
        return _multiply_exactly(integers, self.kernel.T) * unit + self.bias


def fit_linear_head(
    features: NDArray[Any],
    targets: NDArray[Any],
    inverse_penalty: float,
    *,
    activation: Activation,
    sample_weights: Matrix | None = None,
) -> LinearHead:
    """Minimize the summed loss plus |kernel|² / (2 * `inverse_penalty`) with L-BFGS, as scikit-learn does with C.

    `features` are (samples, features). The penalty applies after they are centered and divided by their mean standard
    deviation; the result takes them as they are. `targets` are (samples, outputs). The loss is the cross-entropy after
    `activation`, or for "identity" half the squared error, times `sample_weights`, which are (samples,).
    """
    mean = features.mean(axis=0, dtype=np.float64)
    integers = features - mean
    scale = max(float(np.sqrt(np.square(integers).mean(axis=0)).mean()), _MIN_FEATURE_STD)
    integers, unit = _round_to_integers(integers, _FEATURE_BITS)
    unit /= scale
    loss_weights = 1.0 if sample_weights is None else sample_weights[:, None]
    # The last row of `parameters` is the bias, which has no penalty.
    penalties = np.r_[np.full(features.shape[1], 1 / inverse_penalty), 0][:, None]
    parameters, outputs = np.zeros((len(penalties), targets.shape[1])), np.zeros(targets.shape)

    def compute_residuals(outputs: Matrix) -> Matrix:
        return np.asarray(loss_weights * (_apply_activation(activation, outputs) - targets))

    def compute_gradient() -> Matrix:
        residuals = compute_residuals(outputs)
        gradient = np.vstack([_multiply_exactly(integers.T, residuals) * unit, residuals.sum(axis=0)])
        return np.asarray(gradient + penalties * parameters)

    gradient, history = compute_gradient(), deque[tuple[Matrix, Matrix]](maxlen=_HISTORY_SIZE)
    threshold = _GRADIENT_TOLERANCE * _GRADIENT_TOLERANCE * _dot(gradient, gradient)
    for _ in range(_MAX_ITERATION_COUNT):
        direction = _compute_direction(gradient, history) if history else -gradient / integers.size
        first_slope = _dot(gradient, direction)
        if _dot(gradient, gradient) <= threshold or first_slope >= 0:
            break
        output_change = _multiply_exactly(integers, direction[:-1]) * unit + direction[-1]

        # The loss is convex along the line, so its slope alone brackets the minimum.
        low, high, step_size = 0.0, math.inf, 1.0
        for _ in range(_MAX_LINE_SEARCH_COUNT):
            slope = _dot(compute_residuals(outputs + step_size * output_change), output_change)
            slope += _dot(penalties * (parameters + step_size * direction), direction)
            if abs(slope) <= -first_slope / 2:
                break
            low, high = (step_size, high) if slope < 0 else (low, step_size)
            step_size = min(4 * step_size, (low + high) / 2)
        parameters += step_size * direction
        outputs += step_size * output_change
        previous_gradient, gradient = gradient, compute_gradient()
        if _dot(direction, gradient - previous_gradient) <= 0:
            break
        history.append((step_size * direction, gradient - previous_gradient))
    kernel = parameters[:-1].T / scale
    return LinearHead(kernel, parameters[-1] - (kernel * mean).sum(axis=1))


def _compute_direction(gradient: Matrix, history: deque[tuple[Matrix, Matrix]]) -> Matrix:
    """Return the L-BFGS direction. `history` has each recent step with the change of the gradient that it caused."""
    direction, factors = -gradient, []
    for step, change in reversed(history):
        factors.append(_dot(step, direction) / _dot(step, change))
        direction -= factors[-1] * change
    direction *= _dot(*history[-1]) / _dot(history[-1][1], history[-1][1])
    for (step, change), factor in zip(history, reversed(factors), strict=True):
        direction += (factor - _dot(change, direction) / _dot(step, change)) * step
    return direction


def _dot(first: Matrix, second: Matrix) -> float:
    return float((first * second).sum())


def _round_to_integers(values: Matrix, bit_count: int) -> tuple[Matrix, float]:
    """Return integers of at most 2 ** `bit_count` in magnitude, and the power of 2 that scales them to `values`."""
    unit = math.ldexp(1, math.frexp(max(values.max(), -values.min(), 1e-200))[1] - bit_count)
    integers = values / unit
    return np.rint(integers, out=integers), unit


def _multiply_exactly(integers: Matrix, values: Matrix) -> Matrix:
    """Return `integers` @ `values`, with `values` rounded to the bits that are left of float64's 53."""
    rounded, unit = _round_to_integers(values, 53 - _FEATURE_BITS - len(values).bit_length())
    return np.asarray(integers @ rounded * unit)


def _apply_activation(activation: Activation, outputs: Matrix) -> Matrix:
    if activation == "sigmoid":
        return _compute_softmax(np.stack([outputs, np.zeros_like(outputs)], axis=1))[:, 0]
    return _compute_softmax(outputs) if activation == "softmax" else outputs


def _compute_softmax(logits: Matrix) -> Matrix:
    # NumPy's exp differs between processors. This is a Taylor polynomial of exp(x / 1024), squared 10 times.
    x = np.maximum(logits - logits.max(axis=1, keepdims=True), -50) / 1024
    powers = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24)))
    for _ in range(10):
        powers *= powers
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))
