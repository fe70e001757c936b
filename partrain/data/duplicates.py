"""Finds exact copies of samples by their hashes, and resized or re-encoded copies by their thumbnails."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.data.storage import iterate_slices, narrow_dtype

_THUMBNAIL_SIDE = 16
_NEIGHBOR_COUNT = 4
"""How many successors in each sort order of the perceptual hashes an image is compared with."""
_MAX_HAMMING_DISTANCE = 12
_MAX_DIFFERENCE = 0.3
"""The mean difference between copies' thumbnails, relative to the mean difference between adjacent cells."""
_MAX_CELL_DIFFERENCE = 14 * 16
"""14 gray levels. Resampling errors are spread out, while two similar symbols differ strongly in a few cells."""
_MAX_GROUP_SIZE = 8
"""A larger group of similar images is a class of look-alikes, such as one pattern under noise, and is not merged."""


def hash_samples(split: DatasetSplit) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each image of `split`, in the order of `split.index`.

    Each image is hashed in the narrowest dtype that holds its own values, so its hash does not depend on the others.
    """
    if (full_images := split.full_images) is not None:
        arrays = (narrow_dtype(full_images[index], str) for index in split.index)
        return np.array([xxhash.xxh3_64_intdigest(array.data, array.shape[2]) for array in arrays], np.uint64)
    rows = split.images.reshape(len(split.images), -1)
    hashes = np.empty(len(split), np.uint64)
    for chunk_slice in iterate_slices(len(split), rows.shape[1]):
        chunk = rows[split.index[chunk_slice]]
        hashes[chunk_slice] = _hash_rows(chunk)
        # The middle of an image shows cheaply that most float images are not integers.
        middle = chunk[:, 7 * rows.shape[1] // 16 : 9 * rows.shape[1] // 16]
        if chunk.dtype == np.uint8 or not len(candidates := np.flatnonzero((middle.round() == middle).all(axis=1))):
            continue
        wide = chunk[candidates]
        for dtype in (np.uint16, np.uint8) if chunk.dtype.kind == "f" else (np.uint8,):
            with np.errstate(invalid="ignore"):
                narrow = wide.astype(dtype)
            is_exact = (narrow == wide).all(axis=1)
            hashes[chunk_slice][candidates[is_exact]] = _hash_rows(narrow[is_exact])
    return hashes


def _hash_rows(rows: NDArray[Any]) -> list[int]:
    # Converting all rows to bytes in one call is faster than creating an array view of each.
    return list(map(xxhash.xxh3_64_intdigest, rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()))


def drop_copies(split: DatasetSplit, sorted_hashes: NDArray[np.uint64]) -> tuple[DatasetSplit, int]:
    """Return `split` without the images whose hash is in `sorted_hashes`, and the number of images dropped."""
    hashes = hash_samples(split)
    is_copy = np.searchsorted(sorted_hashes, hashes, "left") < np.searchsorted(sorted_hashes, hashes, "right")
    return replace(split, index=split.index[~is_copy]), int(is_copy.sum())


def group_near_duplicates(split: DatasetSplit, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return `keys`, one content hash per sample of `split`, with each group of near-duplicates given its lowest key.

    Candidates are neighbors in 8 sort orders of a perceptual hash, so the time is O(n log n). The arithmetic is exact,
    so the groups do not depend on the CPU or on the order of the samples. Images under 32 pixels on a side, or 16 in
    color, are not grouped: a thumbnail would not average out their resampling errors.
    """
    if _is_too_small(split):
        return keys
    unique_keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return unique_keys[_group_thumbnails(_create_thumbnails(split.images, split.index[first_indices]))][inverse]


def group_across_splits(splits: Sequence[DatasetSplit]) -> NDArray[np.uint64]:
    """Return one key per sample of `splits`, in order. Copies and near-duplicates share a key, in whichever split."""
    keys = np.concatenate([hash_samples(split) for split in splits])
    if any(map(_is_too_small, splits)):
        return keys
    unique_keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    thumbnails = np.concatenate([_create_thumbnails(split.images, split.index) for split in splits])
    return unique_keys[_group_thumbnails(thumbnails[first_indices])][inverse]


def _is_too_small(split: DatasetSplit) -> bool:
    _, channels, height, width = split.images.shape
    return bool(min(height, width) < (1 if channels > 1 else 2) * _THUMBNAIL_SIDE)


def _group_thumbnails(thumbnails: NDArray[np.int16]) -> NDArray[np.int64]:
    """Return for each of `thumbnails` the lowest index in its group of near-duplicates."""
    hashes = _compute_perceptual_hashes(thumbnails)
    candidates = []
    for shift in range(0, 64, 8):
        order = np.argsort((hashes << shift) | (hashes >> (64 - shift)), kind="stable")
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            pairs = np.stack([order[:-offset], order[offset:]], axis=1)
            distances = np.bitwise_count(hashes[pairs[:, 0]] ^ hashes[pairs[:, 1]])
            candidates.append(np.sort(pairs[distances <= _MAX_HAMMING_DISTANCE], axis=1) @ [len(hashes), 1])
    pairs = np.stack(np.divmod(np.unique(np.concatenate(candidates)), len(hashes)), axis=1)
    is_match = np.zeros(len(pairs), bool)
    for chunk_slice in iterate_slices(len(pairs), thumbnails[0].size):
        is_match[chunk_slice] = _match_thumbnails(*thumbnails[pairs[chunk_slice].T])
    pairs = pairs[is_match]

    # Connected components: each sample takes the lowest index that it is linked to, until none changes.
    groups = np.arange(len(hashes))
    while (groups[pairs[:, 0]] != groups[pairs[:, 1]]).any():
        np.minimum.at(groups, pairs, groups[pairs[:, ::-1]])
        groups = groups[groups]
    is_small = np.bincount(groups)[groups] <= _MAX_GROUP_SIZE
    return np.where(is_small, groups, np.arange(len(groups)))


def _create_thumbnails(images: NDArray[Any], index: NDArray[np.int64]) -> NDArray[np.int16]:
    """Return `images[index]` without letterbox padding, resized to (samples, channels, 16, 16) values in 0..4080."""
    _, channels, height, width = images.shape
    low, high = (0.0, 255.0) if images.dtype == np.uint8 else (float(images.min()), float(images.max()))
    thumbnails = np.empty((len(index), channels, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE), np.int16)
    for chunk_slice in iterate_slices(len(index), images[0].size):
        chunk = images[index[chunk_slice]]
        # Rounding can give a resized copy one more line of padding than its original.
        is_content = chunk.any(axis=1)
        margins = [is_content.any(axis=axis)[:, ::direction].argmax(axis=1) for axis in (2, 1) for direction in (1, -1)]
        top, bottom, left, right = margins
        is_letterboxed = (abs(top - bottom) <= 1) & (abs(left - right) <= 1) & ((top + bottom) * (left + right) == 0)
        boxes = np.stack(margins, axis=1) * is_letterboxed[:, None]
        if chunk.dtype != np.uint8:
            chunk = np.rint((chunk.astype(np.float64) - low) * (255 / ((high - low) or 1)))
        for box in set(map(tuple, boxes.tolist())):
            has_box = (boxes == box).all(axis=1)
            row_weights, column_weights = _create_filter(height, *box[:2]), _create_filter(width, *box[2:])
            # These sums of integers are exact in any order: a row's stays below 2²⁴, and the rest is float64.
            # BLAS divides a larger product among threads, whose waiting takes several times as long on a busy machine.
            rows = chunk[has_box].astype(np.float32).reshape(-1, math.gcd(height, 16), width)
            row_sums = rows @ column_weights.astype(np.float32)
            sums = row_weights.T @ row_sums.reshape(-1, channels, height, _THUMBNAIL_SIDE)
            thumbnails[chunk_slice][has_box] = 16 * sums / np.outer(row_weights.sum(axis=0), column_weights.sum(axis=0))
    return thumbnails


@lru_cache(256)
def _create_filter(length: int, start_margin: int, end_margin: int) -> NDArray[np.float64]:
    """Return (length, 16) integer weights up to 64 that resize an axis, less its margins, with a triangle filter."""
    content_length = length - start_margin - end_margin
    positions = (np.arange(content_length) + 0.5) * _THUMBNAIL_SIDE / content_length
    distances = np.abs(positions[:, None] - np.arange(_THUMBNAIL_SIDE) - 0.5) * min(1, content_length / _THUMBNAIL_SIDE)
    return np.pad(np.rint(64 * np.maximum(0, 1 - distances)), ((start_margin, end_margin), (0, 0)))


def _compute_perceptual_hashes(thumbnails: NDArray[np.int16]) -> NDArray[np.uint64]:
    """Return for each thumbnail the signs of 8x8 low-frequency DCT coefficients, as 64 bits."""
    # Frequency 0 is left out: it describes borders and backgrounds, which different images share.
    angles = np.outer(np.arange(1, 9), np.arange(_THUMBNAIL_SIDE) + 0.5) * np.pi / _THUMBNAIL_SIDE
    basis = np.rint(64 * np.cos(angles))
    hashes = np.empty(len(thumbnails), np.uint64)
    for chunk_slice in iterate_slices(len(thumbnails), thumbnails[0].size):
        coefficients = basis @ thumbnails[chunk_slice].sum(axis=1, dtype=np.float64) @ basis.T
        hashes[chunk_slice] = np.packbits(coefficients.reshape(-1, 64) > 0, axis=1).view(">u8")[:, 0]
    return hashes


def _match_thumbnails(first: NDArray[np.int16], second: NDArray[np.int16]) -> NDArray[np.bool]:
    """Return for each pair of thumbnails whether they differ by much less than the detail that they show."""
    difference = np.abs(first - second).reshape(len(first), -1)
    # Taking the lesser direction discounts a horizon or a lighting gradient that different images share.
    detail = np.minimum(*(np.abs(np.diff(first + second, axis=axis)).sum(axis=(1, 2, 3)) for axis in (2, 3))) / 2
    is_close = difference.sum(axis=1) < _MAX_DIFFERENCE * detail
    return np.asarray(is_close & (difference.max(axis=1) <= _MAX_CELL_DIFFERENCE))
