"""The optimizers, as in PyTorch but with decoupled weight decay. Each is its moments and one update rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from partrain_workers.staging.vectors import Vector, fma, sqrt


@dataclass(frozen=True)
class Optimizer:
    """The hyperparameters that are compiled in. `momentum` is also Adam's first beta."""

    momentum: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    """Before each update, weights are scaled by 1 - learning_rate * weight_decay."""

    @property
    def moment_names(self) -> tuple[str, ...]:
        """The running values that it keeps for each weight. They start at 0."""
        raise NotImplementedError

    def compute_corrections(self, steps: NDArray[np.int64]) -> list[NDArray[np.float64]]:
        """Return the factors of `emit_update` that depend only on the step index, each with one value per step."""
        return []

    def emit_update(
        self, gradient: Vector, moments: Sequence[Vector], corrections: Sequence[Vector]
    ) -> tuple[Vector, Sequence[Vector]]:
        """Emit the direction d in `weight -= learning_rate * d`, and the new moments."""
        raise NotImplementedError


class Sgd(Optimizer):
    """velocity = momentum * velocity + gradient."""

    @property
    def moment_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def emit_update(
        self, gradient: Vector, moments: Sequence[Vector], corrections: Sequence[Vector]
    ) -> tuple[Vector, Sequence[Vector]]:
        velocity = [fma(self.momentum, old, gradient) for old in moments]
        return velocity[0] if velocity else gradient, velocity


class Adam(Optimizer):
    """AdamW: the mean gradient over the root mean square gradient, both bias-corrected."""

    epsilon: ClassVar[float] = 1e-8

    @property
    def moment_names(self) -> tuple[str, ...]:
        return "first", "second"

    def compute_corrections(self, steps: NDArray[np.int64]) -> list[NDArray[np.float64]]:
        return [(1 - self.beta2 ** (steps + 1.0)) ** -0.5, *self.compute_numerator_weights(steps)]

    def compute_numerator_weights(self, steps: NDArray[np.int64]) -> list[NDArray[np.float64]]:
        """Return the factors of the first moment and of the current gradient in the numerator."""
        return [1 / (1 - self.momentum ** (steps + 1.0)), np.zeros(len(steps))]

    def emit_update(
        self, gradient: Vector, moments: Sequence[Vector], corrections: Sequence[Vector]
    ) -> tuple[Vector, Sequence[Vector]]:
        second_correction, first_weight, gradient_weight = corrections
        first = fma(1 - self.momentum, gradient - moments[0], moments[0])
        second = fma((1 - self.beta2) * gradient, gradient, self.beta2 * moments[1])
        numerator = fma(gradient_weight, gradient, first_weight * first)
        return numerator / fma(sqrt(second), second_correction, self.epsilon), (first, second)


class NAdam(Adam):
    """Adam with Nesterov momentum and PyTorch's momentum warm-up."""

    def compute_numerator_weights(self, steps: NDArray[np.int64]) -> list[NDArray[np.float64]]:
        def compute_momentum(step: NDArray[np.int64]) -> NDArray[np.float64]:
            return self.momentum * (1 - 0.5 * 0.96 ** ((step + 1) * 0.004))

        # After this many steps the product is below 1e-100 for any momentum.
        step_limit = 1000
        product = np.cumprod(compute_momentum(np.arange(step_limit + 1)))[np.minimum(steps, step_limit)]
        current, following = compute_momentum(steps), compute_momentum(steps + 1)
        return [following / (1 - product * following), (1 - current) / (1 - product)]


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": Sgd, "adam": Adam, "nadam": NAdam}
