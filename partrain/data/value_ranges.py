"""Checks on sample values: outliers in the training data, and new data on another scale."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.preprocessing import Preprocessing, ValueRange
from partrain.data.samples import RawSamples
from partrain.data.storage import iterate_slices
from partrain.errors import InputError

_NO_DATA_MARKERS = (-999, -9999, -32767, -32768, -99999, -999999)
"""Values that conventionally stand for a missing measurement."""
_EXTREME_GAP = 1000
"""A gap of this many times the range of the other values is implausible even in a heavy tail."""
_LIGHT_TAIL_GAP = 30
"""The same for data whose range is at most 4 times that of 90% of its samples."""
_MIN_SAMPLE_COUNT = 8
"""Fewer samples than this do not define a range."""
_OVERRIDE_HINT = "or pass --allow-out-of-range to accept these values"


def measure_value_range(images: NDArray[Any]) -> ValueRange:
    """Return the range of `images`, an array of (samples, channels, height, width)."""
    # About a thousand evenly spaced samples are enough for a percentile.
    subset = images[:: max(1, len(images) // 1000)]
    peaks = np.maximum(subset.max(axis=(1, 2, 3)), -subset.min(axis=(1, 2, 3)).astype(np.float32))
    peaks = np.sort(peaks[peaks > 0])
    return ValueRange(float(images.min()), float(images.max()), float(peaks[len(peaks) // 20]) if len(peaks) else 0.0)


def estimate_value_range(preprocessing: Preprocessing, mean: NDArray[Any], std: NDArray[Any]) -> Preprocessing:
    """Return `preprocessing` with a value range estimated from the per-channel `mean` and `std`, if it has none.

    Format 1 checkpoints store no range. With mean 0 and std 1 the scale is unknown, and nothing is estimated.
    """
    if preprocessing.value_range or (not mean.any() and (std == 1).all()):
        return preprocessing
    minimum, maximum = float(mean.min()) - 4 * float(std.max()), float(mean.max()) + 4 * float(std.max())
    if preprocessing.depth < 32:
        minimum, maximum = 0.0, min(maximum, 2.0**preprocessing.depth - 1)
    return replace(preprocessing, value_range=ValueRange(minimum, maximum, abs(float(mean.max()))))


def check_outliers(
    values: NDArray[Any], locate: Callable[[int], str], noun: str, reference: NDArray[Any] | None = None
) -> None:
    """Raise InputError if a few samples of `values`, an array of (samples, ...), are far from all the others.

    A heavy tail has large values but no large gap between consecutive ones, so the gap is what is tested.
    The message names the sample with `locate(sample_index)`, and calls its value a `noun`. The samples of
    `reference`, which have been checked already, count among the others.
    """
    arrays = [array.reshape(len(array), -1) for array in (values, reference) if array is not None]
    sample_count = sum(map(len, arrays))
    if sample_count < _MIN_SAMPLE_COUNT or values.dtype == np.uint8:
        return
    minima = np.concatenate([rows.min(axis=1) for rows in arrays], dtype=np.float64)
    maxima = np.concatenate([rows.max(axis=1) for rows in arrays], dtype=np.float64)
    # Negating the values turns the lower tail into an upper tail.
    for sign, extremes, opposites in ((1, maxima, minima), (-1, -minima, -maxima)):
        sample_index, ranked = int(extremes.argmax()), np.sort(extremes)[::-1]
        if sample_index >= len(values):
            continue
        baseline, value = float(np.median(opposites)), sign * ranked[0]
        # Outliers are the top 1% at most, or one value that is repeated in up to a quarter of the samples.
        max_count = max(1, sample_count // 100)
        if (tie_count := int(np.count_nonzero(ranked == ranked[0]))) <= sample_count // 4:
            max_count = max(max_count, tie_count)
        gaps = ranked[:max_count] - ranked[1 : max_count + 1]
        spans = ranked[1 : max_count + 1] - baseline
        ratios = np.divide(gaps, spans, out=np.zeros(max_count), where=spans > 0)
        is_marker = value in _NO_DATA_MARKERS and gaps.max() > abs(value) / 2
        outlier_count = 1 + int((gaps if is_marker else ratios).argmax())
        ratio, limit = ratios[outlier_count - 1], ranked[outlier_count]

        inliers = ranked[outlier_count:]
        is_light_tailed = limit - baseline <= 4 * (inliers[len(inliers) // 10] - baseline)
        # Hot pixels are few, and in 16-bit images they can be any distance from a dark background.
        row = sign * values[sample_index].astype(np.float64)
        is_widespread = 10 * np.count_nonzero(row > limit) > np.count_nonzero(row)
        if (
            is_marker
            or (ratio > _EXTREME_GAP and values.dtype.kind == "f")
            or (ratio > _LIGHT_TAIL_GAP and is_light_tailed and is_widespread)
        ):
            raise InputError(
                f"{locate(sample_index)}: the {noun} {value:g} is an extreme outlier. In {len(inliers):,} of the "
                f"{sample_count:,} samples, no {noun} is {'above' if sign > 0 else 'below'} {sign * limit + 0:g}. "
                f"Correct or remove the sample, {_OVERRIDE_HINT}."
            )


def check_value_range(samples: RawSamples, expected: ValueRange) -> None:
    """Raise InputError if `samples` are on another scale than the training range `expected`, or have an extreme value.

    Blank and dark images pass.
    """
    images = samples.images
    minimum, maximum = float(images.min()), float(images.max())
    low, high = min(expected.minimum, 0), max(expected.maximum, 0)
    span = (high - low) or math.inf
    lower_limit, upper_limit = 4 * low - span / 4, 4 * high + span / 4
    outside_count = 0
    if minimum < lower_limit or maximum > upper_limit:
        chunks = (images[chunk_slice] for chunk_slice in iterate_slices(len(images), images[0].size))
        outside_count = sum(int(np.count_nonzero((chunk < lower_limit) | (chunk > upper_limit))) for chunk in chunks)
    # Zeros are the same on every scale, and a sparse image has little else.
    is_larger_scale = outside_count > 0 and 10 * outside_count > np.count_nonzero(images)
    if is_larger_scale or _is_smaller_scale(samples, minimum, maximum, expected):
        raise InputError(
            f"{samples.origin} has values in {minimum:g}..{maximum:g}, but the training data has {expected}. "
            f"Scale the values as in training, {_OVERRIDE_HINT}."
        )
    is_marker = minimum in _NO_DATA_MARKERS and minimum < 2 * low
    if is_marker or (images.dtype.kind == "f" and max(low - minimum, maximum - high) > _EXTREME_GAP * span):
        position = int(images.argmin() if is_marker or low - minimum > maximum - high else images.argmax())
        raise InputError(
            f"{samples.locate(position // images[0].size)}: the value {images.flat[position]:g} is far outside the "
            f"training range {expected}. Correct or remove the sample, {_OVERRIDE_HINT}."
        )


def _is_smaller_scale(samples: RawSamples, minimum: float, maximum: float, expected: ValueRange) -> bool:
    """Return whether `samples` are much darker than the training samples, and also fit a common smaller scale."""
    peak = max(-minimum, maximum)
    if 8 * max(peak, 1) > expected.low_peak:
        return False
    images = samples.images
    source_dtype = samples.source_dtype or images.dtype
    # Resizing overshoots 1, and standardizing reaches a few standard deviations.
    is_unit = 0 < peak <= 1.5 and source_dtype.kind in "fb"
    is_standardized = minimum < 0 <= expected.minimum and peak <= 8
    # Image files are converted to the training depth as they are decoded.
    is_8_bit = 64 <= maximum <= 255 and minimum >= 0 and source_dtype.name != "uint16" and not samples.paths
    return (is_unit or is_standardized or is_8_bit) and bool(np.ptp(images, axis=(2, 3)).any())
