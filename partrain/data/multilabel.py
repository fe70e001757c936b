"""Recognizes multi-label targets, and parses lists of labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import RawSamples, ReadRequest
from partrain.errors import InputError

_SEPARATORS = (";", "|", ",", " ")
_BRACKETED_LIST = re.compile(r"\[.*\]|\(.*\)|\{.*\}", re.DOTALL)
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")
_MIN_EVIDENT_FRACTION = 0.02
"""If fewer samples than this lack exactly one label, they are more likely mistakes than a multi-label task.

So are fewer values other than 0 and 1.
"""


class LabelList(tuple[str, ...]):
    """The names of one sample's labels. The type tells parsed lists from tuples that a caller passed."""


def to_label_array(labels: Any) -> NDArray[Any]:
    """Return `labels` as an array. Lists of different lengths become the items of an object array."""
    try:
        return np.asarray(labels)
    except ValueError:
        return np.fromiter(labels, object)


def is_binary(values: NDArray[Any]) -> NDArray[np.bool]:
    """Return for each of `values` whether it is the number 0 or 1."""
    return np.asarray((values == 0) | (values == 1))


def is_multilabel(samples: RawSamples, labels: NDArray[Any], request: ReadRequest) -> bool:
    """Return whether the normalized `labels` of the training `samples` are multi-label targets.

    Raise InputError for lists of labels that may as well be single labels with a few mistakes.
    """
    if not request.infers_task:
        return request.task == "multilabel"
    if labels.dtype == object:
        label_counts = np.array(list(map(len, labels)))
    elif labels.ndim == 2 and is_binary(labels).mean() > 1 - _MIN_EVIDENT_FRACTION:
        label_counts = np.count_nonzero(labels, axis=1)
    else:
        return False
    exceptions = np.flatnonzero(label_counts != 1)
    if len(exceptions) > max(1, _MIN_EVIDENT_FRACTION * len(labels)):
        request.add_note(f"The task is inferred to be multilabel, with up to {label_counts.max()} labels (--task).")
        return True
    if len(exceptions):
        raise InputError(
            f"{samples.locate(int(exceptions[0]))}: it has {label_counts[exceptions[0]]} labels, but "
            f"{len(labels) - len(exceptions):,} of the {len(labels):,} samples have exactly one. "
            "Correct it, or pass --task multilabel."
        )
    return False


def parse_lists(cells: NDArray[Any], request: ReadRequest, class_names: Sequence[str] | None = None) -> NDArray[Any]:
    """Return an object array with a LabelList for each of `cells`, or `cells` if they are not lists.

    A cell is a sequence, or text with separators. Rows of 0 and 1 become a (samples, labels) array.
    `class_names` are the names that integers stand for.
    """
    is_required = request.task == "multilabel"
    if not (is_required or request.infers_task) or cells.ndim not in (1, 2):
        return cells
    # Rows of numbers are 0/1 rows or regression targets.
    if cells.dtype.kind not in "OUT" and not (cells.ndim == 2 and class_names):
        return cells
    items = [None if isinstance(cell, float) and np.isnan(cell) else cell for cell in cells.tolist()]
    if all(isinstance(item, str | None) for item in items):
        by_text = _split_texts({item or "" for item in items}, request)
        if by_text is None:
            return cells
        items = [by_text[item or ""] for item in items]
    elif not all(isinstance(item, list | tuple | set | frozenset | np.ndarray | None) for item in items):
        return cells

    rows = [[_format_item(label, class_names) for label in (() if item is None else item)] for item in items]
    names = {name for row in rows for name in row}
    if len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and names <= {"0", "1"}:
        return np.array(rows).astype(np.uint8)
    if not is_required and any(re.fullmatch(r"-?\d*\.\d+(e.*)?", name) for name in names):
        return cells
    rows = [sorted(set(row) - {""}) for row in rows]
    if not is_required and all(len(row) == 1 for row in rows):
        return np.array([row[0] for row in rows])
    return np.fromiter(map(LabelList, rows), object)


def _format_item(label: Any, class_names: Sequence[str] | None) -> str:
    if isinstance(label, int | float | np.number | np.bool) and float(label).is_integer():
        label = class_names[int(label)] if class_names and 0 <= label < len(class_names) else int(label)
    return "" if label is None else unicodedata.normalize("NFC", str(label)).strip()


def _split_texts(texts: Collection[str], request: ReadRequest) -> dict[str, list[str]] | None:
    """Return the labels in each of the distinct `texts`, or None if they are evidently single labels."""
    if any(texts) and all(_BRACKETED_LIST.fullmatch(text.strip()) for text in texts if text):
        # NumPy prints a list of numbers with spaces.
        contents = {text: re.sub(r"(?<=[\d.])\s+(?=\d)(?=[\d.\s]*$)", ",", text.strip()[1:-1]) for text in texts}
        return {
            text: [re.sub(r"^(\d+)\.0*$", r"\1", "".join(groups)) for groups in _LIST_ITEM.findall(content)]
            for text, content in contents.items()
        }
    known_names = {name.casefold() for name in request.classes}
    for separator in _SEPARATORS:
        lists = {text: [label.strip() for label in text.split(separator) if label.strip()] for text in texts}
        if max(map(len, lists.values())) < 2:
            continue
        if known_names:
            # A label of the training data may itself contain a separator.
            lists |= {text: [text] for text in texts if text.strip().casefold() in known_names}
            if separator != " " and any(len(labels) > 1 for labels in lists.values()):
                return lists
            if all(label.casefold() in known_names for labels in lists.values() for label in labels):
                return lists
        elif request.task or _are_combinations([labels for labels in lists.values() if labels], separator):
            return lists
    return {text: [text] for text in texts} if request.task else None


def _are_combinations(lists: list[list[str]], separator: str) -> bool:
    """Return whether the distinct `lists` combine labels, and are not names such as "red apple" or "tench, fish"."""
    counts = Counter(label for labels in lists for label in set(labels))
    singles = {labels[0] for labels in lists if len(labels) == 1}
    are_combined = [singles.issuperset(labels) for labels in lists if len(labels) > 1]
    # Among many names, one such as "sea lion" can consist of two others by chance.
    if sum(are_combined) > (max(1, len(are_combined) / 2) if separator == " " else 0):
        return True
    # In "apple, healthy" and "tomato, healthy", each position has its own vocabulary.
    has_moving_label = len({pair for labels in lists for pair in enumerate(labels)}) > len(counts)
    is_recurring = 2 * sum(count > 1 for count in counts.values()) >= len(counts)
    return has_moving_label and is_recurring and (separator in ";|" or len(lists) > 1.5 * len(counts))
