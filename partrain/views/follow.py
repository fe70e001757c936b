"""Polls the run directory of a run that another process trains. Never writes to it."""

import shlex
import time
from dataclasses import astuple, replace

from partrain.models.serialization import serialize_graph
from partrain.store import lock
from partrain.store.run_directory import RunDirectory, RunPath, read_checkpoint
from partrain.store.status import RunStatus
from partrain.training.observer import Observer
from partrain.training.options import Options, parse_stored_options

POLL_SECONDS = 0.25


def follow_run(run: RunPath, observer: Observer) -> None:
    """Send `observer` the events of `run`, a run directory or checkpoint, until its state is not "running"."""
    run_directory, previous_status = RunDirectory.from_run_path(run), None
    while True:
        # The lock is tested first: a status read after the trainer released it is final.
        is_locked = lock.is_locked(run_directory.path)
        status = run_directory.read_status()
        if status and status.preparation and status.state == "running":
            observer.on_stages(status.stages)
            observer.on_progress(*astuple(status.preparation))
        elif not status or status.preparation or (is_locked and status.state != "running" and not previous_status):
            if not is_locked:
                return observer.on_finish(_read_status_from_checkpoint(run))
            observer.on_progress("Waiting for the trainer to start", 0, 0)
        else:
            status = replace(status, run=str(run_directory.path))
            _send_new_events(observer, previous_status, status)
            if status.state != "running":
                observer.on_finish(status)
                if status.state in ("stopped", "dead"):
                    observer.on_note(f"To continue: partrain --resume {shlex.quote(status.run)}")
                return None
            previous_status = status
        time.sleep(POLL_SECONDS)


def _send_new_events(observer: Observer, previous_status: RunStatus | None, status: RunStatus) -> None:
    observer.on_status(status)
    epoch_count = len(status.history)
    reported_count = len(previous_status.history) if previous_status else max(epoch_count - 1, 0)
    for epoch_number in range(reported_count + 1, epoch_count + 1):
        seconds_left = status.seconds_left if epoch_number == epoch_count and status.state == "running" else None
        observer.on_epoch(replace(status, history=status.history[:epoch_number], seconds_left=seconds_left))
    for note in status.notes:
        if not previous_status or note not in previous_status.notes:
            observer.on_note(note)


def _read_status_from_checkpoint(run: RunPath) -> RunStatus:
    """Reconstruct the status of a run without a status file, such as a checkpoint copied out of its directory."""
    checkpoint = read_checkpoint(run, prefer_best=False)
    progress, history = checkpoint.progress, checkpoint.history
    options = Options(**parse_stored_options(checkpoint.settings))
    return RunStatus(
        run=str(run),
        state="stopped" if progress.state == "unfinished" else "finished",
        model=str(checkpoint.graph),
        nodes=tuple(serialize_graph(checkpoint.graph)),
        shape=checkpoint.graph.input_shape,
        data=checkpoint.summary.source,
        train_records=checkpoint.summary.train_records,
        batch_size=options.batch_size,
        score_name=checkpoint.task.score_name,
        step=progress.step,
        steps_per_epoch=progress.steps_per_epoch,
        epochs=options.epochs,
        seconds=progress.seconds,
        history=tuple(history.epochs),
        probe=history.probe,
        losses=tuple(point.loss for point in history.points),
        accuracies=tuple(point.accuracy for point in history.points if checkpoint.task.has_accuracy),
        best_epoch=progress.best_epoch,
        saved_step=progress.step,
    )
