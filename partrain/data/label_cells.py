"""Parses the label cells of a table, and refuses those that are more likely mistakes than classes."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.labels import parse_number
from partrain.data.samples import ReadRequest
from partrain.errors import InputError

_MISSING_MARKER = re.compile(r"nan|#?n/a|<na>|null|\\n|#(ref|value|div/0|num|null)!|#name\?")
_MISSING_WORDS = ("na", "n.a.", "none", "nil", "missing", "tbd", "todo", "?", "??", "???", "-", "--", ".")
"""These can also be classes, so among words they count as missing only if they are very rare."""
_SUMMARY_WORD = re.compile(r"(grand|sub)?totals?|sum|summe|gesamt|mean|average|avg|median|count|std|min|max")
_DECORATION = re.compile(r"[\t\n](?s:.*)|\x1b\[[\d;]*m|</?[a-z]+>|&nbsp;|[-\s_.,;:!?*'\"`\u200b\ufeff]")
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,14})(\.0+)?|-?\d(\.\d+)?[eE]\+0\d", re.ASCII)
"""An integer as programs print it. Anything else, such as 007, is a name and keeps its spelling."""


def parse_text_labels(cells: Sequence[str], locate: Callable[[int], str], request: ReadRequest) -> NDArray[Any]:
    """Convert the label `cells` to int64 or float64 if all are numbers, else to strings."""
    cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    check_text_labels(cells, locate, request)
    values = {cell: value for cell in set(cells) if (value := parse_number(cell)) is not None}
    if len(values) == len(set(cells)):
        all_integers = all(value.is_integer() for value in values.values())
        if all_integers and all(map(_INTEGER.fullmatch, values)):
            return np.array([values[cell] for cell in cells], np.int64)
        if request.task == "regress" or (request.task is None and not all_integers):
            return np.array([values[cell] for cell in cells], np.float64)
    return np.array(cells, np.dtypes.StringDType())


def check_text_labels(
    cells: Sequence[str], locate: Callable[[int], str], request: ReadRequest, task: str = "classify"
) -> None:
    """Raise InputError for a missing label in `cells`, and for a stray one in training data unless --task is given.

    The message suggests `task` for that option.
    """
    if not (counts := Counter(cells)):
        return
    words = [cell for cell in counts if parse_number(cell) is None]
    check_strays = not (request.options.task or request.reference or request.reader_version == 1)
    mostly_numbers = 10 * sum(counts[word] for word in words) < len(cells)
    typical_count = float(np.median(sorted(counts.values())[len(counts) // 2 :]))
    by_count = sorted(words, key=counts.__getitem__)
    by_case = {word.casefold(): word for word in by_count}
    by_letters = {_strip_punctuation(word): word for word in by_count}
    # A long tail of rare classes is normal, so only a few are compared with the frequent ones.
    frequent = [word for word in words if counts[word] >= 10] if sum(counts[word] <= 2 for word in words) < 20 else []

    for word in words:
        key, count = word.casefold(), counts[word]
        is_marker = bool(_MISSING_MARKER.fullmatch(key))
        has_numbers = len(words) < len(counts)
        if word in ("", "NaN") or (has_numbers and (is_marker or key in ("na", "none"))):
            raise InputError(f"{locate(cells.index(word))}: the label is missing. Add it or remove the row.")
        if "\0" in word:
            raise InputError(f"{locate(cells.index(word))}: the label {word!r:.60} has a NUL character. Remove it.")
        if not check_strays:
            continue
        other = by_letters[_strip_punctuation(word)]
        # "a" and "A" are two letters, "AB" and "AB-" two grades, and "v1.2" and "v12" two versions.
        if len(word) > 1 and by_case[key] != word:
            problem = f"{word!r:.60} is {by_case[key]!r:.60} elsewhere. Spell them alike"
        elif len(_strip_punctuation(word)) > 1 and not re.search(r"-$|^-|\d\W\d", word) and 2 * count <= counts[other]:
            problem = f"{word!r:.60} is {other!r:.60} elsewhere. Spell them alike"
        elif (is_marker and (key[0] == "#" or 2 * count <= typical_count)) or (
            key in _MISSING_WORDS and 5 * count <= typical_count
        ):
            problem = f"the label {word!r} marks a missing value. Add the label or remove the row"
        elif mostly_numbers and (count == 1 or key in _MISSING_WORDS):
            problem = f"the label is {word!r:.60}, among numbers. Correct it"
        elif count == 1 and typical_count >= 3 and _SUMMARY_WORD.fullmatch(_strip_punctuation(word)):
            problem = f"the label is {word!r}, as in a row that sums up the others. Remove the row"
        elif count <= 2 and (similar := [name for name in frequent if _is_misspelling(key, name.casefold())]):
            problem = f"{word!r:.60} is {similar[0]!r:.60} elsewhere. Spell them alike"
        else:
            continue
        raise InputError(f"{locate(cells.index(word))}: {problem}, or pass --task {task} to keep it as a class.")


def _strip_punctuation(word: str) -> str:
    """Return `word` without case, character width, punctuation, markup, and what follows a tab or line break."""
    return _DECORATION.sub("", unicodedata.normalize("NFKC", word).casefold())


def _is_misspelling(word: str, other: str) -> bool:
    """Return whether `word` differs from `other` by about one letter. Names that differ in a number do not."""
    if len(other) < 3 or abs(len(word) - len(other)) > 1 or re.findall(r"\d+", word) != re.findall(r"\d+", other):
        return False
    # A last word of one letter enumerates, as in "type a" and "type b".
    if word[:-1] == other[:-1] and not word[-2].isalpha():
        return False
    return sorted(word) == sorted(other) or difflib.SequenceMatcher(None, word, other).ratio() >= 0.8
