"""Trains one model per fold, and predicts each sample with the model that did not train on it."""

import time
from dataclasses import replace
from typing import Any, override

import numpy as np

from partrain.data.dataset import Dataset, HeldOut
from partrain.data.duplicates import drop_copies
from partrain.data.samples import DatasetSplit
from partrain.data.splits import compute_group_keys, hold_out
from partrain.errors import InputError
from partrain.models.weights import create_initial_weights
from partrain.store.checkpoint import Checkpoint
from partrain.store.status import RunStatus
from partrain.training.activations import ModelInputs, allocate_cache, compute_activations
from partrain.training.adaptation import AdaptedModel
from partrain.training.checkpoint_writer import CheckpointWriter
from partrain.training.folds import assign_folds
from partrain.training.loop import TrainingLoop
from partrain.training.model import Model
from partrain.training.observer import Observer
from partrain.training.options import OptionValues
from partrain.training.out_of_fold import CrossValidation, OutOfFoldResults, get_main_metric
from partrain.training.pipeline import compile_engine
from partrain.training.plan import build_plan
from partrain.training.probe import start_from_probe
from partrain.training.reporter import Reporter
from partrain.training.resolution import resolve_run
from partrain.training.signals import SignalHandler
from partrain.training.spec import RunSpec
from partrain.training.state import build_checkpoint, create_state
from partrain_workers import system
from partrain_workers.process import PrestartedWorkers
from partrain_workers.ranks import Ranks

_NO_CHECKPOINT_HINT = "Cross-validation saves no checkpoints."


class _FoldDataset(Dataset):
    """A fold is never resumed, so its images are not read again for a fingerprint."""

    fingerprint = ""


class _DiscardingWriter(CheckpointWriter):
    """Saves nothing."""

    is_due = False
    resume_hint = ""

    def __init__(self, signals: SignalHandler) -> None:
        super().__init__(None, None, None, str, Ranks(), signals)

    @override
    def describe_last_checkpoint(self) -> str:
        return _NO_CHECKPOINT_HINT


class _FoldObserver(Observer):
    """Shows the work of one fold as progress on `observer`, under the name `title`."""

    def __init__(self, observer: Observer, title: str) -> None:
        self._observer, self._title = observer, title

    @override
    def on_progress(self, description: str, completed: int, total: int) -> None:
        self._observer.on_progress(f"{self._title}: {description[:1].lower()}{description[1:]}", completed, total)

    @override
    def on_status(self, status: RunStatus) -> None:
        self.on_progress("Training", status.step, status.epochs * status.steps_per_epoch)


def run_cross_validation(
    explicit: OptionValues, fold_count: int, signals: SignalHandler, observer: Observer
) -> CrossValidation:
    """Cross-validate the run that the validated options `explicit` describe, in `fold_count` folds."""
    start_time, ranks, reporter = time.monotonic(), Ranks(), Reporter(observer)
    signals.hint = _NO_CHECKPOINT_HINT
    spec, start, validation_fraction = _resolve_all_samples(explicit, reporter)
    samples, options = spec.dataset.train, spec.options
    assert samples.targets is not None
    reporter.on_summary(replace(spec.summary, split=f"{fold_count} folds, split seed {options.split_seed}"))
    if spec.source_hashes is not None and (count := drop_copies(samples, spec.source_hashes)[1]):
        raise InputError(
            f"The run in --model {options.model} trained on {count:,} of these {len(samples):,} samples, so no fold "
            "would be held out from it. Pass the model that it started from, or other samples."
        )

    # With the keys as its groups, no later split of a fold has to search for near-duplicates again.
    group_keys = np.zeros(len(samples.images), np.uint64)
    group_keys[samples.index] = compute_group_keys(samples, options.split_seed, group_similar=True)
    fold_indices = assign_folds(samples.targets[samples.index], group_keys[samples.index], fold_count)
    samples = replace(samples, groups=list(map(str, group_keys.tolist())))
    fold_specs = [
        _build_fold_spec(spec, replace(samples, index=samples.index[fold_indices != index]), validation_fraction)
        for index in range(fold_count)
    ]

    all_inputs = ModelInputs(spec.graph, spec.mean, spec.std, samples, None, spec.dataset.validation, None)
    cache = allocate_cache(all_inputs, ranks) if spec.has_constant_inputs else None
    fold_inputs = [_select_cached_inputs(each.inputs, all_inputs, cache) for each in fold_specs]
    if spec.origin:
        worker_count = min(options.workers or system.count_cores(), system.count_cores())
        plan = build_plan(fold_specs[0], fold_inputs[0], 0, options.probe != "none", worker_count)
        cached_flop_count = len(samples) * (spec.graph.flop_count - fold_inputs[0].graph.flop_count)
        fold_flop_count = plan.flop_count - cached_flop_count * (1 - 1 / fold_count)
        cache_bytes = sum(split.images.nbytes for split in cache.splits.values()) if cache else 0
        flop_count = cached_flop_count + fold_count * fold_flop_count
        reporter.on_plan(plan._replace(flop_count=flop_count, cache_bytes=cache_bytes))
    if cache:
        weights = start.weights if start else create_initial_weights(spec.graph, options.seed)
        description = "Computing the frozen layers"
        compute_activations(all_inputs, cache, weights, options.workers, ranks, reporter.on_progress, description)

    # A probe's temperature takes further fits, which would triple the cost of a fold. It changes no prediction.
    is_linear_probe = spec.task.has_accuracy and options.freeze == "backbone" and not options.lr
    results, shared_temperature = OutOfFoldResults(spec, fold_indices), None
    for index, (fold_spec, inputs) in enumerate(zip(fold_specs, fold_inputs, strict=True)):
        title = f"Fold {index + 1} of {fold_count}"
        fold_observer, scored = _FoldObserver(reporter, title), (cache or all_inputs).train
        fold_spec = replace(fold_spec, calibrates=False) if shared_temperature else fold_spec
        checkpoint = _train_fold(fold_spec, inputs, start, signals, fold_observer)
        if is_linear_probe:
            shared_temperature = shared_temperature or checkpoint.temperature
            checkpoint = replace(checkpoint, temperature=shared_temperature)
        with Model(checkpoint, options.workers) as model:
            scored = replace(scored, index=scored.index[fold_indices == index])
            scores = results.add_fold(model, scored, fold_observer.on_progress)
        metric = get_main_metric(scores)
        value = format(metric.value, ".2%" if metric.is_fraction else ".4g")
        reporter.on_note(f"{title}: {metric.label} {value} on {scores.records:,} samples.")
    return results.build_result(time.monotonic() - start_time)


def _resolve_all_samples(explicit: OptionValues, observer: Observer) -> tuple[RunSpec, AdaptedModel | None, float]:
    """Return a run that trains on all samples, its starting model, and the fraction for each fold's validation."""
    values = {"test": HeldOut.MERGED, "validation": HeldOut.MERGED, **explicit}
    validation_fraction = 0.0
    if isinstance(values["validation"], int | float) and values["validation"]:
        validation_fraction, values["validation"] = values["validation"], HeldOut.MERGED
        values.pop("patience", None)
    spec, start = resolve_run(values, None, Ranks(), observer)
    return replace(spec, options=replace(spec.options, patience=explicit.get("patience"))), start, validation_fraction


def _build_fold_spec(spec: RunSpec, train: DatasetSplit, validation_fraction: float) -> RunSpec:
    """Return `spec` for the samples `train`, of which `validation_fraction` become the validation split."""
    dataset, validation = spec.dataset, spec.dataset.validation
    if validation_fraction:
        train, validation = hold_out(
            train, validation_fraction, spec.options.split_seed, "validation", group_similar=False
        )
        if not validation:
            raise InputError(f"--validation {validation_fraction} selects no sample of a fold. Raise it, or pass 0.")
    fold_dataset = _FoldDataset(train, validation, None, dataset.preparation, dataset.summary, dataset.train_hashes)
    return replace(spec, dataset=fold_dataset)


def _select_cached_inputs(inputs: ModelInputs, all_inputs: ModelInputs, cache: ModelInputs | None) -> ModelInputs:
    """Return `inputs`, whose splits are subsets of `all_inputs`, as read from the `cache` of those, if there is one."""
    if cache is None:
        return inputs
    positions = np.zeros(len(all_inputs.train.images), np.int64)
    positions[all_inputs.train.index] = cache.train.index
    splits: dict[str, Any] = {
        name: replace(cache.train, index=positions[split.index], name=split.name)
        for name, split in inputs.splits.items()
        if split is not all_inputs.validation
    }
    return cache._replace(**splits)


def _train_fold(
    spec: RunSpec, inputs: ModelInputs, start: AdaptedModel | None, signals: SignalHandler, observer: Observer
) -> Checkpoint:
    """Train as `run_training` does, but save nothing. Return the layers `inputs.graph` with their best weights."""
    observer.on_progress("Compiling", 0, 0)
    with PrestartedWorkers() as workers, compile_engine(spec, inputs, Ranks(), workers, observer) as engine:
        state = create_state(spec, engine, inputs, start)
        if spec.options.probe != "none":
            start_from_probe(state, observer.on_progress)
        TrainingLoop(state, _DiscardingWriter(signals), Ranks(), signals, Reporter(observer)).run_epochs()
        checkpoint = build_checkpoint(state).best()
    return replace(checkpoint, graph=inputs.graph, mean=inputs.mean, std=inputs.std)
