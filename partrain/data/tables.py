"""Turns a table of any format into samples: a row is one image and its label."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data import arrays, label_cells, multilabel, storage, table_layout
from partrain.data.image_columns import FileFinder, ImageColumn, find_image_column, find_mask_column
from partrain.data.labels import UnlabelledError, get_match_key, parse_number
from partrain.data.samples import RawSamples, ReadRequest, format_names
from partrain.data.split_names import find_split_name, is_split_column
from partrain.data.table_preview import (
    ENCODED_CELL,
    KEY_NAME,
    TablePreview,
    format_cell,
    is_array_cell,
    is_image_file_cell,
    select_preview_indices,
)
from partrain.errors import InputError

type Batch = tuple[NDArray[Any], list[NDArray[Any]]]
"""Some rows' pixel columns as a (rows, pixels) array, and the cells of each of their other columns."""

_REMARK_NAME = re.compile(r"(remark|note|comment|description|caption|url)s?")
_LIST_PUNCTUATION = str.maketrans("[],;\n", "     ")


class Table(ABC):
    """A table of `row_count` samples, stored at `path` unless it is in memory."""

    def __init__(
        self, preview: TablePreview, row_count: int, path: Path | None, line_numbers: Sequence[int] | None = None
    ) -> None:
        self.preview, self.row_count, self.path, self.line_numbers = preview, row_count, path, line_numbers
        self.row_indices: Sequence[int] | None = None
        """Each sample's row index, if empty rows lie between the samples."""
        self.class_names: dict[int, list[str]] = {}
        """The names that the integers in a column stand for, by column index."""
        self.labels: NDArray[Any] | None = None
        """Labels that were passed beside the table."""

    @abstractmethod
    def iterate_batches(self, pixels: list[int], others: list[int]) -> Iterator[Batch]:
        """Yield all rows, in batches. `pixels` and `others` are column indices; with `pixels`, they are all columns."""

    def locate(self, sample_index: int) -> str:
        """Return the line number or index of sample `sample_index`, for messages."""
        position = f"line {self.line_numbers[sample_index]:,}" if self.line_numbers else f"sample {sample_index:,}"
        return f"{self.preview.origin}, {position}"

    def parse_labels(self, cells: NDArray[Any], request: ReadRequest) -> NDArray[Any]:
        """Return the `cells` of a label column as an array of labels."""
        if request.reader_version > 1 and all(isinstance(cell, str | None) for cell in cells):
            cells = np.array([unicodedata.normalize("NFC", cell or "").strip() for cell in cells], object)
            label_cells.check_text_labels(cells.tolist(), self.locate, request)
        if cells.dtype == object and all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells):
            return np.array(cells.tolist(), object)
        return cells

    def stack_pixels(self, columns: Sequence[NDArray[Any]], pixels: list[int]) -> NDArray[Any]:
        """Return the `columns` with the indices `pixels` as one (rows, pixels) array."""
        for column in pixels:
            if columns[column].dtype.kind not in "buif" or columns[column].ndim > 1:
                raise InputError(
                    f"{self.preview.origin}: {self.preview.describe_column(column)} has cells that are not numbers. "
                    "Convert or remove them."
                )
        return np.array([columns[column] for column in pixels]).T


class MemoryTable(Table):
    """A table whose `columns`, called `names`, are arrays of equal length."""

    def __init__(
        self,
        origin: str,
        names: list[str],
        columns: list[NDArray[Any]],
        path: Path | None = None,
        line_numbers: Sequence[int] | None = None,
    ) -> None:
        if not columns or not (row_count := len(columns[0])):
            raise InputError(f"{origin} holds no samples.")
        indices = select_preview_indices(row_count, len(names))
        rows = list(zip(*(map(format_cell, column[indices]) for column in columns), strict=True))
        super().__init__(TablePreview(origin, names, rows, indices.tolist()), row_count, path, line_numbers)
        self._columns = columns

    def iterate_batches(self, pixels: list[int], others: list[int]) -> Iterator[Batch]:
        for rows in storage.iterate_slices(self.row_count, max(1024, len(pixels))):
            columns = [column[rows] for column in self._columns]
            for column in pixels:
                if columns[column].dtype == object and all(isinstance(cell, int | float) for cell in columns[column]):
                    columns[column] = np.array(columns[column].tolist())
            yield self.stack_pixels(columns, pixels), [columns[column] for column in others]


def read_table(table: Table, request: ReadRequest) -> RawSamples:
    """Read the samples of `table`, whose images are in one column or have a column for each pixel."""
    preview = table.preview
    group = find_group_column(preview, request)
    pixels: list[int]
    image, has_masks = find_image_column(preview, table.path, request), False
    if request.task == "segment" and (not image or image.kind == "array"):
        raise InputError(
            f"{preview.origin} has no column of image files, which segmentation needs. Pass --image-column."
        )
    if image:
        pixels, labels = [], _select_mask_column(table, image, group, request)
        has_masks = bool(labels)
        labels = labels or _find_label_columns(table, [image.index, *group], request)
    else:
        pixels, labels = table_layout.infer_layout(preview, group, request)
    if request.labelled and not labels and table.labels is None:
        raise UnlabelledError(
            f"{preview.origin} has no labels{f', only {len(pixels):,} pixels per row' if pixels else ''}. If a column "
            f"does hold labels, pass --label-column{' and --shape' if pixels else ''}. Else it can only be predicted."
        )
    others = sorted(set(range(preview.width)).difference(pixels))
    used = [*labels, *group, *([image.index] if image else [])]
    unused = [
        preview.describe_column(column)
        for column in others
        if column not in used
        and (texts := preview.get_cells(column))
        and not is_split_column(preview.get_name(column), texts)
    ]
    # Predictions can copy these columns.
    if unused and (request.labelled or not image):
        request.add_note(f"Ignored in {preview.origin}, because they are not pixels: {format_names(unused, 5)}.")

    pieces: dict[int, list[NDArray[Any]]] = {column: [] for column in others}
    array_column = image.index if image and image.kind == "array" else None

    def iterate_pixels() -> Iterator[NDArray[Any]]:
        """Yield the pixel columns or the cells of `array_column` batch by batch, and keep the others in `pieces`."""
        for values, cells in table.iterate_batches(pixels, others):
            by_column: dict[int | None, NDArray[Any]] = dict(zip(others, cells, strict=True))
            for column in set(others) - {array_column}:
                pieces[column].append(by_column[column])
            yield by_column.get(array_column, values)

    if image and array_column is None:
        list(iterate_pixels())
    else:
        chunks = _parse_arrays(iterate_pixels(), table.locate) if image else iterate_pixels()
        samples = arrays.store_chunks(preview.origin, chunks, table.row_count, table.locate, request)
        samples = replace(samples, line_numbers=table.line_numbers, names=table.row_indices)
    cells = {column: _concatenate_cells(chunks) for column, chunks in pieces.items() if chunks}

    label_values = table.labels
    if request.labelled and label_values is None and not has_masks:
        label_values = _parse_label_columns(table, {column: cells[column] for column in labels}, bool(image), request)
    groups = parse_groups(cells[group[0]], table.locate) if group else None
    columns = {preview.get_name(column): _format_cells(cells[column]) for column in cells}
    if image and array_column is None:
        from partrain.data import decoding

        finder = FileFinder(table.path, request.options.image_directory)
        images = _find_images(table, image, cells[image.index], finder, request)
        if image.directories not in ((), [finder.root]):
            location = format_names(image.directories, 1)
            request.add_note(f"The images of {preview.origin} are in {location} (--image-directory).")
        masks = _find_masks(table, labels[0], cells[labels[0]], request) if has_masks else None
        if masks and isinstance(masks[0], str) and masks[0] == images[0]:
            raise InputError(
                f"{table.locate(0)}: {masks[0]} is both the image and the mask. Write the masks' directory."
            )
        samples = decoding.read_images(
            preview.origin,
            images,
            request,
            label_values,
            masks=masks,
            names=_get_image_names(table, cells[image.index]),
            groups=groups,
            columns=columns,
            line_numbers=table.line_numbers,
        )
    else:
        samples = replace(samples, labels=label_values, groups=groups, columns=columns)

    names = tuple(preview.names[column] for column in pixels) if preview.names else ()
    # Names that only count the columns move with the label, so they cannot find pixels in another table.
    has_unique_names = len({name.casefold() for name in names}) == len(names) and not all(map(str.isdecimal, names))
    has_label_names = labels and (preview.names or image or len(labels) > 1)
    preprocessing = replace(
        samples.preprocessing,
        label_side=None if image or not labels else "first" if labels[0] < pixels[0] else "last",
        label_name=",".join(map(preview.get_name, labels)) if has_label_names else None,
        pixel_columns=names if has_unique_names else (),
        image_column=preview.get_name(image.index) if image else None,
    )
    label_names = list(map(preview.get_name, labels)) if len(labels) > 1 else ()
    return replace(samples, preprocessing=preprocessing, label_names=label_names)


def find_group_column(preview: TablePreview, request: ReadRequest) -> list[int]:
    """Return a list with the index of --group-column, which only the training table must have, or an empty list."""
    if not (name := request.options.group_column):
        return []
    if (column := preview.find_column(name)) is None and not request.reference:
        raise preview.create_column_error("--group-column", name)
    return [] if column is None else [column]


def parse_groups(cells: NDArray[Any], locate: Callable[[int], str]) -> list[str]:
    """Return a group name for each of `cells`. Names that differ only in case or in number format are equal."""
    texts = [text.strip() for text in _format_cells(cells)]
    for index, text in enumerate(texts):
        if text.casefold() in ("", "nan", "na", "n/a", "#n/a", "null"):
            raise InputError(f"{locate(index)}: the value of --group-column is missing. Add it or remove the row.")
    return [str(get_match_key(text)).removesuffix(".0") for text in texts]


def _concatenate_cells(chunks: list[NDArray[Any]]) -> NDArray[Any]:
    # A column of lists has a further axis only in batches where its lists have one length.
    if len({chunk.shape[1:] for chunk in chunks}) > 1:
        return np.fromiter((cell for chunk in chunks for cell in chunk.tolist()), object)
    return np.concatenate(chunks)


def _format_cells(cells: NDArray[Any]) -> list[str]:
    # Python's integers are formatted faster than NumPy's. A float32 would gain digits by the conversion.
    return [format_cell(cell).lstrip("\0") for cell in (cells.tolist() if cells.dtype.kind in "iu" else cells)]


def _select_mask_column(table: Table, image: ImageColumn, group: list[int], request: ReadRequest) -> list[int]:
    """Return a list with the index of the column of masks, or an empty list if the targets are not masks."""
    preview = table.preview
    if not request.labelled or image.kind == "array" or (table.labels is not None and request.task != "segment"):
        return []
    column = find_mask_column(preview, image.index, request)
    if request.task == "segment":
        if column is None:
            raise UnlabelledError(f"{preview.origin} has no column of masks. If it does, pass --mask-column.")
        return [column]
    if column is None:
        return []
    # Beside the masks, a column is a label only if its name says so. Otherwise it may as well name the patient.
    others = _find_label_columns(table, [image.index, column, *group], replace(request, notes=[]))
    if not others:
        request.add_note(
            f"The task is inferred to be segment, with the masks in {preview.describe_column(column)} (--task)."
        )
        return [column]
    if preview.has_label_name(others[0]) or others[0] in table.class_names:
        return []
    raise InputError(
        f"{preview.origin}: the targets could be the masks in {preview.describe_column(column)} or the labels in "
        f"{preview.describe_column(others[0])}. Pass --mask-column or --label-column."
    )


def _find_label_columns(table: Table, reserved: list[int], request: ReadRequest) -> list[int]:
    """Return the indices of the label columns of a table whose images are in the first of the `reserved` columns."""
    preview, requested = table.preview, request.options.label_column
    if table.labels is not None or not request.labelled:
        return []
    others = [column for column in range(preview.width) if column not in reserved]
    trained = request.reference.label_name if request.reference else None
    if request.task == "multilabel" and request.classes and preview.names and not requested:
        indices = {key: column for column, key in enumerate(preview.keys)}
        if all(name.casefold() in indices for name in request.classes):
            return [indices[name.casefold()] for name in request.classes]
    if columns := preview.find_columns(requested or trained):
        return [column for column in columns if column != reserved[0]]
    if requested in ("first", "last"):
        return others[:1] if requested == "first" else others[-1:]
    if requested and not request.reference:
        raise preview.create_column_error("--label-column", requested, "first", "last")

    columns = [column for column in others if column in table.class_names]
    named = [column for column in columns or others if preview.has_label_name(column)]
    columns = named or columns
    # A table with a header that lacks the training table's label has none: its other columns are metadata.
    if not columns and not (preview.names and trained and not trained.isdecimal()):
        others = [
            column
            for column in others
            if not (preview.names and any(name.fullmatch(preview.keys[column]) for name in (KEY_NAME, _REMARK_NAME)))
            and not all(
                find_split_name(cell) or is_image_file_cell(cell) or is_array_cell(cell) or cell[0] == "\0"
                for cell in preview.get_cells(column)
            )
        ]
        # Regression targets are as distinct as identifiers.
        columns = [
            column
            for column in others
            if not preview.is_key(column) or (preview.is_numeric[column] and not preview.is_row_counter(column))
        ] or others[: len(others) == 1]
        # A held-out table may be laid out unlike the training data, as with bounding boxes beside the class.
        classes = set(map(get_match_key, request.classes))
        matches = [column for column in columns if classes >= set(map(get_match_key, preview.get_cells(column)))]
        columns = matches if len(matches) == 1 else columns
    # Reading names the line of a stray cell.
    indicators = [
        column
        for column in columns
        if (texts := preview.get_cells(column))
        and sum(_parse_flag(text) in (0, 1) for text in texts) >= 0.8 * len(texts)
    ]
    if request.task == "multilabel" and len(indicators) > 1:
        columns = indicators
    is_indicator = not (named or table.class_names) and columns == indicators
    if len(columns) > 1 and not is_indicator:
        raise InputError(
            f"{preview.origin}: the label could be {' or '.join(map(preview.describe_column, columns[:6]))}. "
            f"Pass --label-column {'NAME' if preview.names else 'NUMBER'}"
            f"{', or --task multilabel for all the columns of 0 and 1' * (len(indicators) > 1 and not named)}."
        )
    if columns:
        description = format_names(list(map(preview.describe_column, columns)), 6)
        request.add_note(f"The label is inferred to be {description} of {preview.origin} (--label-column).")
    return columns


def _parse_label_columns(
    table: Table, cells: dict[int, NDArray[Any]], use_class_names: bool, request: ReadRequest
) -> NDArray[Any]:
    """Return the labels in `cells`, which has the cells of each label column by its index."""
    (column, values), *further_columns = cells.items()
    class_names = table.class_names.get(column) if use_class_names else None
    # Hugging Face fills the label column of an unlabelled split with -1.
    if all(format_cell(cell) in ("", "-1" if class_names else "") for cell in values):
        raise UnlabelledError(f"{table.preview.origin} has no labels in {table.preview.describe_column(column)}.")
    if further_columns:
        return np.stack([_parse_number_column(table, *item, request) for item in cells.items()], axis=1)
    if (label_lists := multilabel.parse_lists(values, request, class_names)) is not values:
        if label_lists.dtype == object:
            rows = [row for row, names in enumerate(label_lists) for _ in names]
            names = [name for names in label_lists for name in names]
            label_cells.check_text_labels(names, lambda index: table.locate(rows[index]), request, "multilabel")
        return label_lists
    if class_names and values.ndim == 1 and values.dtype.kind in "iuf":
        if not (is_valid := np.isin(values, np.arange(len(class_names)))).all():
            raise InputError(f"{table.locate(int(is_valid.argmin()))}: the label is missing. Add it or remove the row.")
        are_integers = all(re.fullmatch(r"0|[1-9]\d{0,14}", name) for name in class_names)
        return np.asarray(
            np.array(list(map(int, class_names)) if are_integers else class_names).take(values.astype(np.int64))
        )
    return table.parse_labels(values, request)


def _parse_flag(text: str) -> float | None:
    """Return the number in `text`, 1 or 0 for true or false, or else None."""
    return {"false": 0, "true": 1}.get(text.strip().casefold(), parse_number(text))


def _parse_number_column(table: Table, column: int, cells: NDArray[Any], request: ReadRequest) -> NDArray[Any]:
    """Return the `cells` of `column`, which is one of several label columns, as numbers."""
    texts = _format_cells(cells)
    numbers = {text: _parse_flag(text) for text in dict.fromkeys(texts)}
    for text, number in numbers.items():
        if number is None:
            problem = f"holds {text!r:.60}, but several label columns must all hold numbers" if text else "is empty"
            raise InputError(
                f"{table.locate(texts.index(text))}: {table.preview.describe_column(column)} {problem}. "
                "Correct it or remove the row."
            )
    if set(numbers.values()) <= {0, 1}:
        return np.array([numbers[text] for text in texts], np.int64)
    return table.parse_labels(cells, request)


def _parse_arrays(batches: Iterator[NDArray[Any]], locate: Callable[[int], str]) -> Iterator[NDArray[Any]]:
    """Convert `batches` of cells, each with all the pixels of an image as a list or as text, to arrays."""
    shape, start = None, 0
    for cells in batches:
        images = []
        for index, cell in enumerate(cells, start):
            try:
                if isinstance(cell, str):
                    image = np.loadtxt([cell.translate(_LIST_PUNCTUATION).strip() or "?"], comments=None, ndmin=1)
                else:
                    image = np.asarray(cell, np.float64 if cells.dtype == object else None)
            except ValueError, TypeError:
                raise InputError(
                    f"{locate(index)}: the pixels are not a list of numbers. Correct or remove the row."
                ) from None
            shape = shape or image.shape
            if image.shape != shape or image.dtype.kind not in "buif" or not 1 <= image.ndim <= 3:
                raise InputError(
                    f"{locate(index)}: the pixels have the shape {image.shape}, and those of the first "
                    f"row {shape}. All must be numbers in one shape of up to 3 axes."
                )
            images.append(image)
        start += len(cells)
        yield np.array(images)


def _find_images(
    table: Table, column: ImageColumn, cells: NDArray[Any], finder: FileFinder, request: ReadRequest
) -> list[Any]:
    """Return the image that each of the `cells` of `column` holds, or the path of the file that it names."""
    # Hugging Face stores an image as its bytes and its path, of which either can be missing.
    images: list[Any] = [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
    directories = column.directories or [finder.root]
    missing = []
    for index, image in enumerate(images):
        if isinstance(image, bytes) or hasattr(image, "getbands"):
            continue
        name = format_cell(image)
        matches = [path for directory in directories for path in finder.find_files(directory, name, column.prefix)]
        if len(matches) > 1:
            raise InputError(
                f"{table.locate(index)}: image {name!r} could be {matches[0]} or {matches[1]}. "
                "Write its directory and suffix, or remove one of the files."
            )
        images[index] = matches[0] if matches else f"{directories[0]}/{name}"
        missing += [] if matches else [f"{table.locate(index)}: image {name!r} does not exist."]
    if missing and (len(missing) == len(cells) or not request.options.skip_invalid_images):
        raise InputError(
            "\n".join(missing[:10]) + f"\n{len(missing):,} of {len(cells):,} images are not in {directories[0]}. "
            "Pass --image-directory, remove the rows, or pass --skip-invalid-images."
        )
    return images


def _find_masks(table: Table, column: int, cells: NDArray[Any], request: ReadRequest) -> list[Any]:
    """Like `_find_images` for the mask `column`, whose names are relative to the table or else to --image-directory."""
    finder = FileFinder(table.path, None, finds_masks=True)
    match = None
    if ENCODED_CELL not in table.preview.get_cells(column):
        match = finder.find_column(table.preview, column)
        if not match and request.options.image_directory:
            finder = FileFinder(table.path, request.options.image_directory, finds_masks=True)
            match = finder.find_column(table.preview, column)
    return _find_images(table, match or ImageColumn(column, "file"), cells, finder, request)


def _get_image_names(table: Table, cells: NDArray[Any]) -> Sequence[str | int]:
    """Return the file names in the image `cells`, or the row indices unless every cell has a name."""
    paths = [cell.get("path") if isinstance(cell, dict) else cell for cell in cells]
    if not any(isinstance(path, bytes | None) or hasattr(path, "getbands") for path in paths):
        names = list(map(format_cell, paths))
        # Encoded images may keep the name that each had in its own directory.
        if len(set(names)) == len(names) or not any(isinstance(cell, dict) and cell.get("bytes") for cell in cells):
            return names
    return table.row_indices or range(len(cells))
