"""Starts a new head from a linear probe, and scores the probe so that training can fall back to it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from partrain.data.duplicates import group_near_duplicates, hash_samples
from partrain.data.samples import DatasetSplit, ProgressCallback
from partrain.data.splits import hold_out
from partrain.engine.engine import Engine
from partrain.errors import InputError
from partrain.ir.graph import INPUT
from partrain.ir.parameters import Weights
from partrain.models.presets import SMALL_SAMPLE_COUNT
from partrain.store.history import EpochMetrics
from partrain.tasks.calibration import Calibration, fit_label_calibration, fit_temperature
from partrain.tasks.probe import LinearHead, fit_linear_head
from partrain.training.activations import ModelInputs, allocate_activations, compute_activations
from partrain.training.inference import measure_split
from partrain.training.spec import RunSpec
from partrain.training.state import TrainingState

_MAX_VALUE_COUNT = 2**26
_MAX_SAMPLE_COUNT = 50_000
"""A probe is fitted on a random subset if there are more samples, or their features and targets have more values."""
_RIDGE_INVERSE_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1)
_FOLD_COUNT = 5
_MIN_SCORED_COUNT = 500
"""No further fold is fitted once this many samples have been scored."""


def start_from_probe(state: TrainingState, progress: ProgressCallback) -> None:
    """Set the head of `state`, which is at step 0, and record the probe's metrics. All ranks must call this.

    Under `--probe fallback`, the probe on all training samples also becomes the best epoch, 0.
    """
    spec, ranks, weights = state.spec, state.engine.ranks, state.read_weights()
    inputs, embedding = state.inputs, state.inputs.graph.nodes[-1].inputs[0]
    features = inputs if embedding == INPUT and inputs is not spec.inputs else None
    if features is None:
        features = allocate_activations(inputs, embedding)
        compute_activations(inputs, features, weights, spec.options.workers, ranks, progress, "Computing features")
    progress("Fitting the linear probe", 0, 0)
    if not all(ranks.gather(bool(np.isfinite(features.train.images).all()))):
        raise InputError(
            f"The features of {spec.options.model} are not finite. Check --normalize and the data's range."
        )
    first_head, full_head, calibration = ranks.broadcast(
        ({}, {}, Calibration()) if ranks.rank else _fit_heads(spec, features)
    )

    with Engine(features.graph, spec.loss, features.mean, features.std, worker_count=1, ranks=ranks) as engine:
        engine.set_temperature(calibration.temperature or 1.0)
        engine.write_weights(first_head)
        holdout_losses = features.holdout and measure_split(engine, spec, features.holdout).losses
        engine.write_weights(full_head)
        scores = {name: measure_split(engine, spec, split) for name, split in features.splits.items()}
    scores.pop("holdout", None)
    train_loss, train_score, _ = scores.pop("train")
    metrics = {
        f"{name}_{metric}": value if math.isfinite(loss) else None
        for name, (loss, score, _) in scores.items()
        for metric, value in (("loss", loss), (spec.task.history_key, score))
    }
    state.closed_epoch_seconds = state.elapsed_seconds
    state.history.probe = EpochMetrics(
        train_loss, train_score if spec.task.has_accuracy else None, state.closed_epoch_seconds, **metrics
    )
    state.write_weights(weights | first_head)
    state.calibration = calibration
    if spec.options.probe == "fallback" and (features.holdout or metrics.get("validation_loss") is not None):
        state.best_epoch, state.best_weights, state.best_calibration = 0, weights | full_head, calibration
        state.best_holdout_losses = holdout_losses  # type: ignore[assignment]


def _fit_heads(spec: RunSpec, features: ModelInputs) -> tuple[Weights, Weights, Calibration]:
    """Return the head fitted without the holdout, the head fitted on all training samples, and their calibration."""
    head, activation = features.graph.nodes[-1], spec.loss.activation
    output_count, names = head.output_shape.size, ("train", "holdout") if features.holdout else ("train",)
    limit = min(_MAX_SAMPLE_COUNT, _MAX_VALUE_COUNT // (head.input_shape.size + output_count))
    stride = -(-len(spec.dataset.train) // max(limit, 2))
    rows = {name: np.sort(np.random.default_rng(0).permutation(len(features.splits[name]))[::stride]) for name in names}
    values = np.concatenate([features.splits[name].images[features.splits[name].index[rows[name]]] for name in names])
    values = values.reshape(len(values), -1)
    sample_indices = np.concatenate([spec.inputs.splits[name].index[rows[name]] for name in names])
    assert spec.dataset.train.targets is not None
    labels, sample_weights = spec.dataset.train.targets[sample_indices], None
    if spec.loss.reads_target_values:
        targets = spec.task.encode_targets(labels, head.output_shape)
        targets = spec.target_scaling.standardize_targets(targets) if spec.target_scaling else targets
        targets = targets.reshape(len(values), -1)
    else:
        targets = labels[:, None] == np.arange(output_count)
        sample_weights = np.take(spec.loss.class_weights, labels) if spec.loss.class_weights else None

    def fit_head(mask: NDArray[np.bool], inverse_penalty: float) -> LinearHead:
        weights = None if sample_weights is None else sample_weights[mask]
        return fit_linear_head(
            values[mask], targets[mask], inverse_penalty, activation=activation, sample_weights=weights
        )

    def predict_out_of_fold(inverse_penalty: float) -> NDArray[np.float64]:
        return np.concatenate([fit_head(~fold, inverse_penalty).compute_outputs(values[fold]) for fold in folds])

    needs_folds = spec.calibrates or activation != "softmax"
    folds = list(_iterate_folds(spec.dataset.train, sample_indices)) if needs_folds else []
    inverse_penalty, calibration = 0.1 if len(values) < SMALL_SAMPLE_COUNT else 0.025, Calibration()
    if folds and activation != "identity":
        fold_labels = np.concatenate([labels[fold] for fold in folds])
        logits = predict_out_of_fold(inverse_penalty)
        if activation == "softmax":
            calibration = Calibration(fit_temperature(logits, fold_labels))
        else:
            calibration = fit_label_calibration(logits, fold_labels, fits_temperature=spec.calibrates)
    elif folds:
        expected = np.concatenate([targets[fold] for fold in folds])
        inverse_penalty = min(
            _RIDGE_INVERSE_PENALTIES, key=lambda value: float(np.square(predict_out_of_fold(value) - expected).sum())
        )

    heads = []
    for count in dict.fromkeys((len(rows["train"]), len(values))):
        fitted = fit_head(np.arange(len(values)) < count, inverse_penalty)
        heads.append(
            {
                head.get_tensor_name(name): np.reshape(getattr(fitted, name), parameter.shape).astype(np.float32)
                for name, parameter in head.parameters.items()
            }
        )
    return heads[0], heads[-1], calibration


def _iterate_folds(split: DatasetSplit, sample_indices: NDArray[np.int64]) -> Iterator[NDArray[np.bool]]:
    """Yield disjoint, stratified masks over `sample_indices`, which index `split.images`. Copies share a fold."""
    if split.groups is None:
        # The search for near-duplicates reads every image, so it is done once for all folds.
        groups = np.zeros(len(split.images), np.uint64)
        groups[split.index] = group_near_duplicates(split, hash_samples(split))
        split = replace(split, groups=list(map(str, groups.tolist())))
    scored_count = 0
    for remaining_count in range(_FOLD_COUNT, 0, -1):
        split, fold = hold_out(split, 1 / remaining_count, 0, "fold", group_similar=False)
        mask = np.isin(sample_indices, fold.index)
        if mask.any() and not mask.all():
            yield mask
        if (scored_count := scored_count + int(mask.sum())) >= _MIN_SCORED_COUNT:
            return
