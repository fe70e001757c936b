"""Lays out an HDF5 file in memory, so that libhdf5 is never exposed to a full disk, a file lock or a kill."""

import io
from collections import defaultdict
from collections.abc import Buffer, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_PAGE_BYTES = 4096
_ALIGNMENT_BYTES = 8


class _SparseFile(io.RawIOBase):
    """An in-memory file that allocates only the pages that are accessed."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self._pages = defaultdict[int, bytearray](lambda: bytearray(_PAGE_BYTES))

    def iterate_chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield writable views that cover the bytes from offset `start` to offset `stop`."""
        while start < stop:
            page_index, offset = divmod(start, _PAGE_BYTES)
            chunk = memoryview(self._pages[page_index])[offset : offset + stop - start]
            yield chunk
            start += len(chunk)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        target[:] = b"".join(self.iterate_chunks(self._position, self._position + len(target)))
        self._position += len(target)
        return len(target)

    def write(self, buffer: Buffer) -> int:
        source, start = io.BytesIO(buffer), self._position
        for chunk in self.iterate_chunks(start, start + memoryview(buffer).nbytes):
            self._position += source.readinto(chunk)
        self.size = max(self.size, self._position)
        return self._position - start


class Hdf5Builder:
    """A new HDF5 file with root `attributes` and contiguous, uncompressed datasets.

    libhdf5 writes only the metadata. The arrays are referenced, not copied, until the caller writes the chunks.
    """

    def __init__(self, attributes: Mapping[str, int | float | str]) -> None:
        import h5py  # Commands that only read checkpoints start faster without it.

        self._metadata = _SparseFile()
        self._arrays: dict[int, memoryview] = {}
        self._file = h5py.File(self._metadata, "w", alignment_threshold=1, alignment_interval=_ALIGNMENT_BYTES)
        self._file.attrs.update(attributes)
        self._link_properties = h5py.h5p.create(h5py.h5p.LINK_CREATE)
        self._link_properties.set_create_intermediate_group(True)
        self._dataset_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._dataset_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._dataset_properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._file.close()

    def add_array(self, path: str, values: NDArray[Any]) -> int:
        """Add `values` as the dataset `path`, and return the byte offset of its first element (0 if it is empty)."""
        from h5py import h5d, h5s, h5t

        # The high-level create_dataset would make a small save a third slower.
        dtype, space = h5t.py_create(values.dtype), h5s.create_simple(values.shape)
        dataset = h5d.create(
            self._file.id, path.encode(), dtype, space, dcpl=self._dataset_properties, lcpl=self._link_properties
        )
        if not values.size:
            return 0
        offset: int = dataset.get_offset()
        self._arrays[offset] = values.ravel().view(np.uint8).data
        return offset

    def add_link(self, path: str, target_path: str) -> None:
        """Add `path` as a hard link to the dataset `target_path`."""
        self._file[path] = self._file[target_path]

    def add_strings(self, path: str, strings: Sequence[str]) -> None:
        """Add `strings` as the UTF-8 dataset `path`. NUL and lone surrogates, which HDF5 cannot store, become "?"."""
        self._file[path] = np.array(
            [text.replace("\0", "?").encode(errors="replace").decode() for text in strings], "T"
        )

    def build_chunks(self) -> list[memoryview]:
        """Close the file, and return the byte chunks whose concatenation is its content."""
        self._file.close()
        chunks: list[memoryview] = []
        position = 0
        for offset, array_bytes in sorted(self._arrays.items()):
            chunks += [*self._metadata.iterate_chunks(position, offset), array_bytes]
            position = offset + len(array_bytes)
        return [*chunks, *self._metadata.iterate_chunks(position, self._metadata.size)]
