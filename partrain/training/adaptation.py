"""Adapts a trained model to a new dataset: its input shape, its normalization and its head."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.dataset import Dataset
from partrain.data.duplicates import drop_copies
from partrain.errors import InputError
from partrain.ir.graph import Graph
from partrain.ir.parameters import Weights
from partrain.kernels.layouts import CHANNEL_LANES
from partrain.models.decoder import attach_decoder, cut_backbone
from partrain.models.pretrained import adapt_graph, adapt_statistic, find_head
from partrain.passes.algorithms import prefer_channel_lanes
from partrain.store.checkpoint import Checkpoint, ModelOrigin
from partrain.tasks.base import FloatArray
from partrain.tasks.target_scaling import TargetScaling

_SCALE_FACTORS = (1, 1 / 255, 257, 255, 1 / 257)
"""The ratios between the usual value ranges: 0..255 and 0..1, and 0..255 and 0..65535."""
_MAX_STD_RATIO = 4
_MAX_MEAN_DISTANCE = 3
"""In standard deviations. With `_MAX_STD_RATIO`, this defines when two sets of values are on the same scale."""


@dataclass(frozen=True, eq=False)
class AdaptedModel:
    """The model `base` with the `graph` and `weights` for a dataset.

    A new head's tensors are 0, and those of a new decoder are missing.
    """

    base: Checkpoint
    graph: Graph
    weights: Weights
    has_new_head: bool

    @property
    def origin(self) -> ModelOrigin:
        """Where the weights come from."""
        assert self.base.origin is not None
        return self.base.origin

    @property
    def source_hashes(self) -> NDArray[np.uint64] | None:
        """The sorted hashes of the samples that the head was trained on, or None if it is new."""
        if self.has_new_head:
            return None
        arrays = np.array(self.base.witnesses, np.uint64), self.base.sample_hashes, self.base.source_hashes
        return np.unique(np.concatenate([hashes for hashes in arrays if hashes is not None]))

    @property
    def allows_probe(self) -> bool:
        """Whether the head is new, has a bias and gives the model's output, so that a linear probe can set it."""
        head = self.graph.nodes[-1]
        return self.has_new_head and head is find_head(self.graph) and "bias" in head.parameters


def drop_source_samples(dataset: Dataset, source_hashes: NDArray[np.uint64] | None) -> Dataset:
    """Return `dataset` without the held-out samples that an earlier run trained on, given by their sorted hashes."""
    for name in "validation", "test":
        if source_hashes is None or not (split := getattr(dataset, name)):
            continue
        remainder, count = drop_copies(split, source_hashes)
        if count:
            note = f"Dropped {count:,} of {len(split):,} {name} samples, because the run in --model trained on them."
            changes: dict[str, Any] = {
                f"{name}_records": len(remainder),
                f"{name}_copy_count": getattr(dataset.summary, f"{name}_copy_count") + count,
            }
            summary = replace(dataset.summary, guesses=(*dataset.summary.guesses, note), **changes)
            changes = {name: remainder or None}
            dataset = replace(dataset, summary=summary, **changes)
    return dataset


def adapt_model(base: Checkpoint, dataset: Dataset) -> AdaptedModel:
    """Return `base` for the samples of `dataset`. Only a run with the same targets keeps its head. Raise InputError."""
    target_shape = dataset.preparation.target_shape
    has_new_head = not (base.is_run and _has_same_targets(base, dataset))
    output_count = target_shape.size if target_shape else len(dataset.classes)
    if has_new_head and dataset.preparation.mask_format:
        backbone, weights = adapt_graph(cut_backbone(base.graph), base.weights, dataset.shape)
        graph = prefer_channel_lanes(attach_decoder(backbone, output_count))
        kept_names = cut_backbone(graph).parameters
        return AdaptedModel(base, graph, {name: weights[name] for name in kept_names}, has_new_head)
    if has_new_head and base.task.is_dense:
        raise InputError(
            f"--model is a segmentation run, which has no head for the task {dataset.preparation.task}. "
            "Start from a classifier."
        )
    graph, weights = adapt_graph(base.graph, base.weights, dataset.shape, output_count if has_new_head else None)
    assert base.origin is not None
    if has_new_head and not base.origin.is_pretrained and (head := find_head(graph)):
        previous_head = find_head(base.graph)
        before, _, after = str(graph).rpartition(str(previous_head.op)) if previous_head else (f"{graph} ", "", "")
        graph = replace(graph, description=f"{before}{head.op}{after}")
    graph = prefer_channel_lanes(graph) if base.graph.layout == CHANNEL_LANES else graph
    return AdaptedModel(base, graph, weights, has_new_head)


def adapt_normalization(base: Checkpoint, dataset: Dataset) -> tuple[FloatArray, FloatArray]:
    """Return the mean and std, each (channels,), that bring the values of `dataset` to the scale that `base` knows.

    They are those of `base`, converted if the data has another usual range. Data on any other scale is standardized.
    """
    mean, std = (adapt_statistic(values, dataset.shape.channels) for values in (base.mean, base.std))
    depths = base.preparation.depth, dataset.preparation.depth
    value_range = dataset.preparation.value_range
    # Binary masks are stored in 8 bits, but have the range 0..1.
    is_same_depth = depths[0] == depths[1] and (depths[0] < 32 or base.settings.get("normalize") != "standard")
    if is_same_depth and not (value_range and value_range.maximum <= 1):
        return mean, std
    data_mean, data_std = dataset.normalization("standard")
    for factor in _SCALE_FACTORS:
        if _is_same_scale(mean * factor, std * factor, data_mean, data_std):
            return mean * factor, std * factor
    return (mean, std) if is_same_depth else (data_mean, data_std)


def _has_same_targets(base: Checkpoint, dataset: Dataset) -> bool:
    """Return whether the task and the classes are equal and, under regression, the targets' shape and scale."""
    first, second = base.preparation, dataset.preparation
    if (base.classes, first.task, first.target_shape) != (dataset.classes, second.task, second.target_shape):
        return False
    if not (base.target_scaling and find_head(base.graph)):
        return True
    scaling = TargetScaling.fit(dataset.train, base.graph)
    return not scaling or _is_same_scale(base.target_scaling.mean, base.target_scaling.std, scaling.mean, scaling.std)


def _is_same_scale(mean: FloatArray, std: FloatArray, other_mean: FloatArray, other_std: FloatArray) -> bool:
    ratio, distance = (other_std / std).mean(), (np.abs(other_mean - mean) / std).mean()
    return bool(1 / _MAX_STD_RATIO <= ratio <= _MAX_STD_RATIO and distance <= _MAX_MEAN_DISTANCE)
