"""The mutable state of a run, and its conversion to and from a checkpoint."""

import itertools
import math
import time
from collections import defaultdict
from dataclasses import astuple, replace
from typing import Literal

from partrain.engine.engine import Engine
from partrain.ir.parameters import Weights
from partrain.models.decoder import adjust_initial_weights, count_backbone_nodes
from partrain.models.pretrained import find_head
from partrain.models.weights import create_initial_weights
from partrain.store.checkpoint import Checkpoint, Timing, TrainingProgress
from partrain.store.history import History
from partrain.tasks.base import FloatArray
from partrain.tasks.calibration import Calibration
from partrain.training.activations import ModelInputs
from partrain.training.adaptation import AdaptedModel
from partrain.training.spec import RunSpec


class TrainingState:
    """The counters and metrics of a run. `engine` holds the weights and optimizer moments of `inputs.graph`.

    Everything but the timings is a function of `step`, and therefore equal on all ranks.
    """

    def __init__(
        self, spec: RunSpec, engine: Engine, inputs: ModelInputs, progress: TrainingProgress, history: History
    ) -> None:
        self.spec, self.engine, self.history = spec, engine, history
        self.inputs = inputs
        """What `engine` computes: `spec.inputs`, or the layers after the frozen ones with their cached inputs."""
        self.initial_progress = progress
        """The progress when this process started or resumed the run."""
        self.step, self.train_seconds = progress.step, progress.train_seconds
        self.best_epoch = progress.best_epoch
        self.best_weights: Weights | None = None
        self.best_holdout_losses: FloatArray | None = None
        self._cached_layer_weights: Weights = {}
        self.calibration = self.best_calibration = Calibration()
        self.closed_epoch_seconds = sum(epoch.seconds for epoch in (history.probe, *history.epochs) if epoch)
        self._start_time = time.monotonic()

    def write_weights(self, weights: Weights, moments: dict[str, Weights] | None = None) -> None:
        """Set all tensors of the model, and the optimizer's state: `moments`, or zeros."""
        self._cached_layer_weights = {
            name: weights[name] for name in weights.keys() - self.inputs.graph.parameters.keys()
        }
        self.engine.write_weights(weights, moments)

    def read_weights(self) -> Weights:
        """Return all tensors of the model. Those that training changes are copies."""
        weights = self._cached_layer_weights | self.engine.read_weights()
        return {name: weights[name] for name in self.spec.graph.parameters}

    @property
    def elapsed_seconds(self) -> float:
        """The wall time of the run, including the time before it was resumed."""
        return self.initial_progress.seconds + time.monotonic() - self._start_time

    @property
    def samples_per_second(self) -> float:
        """The mean throughput of all training steps."""
        sample_count = len(self.history.epochs) * len(self.inputs.train) + self.history.open.records
        return sample_count / self.train_seconds if self.train_seconds else 0.0

    @property
    def completion(self) -> Literal["unfinished", "finished", "stopped early"]:
        """Whether the run has reached `--epochs` or exhausted `--patience`."""
        epoch_count = len(self.history.epochs)
        if epoch_count >= self.spec.options.epochs:
            return "finished"
        if self.best_epoch is not None and epoch_count - self.best_epoch >= (self.spec.options.patience or math.inf):
            return "stopped early"
        return "unfinished"


def create_state(spec: RunSpec, engine: Engine, inputs: ModelInputs, start: AdaptedModel | None) -> TrainingState:
    """Load the weights of `start`, and seeded random ones for all that it lacks. Return the state at step 0."""
    state = TrainingState(spec, engine, inputs, TrainingProgress(steps_per_epoch=spec.steps_per_epoch), History())
    graph = spec.graph
    if start:
        head = graph.nodes[count_backbone_nodes(graph) :] if spec.task.is_dense else filter(None, [find_head(graph)])
        graph = replace(graph, nodes=tuple(head) if start.has_new_head else ())
        if not start.has_new_head and (spec.calibrates or start.base.thresholds):
            state.calibration = Calibration(start.base.temperature, start.base.thresholds)
    # NumPy's random streams can differ between versions, and so between hosts.
    weights = engine.ranks.broadcast({} if engine.ranks.rank else create_initial_weights(graph, spec.options.seed))
    if spec.task.is_dense and weights:
        weights = adjust_initial_weights(spec.graph, weights, spec.summary.counts)
    state.write_weights((start.weights if start else {}) | weights)
    return state


def restore_state(spec: RunSpec, engine: Engine, inputs: ModelInputs, checkpoint: Checkpoint) -> TrainingState:
    """Load the weights and moments of `checkpoint` into `engine`, and return the state at its step."""
    state = TrainingState(spec, engine, inputs, checkpoint.progress, checkpoint.history)
    state.write_weights(checkpoint.weights, checkpoint.moments)
    state.calibration = Calibration(checkpoint.temperature, checkpoint.thresholds)
    state.best_calibration = Calibration(checkpoint.best_temperature, checkpoint.best_thresholds)
    state.best_weights, state.best_holdout_losses = checkpoint.best_weights, checkpoint.best_holdout_losses
    return state


def build_checkpoint(state: TrainingState) -> Checkpoint:
    """Return a checkpoint of `state`, with copies of the engine's weights and moments."""
    spec, engine, initial = state.spec, state.engine, state.initial_progress
    timings = defaultdict[tuple[int | None, str], float](float)
    for layer_index, phase, seconds in (*map(astuple, initial.timings), *engine.get_profile()):
        timings[layer_index, phase] += seconds
    worker_seconds = itertools.zip_longest(initial.worker_seconds, engine.worker_seconds, fillvalue=0.0)
    return Checkpoint(
        graph=spec.graph,
        loss=spec.loss,
        mean=spec.mean,
        std=spec.std,
        classes=spec.dataset.classes,
        weights=state.read_weights(),
        moments=engine.read_moments(),
        best_weights=state.best_weights,
        temperature=state.calibration.temperature,
        best_temperature=state.best_calibration.temperature,
        thresholds=state.calibration.thresholds,
        best_thresholds=state.best_calibration.thresholds,
        best_holdout_losses=state.best_holdout_losses,
        origin=spec.origin,
        source_hashes=spec.source_hashes,
        target_mean=spec.target_scaling.mean if spec.target_scaling else None,
        target_std=spec.target_scaling.std if spec.target_scaling else None,
        calibrates=spec.calibrates,
        estimates_statistics=spec.estimates_statistics,
        settings=spec.options.to_settings(),
        preparation=spec.preprocessing,
        summary=spec.summary,
        fingerprint=spec.dataset.fingerprint,
        witnesses=tuple(spec.dataset.train_hashes[:64].tolist()),
        sample_hashes=spec.dataset.train_hashes,
        progress=TrainingProgress(
            step=state.step,
            steps_per_epoch=spec.steps_per_epoch,
            state=state.completion,
            best_epoch=state.best_epoch,
            seconds=state.elapsed_seconds,
            train_seconds=state.train_seconds,
            timings=tuple(Timing(index, phase, float(seconds)) for (index, phase), seconds in timings.items()),
            worker_seconds=tuple(float(previous + current) for previous, current in worker_seconds),
        ),
        history=state.history,
    )
