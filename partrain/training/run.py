"""The result of training."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partrain.store.checkpoint import Checkpoint
from partrain.store.history import EpochMetrics
from partrain.training.state import TrainingState

if TYPE_CHECKING:
    from partrain.training.model import Model


@dataclass(frozen=True, eq=False)
class Run:
    """A completed run."""

    path: Path
    """The run directory."""
    results: dict[str, Any] = field(repr=False)
    """The object that --json prints."""
    checkpoint: Checkpoint = field(repr=False)

    @cached_property
    def history(self) -> dict[str, list[float]]:
        """Each measured metric, with one value per epoch, by its name in metrics.h5."""
        epochs = self.checkpoint.history.epochs
        series = {metric.name: [getattr(epoch, metric.name) for epoch in epochs] for metric in fields(EpochMetrics)}
        return {
            name: [math.nan if value is None else value for value in values]
            for name, values in series.items()
            if not values or any(value is not None for value in values)
        }

    @cached_property
    def model(self) -> Model:
        """The model of the best epoch, which can be the linear probe, if samples select one. Else that of the last."""
        from partrain.training.model import Model

        return Model(self.checkpoint.best())


def build_results(
    path: Path, checkpoint: Checkpoint, state: TrainingState, sample_counts: list[list[int]]
) -> dict[str, Any]:
    """Return the object that --json prints. Held-out metrics are those of `checkpoint.best()`.

    `sample_counts[rank][worker]` is the number of samples that a worker trained on.
    """
    epochs, progress, summary = checkpoint.history.epochs, checkpoint.progress, checkpoint.summary
    last, best = checkpoint.history.get_metrics(), checkpoint.history.get_metrics(progress.best_epoch)
    worker_counts = [count for rank_counts in sample_counts for count in rank_counts]
    scores = {
        f"{name}_{checkpoint.task.score_key}": best and getattr(best, f"{name}_{checkpoint.task.history_key}")
        for name in ("validation", "test")
    }
    return {
        "run": str(path),
        "state": progress.state,
        "model": str(checkpoint.graph),
        "parameters": checkpoint.graph.parameter_count,
        "classes": list(checkpoint.classes),
        "train_records": summary.train_records,
        "validation_records": summary.validation_records,
        "test_records": summary.test_records,
        "validation_copy_count": summary.validation_copy_count,
        "test_copy_count": summary.test_copy_count,
        "epochs": len(epochs),
        "steps": progress.step,
        "best_epoch": progress.best_epoch,
        "train_loss": last and last.train_loss,
        "train_accuracy": last and last.train_accuracy,
        "validation_loss": best and best.validation_loss,
        "validation_accuracy": best and best.validation_accuracy,
        "test_loss": best and best.test_loss,
        "test_accuracy": best and best.test_accuracy,
        **scores,
        "weights_sha256": checkpoint.best().weights_sha256,
        "temperature": checkpoint.best().temperature,
        "seconds": progress.seconds,
        "records_per_second": state.samples_per_second,
        "workers": len(worker_counts),
        "worker_records": worker_counts,
        "ranks": len(sample_counts),
        "rank_records": [sum(rank_counts) for rank_counts in sample_counts],
        "exchange_seconds": state.engine.exchange_seconds,
        "exchange_bytes": state.engine.exchange_bytes,
    }
