"""Normalization statistics and fingerprints, with the same bits on any CPU and from any file format."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.data.storage import iterate_slices

type NormalizationMethod = Literal["standard", "unit", "none"]
type _Sums = tuple[Fraction | int, Fraction | int]
"""The sum of some values, and the sum of their squares."""

_CHUNK_SIZE = 2**17
"""Values per chunk: their float copy fits the L2 cache, and 16-bit squares sum exactly in float64."""


def compute_normalization(
    split: DatasetSplit, method: NormalizationMethod
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the per-channel mean and std of `split` under `method`. The network receives (raw − mean) / std."""
    channels = split.images.shape[1]
    pairs = [(0.0, 1.0)] * channels
    if method == "standard":
        pairs = [_compute_mean_and_std(split, channel) for channel in range(channels)]
    elif method == "unit":
        chunks = _iterate_chunks(split, slice(None))
        extremes = [float(extreme) for chunk in chunks for extreme in (chunk.min(), chunk.max())]
        pairs = [(min(extremes), max(extremes) - min(extremes))] * channels
    limits = np.finfo(np.float32)
    means = [mean for mean, _ in pairs]
    stds = [min(std, float(limits.max)) if std >= float(limits.tiny) else 1 for _, std in pairs]
    return np.array(means, np.float32), np.array(stds, np.float32)


def _iterate_chunks(split: DatasetSplit, channels: int | slice) -> Iterator[NDArray[Any]]:
    """Yield the values of the `channels` of the images of `split`, a few images at a time."""
    if (full_images := split.full_images) is not None:
        return (full_images[index][channels] for index in split.index)
    images, index = split.images[:, channels], split.index
    return (images[index[chunk_slice]] for chunk_slice in iterate_slices(len(index), images[0].size, _CHUNK_SIZE))


def _compute_mean_and_std(split: DatasetSplit, channel: int) -> tuple[float, float]:
    """Sums are exact for integers. Floats are summed in float64, in an order that depends only on shapes."""
    images = split.images[:, channel]
    flat = (chunk.reshape(-1) for chunk in _iterate_chunks(split, channel))
    pieces = (chunk[chunk_slice] for chunk in flat for chunk_slice in iterate_slices(len(chunk), 1, _CHUNK_SIZE))
    if images.dtype.kind == "f":
        # Subtracting one of the values avoids cancellation when the mean is much larger than the spread.
        offset = float(images[split.index[0]].flat[0])
        sums = [_sum_floats(piece, offset) for piece in pieces]
    else:
        offset, sums = 0, list(map(_sum_integers, pieces))
    count = len(split) * images[0].size
    if split.full_images:
        count = int(split.full_images.sizes[split.index].prod(axis=1).sum())
    mean, mean_square = (Fraction(sum(terms), count) for terms in zip(*sums, strict=True))
    return float(mean + Fraction(offset)), math.sqrt(max(0.0, float(mean_square - mean**2)))


def _sum_floats(values: NDArray[Any], offset: float) -> _Sums:
    centered = np.subtract(values, offset, dtype=np.float64)
    return Fraction(centered.sum()), Fraction(np.square(centered, out=centered).sum())


def _sum_integers(values: NDArray[Any]) -> _Sums:
    # BLAS sums in a CPU-dependent order, so rows are short enough for every sum to be exact: 256·255² < 2²⁴.
    rows = np.empty((-(-len(values) // 256), 256), np.float32 if values.dtype == np.uint8 else np.float64)
    rows[-1] = 0
    rows.reshape(-1)[: len(values)] = values
    totals, squares = np.vecdot(rows, np.ones(256, rows.dtype)), np.vecdot(rows, rows)
    return int(totals.sum(dtype=np.float64)), int(squares.sum(dtype=np.float64))


def compute_fingerprint(splits: Iterable[DatasetSplit | None], classes: Sequence[str]) -> str:
    """Return a hex digest of the images, targets and indices of `splits`, and of `classes`."""
    digest = xxhash.xxh3_128(ascii(tuple(classes)).encode())
    for split in splits:
        digest.update(ascii(split and (len(split), split.images.shape, split.images.dtype.name)).encode())
        if split and split.targets is not None:
            for array in (split.index, split.images, split.targets):
                digest.update(array.data)
        if split and split.full_images and split.masks:
            for array in (split.full_images.sizes, split.full_images.values, split.masks.values):
                digest.update(array.data)
    return digest.hexdigest()
