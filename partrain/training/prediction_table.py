"""Formats predictions as CSV, with one row per sample."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from partrain.data.samples import DatasetSplit
from partrain.errors import InputError, format_suggestion
from partrain.tasks.base import FloatArray, Task

CHUNK_CELLS = 100_000

_FORMULA_PREFIX = re.compile(r"\s*[-+=@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+]((\d+\.?\d*|\.\d+)(e[-+]?\d+)?)?", re.ASCII | re.IGNORECASE)


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell`. Signed numbers and lone signs are unchanged."""
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell


class PredictionTable:
    """The columns that --columns `column_spec` and --probabilities select for `task`.

    The constructor raises InputError for an invalid selection. `escape_text` is applied to titles, class names and
    sample names, before `escape_formula`, which `verbatim` disables. `input_names` are the columns of the input table,
    which can be copied.
    """

    def __init__(
        self,
        task: Task,
        column_spec: str | None,
        probabilities: bool,
        escape_text: Callable[[str], str] = str,
        verbatim: bool = False,
        input_names: Collection[str] = (),
    ) -> None:
        self._escape_text, self._verbatim = escape_text, verbatim
        self.escaped_text: str | None = None
        """One of the names that got an apostrophe, if any has."""
        probability_titles = task.get_probability_titles() if probabilities else ()
        self._task_columns = task.build_columns(self._escape_cell)
        if column_spec is None:
            names_by_title = {name: name for name in ("record", *self._task_columns)}
        else:
            names_by_title = _parse_column_spec(column_spec, ["record", "number", *self._task_columns], input_names)
        self._names = list(names_by_title.values())
        self._header: list[str] = []
        for title, name in names_by_title.items():
            width = self._task_columns[name].width if name in self._task_columns else 1
            self._header += [f"{title}_{index}" for index in range(width)] if width > 1 else [title]
        if probabilities:
            prefix = "probability_" if set(self._header) & set(probability_titles) else ""
            self._header += [prefix + title for title in probability_titles]
        self._has_probabilities = probabilities

    def format_csv(self, split: DatasetSplit, output_chunks: Iterable[FloatArray]) -> Iterator[str]:
        """Yield the header line, then about CHUNK_CELLS cells at a time. `output_chunks` cover `split` in order."""
        yield _format_rows([[self._escape_cell(title) for title in self._header]])
        row_count, start = max(1, CHUNK_CELLS // len(self._header)), 0
        for outputs in output_chunks:
            for values in np.split(outputs.reshape(len(outputs), -1), range(row_count, len(outputs), row_count)):
                indices = split.index[start : start + len(values)]
                columns: list[Any] = []
                for name in self._names:
                    if name == "record":
                        cells = np.array([self._escape_cell(str(split.names[index])) for index in indices], object)
                    elif name == "number":
                        # A table's rows of empty cells give no sample, but are counted.
                        has_row_indices = not isinstance(split.names[indices[0]], str)
                        positions = (
                            [split.names[i] for i in indices] if has_row_indices else range(start, start + len(indices))
                        )
                        cells = np.add(positions, 1)
                    elif name in self._task_columns:
                        cells = self._task_columns[name].format_cells(values)
                    else:
                        cells = np.array([self._escape_cell(split.columns[name][index]) for index in indices], object)
                    columns.append(cells.astype(object))
                if self._has_probabilities:
                    columns.append(values.astype(str).astype(object))
                yield _format_rows(np.column_stack(columns).tolist())
                start += len(values)

    def _escape_cell(self, text: str) -> str:
        text = self._escape_text(text)
        cell = text if self._verbatim else escape_formula(text)
        if cell != text:
            self.escaped_text = text
        return cell


def _parse_column_spec(column_spec: str, own_names: Sequence[str], input_names: Collection[str]) -> dict[str, str]:
    """Return column names by title, from comma-separated entries such as `confidence` or `Label=prediction`."""
    names_by_title: dict[str, str] = {}
    valid_names = [*own_names, *input_names]
    for entry in column_spec.split(","):
        title, _, name = (token.strip() for token in entry.rpartition("="))
        title = title or name
        if name not in valid_names:
            name = next((other for other in input_names if other.casefold() == name.casefold()), name)
        if name not in valid_names:
            hint = f"Write {name}={title}." if title in valid_names else format_suggestion(name, valid_names)
            raise InputError(f"--columns: there is no column {name!r}. {hint}")
        if title in names_by_title:
            raise InputError(f"--columns: the title {title!r} occurs twice. Give each column a unique title.")
        names_by_title[title] = name
    return names_by_title


def _format_rows(rows: Sequence[Sequence[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()
