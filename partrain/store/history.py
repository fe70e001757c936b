"""A run's training metrics. They depend only on the steps, not on where the run was interrupted."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Self

from msgspec import Meta

MAX_POINTS = 1024

type Count = Annotated[int, Meta(ge=0, le=2**50)]
type Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
"""These ranges are checked when a file is read."""


@dataclass(frozen=True)
class EpochMetrics:
    """One epoch's metrics. A metric is None if its split is empty or the task does not define it."""

    train_loss: float
    train_accuracy: float | None
    seconds: Seconds
    test_loss: float | None = None
    test_accuracy: float | None = None
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    test_score: float | None = None
    """The main metric of a task that has no accuracy: see `Task.score_name`."""
    validation_score: float | None = None


@dataclass
class StepTotals:
    """Sums over `steps` consecutive steps: samples (`records`), loss, correct predictions and learning rates."""

    steps: Count = 0
    records: Count = 0
    loss_sum: float = 0.0
    correct: Count = 0
    rate_sum: float = 0.0

    def __add__(self, other: Self) -> StepTotals:
        return StepTotals(
            self.steps + other.steps,
            self.records + other.records,
            self.loss_sum + other.loss_sum,
            self.correct + other.correct,
            self.rate_sum + other.rate_sum,
        )

    def add_step(self, loss: float, correct_count: int, sample_count: int, learning_rate: float) -> None:
        """Accumulate one step. `loss` is the sum over its `sample_count` samples."""
        self.steps += 1
        self.records += sample_count
        self.loss_sum += loss
        self.correct += correct_count
        self.rate_sum += learning_rate

    @property
    def loss(self) -> float:
        """The mean loss per sample."""
        return self.loss_sum / max(self.records, 1)

    @property
    def accuracy(self) -> float:
        """The fraction of samples that were classified correctly."""
        return self.correct / max(self.records, 1)

    @property
    def rate(self) -> float:
        """The mean learning rate per step."""
        return self.rate_sum / max(self.steps, 1)


@dataclass
class History:
    """The metrics of every completed epoch, and a downsampled series of the training steps."""

    epochs: list[EpochMetrics] = field(default_factory=list)
    open: StepTotals = field(default_factory=StepTotals)
    """The totals of the current epoch."""
    points: list[StepTotals] = field(default_factory=list)
    """One point per `stride` steps. Adjacent points are merged so that there are at most MAX_POINTS."""
    stride: int = 1
    probe: EpochMetrics | None = None
    """The metrics of the linear probe that the head started from, if any. It counts as epoch 0."""

    def get_metrics(self, epoch_number: int | None = None) -> EpochMetrics | None:
        """Return the metrics of epoch `epoch_number`, by default of the last. None if there are none."""
        return [self.probe, *self.epochs][-1 if epoch_number is None else epoch_number]

    @property
    def point_steps(self) -> list[int]:
        """The number of completed steps at the end of each point."""
        return list(itertools.accumulate(point.steps for point in self.points))

    def add_steps(
        self,
        losses: Iterable[float],
        correct_counts: Iterable[int],
        sample_counts: Iterable[int],
        learning_rates: Iterable[float],
    ) -> None:
        """Append steps. Each argument has one Python number per step; a loss is the sum over the step's samples."""
        for step in zip(losses, correct_counts, sample_counts, learning_rates, strict=True):
            if not self.points or self.points[-1].steps == self.stride:
                if len(self.points) == MAX_POINTS:
                    self.points = [first + second for first, second in itertools.batched(self.points, 2, strict=True)]
                    self.stride *= 2
                self.points.append(StepTotals())
            self.points[-1].add_step(*step)
            self.open.add_step(*step)

    def close_epoch(self, epoch: EpochMetrics) -> None:
        """Append the metrics of the completed `epoch`, and reset the totals of the current epoch."""
        self.epochs.append(epoch)
        self.open = StepTotals()
