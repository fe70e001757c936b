"""Everything besides the data and the model that determines what training computes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from partrain.ops.augmentation import Augmentation
from partrain.ops.optimizers import Optimizer

type Schedule = Callable[[NDArray[np.int64], int], NDArray[np.float64]]
"""From step indices and the total number of steps to the learning rate as a fraction of its peak."""


def _anneal_cosine(start: float, end: float, progress: NDArray[np.float64]) -> NDArray[np.float64]:
    return end + (start - end) / 2 * (np.cos(np.pi * progress) + 1)


def _compute_one_cycle(steps: NDArray[np.int64], step_count: int) -> NDArray[np.float64]:
    """The rate of PyTorch's OneCycleLR: up from 1/25 for 30% of the steps, then down to 1/250,000."""
    peak = 0.3 * step_count - 1
    rise, fall = (
        _anneal_cosine(1 / 25, 1, steps / peak),
        _anneal_cosine(1, 1 / 25e4, (steps - peak) / (step_count - 1 - peak)),
    )
    return np.where(steps <= peak, rise, fall)


SCHEDULES: dict[str, Schedule] = {
    "constant": lambda steps, _: np.ones(len(steps)),
    "cosine": lambda steps, step_count: _anneal_cosine(1, 0, steps / step_count),
    "one-cycle": _compute_one_cycle,
}


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a run. `learning_rate` is the peak of `schedule`, a key of SCHEDULES."""

    optimizer: Optimizer
    learning_rate: float
    schedule: str
    batch_size: int
    epoch_count: int
    seed: int = 0
    augmentations: tuple[Augmentation, ...] = ()

    def count_steps_per_epoch(self, sample_count: int) -> int:
        """Return the number of batches of `sample_count` samples; the last may be short."""
        return -(-sample_count // self.batch_size)

    def compute_learning_rates(self, steps: NDArray[np.int64], sample_count: int) -> NDArray[np.float64]:
        """Return the learning rate at each of `steps`, counted from 0, in a run on `sample_count` samples."""
        step_count = self.epoch_count * self.count_steps_per_epoch(sample_count)
        return self.learning_rate * SCHEDULES[self.schedule](steps, step_count)

    def shuffle_samples(self, epoch: int, sample_count: int) -> NDArray[np.int64]:
        """Return the order in which `epoch` visits the training samples."""
        return np.random.default_rng([1, self.seed, epoch]).permutation(sample_count)

    def compute_epoch_key(self, epoch: int) -> int:
        """Return the 64-bit key from which the kernels derive the dropout and augmentation of `epoch`."""
        return int(np.random.default_rng([2, self.seed, epoch]).integers(2**63))
