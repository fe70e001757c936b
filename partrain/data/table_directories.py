"""Finds the tables that describe a directory's samples: Parquet or Arrow shards, or tables of file names."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Literal

from partrain.data import delimited, files
from partrain.data.image_columns import IMAGE_DIRECTORY_NAME, FileFinder, find_image_column
from partrain.data.options import ReaderOptions
from partrain.data.preprocessing import READER_VERSION
from partrain.data.samples import RawSamples, ReadRequest, Source, format_names
from partrain.data.split_names import find_split_name, resolve_split_name
from partrain.data.table_preview import is_image_file_cell
from partrain.data.tables import Table, read_table
from partrain.errors import InputError

_SHARD_SUFFIXES = (".parquet", ".pq", ".arrow")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+.*|\.\w+$")
_MAX_TEXT_TABLES = 16
"""More text files than this are annotations of single images, not tables."""


def find_source(directory: Path, options: ReaderOptions) -> Source | None:
    """Return a source for the tables in `directory`, or None if its samples are not described by tables.

    A table that only indexes class directories is read if `options` name a column.
    """
    paths, has_images = _list_tables(directory, max_depth=3)
    shards = [path for path in paths if path.suffix.lower() in _SHARD_SUFFIXES]
    if has_images or not shards:
        # Tables of file names lie in the directory itself, or in a subdirectory for each split.
        roles = {
            path: _find_table_role(path)
            for path in paths
            if (path in shards or path.parent == directory or find_split_name(path.parent.name))
            and not re.search("submission|solution", path.name, re.IGNORECASE)
        }
    else:
        roles = dict.fromkeys(shards, "samples")
    split_names = {
        path: next(filter(None, map(find_split_name, reversed(path.relative_to(directory).parts))), "all")
        for path, role in roles.items()
        if role
    }

    by_split: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, split_name in split_names.items():
        if (
            roles[path] == "samples"
            or options.label_column
            or options.group_column
            or options.image_column
            or options.mask_column
        ):
            # The shards of one table differ only in their numbers.
            table = path.parent / _SHARD_NUMBER.sub("", path.name) if path in shards else path
            by_split[resolve_split_name(split_name, split_names.values())][table].append(path)
    # Beside a training table, one without a split name is something else, such as extra or unsupervised samples.
    ignored = list(by_split.pop("all", ())) if "train" in split_names.values() else []
    if "all" in by_split and len(by_split) > 1:
        by_split["train"] = by_split.pop("all")
    source: Source = {
        split_name: partial(_read_split, directory, list(candidates.values()), ignored)
        for split_name, candidates in by_split.items()
    }
    if source and has_images and source.keys().isdisjoint(("train", "all")):
        from partrain.data import directories
        from partrain.data.directory_layout import Directory

        # Tables describe only the held-out splits, and the training images are in class directories.
        if "train" in (
            image_source := directories.create_source(Directory(str(directory), READER_VERSION), lambda _: None)
        ):
            return image_source | source
    return source or None


def _list_tables(directory: Path, max_depth: int) -> tuple[list[Path], bool]:
    """Return the tables down to `max_depth` levels in `directory`, and whether any image was seen on the way."""
    entries = files.list_entries(directory)
    names = [entry.name for entry in entries if files.is_table_name(entry.name) and entry.is_file()]
    if sum(not name.lower().endswith(_SHARD_SUFFIXES) for name in names) > _MAX_TEXT_TABLES:
        names = [name for name in names if not name.lower().endswith(".txt")][:_MAX_TEXT_TABLES]
    # `datasets` writes the results of its transforms to cache files beside the shards.
    paths = [directory / name for name in names if not name.startswith("cache-")]
    has_images = any(is_image_file_cell(entry.name) for entry in entries) and not any(
        entry.name == "README.md" for entry in entries
    )
    for entry in entries:
        if max_depth > 1 and entry.is_dir() and (not has_images or entry.name == "data" or find_split_name(entry.name)):
            child_paths, child_has_images = _list_tables(Path(entry.path), max_depth - 1)
            paths, has_images = paths + child_paths, has_images or child_has_images
    return paths, has_images


def _open_table(paths: list[Path], request: ReadRequest) -> Table:
    if paths[0].suffix.lower() not in _SHARD_SUFFIXES:
        return delimited.open_table(paths[0], request)
    from partrain.data.parquet import ArrowTable

    return ArrowTable(paths)


def _find_table_role(path: Path) -> Literal["samples", "index"] | None:
    """Return whether the table at `path` defines samples, only indexes class directories, or has no images."""
    request = ReadRequest(ReaderOptions())
    try:
        preview = _open_table([path], request).preview
        column = find_image_column(preview, path, request)
    except InputError:
        # Reading reports what is wrong with a table whose name promises samples. Any other file may be a note.
        is_promising = find_split_name(path.name) or re.search("label|metadata", path.name, re.IGNORECASE)
        subdirectories = [entry.name for entry in files.list_entries(path.parent) if entry.is_dir()]
        has_only_images = all(map(IMAGE_DIRECTORY_NAME.search, subdirectories))
        return "samples" if is_promising and path.suffix != ".txt" and has_only_images else None
    if not column or column.kind != "file":
        return "samples" if column else None
    finder = FileFinder(path, None)
    rows = [
        (row, Path(image_path))
        for row in preview.rows
        for directory in column.directories
        for image_path in finder.find_files(directory, row[column.index], column.prefix)
        if Path(image_path).is_relative_to(path.parent)
    ]
    directory_names = [
        next((name for name in image_path.relative_to(path.parent).parts[:-1] if not _is_container(name)), "")
        for _, image_path in rows
    ]
    if len(set(directory_names)) < 2:
        return "samples" if rows else None
    # The directories are the classes, unless the table has labels that divide the images in another way.
    for label_column in filter(preview.has_label_name, range(preview.width)):
        labels = [row[label_column] for row, _ in rows]
        if len({len(set(labels)), len(set(directory_names)), len(set(zip(labels, directory_names, strict=True)))}) > 1:
            return "samples"
    return "index"


def _is_container(directory_name: str) -> bool:
    return bool(find_split_name(directory_name) or IMAGE_DIRECTORY_NAME.search(directory_name))


def _read_split(directory: Path, candidates: list[list[Path]], ignored: list[Path], request: ReadRequest) -> RawSamples:
    if len(candidates) > 1:
        raise InputError(
            f"{directory} has several tables of samples, such as {candidates[0][0]} and {candidates[1][0]}. "
            "Pass one of them, or the directory of its shards, with --data."
        )
    if ignored:
        request.add_note(f"Ignored tables other than train, val and test: {format_names(ignored)}.")
    return read_table(_open_table(candidates[0], request), request)
