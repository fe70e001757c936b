"""Reads delimited text tables (CSV, TSV), plain or compressed."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data import files, json_lines, label_cells, storage, tables, uint8_parser
from partrain.data.dialect import Line, check_thousands_separator, parse_header
from partrain.data.labels import parse_number
from partrain.data.limits import MAX_LINE_LENGTH
from partrain.data.samples import ReadRequest
from partrain.data.table_preview import TablePreview, get_preview_size
from partrain.errors import InputError

type _ParsedRows = tuple[NDArray[Any], list[list[str]]]
"""A (rows, pixels) array, and the other cells of each row."""

_QUOTED_CELL = re.compile(r'(?<![^,;\t| ])"(?:[^"]++|"")*+("?)')
"""A quote at the start of a cell, through the closing quote, which is the group, or through the end of the text."""


def open_table(path: Path, request: ReadRequest) -> tables.Table:
    """Return the delimited or JSON Lines table at `path`."""
    if ".jsonl" in map(str.lower, path.suffixes):
        return json_lines.open_table(path)
    with files.translate_read_errors(path, csv.Error):
        return _TextTable(path, request)


def _iterate_lines(path: Path, empty_rows: set[int]) -> Iterator[Line]:
    """Yield the rows with their line numbers, and add those of rows of empty cells to `empty_rows` instead."""
    with files.open_text(path) as stream:
        pieces: list[str] = []
        length, is_open = 0, False
        for line, text in enumerate(iter(partial(stream.readline, MAX_LINE_LENGTH), ""), 1):
            first_line = line - len(pieces)
            if (length := length + len(text)) >= MAX_LINE_LENGTH:
                raise InputError(
                    f"{path}, line {first_line:,}: a row of over {MAX_LINE_LENGTH:,} characters, "
                    "or a quote that is never closed. Close it, or save the samples as .npz."
                )
            # A quoted cell may span several lines. A quote inside an unquoted cell, as in 5" disk, opens none.
            if '"' in text and text.count('"') % 2:
                is_open = not is_open and "" in _QUOTED_CELL.findall(text)
            if is_open:
                pieces.append(text)
                continue
            if pieces:
                text, pieces = "".join([*pieces, text]), []
            length = 0
            if text[0].isalnum() or text.lstrip(' \t,;|"\n\x1a'):
                yield first_line, text
            elif text.strip(" \n"):
                empty_rows.add(first_line)
        if pieces:
            raise InputError(f"{path}, line {first_line:,}: a quote is never closed. Close or remove it.")


class _TextTable(tables.Table):
    """Reads the file twice: the first pass counts the rows, so that the array is allocated once."""

    def __init__(self, path: Path, request: ReadRequest) -> None:
        first_lines: list[Line] = []
        for line in _iterate_lines(path, set()):
            first_lines.append(line)
            if len(first_lines) == 64 or sum(len(text) > 256 for _, text in first_lines) == 16:
                break
        if not first_lines:
            raise InputError(f"{path} is empty.")
        if "\0" in first_lines[0][1]:
            raise InputError(f"{path} is not UTF-8 text. Pass a CSV, Parquet, .npz, .h5 or IDX file, or a directory.")
        self._path, self._header = path, parse_header(str(path), first_lines, request)
        self._has_ambiguous_points = self._header.dialect.delimiter in ";\t|" and request.reader_version > 1

        # The preview keeps the first rows and evenly spaced ones, without knowing the row count in advance.
        preview_size, stride = get_preview_size(self._header.width), 1
        texts: dict[int, str] = {}
        line_numbers: list[int] = []
        empty_rows: set[int] = set()
        for index, (line_number, text) in enumerate(self._iterate_body(empty_rows)):
            line_numbers.append(line_number)
            if index % stride == 0:
                texts[index] = text
                if len(texts) > 2 * preview_size:
                    stride *= 2
                    texts = {row: text for row, text in texts.items() if row % stride == 0 or row < preview_size // 4}
        split = self._header.dialect.split
        rows = {index: cells for index, text in texts.items() if len(cells := split(text)) == self._header.width}
        if not rows:
            raise InputError(f"{path} holds no samples below its header.")
        preview = TablePreview(str(path), self._header.names, list(rows.values()), list(rows))
        super().__init__(preview, len(line_numbers), path, line_numbers)

        header_line = first_lines[self._header.skip_count - 1][0] if self._header.skip_count else 0
        if gaps := sorted(line for line in empty_rows if header_line < line < line_numbers[-1]):
            self.row_indices = (np.arange(self.row_count) + np.searchsorted(gaps, line_numbers)).tolist()

    def _iterate_body(self, empty_rows: set[int]) -> Iterator[Line]:
        return itertools.islice(_iterate_lines(self._path, empty_rows), self._header.skip_count, None)

    def iterate_batches(self, pixels: list[int], others: list[int]) -> Iterator[tables.Batch]:
        body = itertools.islice(self._iterate_body(set()), self.row_count)
        row_size = self._header.width if pixels else sum(map(len, self.preview.rows[0])) + 1
        has_only_uint8 = True
        with files.translate_read_errors(self._path, csv.Error):
            for lines in itertools.batched(body, max(1, storage.CHUNK_SIZE // row_size), strict=False):
                values, rows = self._parse_plain_rows(lines, pixels) or self._parse_rows(lines, pixels, others)
                has_only_uint8 &= values.dtype == np.uint8
                yield values, list(np.array(rows, object).T)
        if pixels and self._has_ambiguous_points and not has_only_uint8:
            check_thousands_separator(self.preview.origin, self._iterate_body(set()))

    def parse_labels(self, cells: NDArray[Any], request: ReadRequest) -> NDArray[Any]:
        labels = label_cells.parse_text_labels(cells.tolist(), self.locate, request)
        if labels.dtype.kind == "f" and self._has_ambiguous_points and not self._header.dialect.decimal_comma:
            check_thousands_separator(self.preview.origin, zip(self.line_numbers or (), cells, strict=True))
        return labels

    def _parse_plain_rows(self, lines: Sequence[Line], pixels: list[int]) -> _ParsedRows | None:
        """Parse `lines` with NumPy, which is several times faster than `_parse_rows`.

        Return None unless the `pixels` are adjacent columns of numbers and no other cell needs a CSV parser.
        """
        dialect, width = self._header.dialect, self._header.width
        if not pixels or (stop := max(pixels) + 1) - (start := min(pixels)) != len(pixels):
            return None
        separator = dialect.delimiter.strip(" ") or None
        middles, rows = [], []
        for _, text in lines:
            *left, rest = text.split(separator, start)
            middle, *right = rest.removesuffix("\n").rsplit(separator, width - stop) or [""]
            middles.append(middle + "\n")
            rows.append([(cell[1:-1] if cell[:1] == cell[1:][-1:] == '"' else cell).strip() for cell in left + right])
        text = "".join(itertools.chain.from_iterable(rows))
        if set(map(len, rows)) != {width - len(pixels)} or '"' in text or (dialect.decimal_comma and "," in text):
            return None
        values: NDArray[Any] | None = uint8_parser.parse_rows(middles, dialect.delimiter, len(pixels))
        if values is None and not any(map(str.isspace, middles)):
            with contextlib.suppress(ValueError):
                values = np.loadtxt(middles, comments=None, delimiter=separator, ndmin=2, quotechar='"')
        if values is None or values.shape != (len(lines), len(pixels)):
            return None
        return values if pixels == sorted(pixels) else values.take(np.subtract(pixels, start), axis=1), rows

    def _parse_rows(self, lines: Sequence[Line], pixels: list[int], others: list[int]) -> _ParsedRows:
        """Parse any valid `lines`, or raise an InputError that names the invalid cell."""
        width, pixel_rows, other_rows = self._header.width, [], []
        for line, text in lines:
            cells = self._header.dialect.split(text)
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{self._path}, line {line:,}: {len(cells):,} values, but the other rows have {width:,}. "
                    "Correct or remove it."
                )
            values = {cell: parse_number(cell) for cell in set(cells)} if pixels else {}
            numbers = [values[cells[column]] for column in pixels]
            if None in numbers:
                cell = cells[column := pixels[numbers.index(None)]]
                problem = f"holds {cell!r:.60}, which is not a finite number" if cell else "is empty"
                raise InputError(
                    f"{self._path}, line {line:,}: {self.preview.describe_column(column)} {problem}. "
                    "Write a number there, such as 1234.5."
                )
            pixel_rows.append(numbers)
            other_rows.append([cells[column] for column in others])
        return np.array(pixel_rows), other_rows
