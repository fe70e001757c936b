"""The training loop, which every rank runs."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from partrain.data.samples import DatasetSplit
from partrain.errors import DivergenceError, RunError
from partrain.models.presets import SMALL_SAMPLE_COUNT
from partrain.models.serialization import serialize_graph
from partrain.store.history import EpochMetrics
from partrain.store.status import RunState, RunStatus
from partrain.tasks.base import FloatArray
from partrain.tasks.calibration import Calibration
from partrain.training.calibration import estimate_statistics, measure_calibration
from partrain.training.checkpoint_writer import CheckpointWriter
from partrain.training.inference import measure_split
from partrain.training.options import format_recipe
from partrain.training.reporter import Reporter
from partrain.training.signals import SignalHandler
from partrain.training.state import TrainingState
from partrain_workers.ranks import Ranks

_POLL_INTERVAL_SECONDS = 0.06
"""How long the engine trains before the loop checks for signals, checkpoints and status updates."""


class _RankMessage(NamedTuple):
    """What each rank sends to all others once per iteration of the loop."""

    signal_number: int
    is_checkpoint_due: bool
    worker_sample_counts: list[int]
    notes: list[str]


class _EvaluationCancelledError(Exception):
    """A signal arrived during the evaluation at the end of an epoch."""


class TrainingLoop:
    """Advances `state`, saves it periodically through `writer`, and sends its status to `reporter`."""

    def __init__(
        self, state: TrainingState, writer: CheckpointWriter, ranks: Ranks, signals: SignalHandler, reporter: Reporter
    ) -> None:
        self.state = state
        self.sample_counts: list[list[int]] = []
        """The number of samples that each worker has trained on, indexed [rank][worker]."""
        self._writer, self._ranks, self._signals, self._reporter = writer, ranks, signals, reporter
        self._start_seconds = state.elapsed_seconds
        self._nodes = tuple(serialize_graph(state.spec.graph)) if state.spec.origin or state.spec.task.is_dense else ()
        self._loss_curve: tuple[float, ...] = ()
        self._accuracy_curve: tuple[float, ...] = ()

    def run_epochs(self) -> None:
        """Train until the run is complete or a signal arrives. Raise RunError after saving what can be saved."""
        state, writer, options = self.state, self._writer, self.state.spec.options
        try:
            while True:
                should_stop, should_save = self._synchronize_ranks()
                if should_stop or state.completion != "unfinished":
                    return
                if should_save:
                    writer.write_periodic_checkpoint(state, self._reporter)
                self._report_status()
                if state.history.open.steps < state.spec.steps_per_epoch:
                    self.train_steps(min(_POLL_INTERVAL_SECONDS, writer.interval_seconds))
                else:
                    with contextlib.suppress(_EvaluationCancelledError):
                        self._close_epoch()
        except DivergenceError as error:
            # The weights before the failed step are finite but unusable, so they must not replace the checkpoint.
            hint = f"Start again with a lower --lr than {options.lr:g}"
            if options.normalize == "none":
                hint += ", or with --normalize standard"
            error.args = (f"{error} {hint}. {writer.describe_last_checkpoint()}",)
            raise
        except MemoryError:
            writer.try_write(state)
            raise
        except RunError as error:
            # Other ranks have not seen this error, so a collective write would deadlock.
            writer.try_write(state)
            raise RunError(f"{error}\n{writer.describe_last_checkpoint()} {writer.resume_hint}") from None

    def train_steps(self, seconds: float) -> None:
        """Run at least one step, for about `seconds`, and not past the end of the epoch."""
        state, start_time = self.state, time.monotonic()
        steps = state.engine.train(state.step, seconds)
        state.train_seconds += time.monotonic() - start_time
        if scaling := state.spec.target_scaling:
            steps = steps._replace(loss_sums=steps.loss_sums * scaling.loss_factor)
        state.history.add_steps(*(values.tolist() for values in steps))
        state.step += len(steps.loss_sums)

    @contextlib.contextmanager
    def report_final_status(self) -> Iterator[None]:
        """On exit, report the run as finished, stopped (KeyboardInterrupt) or failed (any other exception)."""
        run_state: RunState = "failed"
        try:
            yield
            run_state = "finished"
        except KeyboardInterrupt:
            run_state = "stopped"
            raise
        finally:
            self._reporter.on_finish(self._build_status(run_state))

    def _synchronize_ranks(self) -> tuple[bool, bool]:
        """Return whether to stop and whether to save. One all-gather gives every rank the same decision."""
        is_root, notes = self._ranks.rank == 0, self._reporter.notes
        forwarded_notes = [] if is_root else [notes.popleft() for _ in range(len(notes))]
        worker_counts = list(self.state.engine.worker_sample_counts)
        messages = self._ranks.gather(
            _RankMessage(self._signals.received, self._writer.is_due, worker_counts, forwarded_notes)
        )
        # The first exchange carries start-up notes, which duplicate those of rank 0.
        if is_root and self.sample_counts:
            for rank, message in enumerate(messages):
                for note in message.notes:
                    self._reporter.on_note(f"Rank {rank}: {note}")
        self.sample_counts = [message.worker_sample_counts for message in messages]
        if signal_number := max(message.signal_number for message in messages):
            self._signals.received = self._signals.received or signal_number
        return bool(signal_number), messages[0].is_checkpoint_due

    def _close_epoch(self) -> None:
        """Evaluate the held-out splits and record the epoch. If cancelled, a repetition gives the same result."""
        state, task, history = self.state, self.state.spec.task, self.state.history
        inputs, options = state.inputs, state.spec.options
        # A constant schedule can be extended to the same result, so its last epoch must be treated like any other.
        is_extensible = options.schedule == "constant"
        is_last = len(history.epochs) + 1 == options.epochs and not is_extensible
        can_be_result = is_last or is_extensible or bool(inputs.validation)
        calibration = self._calibrate_model(is_last) if can_be_result else Calibration()
        state.engine.set_temperature(calibration.temperature or 1.0)
        validation_loss, validation_score = self._evaluate_split(inputs.validation)
        test_loss, test_score = self._evaluate_split(inputs.test)
        holdout_losses = None
        if inputs.holdout and can_be_result:
            holdout_losses = measure_split(state.engine, state.spec, inputs.holdout, self._poll_evaluation).losses
        epoch = EpochMetrics(
            train_loss=history.open.loss,
            train_accuracy=history.open.accuracy if task.has_accuracy else None,
            seconds=state.elapsed_seconds - state.closed_epoch_seconds,
            test_loss=test_loss,
            validation_loss=validation_loss,
            **{f"test_{task.history_key}": test_score, f"validation_{task.history_key}": validation_score},
        )
        state.closed_epoch_seconds += epoch.seconds
        state.calibration = calibration
        history.close_epoch(epoch)
        if validation_loss is not None:
            key = task.get_selection_key(validation_loss, validation_score)
            best = None if state.best_epoch is None else history.get_metrics(state.best_epoch)
            is_best = not best or key > task.get_selection_key(
                best.validation_loss or 0.0, best.validation_accuracy or best.validation_score
            )
        else:
            is_best = holdout_losses is not None and self._compare_on_holdout(holdout_losses)
        if is_best:
            state.best_epoch, state.best_weights = len(history.epochs), state.read_weights()
            state.best_calibration, state.best_holdout_losses = calibration, holdout_losses
        self._reporter.on_epoch(self._build_status(update_curves=False))

    def _compare_on_holdout(self, losses: FloatArray) -> bool:
        """Return whether the weights with the calibrated `losses` on the holdout replace the best ones, and say so."""
        state, best_losses = self.state, self.state.best_holdout_losses
        if best_losses is None or best_losses.shape != losses.shape:
            return True
        # With enough samples training usually beats the probe, so a difference within one standard error is noise.
        with np.errstate(invalid="ignore"):
            differences = np.subtract(losses, best_losses, dtype=np.float64)
            is_small = len(state.spec.dataset.train) < SMALL_SAMPLE_COUNT
            is_best = bool(differences.mean() <= (0 if is_small else differences.std() / math.sqrt(len(losses))))
        previous = f"epoch {state.best_epoch}" if state.best_epoch else "the linear probe"
        current = f"epoch {len(state.history.epochs)}"
        remark = ", which is within one standard error" if is_best and differences.mean() > 0 else ""
        self._reporter.on_note(
            f"The loss on {len(losses):,} held-out training samples is {losses.mean():.4g} for {current} and "
            f"{best_losses.mean():.4g} for {previous}{remark}, so the result is {current if is_best else previous}."
        )
        return is_best

    def _calibrate_model(self, is_last: bool) -> Calibration:
        """Estimate the statistics of the weights at the end of an epoch, and return their calibration."""
        state, spec, engine, epoch_index = (
            self.state,
            self.state.spec,
            self.state.engine,
            len(self.state.history.epochs),
        )
        if any(state.calibration) and not spec.options.lr:
            # The weights are still those that the calibration was fitted to, on samples that they had not seen.
            return state.calibration
        # A forward pass costs a third of a training step, so each of the two passes adds about 1.5% to the run.
        budget = len(spec.dataset.train) * (spec.options.epochs if is_last else 1) // 24
        if spec.estimates_statistics:
            estimate_statistics(spec, engine, epoch_index, min(max(budget, 512 if is_last else 128), 4096))
        sample_count = min(max(budget, 256), 2048)
        return measure_calibration(spec, engine, state.inputs, epoch_index, sample_count)

    def _evaluate_split(self, split: DatasetSplit | None) -> tuple[float | None, float | None]:
        """Return the mean loss and the task's main score, or None for each that is undefined."""
        if not split or split.targets is None:
            return None, None
        engine = self.state.engine
        loss, score, _ = measure_split(engine, self.state.spec, split, self._poll_evaluation)
        if not math.isfinite(loss):
            # Training samples tell weights that diverged in the last step from an extreme held-out sample.
            train = self.state.inputs.train
            if not math.isfinite(measure_split(engine, self.state.spec, replace(train, index=train.index[:64])).loss):
                raise DivergenceError(self.state.step - 1)
            note = f"The {split.name} loss is not finite, and is not recorded. Remove the extreme {split.name} samples."
            if note not in self._reporter.notes:
                self._reporter.on_note(note)
            return None, None
        return loss, score

    def _poll_evaluation(self, _sample_count: int) -> None:
        # Evaluation is collective, so one of several ranks cannot cancel it.
        if self._signals.received and self._ranks.size == 1:
            raise _EvaluationCancelledError
        self._report_status()

    def _report_status(self) -> None:
        if self._reporter.is_status_due:
            self._reporter.on_status(self._build_status())

    def _build_status(self, run_state: RunState = "running", *, update_curves: bool = True) -> RunStatus:
        """Without `update_curves`, reuse the previous curves: building them can take longer than a small epoch."""
        state, spec, points = self.state, self.state.spec, self.state.history.points
        if update_curves:
            self._loss_curve = tuple(point.loss for point in points)
            self._accuracy_curve = tuple(point.accuracy for point in points) if spec.task.has_accuracy else ()
        steps_done = state.step - state.initial_progress.step
        steps_left = spec.options.epochs * spec.steps_per_epoch - state.step
        process_seconds = state.elapsed_seconds - self._start_seconds
        return RunStatus(
            run=str(self._writer.path),
            state=run_state,
            model=str(spec.graph),
            nodes=self._nodes,
            shape=spec.graph.input_shape,
            data=Path(spec.summary.source).name,
            train_records=spec.summary.train_records,
            batch_size=spec.options.batch_size,
            recipe=format_recipe(spec.options),
            score_name=spec.task.score_name,
            step=state.step,
            steps_per_epoch=spec.steps_per_epoch,
            epochs=spec.options.epochs,
            seconds=state.elapsed_seconds,
            seconds_left=process_seconds * steps_left / steps_done if steps_done else None,
            records_per_second=state.samples_per_second,
            history=tuple(state.history.epochs),
            probe=state.history.probe,
            losses=self._loss_curve,
            accuracies=self._accuracy_curve,
            rate=points[-1].rate if points else 0.0,
            best_epoch=state.best_epoch,
            worker_records=tuple(state.engine.worker_sample_counts),
            rank_records=tuple(map(sum, self.sample_counts)) if self._ranks.size > 1 else (),
            exchange_seconds=state.engine.exchange_seconds,
            saved_step=self._writer.saved_step,
            saved_at=self._writer.saved_at,
            notes=tuple(self._reporter.notes),
        )
