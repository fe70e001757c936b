"""Decides from the training samples whether a preset may mirror them."""

import numpy as np

from partrain.data.samples import DatasetSplit

_MAX_SAMPLE_COUNT = 4000
_MAX_SIDE = 32
_GRID_SIDE = 4
_MAX_MEAN_ASYMMETRY = 0.015
_MAX_CLASS_ASYMMETRY = 0.1
_MAX_SIDE_IMBALANCE = 1 / 3
"""One half of the images may hold twice as much of a class as the other half."""


def allows_flip(split: DatasetSplit) -> bool:
    """Return whether `split` has color images whose classes each look the same in a mirror, as photos do.

    For masks, return whether there are two classes, and neither tends to lie on one side of the images.
    """
    if split.masks is not None:
        return _has_uniform_foreground(split)
    _, channels, height, width = split.images.shape
    if split.targets is None or split.targets.ndim > 1 or channels != 3 or min(height, width) < 3 * _GRID_SIDE:
        return False
    asymmetries, sample_counts = measure_asymmetry(split)
    return bool(
        len(asymmetries)
        and np.average(asymmetries, weights=sample_counts) < _MAX_MEAN_ASYMMETRY
        and asymmetries[sample_counts >= 30].max(initial=0) < _MAX_CLASS_ASYMMETRY
    )


def _has_uniform_foreground(split: DatasetSplit) -> bool:
    """With more than two classes, one can be another's mirror image, as the left lung is the right one's."""
    assert split.masks is not None and split.targets is not None
    if split.targets.shape[1] != 2:
        return False
    # The pixel counts of each class in the top, bottom, left and right halves.
    counts = np.zeros((4, 2))
    for index in split.index[:_MAX_SAMPLE_COUNT]:
        mask = split.masks[index][0]
        mask = mask[:: 1 + len(mask) // 512, :: 1 + mask.shape[1] // 512]
        halves = *np.array_split(mask, 2, axis=0), *np.array_split(mask, 2, axis=1)
        counts += [[np.count_nonzero(half == label) for label in (0, 1)] for half in halves]
    first, second = counts[::2], counts[1::2]
    return bool((np.abs(first - second) <= _MAX_SIDE_IMBALANCE * (first + second)).all())


def measure_asymmetry(split: DatasetSplit) -> tuple[np.ndarray, np.ndarray]:
    """Return the asymmetry and the number of examined samples for each class of `split` that has at least 2.

    A sample is described by how its edges differ from its mirror image's. A class's asymmetry is the mean cosine
    between those descriptions: 0 if both directions are equally common, and up to 1 for a digit, letter or arrow.
    Edges are used because they do not depend on whether a symbol is darker or lighter than its background.
    """
    assert split.targets is not None
    indices = np.sort(np.random.default_rng(0).permutation(split.index)[:_MAX_SAMPLE_COUNT])
    row_step, column_step = (-(-side // _MAX_SIDE) for side in split.images.shape[2:])
    gray = split.images[indices, :, ::row_step, ::column_step].mean(axis=1, dtype=np.float32)
    features = _compute_edge_histograms(gray) - _compute_edge_histograms(gray[:, :, ::-1])
    features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-20)
    _, labels, counts = np.unique(split.targets[indices], return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), features.shape[1]))
    np.add.at(sums, labels, features)
    pair_sums = np.square(sums).sum(axis=1) - np.bincount(labels, np.square(features).sum(axis=1))
    has_pairs = counts > 1
    return pair_sums[has_pairs] / (counts * (counts - 1))[has_pairs], counts[has_pairs]


def _compute_edge_histograms(gray: np.ndarray) -> np.ndarray:
    """Return the edge strength of `gray` (samples, height, width) in 4 orientations per grid cell, flattened."""
    dy, dx = np.gradient(gray, axis=(1, 2))
    row_weights, column_weights = (
        np.maximum(0, 1 - np.abs((np.arange(side) + 0.5) * _GRID_SIDE / side - 0.5 - np.arange(_GRID_SIDE)[:, None]))
        for side in gray.shape[1:]
    )
    cells = [row_weights @ np.abs(edges) @ column_weights.T for edges in (dx, dy, dx + dy, dx - dy)]
    # Each cell's mean is removed, so that a difference in contrast between the two halves does not hide the shapes.
    histograms = np.sqrt(np.stack(cells, axis=1))
    return np.reshape(histograms - histograms.mean(axis=1, keepdims=True), (len(gray), -1))
