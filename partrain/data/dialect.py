"""Infers a text table's delimiter, decimal mark, title lines and header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from partrain.data.limits import MAX_COLUMNS, MAX_LINE_LENGTH
from partrain.data.samples import ReadRequest
from partrain.data.table_preview import KEY_NAME, LABEL_NAME, is_array_cell, is_image_file_cell
from partrain.errors import InputError

type Line = tuple[int, str]
"""A line's number from 1, and its text."""

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DOTTED_NUMBER = re.compile(r"[-+]?\d*\.\d+(?:e[-+]?\d+)?", re.IGNORECASE)

# One cell can hold all the pixels of an image.
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))


@dataclass(frozen=True)
class Dialect:
    """The delimiter and decimal mark of a text table."""

    delimiter: str
    """A space stands for any run of them."""
    decimal_comma: bool = False

    def split(self, text: str) -> list[str]:
        """Split the line `text` into stripped cells, with decimal commas replaced by points."""
        row = next(csv.reader([text.strip(" \n")], delimiter=self.delimiter, skipinitialspace=True))
        cells = list(map(str.strip, row))
        if self.decimal_comma:
            return [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
        return cells


@dataclass(frozen=True)
class TableHeader:
    """A table's dialect, column count (`width`) and column names, if it has any."""

    dialect: Dialect
    width: int
    skip_count: int
    """The lines before the first sample, not counting blank ones."""
    names: list[str] | None


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(count for cell, count in Counter(cells).items() if _NUMBER.fullmatch(cell))


def _infer_dialect(lines: Sequence[Line]) -> Dialect:
    """Return the dialect under which the most `lines` have equal widths, and then the most cells are numbers."""
    # A line break within quotes is an error under the wrong delimiter.
    texts = [text.replace("\n", " ") for _, text in lines]
    last_texts = texts[-3:]

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(Dialect(delimiter).split(text)) for text in texts)
        pieces = [piece.strip(' "\n') for text in last_texts for piece in text[: 2**16].split(delimiter)]
        return max(count for width, count in widths.items() if width > 1), _count_numbers(pieces)

    candidates = [
        delimiter
        for delimiter in ";\t|, "
        if 2 * sum(len(Dialect(delimiter).split(text)) > 1 for text in last_texts) >= len(last_texts)
    ]
    # Spaces also occur within file names, labels and lists of pixels, so they separate cells only if nothing else does.
    if candidates == [" "] and is_image_file_cell(last_texts[-1].strip()):
        candidates = []
    if len(candidates) > 1:
        candidates = [max((delimiter for delimiter in candidates if delimiter != " "), key=score_delimiter)]
    dialect = Dialect(candidates[0] if candidates else ",")
    if dialect.delimiter in ", ":
        return dialect
    commas = [cell for _, text in lines for cell in dialect.split(text) if _DECIMAL_COMMA.fullmatch(cell)]
    # 1,234 could be either. Left as it is, it is reported as no number.
    return Dialect(dialect.delimiter, decimal_comma=not all(map(_THOUSANDS.fullmatch, commas)))


def parse_header(origin: str, lines: Sequence[Line], request: ReadRequest) -> TableHeader:
    """Infer the dialect, title and header from the first `lines` of a table."""
    dialect = _infer_dialect(lines)
    rows = [dialect.split(text) for _, text in lines]
    numeric = [row for row in rows if 2 * _count_numbers(row) >= len(row) > 1]
    widths = Counter(map(len, numeric if 3 * len(numeric) >= len(rows) else rows))
    if (width := max(widths, key=lambda width: width * widths[width])) > MAX_COLUMNS:
        raise InputError(f"{origin} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Save it as .npz.")

    skip_count = 0
    while skip_count + 1 < len(rows) and _is_title(rows[skip_count], rows[skip_count + 1], width):
        skip_count += 1
    if skip_count:
        request.add_note(f"The text above line {lines[skip_count][0]:,} of {origin} is skipped as a title.")
    location, first = f"{origin}, line {lines[skip_count][0]:,}", rows[skip_count]
    below = [row for row in rows[skip_count + 1 :] if len(row) == width]
    if (header := request.options.header) is None or (request.reference and not _count_numbers(first) and not header):
        header = _is_header(location, first, below, request)
        request.add_note(
            f"{location} is inferred to be {'a header' if header else 'a sample, not a header'} (--header)."
        )
    return TableHeader(
        dialect, width, skip_count + header, _parse_column_names(location, first, width, below) if header else None
    )


def check_thousands_separator(origin: str, lines: Iterable[Line]) -> None:
    """Raise InputError if each point in `lines` could be a thousands separator, and a number is too small for one."""
    example: Line | None = None
    has_hundreds = False
    for line, text in lines:
        dotted = _DOTTED_NUMBER.findall(text) if "." in text else []
        if not all(map(_THOUSANDS.fullmatch, dotted)):
            return
        example = example or ((line, dotted[0]) if dotted else None)
        has_hundreds = has_hundreds or bool(re.search(r"(?<![\w.])\d{3}(?![\w.])", text))
    if example and has_hundreds:
        raise InputError(
            f"{origin}, line {example[0]:,}: the point in {example[1]} could mark thousands or decimals. "
            "Save the table without thousands separators, or with commas between the cells."
        )


def _is_title(row: list[str], next_row: list[str], width: int) -> bool:
    filled = [cell for cell in row if cell]
    if width == 1 or _count_numbers(filled[:1]) or _count_numbers(filled) > 1 or any(map(_is_image_cell, filled[:4])):
        return False
    if len(row) != width:
        return 2 * len(filled) <= width or len(row) == 1
    # In a narrow table, a row is a title only above a header: otherwise it could be a sample without its label.
    is_above_names = not re.search(r"\d", "".join(next_row)) and not _has_known_name(row)
    return 4 * len(filled) <= width or (is_above_names and (filled == row[:1] or _has_known_name(next_row)))


def _has_known_name(row: list[str]) -> bool:
    return any(name.fullmatch(cell.casefold()) for cell in row if cell for name in (KEY_NAME, LABEL_NAME))


def _is_image_cell(cell: str) -> bool:
    return is_array_cell(cell) or is_image_file_cell(cell)


def _is_header(location: str, first: list[str], below: list[list[str]], request: ReadRequest) -> bool:
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    columns = list(zip(first, zip(*below, strict=True), strict=False))
    ambiguity = InputError(f"{location} could be a header or a sample. Pass --header yes or --header no.")
    for cell, column in columns:
        if 2 * len(numbers) <= len(first) and all(map(_is_image_cell, column[:3])):
            return bool(cell) and not _is_image_cell(cell)
    if not below:
        return 2 * len(numbers) < len(first) and not any(map(_is_image_cell, first))
    if not any(cell and 2 * _count_numbers(column) > len(column) for cell, column in columns):
        options = request.options
        requested = {name.casefold() for name in (options.label_column, options.image_column) if name}
        if _has_known_name(first) or requested.intersection(map(str.casefold, first)):
            return True
        if any(cell in column for cell, column in columns):
            return False
        # Identifiers such as img_017 have digits, and their column's name has none.
        if identifiers := [
            cell for cell, column in columns if cell and all(re.search(r"\d", other) for other in column)
        ]:
            return not re.search(r"\d", identifiers[0])
        raise ambiguity
    # Words above numbers, column by column.
    text_over_number_count = sum(
        bool(cell) and not _NUMBER.fullmatch(cell) and 2 * _count_numbers(column) > len(column)
        for cell, column in columns
    )
    if text_over_number_count > len(numbers):
        return True
    # A data frame with no names of its own writes 0, 1, 2 and so on.
    is_sequential = any(
        numbers[: len(numbers) - 1] == list(map(str, range(start, start + len(numbers) - 1))) for start in (0, 1)
    )
    if is_sequential and len(numbers) > 2 and (text_over_number_count or len(numbers) > 16):
        return True
    if (is_sequential and len(numbers) > 3) or (
        text_over_number_count and not _count_numbers([first[0], first[-1]]) == 2
    ):
        raise ambiguity
    return False


def _parse_column_names(location: str, header: list[str], width: int, below: list[list[str]]) -> list[str]:
    # numpy.savetxt puts "# " before a header.
    names = [header[0].removeprefix("# "), *header[1:]] if header[0] != "#" or len(header) <= width else header[1:]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1 and below:
        if not any(row[-1] for row in below):
            return [*names, ""]
        # R names no column for the row numbers that it writes.
        if [row[0] for row in below] == [str(row + 1) for row in range(len(below))]:
            return ["", *names]
    if len(names) != width:
        raise InputError(f"{location}: {len(names):,} names, but the rows have {width:,} values. Correct the header.")
    return names
