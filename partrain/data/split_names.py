"""Recognizes the names of splits in the names of directories, files and arrays."""

import re
from collections.abc import Collection, Iterable

EXACT_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_WORDS = EXACT_SPLIT_NAMES | {
    **dict.fromkeys(("trainval", "trn", "treino", "entrenamiento", "训练集"), "train"),
    **dict.fromkeys(("dev", "validate", "验证集"), "validation"),
    **dict.fromkeys(("tst", "teste", "prueba", "测试集"), "test"),
    **dict.fromkeys(("eval", "evaluation", "holdout"), "evaluation"),
}
_GENERIC_WORD = "(?:sets?|data|datasets?|images?|imgs?|pics|photos|files|samples|split|dir|folder|part)"
_SPLIT_COLUMN_NAME = re.compile(r"(?i)split|set|usage|part|phase|fold|stage|train")


def parse_split_name(text: str) -> tuple[str, tuple[str, ...]] | None:
    """Return the split that `text` mentions, and its other words except numbers and generic ones such as "set".

    The split is one of SPLIT_NAMES or "evaluation". The result is None unless exactly one split is mentioned.
    """
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\x00-\x7f]+", text)]
    pattern = f"{_GENERIC_WORD}?({'|'.join(_SPLIT_WORDS)}){_GENERIC_WORD}?"
    splits = {word: _SPLIT_WORDS[match[1]] for word in words if (match := re.fullmatch(pattern, word))}
    if len(names := set(splits.values())) != 1:
        return None
    return names.pop(), tuple(word for word in words if word not in splits and not re.fullmatch(_GENERIC_WORD, word))


def find_split_name(text: str) -> str | None:
    """Return the split that `text` mentions, as in trainLabels or test-00001. See `parse_split_name`."""
    return parsed[0] if (parsed := parse_split_name(text)) else None


def is_split_column(name: str, cells: Iterable[str]) -> bool:
    """Return whether the table column `name` assigns each of its `cells` to a split, as FER2013's Usage does."""
    return bool(_SPLIT_COLUMN_NAME.search(name)) and all(map(find_split_name, set(cells)))


def resolve_split_name(name: str, all_names: Collection[str]) -> str:
    """Return `name`, or for "evaluation" the test split, which is the validation split if `all_names` has "test"."""
    return name if name != "evaluation" else "validation" if "test" in all_names else "test"
