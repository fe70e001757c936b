"""The snapshot of a run that the monitors display, stored as status.json."""

import os
import socket
import time
from dataclasses import dataclass, field
from typing import Literal

from partrain.models.serialization import StoredNode
from partrain.shapes import Shape
from partrain.store.history import Count, EpochMetrics, Seconds

type RunState = Literal["running", "finished", "stopped", "failed", "dead"]
"""A trainer reports the first four. A run is dead if its status is "running" but its trainer has exited."""


@dataclass(frozen=True)
class Stage:
    """One stage of a run, such as "compile". `seconds` is its duration, or None until it is complete."""

    name: str
    seconds: Seconds | None = None


@dataclass(frozen=True)
class Preparation:
    """The work before the first step: `completed` of `total` units of `description`. `total` is 0 if it is unknown."""

    description: str
    completed: Count
    total: Count


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """The progress of the run in the directory `run`. Fields named `records` count samples."""

    run: str
    state: RunState = "running"
    model: str
    """The layers in the notation, or the name of a pretrained model."""
    nodes: tuple[StoredNode, ...] = ()
    """The layers of a model that started from trained weights."""
    shape: Shape
    data: str = ""
    """The name of the dataset."""
    train_records: int = 0
    batch_size: int = 0
    recipe: str = ""
    """The other training options that the run uses, as command-line flags."""
    score_name: str = "accuracy"
    """The task's main metric, such as "mean IoU"."""

    stages: tuple[Stage, ...] = ()
    """The stages of this process, in order. The first that is not complete is the current one."""
    preparation: Preparation | None = None
    """Set until training starts. Such a status describes neither the model nor its metrics."""

    step: int = 0
    """The number of completed steps."""
    steps_per_epoch: int
    epochs: int
    seconds: float = 0.0
    """The elapsed time, summed over all resumes."""
    seconds_left: float | None = None
    records_per_second: float = 0.0

    history: tuple[EpochMetrics, ...] = ()
    """The completed epochs."""
    probe: EpochMetrics | None = None
    """The metrics of the linear probe, which is epoch 0."""
    losses: tuple[float, ...] = ()
    """The training loss, downsampled evenly over the completed steps."""
    accuracies: tuple[float, ...] = ()
    """The training accuracy at the same points; empty for regression."""
    rate: float = 0.0
    best_epoch: int | None = None
    """Counted from 1, or 0 for the linear probe."""

    worker_records: tuple[int, ...] = ()
    """The samples that each worker has computed, the master first."""
    rank_records: tuple[int, ...] = ()
    """The same per rank; empty without MPI."""
    exchange_seconds: float = 0.0

    saved_step: int | None = None
    saved_at: float | None = None
    """When the last checkpoint was written, as `time.time` gives it."""
    notes: tuple[str, ...] = ()
    """The most recent messages, oldest first."""

    pid: int = field(default_factory=os.getpid)
    host: str = field(default_factory=socket.gethostname)
    written_at: float = field(default_factory=time.time)

    @property
    def steps(self) -> int:
        """The number of steps in the complete run."""
        return self.epochs * self.steps_per_epoch
