"""The information about a run that needs no data set, for `inspect` and the report."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any, Self

from partrain.store.checkpoint import Checkpoint
from partrain.store.history import EpochMetrics
from partrain.store.run_directory import RunDirectory, RunPath, find_checkpoint, read_checkpoint
from partrain.training.options import STORED_OPTIONS, Options, format_config, parse_stored_options
from partrain.views.formatting import format_count, format_duration
from partrain.views.summaries import LabeledText, describe_result, format_epoch_name, is_probe_result


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A run's display `name`, its `checkpoint` as read from `file`, and its current `state`."""

    name: str
    file: Path
    checkpoint: Checkpoint
    state: str

    @classmethod
    def from_run(cls, run: RunPath) -> Self:
        """Read `run`, a run directory or checkpoint file. A running or unfinished run's state is its status file's."""
        checkpoint, status = read_checkpoint(run), RunDirectory.from_run_path(run).read_status()
        state: str = checkpoint.progress.state
        if status and Path(run).is_dir():
            is_final = state == "unfinished" and not status.preparation
            state = status.state if is_final or status.state == "running" else state
        return cls(str(Path(run)), find_checkpoint(run), checkpoint, state)

    @property
    def epoch_number(self) -> int:
        """The epoch of the checkpoint's weights: the best for best.h5, otherwise the last. The linear probe is 0."""
        best_epoch = self.checkpoint.progress.best_epoch if self.checkpoint.moments is None else None
        return len(self.checkpoint.history.epochs) if best_epoch is None else best_epoch

    @property
    def is_probe(self) -> bool:
        """Whether the checkpoint's weights are those of a linear probe, which no epoch has changed."""
        return is_probe_result(self.checkpoint.history, self.epoch_number)

    @property
    def metrics(self) -> EpochMetrics | None:
        """The metrics of `epoch_number`."""
        return self.checkpoint.history.get_metrics(self.epoch_number)

    @property
    def config(self) -> str:
        """The settings as TOML for --config, escaped to printable ASCII so that any terminal shows them unchanged."""
        text = format_config({name: self.checkpoint.settings.get(name) for name in STORED_OPTIONS})
        return re.sub(r"[^\n -~]", lambda match: f"\\U{ord(match[0]):08x}", text)

    def describe_progress(self) -> list[LabeledText]:
        """Describe the run's state, duration, metrics, checkpoint file and weights digest."""
        checkpoint, progress = self.checkpoint, self.checkpoint.progress
        epoch_count = Options(**parse_stored_options(checkpoint.settings)).epochs
        completed = (
            f"{len(checkpoint.history.epochs):,} of {format_count(epoch_count, 'epoch')}, "
            f"step {progress.step:,} of {epoch_count * progress.steps_per_epoch:,}"
        )
        duration = format_duration(progress.seconds)
        if progress.train_seconds:
            throughput = sum(point.records for point in checkpoint.history.points) / progress.train_seconds
            duration += f", of which {format_duration(progress.train_seconds)} in steps, at {throughput:,.0f} samples/s"
        items = [("state", f"{self.state}: {completed}"), ("time", duration)]
        if origin := checkpoint.origin:
            trainable_count = sum(map(math.prod, checkpoint.graph.trainable_shapes.values()))
            items.append(("start", origin.source + (f", license {origin.license}" if origin.license else "")))
            items.append(("trainable", f"{trainable_count:,} of {checkpoint.graph.parameter_count:,} parameters"))
        if progress.best_epoch is not None:
            items.append(("best", format_epoch_name(progress.best_epoch)))
        items += describe_result(checkpoint.history, self.epoch_number, checkpoint.task.score_name)
        return [*items, ("file", str(self.file)), ("sha256", checkpoint.weights_sha256)]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `inspect --json` prints."""
        checkpoint, graph = self.checkpoint, self.checkpoint.graph
        layers = [
            {"name": node.title, "depth": node.depth, "input": node.input_shape, "output": node.output_shape}
            | {"parameters": node.parameter_count, "operations": node.flop_count, "frozen": node.is_frozen}
            for node in graph.layers
        ]
        return {
            "run": self.name,
            "file": str(self.file),
            "state": self.state,
            "epochs": len(checkpoint.history.epochs),
            "steps": checkpoint.progress.step,
            "steps_per_epoch": checkpoint.progress.steps_per_epoch,
            "best_epoch": checkpoint.progress.best_epoch,
            "seconds": checkpoint.progress.seconds,
            "scores": self.metrics and dataclasses.asdict(self.metrics),
            "weights_sha256": checkpoint.weights_sha256,
            "model": str(graph),
            "parameters": graph.parameter_count,
            "operations": graph.flop_count,
            "layers": layers,
            "classes": checkpoint.classes,
            "data": dataclasses.asdict(checkpoint.summary),
            "settings": checkpoint.settings,
            "config": self.config,
            "profile": [dataclasses.asdict(timing) for timing in checkpoint.progress.timings],
        }
