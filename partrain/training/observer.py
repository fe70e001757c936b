"""The events that a run sends to its views."""

import sys
from typing import TYPE_CHECKING, NamedTuple, override

if TYPE_CHECKING:
    from partrain.data.summary import DatasetSummary
    from partrain.store.status import RunStatus, Stage


class TrainingPlan(NamedTuple):
    """What a run does with the trained model `source`."""

    source: str
    license: str | None
    parameter_count: int
    trainable_count: int
    fits_probe: bool
    epoch_count: int
    """0 if the learning rate is."""
    has_fallback: bool
    holdout_count: int
    cache_bytes: int
    flop_count: float
    """Of all the work that is left."""
    flops_per_second: float
    """An assumption, not a measurement."""


class Observer:
    """Each handler does nothing unless a view overrides it. All are called from the training thread."""

    shows_progress = False
    """Whether libraries may draw their own progress bars on stderr."""

    def on_download(self, text: str) -> None:
        """Receive a one-line notice before a model is downloaded."""

    def on_plan(self, plan: TrainingPlan) -> None:
        """Receive the plan of a run that starts from trained weights, once, before its work begins."""

    def on_stages(self, stages: tuple[Stage, ...]) -> None:
        """Receive `RunStatus.stages` whenever a stage starts."""

    def on_progress(self, description: str, completed: int, total: int) -> None:
        """Receive the progress of reading, decoding, downloading or predicting. `total` is 0 if it is unknown."""

    def on_summary(self, summary: DatasetSummary) -> None:
        """Receive the description of the dataset, once, before training."""

    def on_status(self, status: RunStatus) -> None:
        """Receive the status before the first step, then a few times per second."""

    def on_epoch(self, status: RunStatus) -> None:
        """Receive the status after an epoch has been evaluated."""

    def on_note(self, text: str) -> None:
        """Receive a one-line message for the user."""

    def on_finish(self, status: RunStatus) -> None:
        """Receive the final status, whose state is finished, stopped or failed."""


class DownloadNotifier(Observer):
    """Writes only the notice of a download to stderr, and allows its progress bar if `shows_progress`."""

    def __init__(self, *, shows_progress: bool) -> None:
        self.shows_progress = shows_progress

    @override
    def on_download(self, text: str) -> None:
        # The license is text from the model's publisher.
        print(ascii(text)[1:-1], file=sys.stderr)
