"""Sizes beyond which input is refused before anything is allocated."""

import math

from partrain.errors import InputError
from partrain.shapes import MAX_SIDE

MAX_SAMPLES = 2**31 - 1
MAX_VALUES = 2**26
"""The maximum number of values in one sample."""
MAX_CLASSES = 100_000
MAX_COLUMNS = 2**20
MAX_LINE_LENGTH = 2**25
"""Characters in a table's line."""
MAX_COMPRESSION_RATIO = 1100
"""Decompressed bytes per byte of file. Deflate reaches 1,032 at best."""
MAX_DECODED_VALUES = 2**29
"""The maximum number of values in one image file, over all its bands and pages, before it is resized."""
MAX_ARCHIVE_RATIO = 100
"""Unpacked bytes per byte of a zip or tar archive."""
MIN_ARCHIVE_LIMIT = 250 * 10**6
"""The bytes that any archive may unpack to, whatever MAX_ARCHIVE_RATIO gives."""


def check_sample_shape(origin: str, shape: tuple[int, ...]) -> None:
    """Raise InputError if the sample `shape` is empty or exceeds MAX_SIDE or MAX_VALUES."""
    shape_text = "x".join(map(str, shape))
    if min(shape) < 1:
        raise InputError(f"{origin}: samples of shape {shape_text} hold no values.")
    if math.prod(shape) > MAX_VALUES or (len(shape) > 1 and max(shape) > MAX_SIDE):
        raise InputError(
            f"{origin}: samples of shape {shape_text} are too large. "
            f"The limits are {MAX_SIDE:,} to a side and {MAX_VALUES:,} values. Shrink them."
        )


def check_declared_size(origin: str, shape: tuple[int, ...], itemsize: int, available_bytes: int) -> None:
    """Raise InputError if a header's `shape` and `itemsize` need more than the file's `available_bytes`."""
    if min(shape, default=0) < 0 or math.prod(max(1, size) for size in shape) * itemsize > max(available_bytes, 2**20):
        raise InputError(
            f"{origin} declares {'x'.join(map(str, shape))} values, more than it holds. "
            "It is truncated or damaged: copy or save it again."
        )
