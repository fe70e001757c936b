"""Reads Parquet and Arrow tables, in one file or in shards, with Hugging Face's class names."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data import files, storage, tables
from partrain.data.limits import MAX_COLUMNS
from partrain.data.table_preview import TablePreview, format_cell, select_preview_indices
from partrain.errors import InputError

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ModuleNotFoundError:
    raise InputError("Reading Parquet or Arrow needs pyarrow. Install partrain[parquet].") from None

_MAX_NESTED_BATCH_ROWS = 256
"""Rows per batch if a cell can hold a whole image."""


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[tuple[Any, int, Iterator[Any]]]:
    """Yield the schema, the row count and the record batches of the file `path`."""
    with files.translate_read_errors(path, pa.ArrowException, UnicodeError, OverflowError):
        if path.suffix.lower() == ".arrow":
            with pa.memory_map(str(path)) as file:
                table = (pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(file).read_all()
                yield table.schema, len(table), iter(table.to_batches(_get_batch_size(table.schema)))
        else:
            with pq.ParquetFile(path, buffer_size=2**14, pre_buffer=False) as file:
                schema = file.schema_arrow
                yield schema, file.metadata.num_rows, file.iter_batches(_get_batch_size(schema), use_threads=False)


def _get_batch_size(schema: Any) -> int:
    # Each column of a batch is an object of its own, so small batches are slow.
    size = max(16, 4 * storage.CHUNK_SIZE // max(1, len(schema)))
    return size if len(schema) > 64 else min(size, _MAX_NESTED_BATCH_ROWS)


class ArrowTable(tables.Table):
    """The rows of the files `paths`, in that order. All must have the same columns."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        origin = str(paths[0]) + (f" and {len(paths) - 1:,} more shards" if len(paths) > 1 else "")
        schemas, row_count = [], 0
        for path in paths:
            with _open_shard(path) as (schema, shard_row_count, _):
                schemas.append(schema)
                row_count += shard_row_count
            if schema.names != schemas[0].names:
                raise InputError(f"{path} has other columns than {paths[0]}. Pass one of the files, or move the other.")
        names = [name.strip() for name in schemas[0].names]
        if not row_count or not names:
            raise InputError(f"{origin} holds no samples.")
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{origin} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Save it as .npz.")

        indices = select_preview_indices(row_count, len(names))
        selections, start = [], 0
        with files.translate_read_errors(origin, pa.ArrowException, ValueError, OverflowError):
            for batch in self._iterate_record_batches():
                selected = indices[(start <= indices) & (indices < start + len(batch))] - start
                selections.append(pa.Table.from_batches([batch.take(selected)]))
                start += len(batch)
            if start != row_count:
                raise InputError(f"{origin} has {start:,} of its {row_count:,} rows. Copy or save it again.")
            columns = pa.concat_tables(selections, promote_options="permissive").combine_chunks().columns
            rows = list(zip(*(map(format_cell, column.to_pylist()) for column in columns), strict=True))
        super().__init__(TablePreview(origin, names, rows, indices.tolist()), row_count, paths[0])
        self.class_names = _parse_class_names(origin, schemas[0])

    def _iterate_record_batches(self) -> Iterator[Any]:
        for path in self._paths:
            with _open_shard(path) as (_, _, batches):
                yield from filter(len, batches)

    def iterate_batches(self, pixels: list[int], others: list[int]) -> Iterator[tables.Batch]:
        for batch in self._iterate_record_batches():
            with files.translate_read_errors(self.preview.origin, pa.ArrowException, ValueError):
                columns = list(map(_convert_column, batch.columns))
            yield self.stack_pixels(columns, pixels), [columns[column].copy() for column in others]


def _convert_column(column: Any) -> NDArray[Any]:
    """Return `column` as an array. Nested lists of one shape become further axes, and a missing number becomes NaN."""
    values = column.storage if isinstance(column, pa.ExtensionArray) else column
    shape = [len(column)]
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return np.fromiter(column.to_pylist(), object)
        shape, values = [*shape, lengths[0]], values.flatten()
    if pa.types.is_struct(values.type) or pa.types.is_dictionary(values.type):
        return np.fromiter(values.to_pylist(), object, math.prod(shape)).reshape(shape)
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)


def _parse_class_names(origin: str, schema: Any) -> dict[int, list[str]]:
    """Return the names of each ClassLabel column by its index, from the metadata that Hugging Face writes."""
    with files.translate_read_errors(origin, ValueError, AttributeError, TypeError):
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        return {
            column: list(map(str, names))
            for column, name in enumerate(schema.names)
            # A list of labels has the feature of its items inside.
            if isinstance(feature := features.get(name), dict)
            and (names := feature.get("feature", feature).get("names"))
        }
