"""The plain-text view for files and pipes: one line per epoch."""

import time
from typing import TYPE_CHECKING, TextIO, override

from partrain.training.observer import Observer, TrainingPlan
from partrain.views.formatting import escape_control_characters, format_duration
from partrain.views.progress_stream import ProgressStream
from partrain.views.summaries import (
    LabeledText,
    describe_dataset,
    describe_plan,
    describe_run_end,
    describe_run_start,
    format_epoch_line,
)
from partrain.views.time_left import TimeLeftEstimator

if TYPE_CHECKING:
    from partrain.data.summary import DatasetSummary
    from partrain.store.status import RunStatus

PROGRESS_INTERVAL_SECONDS = 10
"""Progress before training is logged only after this long without output."""


class LogObserver(Observer):
    """Writes a run's events to `stream` as lines without control characters."""

    shows_progress = True

    def __init__(self, stream: TextIO) -> None:
        self.stream = ProgressStream(stream)
        self.last_write_time = time.monotonic()
        self.is_training = False
        self.estimator = TimeLeftEstimator()

    @override
    def on_progress(self, description: str, completed: int, total: int) -> None:
        seconds_left = self.estimator.estimate_seconds(description, completed, total)
        if not self.is_training and time.monotonic() - self.last_write_time > PROGRESS_INTERVAL_SECONDS:
            remaining = "" if seconds_left is None else f", {format_duration(seconds_left)} left"
            self.on_note(f"{description}: {completed / total:.0%}{remaining}" if total else description)

    @override
    def on_summary(self, summary: DatasetSummary) -> None:
        self._write_items(describe_dataset(summary))

    @override
    def on_download(self, text: str) -> None:
        self.on_note(text)

    @override
    def on_plan(self, plan: TrainingPlan) -> None:
        self._write_items(describe_plan(plan))

    @override
    def on_status(self, status: RunStatus) -> None:
        if not self.is_training:
            self.is_training = True
            self._write_items(describe_run_start(status))

    @override
    def on_epoch(self, status: RunStatus) -> None:
        self.on_note(format_epoch_line(status))

    @override
    def on_note(self, text: str) -> None:
        self.stream.write(escape_control_characters(text) + "\n")
        self.last_write_time = time.monotonic()

    @override
    def on_finish(self, status: RunStatus) -> None:
        self._write_items(describe_run_end(status))

    def _write_items(self, items: list[LabeledText]) -> None:
        for label, text in items:
            self.on_note(f"{label}: {text}")
