"""Fits the running statistics, the temperature and the thresholds to the weights at the end of an epoch."""

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.engine.engine import Engine
from partrain.models.presets import is_small_gray
from partrain.tasks.calibration import Calibration, fit_label_calibration, fit_temperature
from partrain.training.activations import ModelInputs
from partrain.training.spec import RunSpec

_MAX_LOGIT_COUNT = 2**22
_THRESHOLD_SAMPLE_COUNT = 4096
"""Only a label's positives locate its threshold, so a rare label needs more samples than a temperature does."""
_CHUNK_VALUES = 2**22
_MEMORIZATION_EPOCH_COUNT, _MEMORIZATION_ACCURACY = 10, 0.9
"""With fewer epochs or a lower training accuracy, a model does about as well on new samples as on its own."""
_SMALL_SAMPLE_COUNT = 2400
_MAX_BLEND_FACTOR = 3
"""Limits the effect of blends that a model cannot classify for other reasons than memorization."""


def estimate_statistics(spec: RunSpec, engine: Engine, epoch_index: int, sample_count: int) -> None:
    """Replace batch norm's running statistics by their mean over about `sample_count` samples from an epoch's start."""
    batch_count = min(-(-sample_count // spec.options.batch_size), spec.steps_per_epoch)
    engine.estimate_running_statistics(epoch_index * spec.steps_per_epoch, batch_count)


def measure_calibration(
    spec: RunSpec, engine: Engine, inputs: ModelInputs, epoch_index: int, sample_count: int
) -> Calibration:
    """Fit what `spec` requires on about `sample_count` validation or holdout samples, else on training samples.

    Leave the temperature of `engine` at 1. All ranks must call this.
    """
    split, has_thresholds = inputs.validation or inputs.holdout or inputs.train, spec.loss.activation == "sigmoid"
    sample_count = _THRESHOLD_SAMPLE_COUNT if has_thresholds else sample_count
    sample_count = min(sample_count, _MAX_LOGIT_COUNT // spec.graph.output_shape.size)
    indices = np.random.default_rng(0).permutation(split.index)[:sample_count]
    engine.set_temperature(1.0)
    if has_thresholds:
        return _calibrate_labels(engine, split, indices, spec.calibrates and split is not inputs.train)
    if not spec.calibrates:
        return Calibration()
    temperature, accuracy = _fit_on_samples(engine, split, indices)
    is_simple = is_small_gray(spec.graph.input_shape)
    has_memorized = (
        epoch_index + 1 >= _MEMORIZATION_EPOCH_COUNT
        and accuracy >= _MEMORIZATION_ACCURACY
        and not (is_simple and len(split) >= _SMALL_SAMPLE_COUNT)
    )
    if temperature is None or split is not inputs.train or not has_memorized:
        return Calibration(temperature)
    # With another sample blended in, such a model errs about as it does on new ones. Unlike a rotation or a zoom, a
    # blend preserves classes that depend on position. The weights are empirical: few photos are memorized best.
    blend_weight = 0.3 if is_simple else float(np.interp(len(split), (600, _SMALL_SAMPLE_COUNT), (0.45, 0.3)))
    blend_temperature = _fit_on_samples(engine, split, indices, blend_weight)[0] or temperature
    return Calibration(min(max(temperature, blend_temperature), round(_MAX_BLEND_FACTOR * temperature, 3)))


def _calibrate_labels(
    engine: Engine, split: DatasetSplit, indices: NDArray[np.int64], fits_temperature: bool
) -> Calibration:
    """Return the calibration of a multi-label model on the samples `indices`, or none if no output is finite."""
    assert split.targets is not None
    probabilities = engine.evaluate(split.images, indices)[0].reshape(len(indices), -1).astype(np.float64)
    is_finite = np.isfinite(probabilities).all(axis=1)
    if not is_finite.any():
        return Calibration()
    probabilities, targets = probabilities[is_finite].clip(2**-24, 1 - 2**-24), split.targets[indices][is_finite]
    logits = np.log(probabilities / (1 - probabilities))
    return engine.ranks.broadcast(fit_label_calibration(logits, targets, fits_temperature=fits_temperature))


def _fit_on_samples(
    engine: Engine, split: DatasetSplit, indices: NDArray[np.int64], blend_weight: float = 0.0
) -> tuple[float | None, float]:
    """Return the temperature and accuracy of the samples `indices`, each blended with `blend_weight` of another."""
    assert split.targets is not None
    weight, partner_indices = np.float32(blend_weight), np.roll(indices, 1)
    chunks, chunk_size = [], max(64, _CHUNK_VALUES // split.images[0].size)
    for start in range(0, len(indices), chunk_size):
        images = split.images[indices[start : start + chunk_size]]
        if blend_weight:
            images = (1 - weight) * images + weight * split.images[partner_indices[start : start + chunk_size]]
        chunks.append(engine.evaluate(images)[0].reshape(len(images), -1))
    probabilities, labels = np.concatenate(chunks), split.targets[indices]
    is_finite = np.isfinite(probabilities).all(axis=1)
    logits = np.log(np.maximum(probabilities[is_finite], np.finfo(np.float32).tiny))
    temperature = fit_temperature(logits, labels[is_finite]) if is_finite.any() else None
    # NumPy's exp and log differ in the last bit between processors.
    return engine.ranks.broadcast(temperature), float(np.mean(probabilities.argmax(axis=1) == labels))
