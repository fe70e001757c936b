"""Finds the column of a table that holds its images, and the files that the cells of that column name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from partrain.data import files, table_layout
from partrain.data.samples import ReadRequest
from partrain.data.split_names import find_split_name
from partrain.data.table_preview import ENCODED_CELL, TablePreview, is_array_cell, is_image_file_cell
from partrain.errors import InputError

IMAGE_DIRECTORY_NAME = re.compile(r"image|img|photo|picture|jpe?g|png", re.IGNORECASE)
_IMAGE_COLUMN_NAME = re.compile(r"image|img|photo|picture|file|path|pixel")
_IDENTIFIER_NAME = re.compile(rf"{_IMAGE_COLUMN_NAME.pattern}|id$|^id|\bname", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask|label|annotation|segmentation|thumb", re.IGNORECASE)
_MASK_COLUMN_NAME = re.compile(r"mask|label|annot|seg|target|truth|\bgt\b", re.IGNORECASE)
_PROBE_COUNT = 16
"""How many file names are looked up in each candidate directory."""


@dataclass(frozen=True)
class ImageColumn:
    """The column `index`, whose cells are file names, encoded images or lists of pixels."""

    index: int
    kind: Literal["file", "encoded", "array"]
    directories: Sequence[str] = ()
    """What file names are relative to: one directory, or several that each hold a part of the files."""
    prefix: str = ""
    """The leading directories of the file names that exist only on the machine that wrote the table."""


class FileFinder:
    """Looks up the file names of the table at `table_path`, which is None for a table in memory.

    If directories of images and of masks both have the names, it selects the masks only if `finds_masks`.
    """

    def __init__(self, table_path: Path | None, image_directory: str | None, finds_masks: bool = False) -> None:
        self._table_path, self._finds_masks = table_path, finds_masks
        self._is_explicit = bool(image_directory)
        self.root = os.path.expanduser(image_directory or (table_path.parent if table_path else "."))  # noqa: PTH111
        self._listings: dict[str, dict[str, list[str]]] = {}
        if not Path(self.root).is_dir():
            raise InputError(f"--image-directory {self.root} is not a directory. Pass the one that holds the images.")

    def find_files(self, directory: str, name: str, prefix: str = "") -> list[str]:
        """Return the file `name`, less `prefix`, in `directory`, or else the images whose names are equivalent."""
        # Tables that were written on Windows have backslashes. A Path would cost more than the look-up.
        path = os.path.join(directory, name.replace("\\", "/").removeprefix(prefix))  # noqa: PTH118
        if os.path.isfile(path):  # noqa: PTH113
            return [path]
        parent, file_name = os.path.split(path)
        if parent not in self._listings:
            listing = self._listings[parent] = defaultdict(list)
            for entry in _list_entries(parent or "."):
                if is_image_file_cell(entry.name):
                    for key in (entry.name, entry.name.rpartition(".")[0]):
                        listing[_normalize_name(key)].append(entry.path)
        return self._listings[parent].get(_normalize_name(file_name), [])

    def find_column(self, preview: TablePreview, column: int) -> ImageColumn | None:
        """Return where the files that the cells of `column` name are, or None if they name no file."""
        cells = [cell.replace("\\", "/") for cell in dict.fromkeys(preview.get_cells(column))]
        common = os.path.commonprefix(cells)  # noqa: RUF071
        # The last directory is kept unless the user names one: train/1.jpg must not stand in for test/1.jpg.
        ends = [match.end() for match in re.finditer("/", common)][: None if self._is_explicit else -1]
        for prefix in ("", *(common[:end] for end in ends)):
            probes = [cell.removeprefix(prefix) for cell in cells[:: max(1, len(cells) // _PROBE_COUNT)]]
            if directories := self._find_directories(preview, column, probes):
                return ImageColumn(column, "file", directories, prefix)
        return None

    def _find_directories(self, preview: TablePreview, column: int, probes: list[str]) -> list[str]:
        """Return the directories that the file names `probes`, from `column`, are relative to."""
        has_suffix = _has_cells(preview, column, is_image_file_cell)

        def find_probes(directory: str) -> set[str]:
            paths = {name: self.find_files(directory, name) for name in probes}
            return {name for name in probes if paths[name] and is_image_file_cell(paths[name][0])}

        if 2 * len(find_probes(self.root)) > len(probes):
            return [self.root]
        for candidates in self._iterate_candidates(has_suffix):
            found = {directory: names for directory in candidates if (names := find_probes(directory))}
            matches = [directory for directory, names in found.items() if 2 * len(names) > len(probes)]
            matches = self._prefer_directories(matches)
            if len(matches) > 1:
                raise InputError(
                    f"{preview.origin}: the files in {preview.describe_column(column)} are in both {matches[0]} and "
                    f"{matches[1]}. Pass --image-directory."
                )
            if matches and len(found[matches[0]]) == len(probes):
                return matches
            all_names = set().union(*found.values())
            if len(found) > 1 and sum(map(len, found.values())) == len(all_names) > len(probes) / 2:
                parents = {Path(directory).parent for directory in found}
                return [directory for directory in candidates if Path(directory).parent in parents]
            if matches or (found and has_suffix):
                return matches or [max(found, key=lambda directory: len(found[directory]))]
        return []

    def _iterate_candidates(self, has_suffix: bool) -> Iterator[list[str]]:
        yield self._subdirectories
        # Bare numbers are too little evidence to take files from an arbitrary directory outside the table's.
        yield [
            directory
            for directory in self._neighbors
            if has_suffix or IMAGE_DIRECTORY_NAME.match(Path(os.path.relpath(directory, self._neighbors[0])).as_posix())
        ]

    @cached_property
    def _subdirectories(self) -> list[str]:
        """The directories up to three levels below the root. The working directory is not searched."""
        found: list[str] = []
        level = [self.root] if self._table_path or self._is_explicit else []
        for _ in range(3):
            level = [entry.path for parent in level[:1000] for entry in _list_entries(parent) if entry.is_dir()]
            found += level
        return found

    @cached_property
    def _neighbors(self) -> list[str]:
        """The parent of the table's directory and the directories in it, as for annotations/train.csv."""
        if self._is_explicit or not self._table_path:
            return []
        parent = Path(self.root).absolute().parent
        found = [str(parent)]
        for entry in _list_entries(str(parent))[:1000]:
            if entry.is_dir() and IMAGE_DIRECTORY_NAME.search(entry.name):
                found += [entry.path, *(child.path for child in _list_entries(entry.path) if child.is_dir())]
            # A directory with tables of its own is another data set.
            elif entry.is_dir() and not any(files.is_table_name(child.name) for child in _list_entries(entry.path)):
                found.append(entry.path)
        return found

    def _prefer_directories(self, directories: list[str]) -> list[str]:
        """Narrow `directories` to those with the table's stem, then its split name, then by `finds_masks`."""
        stem = self._table_path.name.partition(".")[0] if self._table_path else ""
        split_name = "test" if "submission" in stem.casefold() else find_split_name(stem)
        conditions: list[Callable[[tuple[str, ...]], bool]] = [
            lambda parts: stem.casefold() in map(str.casefold, parts),
            lambda parts: split_name is not None and split_name in map(find_split_name, parts),
            lambda parts: any(map(_MASK_NAME.search, parts)) if self._finds_masks else not _MASK_NAME.search(parts[-1]),
        ]
        parts = {directory: Path(os.path.relpath(directory, self.root)).parts for directory in directories}
        for condition in conditions:
            directories = [directory for directory in directories if condition(parts[directory])] or directories
        return directories


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory`, or none if it cannot be read, since it is only a candidate."""
    try:
        return files.list_entries(directory)
    except InputError, ValueError:
        return []


def _normalize_name(name: str) -> str:
    """Return a key that ignores case, and the leading zeros or ".0" that spreadsheets and pandas change in numbers."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", unicodedata.normalize("NFC", name).casefold())


def _has_cells(preview: TablePreview, column: int, predicate: Callable[[str], bool]) -> bool:
    cells = preview.get_cells(column)[:_PROBE_COUNT]
    return 2 * sum(map(predicate, cells)) > len(cells)


def find_image_column(preview: TablePreview, table_path: Path | None, request: ReadRequest) -> ImageColumn | None:
    """Return the column of `preview` that holds whole images, or None if there is a column for each pixel."""
    options, reference = request.options, request.reference
    # A model that was trained on pixel columns keeps reading them, even if another column names files.
    if reference:
        has_pixels = bool(reference.label_side and preview.is_numeric.sum() >= reference.shape.size)
    else:
        has_pixels = request.reader_version == 1
    if options.image_column:
        if (requested := preview.find_column(options.image_column)) is None:
            raise preview.create_column_error("--image-column", options.image_column)
        columns = [requested]
    elif not options.image_directory and (has_pixels or table_layout.has_pixel_names(preview, request)):
        return None
    else:
        excluded = preview.find_columns(options.label_column) + preview.find_columns(options.mask_column)
        has_pixel_count = table_layout.has_pixel_count(preview, request)
        columns = [
            column
            for column in range(preview.width)
            if column not in excluded and not (has_pixel_count and preview.is_numeric[column])
        ]

    if encoded := [column for column in columns if _has_cells(preview, column, ENCODED_CELL.__eq__)]:
        return ImageColumn(_select_column(preview, encoded, request), "encoded")
    finder = FileFinder(table_path, options.image_directory)
    arrays = [column for column in columns if _has_cells(preview, column, is_array_cell)]
    with_suffix = [column for column in columns if _has_cells(preview, column, is_image_file_cell)]
    # Names without a suffix are recognized by their files. A column of labels repeats its values, so it is not tried.
    candidates = with_suffix or [
        column
        for column in columns[:32]
        if not arrays and (options.image_column or 2 * len(set(preview.get_cells(column))) > len(preview.rows))
    ]
    # A row index or a measurement can equal the stems of numbered files by chance, so identifiers are tried first.
    identifiers = [column for column in candidates if _IDENTIFIER_NAME.search(preview.get_name(column))]
    for tried in (identifiers, [column for column in candidates if column not in identifiers]):
        if matches := {column: match for column in tried if (match := finder.find_column(preview, column))}:
            return matches[_select_column(preview, list(matches), request)]
    if arrays:
        return ImageColumn(_select_column(preview, arrays, request), "array")
    if options.image_column or (with_suffix and not table_layout.has_pixel_count(preview, request)):
        return ImageColumn(candidates[0], "file")
    return None


def find_mask_column(preview: TablePreview, image_column: int, request: ReadRequest) -> int | None:
    """Return the index of the column of `preview` that holds or names the masks of `image_column`, if there is one."""
    if name := request.options.mask_column:
        if (column := preview.find_column(name)) is None and not request.reference:
            raise preview.create_column_error("--mask-column", name)
        if column is not None:
            return column
    if request.task != "segment" and (not request.infers_task or request.options.label_column):
        return None
    columns = [
        column
        for column in range(preview.width)
        if column != image_column
        and _has_cells(preview, column, lambda cell: cell == ENCODED_CELL or is_image_file_cell(cell))
    ]
    trained = request.reference.label_name if request.reference else None
    named = [column for column in columns if preview.get_name(column) == trained] or [
        column for column in columns if _MASK_COLUMN_NAME.search(preview.get_name(column))
    ]
    columns = named or (columns if request.task else [])
    if len(columns) > 1 and request.task:
        raise InputError(
            f"{preview.origin}: the masks could be in {preview.describe_column(columns[0])} or "
            f"{preview.describe_column(columns[1])}. Pass --mask-column."
        )
    return columns[0] if len(columns) == 1 else None


def _select_column(preview: TablePreview, columns: list[int], request: ReadRequest) -> int:
    """Return the one of `columns` that the training table used, or whose name suggests images."""
    trained = request.reference.image_column if request.reference else None
    conditions: list[Callable[[str], object]] = [
        lambda name: name == trained,
        lambda name: not _MASK_NAME.search(name),
        lambda name: _IMAGE_COLUMN_NAME.search(name.casefold()),
        lambda name: not preview.is_row_counter(preview.find_columns(name)[0]),
    ]
    for condition in conditions:
        columns = [column for column in columns if condition(preview.get_name(column))] or columns
    if len(columns) > 1:
        raise InputError(
            f"{preview.origin}: the images could be in {preview.describe_column(columns[0])} or "
            f"{preview.describe_column(columns[1])}. Pass --image-column."
        )
    return columns[0]
