"""A table with one row per sample, as CSV or for the terminal."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

import numpy as np

from partrain.training.prediction_table import escape_formula
from partrain.views.formatting import escape_control_characters, format_decimal

_CHUNK_ROW_COUNT = 4096


def encode_sample_table(columns: Mapping[str, Iterable[Any]]) -> Iterator[bytes]:
    """Yield a CSV file of `columns`, which are by title. Text that a spreadsheet would evaluate gets an apostrophe."""
    rows = itertools.chain([tuple(columns)], zip(*columns.values(), strict=True))
    for chunk in itertools.batched(rows, _CHUNK_ROW_COUNT, strict=False):
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows([escape_formula(str(cell)) for cell in row] for row in chunk)
        yield buffer.getvalue().encode(errors="backslashreplace")


def show_sample_table(title: str, columns: Mapping[str, Iterable[Any]], stream: TextIO) -> None:
    """Print `title` and the table of `columns`, which are by title, to `stream`."""
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    from partrain.views.console import create_console

    headers = (Column(name, overflow="fold") for name in columns)
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for row in zip(*columns.values(), strict=True):
        cells = (format_decimal(float(cell)) if isinstance(cell, np.float32) else cell for cell in row)
        table.add_row(*(Text(escape_control_characters(cell)) for cell in cells))
    create_console(stream).print("", Text(title, "bold"), table, sep="\n")
