"""The live view of a run."""

import time
from typing import TYPE_CHECKING, Protocol, override

from rich.console import Console, RenderableType
from rich.text import Text

from partrain.store.status import RunStatus, Stage
from partrain.training.observer import Observer, TrainingPlan
from partrain.views.formatting import escape_control_characters
from partrain.views.frame import STATE_COLORS, render_frame, render_progress_line, render_stages
from partrain.views.styled_lines import Line
from partrain.views.summaries import describe_dataset, describe_plan, describe_run_end
from partrain.views.tables import create_label_table
from partrain.views.time_left import TimeLeftEstimator

if TYPE_CHECKING:
    from partrain.data.summary import DatasetSummary

MAX_CPU_FRACTION = 0.01
"""The fraction of the training thread's time that rendering may use."""
MAX_FRAMES_PER_SECOND = 10


class Display(Protocol):
    """An output device with one replaceable frame. `console` gives its size in cells."""

    console: Console

    def update_frame(self, lines: list[Line]) -> None:
        """Replace the current frame with `lines`."""

    def print_message(self, message: RenderableType) -> None:
        """Print `message` permanently, above the frame."""

    def finalize_frame(self) -> None:
        """Make the current frame permanent, so that later output goes below it."""


class Monitor(Observer):
    """Renders a run's events on `display`, at a frame rate limited by MAX_CPU_FRACTION."""

    shows_progress = True

    def __init__(self, display: Display) -> None:
        self.display = display
        self.latest_status: RunStatus | None = None
        self.stages: tuple[Stage, ...] = ()
        self.active_progress: tuple[str, int, int, float | None] | None = None
        """The description, the completed and total counts, and the seconds left."""
        self.estimator = TimeLeftEstimator()
        self.next_frame_time = 0.0

    @override
    def on_stages(self, stages: tuple[Stage, ...]) -> None:
        if stages != self.stages:
            self.stages, self.active_progress, self.next_frame_time = stages, None, 0

    @override
    def on_progress(self, description: str, completed: int, total: int) -> None:
        progress = description, completed, total, self.estimator.estimate_seconds(description, completed, total)
        if not total and progress != self.active_progress:
            # Work without a total sends no further update.
            self.next_frame_time = 0
        self.active_progress = None if completed >= total > 0 else progress
        self._draw_frame_if_due()

    @override
    def on_summary(self, summary: DatasetSummary) -> None:
        self.display.update_frame([])
        self.display.print_message(create_label_table(describe_dataset(summary)))
        self.next_frame_time = 0

    @override
    def on_download(self, text: str) -> None:
        # The download draws its own progress bar where the frame was.
        self.display.update_frame([])
        self.on_note(text)

    @override
    def on_plan(self, plan: TrainingPlan) -> None:
        self.display.print_message(create_label_table(describe_plan(plan)))

    @override
    def on_status(self, status: RunStatus) -> None:
        self.latest_status, self.active_progress = status, None
        self._draw_frame_if_due()

    @override
    def on_epoch(self, status: RunStatus) -> None:
        self.on_status(status)

    @override
    def on_note(self, text: str) -> None:
        self.display.print_message(Text(f" {escape_control_characters(text)}", "yellow"))

    @override
    def on_finish(self, status: RunStatus) -> None:
        self.latest_status, self.active_progress = status, None
        self._draw_frame()
        self.display.finalize_frame()
        self.display.print_message(create_label_table(describe_run_end(status), f"bold {STATE_COLORS[status.state]}"))

    def close(self) -> None:
        """Stop updating the display. The last training frame stays visible; earlier progress is erased."""
        if self.latest_status is None:
            self.display.update_frame([])
        self.display.finalize_frame()

    def _draw_frame_if_due(self) -> None:
        if time.monotonic() >= self.next_frame_time:
            start_time = time.thread_time()
            self._draw_frame()
            interval = max((time.thread_time() - start_time) / MAX_CPU_FRACTION, 1 / MAX_FRAMES_PER_SECOND)
            # The 1 s limit keeps the first frame, which parses the network, from delaying the second.
            self.next_frame_time = time.monotonic() + min(interval, 1)

    def _draw_frame(self) -> None:
        width, height = self.display.console.size
        progress = [render_progress_line(*self.active_progress, width)] if self.active_progress else []
        if self.latest_status:
            lines = render_frame(self.latest_status, width, height - 1 - len(progress))
        else:
            lines = [render_stages(self.stages, "running", width)] if self.stages else []
        self.display.update_frame(lines + progress)
