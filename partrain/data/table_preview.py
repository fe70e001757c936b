"""A few rows of a table as text, from which the role of each column is inferred."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from partrain.data.labels import parse_number
from partrain.errors import InputError, format_suggestion

LABEL_NAME = re.compile(r"labels?|class(es)?|targets?|y|category|digit|character|(label|class)[ _]?(id|name)")
KEY_NAME = re.compile(
    r"|(image|img|row)?[ _]?(id|index|idx|no|number)|#|unnamed: .*|__index_level_\d+__|file[ _]?name|file|path"
)
ENCODED_CELL = "\0encoded"
"""The preview of a cell that holds an encoded image."""
ARRAY_CELL = "\0array"
"""The preview of a cell that holds a list of numbers."""
MIN_ARRAY_SIZE = 9
"""A shorter list of numbers in one cell, such as a bounding box, is not an image."""

_NUMBER_LIST = re.compile(rf"[\[\s]*+([-+]?\d[\d.eE+-]*+[\[\]\s,;]++){{{MIN_ARRAY_SIZE - 1}}}[-+]?\d")
_FILE_SUFFIX = re.compile(r"\.([a-z][a-z0-9]{1,3})\Z", re.IGNORECASE)


def is_image_file_cell(cell: str) -> bool:
    """Return whether `cell` ends with the suffix of an image format."""
    if not _FILE_SUFFIX.search(cell[-5:]) or parse_number(cell) is not None:
        return False
    from partrain.data.image_formats import is_image_name

    return is_image_name(cell)


def is_array_cell(cell: str) -> bool:
    """Return whether `cell` holds enough numbers to be all the pixels of an image."""
    return cell == ARRAY_CELL or bool(_NUMBER_LIST.match(cell))


def get_preview_size(width: int) -> int:
    """Return the number of rows from which to infer the layout of a table with `width` columns."""
    return min(128, max(8, 2**17 // width))


def select_preview_indices(row_count: int, width: int) -> NDArray[np.int64]:
    """Return the indices of the first rows and of evenly spaced ones, in a table of `row_count` by `width` cells."""
    return np.unique(np.r_[: min(row_count, 16), np.linspace(0, row_count - 1, get_preview_size(width), dtype=int)])


def format_cell(cell: object) -> str:
    """Return the text of a typed `cell`: empty if it is missing, and a placeholder for an image or a list of pixels."""
    # Most cells take this branch, which is several times faster than the patterns below.
    if type(cell) in (str, int):
        return str(cell)
    match cell:
        case bytes() | {"bytes": _}:
            return ENCODED_CELL
        case _ if hasattr(cell, "getbands"):  # A Pillow image.
            return ENCODED_CELL
        case list() | np.ndarray() if len(cell) >= MIN_ARRAY_SIZE or (len(cell) and np.ndim(cell[0])):
            return ARRAY_CELL
        case bool() | np.bool():
            return str(int(cell))
        case None:
            return ""
        case float() | np.floating() if np.isnan(cell):
            return ""
    return str(cell)


@dataclass(frozen=True)
class TablePreview:
    """Rows of equal length from all over a table, with its column `names` if it has a header."""

    origin: str
    names: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    row_indices: Sequence[int]
    """The sample index of each row."""

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.rows[0])

    @cached_property
    def values(self) -> NDArray[np.float64]:
        """The cells as a (rows, columns) array, with NaN where a cell is not a number."""
        known = {cell: parse_number(cell) for cell in set().union(*self.rows)}
        return np.array([[known[cell] for cell in row] for row in self.rows], np.float64)

    @cached_property
    def is_numeric(self) -> NDArray[np.bool]:
        """For each column, whether at least half of its cells are numbers."""
        return np.asarray(np.isfinite(self.values).mean(axis=0) >= 0.5)

    @cached_property
    def keys(self) -> list[str]:
        """The case-folded column names."""
        return [name.casefold() for name in self.names or ()]

    def get_cells(self, column: int) -> list[str]:
        """Return the cells of `column` that are not empty."""
        return [row[column] for row in self.rows if row[column]]

    def get_name(self, column: int) -> str:
        """Return the name of `column`, or its 1-based number if it has none."""
        return self.names[column] if self.names and self.names[column] else str(column + 1)

    def describe_column(self, column: int) -> str:
        """Return the name or 1-based number of `column`, for messages."""
        return f"column {self.names[column]!r:.60}" if self.names and self.names[column] else f"column {column + 1:,}"

    def find_column(self, name: str) -> int | None:
        """Return the index of the column called `name` in any case, else of the one with that 1-based number."""
        if self.names and name in self.names:
            return self.names.index(name)
        if name.casefold() in self.keys:
            return self.keys.index(name.casefold())
        return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= self.width else None

    def find_columns(self, names: str | None) -> list[int]:
        """Return the index of the column `names`, else of each comma-separated name in it. Empty if one is missing."""
        for candidates in ([names], [name.strip() for name in names.split(",")]) if names else ():
            columns = [column for name in candidates if (column := self.find_column(name)) is not None]
            if len(columns) == len(candidates):
                return columns
        return []

    def create_column_error(self, option: str, name: str, *keywords: str) -> InputError:
        """Return the error for `option`, whose value `name` is neither a column nor one of `keywords`."""
        if not self.names:
            hint = f"It has no header: pass {option} a number from 1 to {self.width:,}."
        else:
            hint = format_suggestion(name, [*sorted(self.names, key=lambda name: name[-1:].isdigit())[:20], *keywords])
        return InputError(f"{self.origin} has no column named {name!r} ({option}). {hint}")

    def has_label_name(self, column: int) -> bool:
        """Return whether `column` is named like a label. Beside a column `x`, `y` is a coordinate."""
        key = self.keys[column] if self.names else ""
        return bool(LABEL_NAME.fullmatch(key)) and not (key == "y" and "x" in self.keys)

    def is_row_counter(self, column: int) -> bool:
        """Return whether `column` equals the row index plus a constant."""
        return len(self.rows) > 1 and bool(np.ptp(self.values[:, column] - self.row_indices) == 0)

    def is_key(self, column: int) -> bool:
        """Return whether the non-pixel `column` is an identifier, and therefore not a label."""
        if self.names and KEY_NAME.fullmatch(self.keys[column]):
            return True
        cells = {row[column] for row in self.rows}
        return cells == {""} or self.is_row_counter(column) or len(cells) == len(self.rows) > 30
