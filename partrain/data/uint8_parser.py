"""A vectorized parser for rows of integers in 0..255.

On MNIST as CSV, `numpy.loadtxt` takes twice its CPU time even with dtype uint8, and `pyarrow.csv` four times.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partrain.data.storage import iterate_slices

_BLOCK_SIZE = 2**15
"""Values parsed at a time. Larger temporaries go back to the system when freed, and must be faulted in again."""


def parse_rows(lines: Sequence[str], delimiter: str, width: int) -> NDArray[np.uint8] | None:
    """Return `lines` as a (lines, width) array, or None unless each has `width` integers in 0..255 and a newline."""
    table = np.empty((len(lines), width), np.uint8)
    for chunk_slice in iterate_slices(len(lines), width, _BLOCK_SIZE):
        if (values := _parse_block(lines[chunk_slice], delimiter, width)) is None or values.max() > 255:
            return None
        table[chunk_slice] = values
    return table


def _parse_block(lines: Sequence[str], delimiter: str, width: int) -> NDArray[np.uint16] | None:
    # Three newlines in front give even the first character three before it.
    text = np.frombuffer("".join(["\n\n\n", *lines]).encode("ascii", "replace"), np.uint8)
    if lines[0].endswith(".0\n"):
        text = _strip_zero_decimals(text, delimiter)
    digits = text - ord("0")
    is_digit = digits < 10
    digits *= is_digit
    here, one_back, two_back, three_back = is_digit[3:], is_digit[2:-1], is_digit[1:-2], is_digit[:-3]
    ends = np.flatnonzero(~here)
    if (
        len(ends) != len(lines) * width
        or np.count_nonzero(text == ord(delimiter)) != len(lines) * (width - 1)
        or (text[3:][ends[width - 1 :: width]] != ord("\n")).any()
        or not (here | one_back).all()
        or (here & one_back & two_back & three_back).any()
    ):
        return None
    # The number that ends before each character.
    numbers = digits[2:-1] + 10 * digits[1:-2] + digits[:-3] * two_back * np.uint16(100)
    return np.asarray(numbers.take(ends).reshape(-1, width))


def _strip_zero_decimals(text: NDArray[np.uint8], delimiter: str) -> NDArray[np.uint8]:
    """Remove each ".0" that ends a cell. Any other point remains, and makes the parser return None."""
    ends_cell = (text[2:] == ord(delimiter)) | (text[2:] == ord("\n"))
    points = np.r_[(text[:-2] == ord(".")) & (text[1:-1] == ord("0")) & ends_cell, False, False]
    return text.compress(~(points | np.roll(points, 1)))
