"""Reads JSON Lines tables, such as Hugging Face's metadata.jsonl."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from partrain.data import files
from partrain.data.tables import MemoryTable
from partrain.errors import InputError


def open_table(path: Path) -> MemoryTable:
    """Return the table at `path`, which has one JSON object per line."""
    rows: dict[int, dict[str, Any]] = {}
    with files.open_text(path) as stream:
        for line, text in enumerate(stream, 1):
            if text.isspace():
                continue
            try:
                rows[line] = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line:,} is not JSON ({error}). Correct or remove it.") from None
            if not isinstance(rows[line], dict):
                raise InputError(f"{path}, line {line:,} is not a JSON object. Write one object per sample.")
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    columns = [np.fromiter((row.get(name) for row in rows.values()), object) for name in names]
    return MemoryTable(str(path), names, columns, path, list(rows))
