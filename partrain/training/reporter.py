"""Sends a run's events to its observer, and its status to the run directory."""

import contextlib
import time
from collections import deque
from dataclasses import replace
from typing import override

from partrain.data.summary import DatasetSummary
from partrain.shapes import Shape
from partrain.store.run_directory import RunDirectory
from partrain.store.status import Preparation, RunStatus, Stage
from partrain.training.observer import Observer, TrainingPlan

_STATUS_INTERVAL_SECONDS = 0.2
_PUBLISH_INTERVAL_SECONDS = 0.5
_MAX_NOTES = 5


class Reporter(Observer):
    """Wraps `observer` and suppresses its OSErrors, so that a closed terminal or pipe does not end the run.

    The run's stages follow from the order of its events: progress before the summary is decoding, compilation starts
    with the summary, the probe with the plan, and training with the first status.
    """

    def __init__(self, observer: Observer) -> None:
        self.notes: deque[str] = deque(maxlen=_MAX_NOTES)
        """The most recent notes, oldest first."""
        self.run_directory: RunDirectory | None = None
        """Where to publish the status; None until the directory exists, and on ranks other than 0."""
        self._observer, self.shows_progress = observer, observer.shows_progress
        self._next_status_time = self._next_publish_time = self._stage_start_time = 0.0
        self._stage_seconds: dict[str, float] = {}
        """The duration of each completed stage."""
        self._remaining_stages: tuple[str, ...] = ()
        """The current stage, then those that are known to follow."""
        self._training_stage, self._input_shape = "train", Shape(0, 0, 0)

    @property
    def is_status_due(self) -> bool:
        """Whether it is time to build a status for `on_status`."""
        return time.monotonic() >= self._next_status_time

    @override
    def on_progress(self, description: str, completed: int, total: int) -> None:
        if not self._input_shape.size:
            self._start_stage("download" if description.startswith("Downloading") else "decode")
        elif self.run_directory and not self._next_status_time:
            status = RunStatus(
                run=str(self.run_directory.path),
                model="",
                shape=self._input_shape,
                steps_per_epoch=0,
                epochs=0,
                stages=self._list_stages(),
                preparation=Preparation(description, completed, total),
            )
            # Work without a total sends no further update.
            self._publish_status(status, force=not total)
        with contextlib.suppress(OSError):
            self._observer.on_progress(description, completed, total)

    @override
    def on_download(self, text: str) -> None:
        self._start_stage("download")
        with contextlib.suppress(OSError):
            self._observer.on_download(text)

    @override
    def on_plan(self, plan: TrainingPlan) -> None:
        self._training_stage = "fine-tune" if plan.epoch_count else "evaluate"
        with contextlib.suppress(OSError):
            self._observer.on_plan(plan)
        if plan.fits_probe or plan.cache_bytes:
            self._start_stage("probe" if plan.fits_probe else "frozen layers", self._training_stage)

    @override
    def on_summary(self, summary: DatasetSummary) -> None:
        self._input_shape = summary.shape
        with contextlib.suppress(OSError):
            self._observer.on_summary(summary)
        self._start_stage("compile")
        with contextlib.suppress(OSError):
            self._observer.on_progress("Compiling kernels", 0, 0)

    @override
    def on_note(self, text: str) -> None:
        self.notes.append(text)
        with contextlib.suppress(OSError):
            self._observer.on_note(text)

    @override
    def on_status(self, status: RunStatus) -> None:
        is_first = not self._next_status_time
        self._next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
        self._start_stage(self._training_stage)
        status = replace(status, stages=self._list_stages())
        self._publish_status(status, force=is_first)
        with contextlib.suppress(OSError):
            self._observer.on_status(status)

    @override
    def on_epoch(self, status: RunStatus) -> None:
        with contextlib.suppress(OSError):
            self._observer.on_epoch(replace(status, stages=self._list_stages()))

    @override
    def on_finish(self, status: RunStatus) -> None:
        if status.state == "finished":
            self._start_stage()
        status = replace(status, stages=self._list_stages())
        self._publish_status(status, force=True)
        with contextlib.suppress(OSError):
            self._observer.on_finish(status)

    def _start_stage(self, *names: str) -> None:
        """Complete the current stage, unless it is the first of `names`. The others are the stages that follow."""
        if names[:1] == self._remaining_stages[:1]:
            return
        now = time.monotonic()
        for name in self._remaining_stages[:1]:
            self._stage_seconds[name] = self._stage_seconds.get(name, 0) + now - self._stage_start_time
        self._remaining_stages, self._stage_start_time = names, now
        with contextlib.suppress(OSError):
            self._observer.on_stages(self._list_stages())

    def _list_stages(self) -> tuple[Stage, ...]:
        completed = (Stage(*item) for item in self._stage_seconds.items() if item[0] not in self._remaining_stages)
        return *completed, *map(Stage, self._remaining_stages)

    def _publish_status(self, status: RunStatus, *, force: bool) -> None:
        if self.run_directory and ((now := time.monotonic()) >= self._next_publish_time or force):
            start_time = time.thread_time()
            self.run_directory.write_status(status)
            # A status grows with the epoch count, so publishing is limited to a tenth of the time.
            self._next_publish_time = now + max(_PUBLISH_INTERVAL_SECONDS, 10 * (time.thread_time() - start_time))
