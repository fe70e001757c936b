"""Infers the columns of a table that has a column for each pixel."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from partrain.data import axes
from partrain.data.samples import ReadRequest
from partrain.data.table_preview import KEY_NAME, LABEL_NAME, TablePreview
from partrain.errors import InputError

_PIXEL_NAME = re.compile(r"(pixel|pix|px|p|[rgb]|\d+x)?[ _.]?\d+")
_MIN_UNNAMED_PIXELS = 64
"""Fewer numeric columns are more likely to be metadata than pixels, unless their names say otherwise."""


def infer_layout(preview: TablePreview, reserved: list[int], request: ReadRequest) -> tuple[list[int], list[int]]:
    """Return the indices of the pixel columns in pixel order, and of the label columns. Neither is in `reserved`."""
    pixels = [column for column in _find_pixel_columns(preview, request) if column not in reserved]
    others = sorted(set(range(preview.width)).difference(pixels, reserved))
    trained = request.reference.label_name if request.reference else None
    if len(labels := preview.find_columns(request.options.label_column or trained)) < 2:
        label = _find_label_column(preview, pixels, others, request)
        labels = [] if label is None else [label]
    pixels = [column for column in pixels if column not in labels]
    is_metadata = len(pixels) < _MIN_UNNAMED_PIXELS and (
        not _are_named_alike(preview, pixels)
        if preview.names
        else any(not preview.is_numeric[column] and column not in labels for column in others)
    )
    if not pixels or (is_metadata and not request.shape and request.reader_version > 1):
        raise InputError(
            f"{preview.origin} has no column of images that exist, and no columns of pixels. For file names, pass "
            f"--image-column and --image-directory.{' If its numbers are pixels, pass --shape.' * bool(pixels)}"
        )
    return pixels, labels


def has_pixel_names(preview: TablePreview, request: ReadRequest) -> bool:
    """Return whether `preview` is evidently a table of pixels, even if one of its columns names image files."""
    if sum(bool(_PIXEL_NAME.fullmatch(key)) for key in preview.keys) >= max(4, preview.width / 2):
        return True
    return (not preview.names or request.shape is not None) and has_pixel_count(preview, request)


def has_pixel_count(preview: TablePreview, request: ReadRequest) -> bool:
    """Return whether `preview` has enough numeric columns for an image, and a few more at most."""
    count = int(preview.is_numeric.sum())
    return count >= _MIN_UNNAMED_PIXELS and any(_matches_shape(count - extra, request) for extra in range(4))


def _are_named_alike(preview: TablePreview, columns: list[int]) -> bool:
    patterns = {re.sub(r"\d+", "0", preview.keys[column]) for column in columns}
    return all("0" in pattern for pattern in patterns) and 2 * len(patterns) <= len(columns)


def _matches_shape(size: int, request: ReadRequest) -> bool:
    return size == request.shape.size if request.shape else size > 0 and bool(axes.infer_square_shape(size))


def _find_pixel_columns(preview: TablePreview, request: ReadRequest) -> list[int]:
    """Return the candidate pixel columns, which may still include a numeric label column."""
    if request.reference and preview.names:
        column_indices = {key: column for column, key in enumerate(preview.keys)}
        expected = [name.casefold() for name in request.reference.pixel_columns]
        if expected and len(column_indices) == len(preview.keys) and column_indices.keys() >= set(expected):
            return [column_indices[key] for key in expected]
    # Pixels are named alike but for their numbers: pixel0, pixel1 or 1x1, 1x2.
    patterns = [re.sub(r"\d+", "0", key) for key in preview.keys]
    counts = Counter(pattern for pattern in patterns if "0" in pattern and not KEY_NAME.fullmatch(pattern))
    min_count = max(2, max(counts.values(), default=0) / 4)
    pixels = [column for column, pattern in enumerate(patterns) if counts[pattern] >= min_count]
    numeric = preview.is_numeric.copy()
    if 2 * len(pixels) > len(patterns):
        # A pixel's column is one even when it is empty, which reading will report.
        numeric[pixels] |= np.array([not any(row[column] for row in preview.rows) for column in pixels])
    else:
        named = {
            column for column, key in enumerate(preview.keys) if KEY_NAME.fullmatch(key) or LABEL_NAME.fullmatch(key)
        }
        pixels = [column for column in range(len(numeric)) if column not in named]
    inner = [column for column in pixels if numeric[column]]
    # A sequential column is a row counter only if another column can be the label.
    has_text_column = any(not numeric[column] and not preview.is_key(column) for column in range(len(numeric)))
    if inner and preview.is_row_counter(inner[0]) and _matches_shape(len(inner) - 2 + has_text_column, request):
        del inner[0]
    # Text columns at either end are labels or comments. Between pixels they are errors, which reading will report.
    return sort_numbered_columns(
        [column for column in pixels if inner and inner[0] <= column <= inner[-1]], preview.keys
    )


def sort_numbered_columns(pixels: list[int], keys: list[str]) -> list[int]:
    """Sort the column indices `pixels` by the numbers in their `keys` (pixel1, pixel2), if those are consecutive."""
    matches = [re.findall(r"\d{1,9}", keys[column]) for column in pixels] if keys else []
    columns = {int(numbers[0]): column for numbers, column in zip(matches, pixels, strict=False) if len(numbers) == 1}
    if columns and len(pixels) == len(columns) == max(columns) - min(columns) + 1:
        return [columns[number] for number in sorted(columns)]
    return pixels


def _find_label_column(preview: TablePreview, pixels: list[int], others: list[int], request: ReadRequest) -> int | None:
    if not pixels:
        return None
    # With one column more than the shape needs, one of them may be the label.
    has_extra_column = not _matches_shape(len(pixels), request) or (
        not others and not request.shape and _matches_shape(len(pixels) - 1, request)
    )
    matches = _find_named_label_columns(preview, others, request)
    candidates = [column for column in others if column in matches or not preview.is_key(column)]
    if not request.labelled and not has_extra_column:
        return next(iter(matches), None)
    requested = request.options.label_column
    if requested and (column := preview.find_column(requested)) is not None:
        # A number points at a pixel in a table that lacks the training table's label.
        is_pixel = request.reference and not has_extra_column and column in pixels
        return None if is_pixel else column
    if requested in ("first", "last"):
        if not (has_extra_column or candidates) and request.reference:
            return None
        # A key stands in for the label only when nothing else can.
        return (min if requested == "first" else max)(
            pixels + (candidates if has_extra_column or candidates else others)
        )
    if requested and not request.reference:
        raise preview.create_column_error("--label-column", requested, "first", "last")

    if not matches:
        if has_extra_column and _matches_shape(len(pixels) - 1, request):
            matches = _find_label_by_distribution(preview, pixels, request)
        elif not (matches := candidates or ([] if preview.names else others)) and has_extra_column:
            needed = f"{request.shape} needs {request.shape.size:,}" if request.shape else "they form no square image"
            hint = "Pass samples like those of training" if request.reference else "Pass --shape CHANNELSxHEIGHTxWIDTH"
            hint += ", or for file names --image-column and --image-directory"
            raise InputError(
                f"{preview.origin} has {len(pixels):,} columns of numbers: with a label or not, {needed}. {hint}."
            )
    if len(matches) > 1:
        raise InputError(
            f"{preview.origin}: the label could be {preview.describe_column(matches[0])} or "
            f"{preview.describe_column(matches[1])}. "
            f"Pass --label-column {'NAME' if preview.names else 'NUMBER'}, first or last."
        )
    if matches:
        request.add_note(
            f"The label is inferred to be {preview.describe_column(matches[0])} of {preview.origin} (--label-column)."
        )
    return next(iter(matches), None)


def _find_named_label_columns(preview: TablePreview, others: Iterable[int], request: ReadRequest) -> list[int]:
    if not preview.names:
        return []
    trained = (request.reference.label_name or "").casefold() if request.reference else ""
    same = [column for column in others if trained and preview.keys[column] == trained]
    return same or [column for column in others if LABEL_NAME.fullmatch(preview.keys[column])]


def _find_label_by_distribution(preview: TablePreview, pixels: list[int], request: ReadRequest) -> list[int]:
    """Return the first or last column, whichever is distributed unlike its neighbors; both if that is unclear."""
    ends = {"first": pixels[0], "last": pixels[-1]}
    first, last = (
        _compute_min_distance(preview.values[:, order[0]], preview.values[:, order[1:4]])
        for order in (pixels, pixels[::-1])
    )
    # A few rows differ by chance.
    margin = min(0.6, 1.5 / len(preview.rows) ** 0.5)
    side = None if abs(first - last) < max(0.15, margin) else "first" if first > last else "last"
    if request.reference and request.reference.label_side and (side is None or len(preview.rows) < 30):
        side = request.reference.label_side
    return [ends[side]] if side else list(ends.values())


def _compute_min_distance(column: NDArray[np.float64], neighbors: NDArray[np.float64]) -> float:
    """The Kolmogorov-Smirnov distance to the most similar neighbor."""

    def compute_distance(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
        points = np.concatenate([one, other])
        below = [np.searchsorted(np.sort(values), points, side="right") for values in (one, other)]
        return float(np.abs(below[0] - below[1]).max() / len(one))

    return min((compute_distance(column, neighbor) for neighbor in neighbors.T), default=0)
