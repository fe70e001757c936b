"""Writes a run's checkpoints, and tracks which one is on disk."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from partrain.errors import RunError
from partrain.store.checkpoint import Checkpoint
from partrain.store.run_directory import RunDirectory
from partrain.training.observer import Observer
from partrain.training.signals import SignalHandler
from partrain.training.state import TrainingState, build_checkpoint
from partrain_workers.ranks import Ranks

_RETRY_SECONDS = 5.0
_DEFAULT_INTERVAL_SECONDS = 30.0
_MIN_INTERVAL_PER_SAVE_TIME = 35
"""Keeps the default schedule's saves under 3% of the run on any disk."""


class CheckpointWriter:
    """Rank 0 writes to `run_directory`. All ranks must call `write_periodic_checkpoint` and `write_checkpoint`.

    `run_directory` is None on the other ranks. `saved_step` is the step of the checkpoint that is already on disk, if
    any. `interval_seconds` is --checkpoint-every. `format_resume_hint` tells the user how to resume the run at a path;
    after each write its result becomes part of the message of `signals`.
    """

    def __init__(
        self,
        run_directory: RunDirectory | None,
        saved_step: int | None,
        interval_seconds: float | None,
        format_resume_hint: Callable[[Path], str],
        ranks: Ranks,
        signals: SignalHandler,
    ) -> None:
        self.run_directory, self.saved_step, self._format_resume_hint = run_directory, saved_step, format_resume_hint
        self._has_default_interval = interval_seconds is None
        self.interval_seconds = _DEFAULT_INTERVAL_SECONDS if interval_seconds is None else interval_seconds
        self._synchronized_path: Path = ranks.broadcast(run_directory.path if run_directory else Path())
        self.saved_at: float | None = None
        """The Unix time of this process's last successful write."""
        self._ranks, self._signals = ranks, signals
        self._next_write_time = -math.inf
        self._write_error = ""

    @property
    def path(self) -> Path:
        """The current location of the run directory. Other ranks than 0 have that of the last write."""
        return self.run_directory.path if self.run_directory else self._synchronized_path

    @property
    def resume_hint(self) -> str:
        """The command that resumes the run."""
        return self._format_resume_hint(self.path)

    @property
    def is_due(self) -> bool:
        """Whether it is time for a periodic checkpoint. Only rank 0's value counts."""
        return time.monotonic() >= self._next_write_time

    def write_periodic_checkpoint(self, state: TrainingState, observer: Observer) -> None:
        """Save `state`. A failure is reported to `observer` and retried later, so that training continues."""
        previous_error, previous_path, start_time = self._write_error, self._synchronized_path, time.monotonic()
        self.try_write(state)
        interval = self.interval_seconds
        if self._has_default_interval:
            interval = max(interval, _MIN_INTERVAL_PER_SAVE_TIME * (time.monotonic() - start_time))
        self._synchronize_result()
        if self._ranks.rank == 0 and self._synchronized_path != previous_path:
            observer.on_note(f"{previous_path} was moved or deleted. Saving continues in {self._synchronized_path}.")
        self._next_write_time = time.monotonic() + (min(interval, _RETRY_SECONDS) if self._write_error else interval)
        if self._ranks.rank == 0 and self._write_error != previous_error:
            failure = (
                f"Cannot save in {self.path}: {self._write_error}. Training goes on, and the save will be retried."
            )
            observer.on_note(failure if self._write_error else "Saving works again.")

    def write_checkpoint(self, state: TrainingState) -> Checkpoint:
        """Save `state` as the final checkpoint and return it. Raise RunError on all ranks if the write fails."""
        checkpoint = self.try_write(state)
        self._synchronize_result()
        if self._write_error:
            raise RunError(f"The final save failed: {self._write_error}. {self.describe_last_checkpoint()}")
        return checkpoint

    def try_write(self, state: TrainingState) -> Checkpoint:
        """Return a checkpoint of `state`, which rank 0 also tries to save. Does not communicate with other ranks."""
        checkpoint = build_checkpoint(state)
        if self.run_directory:
            try:
                self.run_directory.save(checkpoint)
            except OSError as error:
                self._write_error = error.strerror or repr(error)
            else:
                self._write_error, self.saved_step, self.saved_at = "", state.step, time.time()
                self._signals.hint = f"Saved at step {state.step:,}. {self.resume_hint}"
        return checkpoint

    def describe_last_checkpoint(self) -> str:
        """Return a sentence for error messages that says which step is on disk."""
        if self.saved_step is None:
            return f"There is no checkpoint in {self.path}."
        return f"The last good checkpoint, of step {self.saved_step:,}, is kept in {self.path}."

    def _synchronize_result(self) -> None:
        result = self._write_error, self.saved_step, self.path
        self._write_error, self.saved_step, self._synchronized_path = self._ranks.broadcast(result)
