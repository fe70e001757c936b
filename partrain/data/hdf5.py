"""Reads HDF5 and MATLAB v7.3 files: only plain datasets at the root, which cannot refer to other files."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from partrain.data import arrays, files, storage
from partrain.data.limits import MAX_COMPRESSION_RATIO, check_declared_size
from partrain.data.samples import RawSamples, ReadRequest, Source
from partrain.errors import InputError

_READ_ERRORS = (KeyError, ValueError, TypeError, RuntimeError, OverflowError)
# Any other filter would make the library look for a plug-in to load.
_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}
_MAX_BUFFER_BYTES = 2**27
"""The most bytes read ahead."""
_MIN_GAP_LENGTH = 8


def create_source(path: Path) -> Source:
    """Return a source for the arrays in the HDF5 or MATLAB v7.3 file at `path`."""
    if path.suffix.lower() == ".mat" and not h5py.is_hdf5(path):
        raise InputError(f"{path} is not a MATLAB v7.3 file. Save it with -v7.3, or convert it with scipy.io.loadmat.")
    with _open_file(path) as file:
        # MATLAB users write XTrain for x_train.
        names = {
            re.sub(r"^([xyXY])(?=Train|Val|Test)", r"\1_", name): name
            for name in file
            if isinstance(name, str) and not name.startswith("#")
        }
    return arrays.create_named_source(
        str(path), names, lambda x, y: partial(_read_split, path, names[x], y and names[y])
    )


@contextlib.contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    with files.translate_read_errors(path, *_READ_ERRORS):
        # HDF5 refuses to open a file again with other locking flags, so a handle of this process is duplicated.
        for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
            if Path(name := os.fsdecode(handle.name)).exists() and path.samefile(name):
                h5py.h5f.flush(handle)
                file = h5py.File(handle.reopen())
                break
        else:
            file = h5py.File(path, "r", locking=False)
        with file:
            yield file


def _read_split(path: Path, x: str, y: str | None, request: ReadRequest) -> RawSamples:
    with _open_file(path) as file:
        dataset = _open_dataset(path, file, x)
        is_matlab = "MATLAB_class" in dataset.attrs and request.reader_version > 1
        label_dataset = _open_dataset(path, file, y) if y and request.labelled else None
        if is_matlab:
            images, labels = _read_matlab_arrays(f"{path}, {x}", dataset, label_dataset, request)
            return arrays.read_arrays(f"{path}, {x}", images, labels, request)
        buffered_labels = None if label_dataset is None else _BufferedDataset(label_dataset)
        samples = arrays.read_arrays(f"{path}, {x}", _BufferedDataset(dataset), buffered_labels, request)
    if request.checks_values and samples.labels is not None:
        _check_unwritten_samples(samples)
    return samples


def _read_matlab_arrays(origin: str, x: Any, y: Any, request: ReadRequest) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return the datasets `x` and `y`, whose axes MATLAB stores in reverse, with the sample axis first.

    In MATLAB that axis is the last, as in height x width x channels x samples, or the first. `y` may be None.
    """
    if y is not None and y.attrs.get("MATLAB_class") in (b"char", b"cell", b"categorical", b"string"):
        raise InputError(f"{origin}: the labels are MATLAB text. Save them as numbers, as with grp2idx.")
    images = x[()].T
    if request.shape and images.size == request.shape.size:
        images = images[..., None]
    # Images have their samples last by convention, and flat rows first.
    sample_axes = [0, -1] if images.ndim == 2 else [-1, 0]
    if y is not None:
        sample_axes.sort(key=lambda axis: images.shape[axis] not in y.shape)
    elif shape := request.shape:
        sample_axes.sort(key=lambda axis: images.size != shape.size * images.shape[axis])
    images = np.moveaxis(images, sample_axes[0], 0)
    if y is None:
        return images, None
    labels = y[()].T
    return images, labels if len(labels) == len(images) else np.moveaxis(labels, -1, 0)


def _check_unwritten_samples(samples: RawSamples) -> None:
    """Raise InputError if `samples` has blank images where a writer would have stopped.

    HDF5 does not record which rows of allocated storage were written. The others read as zeros, labels included.
    """
    assert samples.labels is not None
    rows = samples.images.reshape(len(samples.images), -1)
    is_blank = np.concatenate([~rows[part].any(axis=1) for part in storage.iterate_slices(*rows.shape)])
    starts, stops = np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2).T
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        is_tail = stop == len(rows) and len(starts) == 1 and (stop - start > 1 or not np.any(samples.labels[-1:]))
        # Where many images are blank, long runs of them occur by chance.
        is_gap = stop - start >= _MIN_GAP_LENGTH and 2 * len(starts) < stop - start
        if is_tail or is_gap:
            raise InputError(
                f"{samples.origin}: samples {start:,} to {stop - 1:,} are all zeros, as if they were never written. "
                "Write or remove them, or pass --allow-out-of-range if they are blank images."
            )


def _open_dataset(path: Path, file: Any, name: str) -> Any:
    origin = f"{path}, {name}"
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        raise InputError(f"{origin} is a link, which could lead to other files. Save the array itself there.")
    if not isinstance(dataset := file[name], h5py.Dataset) or not dataset.shape:
        raise InputError(f"{origin} is not an array. Save the arrays at the file's root.")
    properties = dataset.id.get_create_plist()
    if properties.get_layout() == h5py.h5d.VIRTUAL or properties.get_external_count():
        raise InputError(f"{origin} is stored in other files, which are not read. Save the array itself there.")
    if {properties.get_filter(index)[0] for index in range(properties.get_nfilters())} - _FILTERS:
        raise InputError(f"{origin} needs a compression filter that is not built in. Save it with gzip or lzf.")

    # What was never written would read as zeros, and costs the file nothing however large it is.
    stored = min(dataset.id.get_storage_size(), path.stat().st_size)
    for shape in filter(None, (dataset.shape, dataset.chunks)):
        check_declared_size(origin, shape, dataset.dtype.itemsize, MAX_COMPRESSION_RATIO * stored)
    grid = zip(dataset.shape, dataset.chunks or (), strict=False)
    written = (
        dataset.id.get_num_chunks() >= math.prod(-(-size // chunk) for size, chunk in grid)
        if dataset.chunks
        else stored
    )
    if dataset.size and not written:
        raise InputError(f"{origin} has parts that were never written. Save all of its values.")
    return dataset


class _BufferedDataset:
    """Reads whole chunks of a dataset, since each is decompressed in full even for a partial read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype
        self.start, self.buffer = 0, np.empty(0)

    def __getitem__(self, chunk_slice: slice) -> NDArray[Any]:
        if chunk_slice.stop > self.start + len(self.buffer):
            step = self.dataset.chunks[0] if self.dataset.chunks else 1
            max_stop = chunk_slice.start + _MAX_BUFFER_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize)
            stop = max(chunk_slice.stop, min(max_stop, -(-chunk_slice.stop // step) * step))
            self.start, self.buffer = chunk_slice.start, self.dataset[chunk_slice.start : stop]
        return self.buffer[chunk_slice.start - self.start : chunk_slice.stop - self.start]
