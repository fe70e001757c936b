"""Reads NumPy .npz archives and .npy files, without unpickling."""

import contextlib
import math
import tokenize
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from partrain.data import arrays, files, storage
from partrain.data.limits import MAX_COMPRESSION_RATIO, check_declared_size
from partrain.data.samples import RawSamples, ReadRequest, Source
from partrain.errors import InputError

# zipfile raises RuntimeError for a password or a method that it does not know; the rest come from NumPy's header.
_READ_ERRORS = (ValueError, RuntimeError, SyntaxError, TypeError, tokenize.TokenError)


def create_source(path: Path) -> Source:
    """Return a source for the .npz or .npy file at `path`."""
    if path.suffix.lower() == ".npy":
        return {"all": partial(_read_npy, path)}
    with files.translate_read_errors(path, *_READ_ERRORS), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return arrays.create_named_source(str(path), names, lambda x, y: partial(_read_split, path, x, y))


def _read_npy(path: Path, request: ReadRequest) -> RawSamples:
    with files.translate_read_errors(path, *_READ_ERRORS), path.open("rb") as file:
        return arrays.read_arrays(str(path), _open_array(str(path), file, path.stat().st_size), None, request)


def _read_split(path: Path, x: str, y: str | None, request: ReadRequest) -> RawSamples:
    with (
        files.translate_read_errors(path, *_READ_ERRORS),
        zipfile.ZipFile(path) as archive,
        contextlib.ExitStack() as members,
    ):

        def open_member(name: str) -> arrays.Sliceable:
            entry = archive.getinfo(f"{name}.npy")
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{path} is not compressed as NumPy does it. Save it with numpy.savez_compressed.")
            available_bytes = min(entry.file_size, MAX_COMPRESSION_RATIO * path.stat().st_size)
            return _open_array(f"{path}, {name}", members.enter_context(archive.open(entry)), available_bytes)

        return arrays.read_arrays(
            f"{path}, {x}", open_member(x), open_member(y) if y and request.labelled else None, request
        )


def _open_array(origin: str, file: IO[bytes], available_bytes: int) -> arrays.Sliceable:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (
        np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    )(file)
    if dtype.hasobject:
        raise InputError(
            f"{origin} holds pickled objects, which could run code. Save numbers or strings, as with y.astype(str)."
        )
    check_declared_size(origin, shape, dtype.itemsize, available_bytes)
    if not fortran or not math.prod(shape):
        return arrays.ArrayStream(file, shape, dtype)
    # In Fortran order every sample spans the file, so it is read into an array that can spill to disk.
    flat = storage.allocate_array(origin, (math.prod(shape),), dtype)
    stream = arrays.ArrayStream(file, flat.shape, dtype)
    for chunk_slice in storage.iterate_slices(len(flat), 1):
        flat[chunk_slice] = stream[chunk_slice]
    return flat.reshape(shape, order="F")
