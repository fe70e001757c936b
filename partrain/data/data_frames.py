"""Reads a data frame: as a table, or as an array whose columns are matched by name."""

from dataclasses import replace
from typing import Any

import numpy as np

from partrain.data import arrays, multilabel, tables
from partrain.data.image_columns import find_image_column
from partrain.data.samples import RawSamples, ReadRequest
from partrain.data.table_layout import sort_numbered_columns
from partrain.errors import InputError


def read_frame(x: Any, y: Any, request: ReadRequest) -> RawSamples:
    """Read the data frame `x`, or the Series that is one of its rows, with the labels `y`, which may be None."""
    if not hasattr(x, "columns"):
        if not request.reference:
            return arrays.read_memory(x, y, request)
        x, y = x.to_frame().T.infer_objects(), [y] if np.isscalar(y) else y
    options = request.options
    needs_table = (y is None and request.labelled) or options.image_column or options.image_directory
    # Only pandas has `iloc`. Frames of other libraries are converted by NumPy.
    if not hasattr(x, "iloc") or (
        not (needs_table or options.group_column) and all(dtype.kind in "buif" for dtype in x.dtypes)
    ):
        return _read_pixel_frame(x, y, request)
    columns = [cells.to_numpy(object, na_value=None) if cells.hasnans else cells.to_numpy() for _, cells in x.items()]
    table = tables.MemoryTable("the data frame", [str(name) for name in x.columns], columns)
    if y is not None and request.labelled:
        table.labels = multilabel.parse_lists(multilabel.to_label_array(y), request)
        if table.labels.shape[:1] != (len(x),):
            raise InputError(f"x has {len(x):,} rows, but y has shape {table.labels.shape}. Each needs a label.")
    if (y is None and request.labelled) or find_image_column(table.preview, None, request):
        return tables.read_table(table, request)
    # With separate labels, every column but the group is a pixel.
    group = tables.find_group_column(table.preview, request)
    samples = _read_pixel_frame(x.iloc[:, [index for index in range(len(columns)) if index not in group]], y, request)
    return replace(samples, groups=tables.parse_groups(columns[group[0]], table.locate)) if group else samples


def _read_pixel_frame(x: Any, y: Any, request: ReadRequest) -> RawSamples:
    """Read `x`, which has a column for each pixel, in the order of the training columns if it has their names."""
    names = tuple(map(str, x.columns))
    keys = [name.casefold() for name in names]
    if request.reference:
        indices = {key: index for index, key in enumerate(keys)}
        expected = request.reference.pixel_columns
        missing = [name for name in expected if name.casefold() not in indices]
        if 0 < len(missing) < len(expected):
            raise InputError(
                f"x lacks {len(missing):,} of the {len(expected):,} training columns, such as {missing[0]!r:.60}. "
                "Add them, or pass an array whose columns are in the training order."
            )
        order = list(range(len(keys)))
        if len(missing) < len(expected):
            order = [indices[name.casefold()] for name in expected]
        elif request.reader_version > 1:
            order = sort_numbered_columns(order, keys)
        x = x[[x.columns[index] for index in order]]
    samples = arrays.read_memory(x, y, request)
    # The default names 0, 1, 2 are positions, and repeated names identify no column.
    if keys == list(map(str, range(len(keys)))) or len(set(keys)) < len(keys):
        return samples
    return replace(samples, preprocessing=replace(samples.preprocessing, pixel_columns=names))
