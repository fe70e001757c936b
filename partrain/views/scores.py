"""The tables that `evaluate` prints."""

from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.table import Column, Table
from rich.text import Text

from partrain.tasks.base import Scores
from partrain.tasks.classification import ClassificationScores
from partrain.views.console import create_console
from partrain.views.formatting import escape_control_characters, format_decimal, format_percent
from partrain.views.summaries import LabeledText

MAX_LISTED_CLASSES = 40
"""With more classes, the tables list only the WORST_ROW_COUNT worst classes and confusions."""
WORST_ROW_COUNT = 15
_CLASS_COLUMNS = {
    "threshold": "threshold",
    "precision": "precision",
    "recall": "recall",
    "F1": "f1",
    "average precision": "average_precision",
    "Dice": "dice",
    "IoU": "iou",
}


def describe_scores(scores: Scores) -> list[LabeledText]:
    """Describe the sample count, the loss and the task's aggregate metrics in `scores`."""
    items = [("samples", f"{scores.records:,}"), ("loss", format_decimal(scores.loss))]
    if scores.copy_count:
        items.insert(1, ("copies left out", f"{scores.copy_count:,}"))
    for metric in scores.get_summary():
        format_value = format_percent if metric.is_fraction else format_decimal
        text = format_value(metric.value)
        if metric.interval:
            text += " (95% interval {} to {})".format(*map(format_value, metric.interval))
        items.append((metric.label, text))
    return items


def list_class_columns(rows: Sequence[Any]) -> dict[str, str]:
    """Return the field name by header of each fraction in `rows`, a task's `per_class`. The last ranks the classes."""
    return {header: name for header, name in _CLASS_COLUMNS.items() if hasattr(rows[0], name)}


def show_scores(scores: Scores, stream: TextIO) -> None:
    """Print `scores` to `stream`: aggregate metrics, then any per-class metrics and confusions."""
    console = create_console(stream)
    summary = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for row in describe_scores(scores):
        summary.add_row(*row)
    console.print(summary)
    tables = [_create_class_table(rows)] if (rows := getattr(scores, "per_class", None)) else []
    if isinstance(scores, ClassificationScores):
        names = [escape_control_characters(row.name) for row in scores.per_class]
        tables.append(_create_confusion_matrix(scores, names, console.width) or _create_confusion_list(scores, names))
    for title, table in tables:
        console.print()
        console.print(title, style="bold")
        console.print(table)


def _create_table(
    text_headers: Sequence[str], number_headers: Sequence[str], rows: Iterable[Sequence[str | Text]]
) -> Table:
    columns = [Column(header, overflow="fold") for header in text_headers]
    columns += [Column(header, justify="right", no_wrap=True) for header in number_headers]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


def _create_class_table(per_class: Sequence[Any]) -> tuple[str, Table]:
    title, classes, columns = "Classes", list(per_class), list_class_columns(per_class)
    if len(classes) > MAX_LISTED_CLASSES:
        *_, ranking_field = columns.values()
        classes = sorted((row for row in classes if row.records), key=lambda row: getattr(row, ranking_field) or 0)
        del classes[WORST_ROW_COUNT:]
        title = f"The {len(classes)} worst of {len(per_class):,} classes (--json has them all)"
    rows = (
        [
            escape_control_characters(row.name),
            f"{row.records:,}",
            *(format_percent(getattr(row, field)) for field in columns.values()),
        ]
        for row in classes
    )
    return title, _create_table(["class"], ["samples", *columns], rows)


def _create_confusion_matrix(scores: ClassificationScores, names: list[str], width: int) -> tuple[str, Table] | None:
    """Return the title and table, with numbered columns if `names` exceed `width` cells, or None if those do too."""
    if len(names) > MAX_LISTED_CLASSES:
        return None
    cells = [
        [
            Text(str(count), "dim" if not count else "green" if actual == predicted else "red")
            for predicted, count in enumerate(counts)
        ]
        for actual, counts in enumerate(scores.confusion_matrix.tolist())
    ]
    numbers = [f"#{number}" for number in range(1, len(names) + 1)]
    numbered_names = [f"{number} {name}" for number, name in zip(numbers, names, strict=True)]
    for headers, labels in (names, names), (numbers, numbered_names):
        rows = [[Text(label), *row] for label, row in zip(labels, cells, strict=True)]
        columns = zip([Text(), *map(Text, headers)], *rows, strict=True)
        if sum(2 + max(cell.cell_len for cell in column) for column in columns) - 2 <= width:
            title = "Confusion matrix (a row for each actual class, a column for each predicted)"
            return title, _create_table([""], headers, rows)
    return None


def _create_confusion_list(scores: ClassificationScores, names: list[str]) -> tuple[str, Table]:
    rows = (
        [names[actual], names[predicted], f"{count:,}", format_percent(count / scores.per_class[actual].records)]
        for actual, predicted, count in scores.mistakes[:WORST_ROW_COUNT]
    )
    return "Worst confusions", _create_table(["actual", "predicted"], ["samples", "of the class"], rows)
