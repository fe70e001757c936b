"""Selects the reader for a data source."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from partrain.data import arrays, files, idx, multilabel
from partrain.data.preprocessing import READER_VERSION
from partrain.data.samples import RawSamples, ReadRequest, Source
from partrain.errors import InputError

DATASET_NAMES = ("digits", "mnist", "fashion-mnist")
"""The sources that need no path. A directory of the same name is reached as ./mnist."""

_ARCHIVE_NAME = re.compile(r"(?i).*\.(zip|tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zst))")

type Data = str | os.PathLike[str] | tuple[Any, Any] | Any
"""A path, one of DATASET_NAMES, `(x, y)`, or `x` alone; `x` is an array, a data frame, or one or several images."""


def describe_source(data: Data) -> str:
    """Return the path or name of `data`, or "arrays", for messages."""
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "arrays"


def open_source(data: Data, request: ReadRequest) -> Source:
    """Return a reader for each split of `data`. Readers are imported on demand, since their libraries load slowly."""
    if isinstance(data, str) and data in DATASET_NAMES:
        if data == "digits":
            return _open_path(Path(__file__).with_name("digits"), request)
        from partrain.data import downloads

        return _open_path(downloads.fetch_dataset(data, request.progress), request)
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(data).expanduser(), request)
    x, y = data if isinstance(data, tuple) and len(data) == 2 and not are_images(data) else (data, None)
    if len(label_names := getattr(y, "columns", ())) > 1:
        reader = open_source((x, np.asarray(y)), request)["all"]
        return {"all": lambda request: replace(reader(request), label_names=list(map(str, label_names)))}
    # Path.glob returns an iterator, and an open file is one too.
    x = list(x) if isinstance(x, Iterator) and not isinstance(x, io.IOBase) else x
    if are_images([x]):
        x, y = [x], [y] if np.isscalar(y) else y
    if are_images(x):
        images = [image.read() if isinstance(image, io.BufferedIOBase) else image for image in x]
        return {"all": partial(_read_image_list, images, y)}
    if hasattr(x, "columns") or hasattr(x, "to_frame"):
        from partrain.data import data_frames

        return {"all": partial(data_frames.read_frame, x, y)}
    return {"all": partial(arrays.read_memory, x, y)}


def are_images(x: Any) -> bool:
    """Return whether `x` is a sequence of paths, encoded images, binary files or Pillow images."""
    if not (isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 1) or len(x) == 0:
        return False
    # Testing for a method of Pillow's images avoids importing Pillow for arrays.
    return all(
        isinstance(item, str | os.PathLike | bytes | io.BufferedIOBase) or hasattr(item, "getbands") for item in x
    )


def _read_image_list(images: Sequence[Any], labels: Any, request: ReadRequest) -> RawSamples:
    from partrain.data import decoding

    is_one_file = len(images) == 1 and isinstance(images[0], str | os.PathLike)
    origin = os.fspath(images[0]) if is_one_file else "the list of images"
    if labels is None or not request.labelled:
        return decoding.read_images(origin, images, request)
    if request.task == "segment" or (request.infers_task and _are_masks(labels)):
        is_single_mask = len(images) == 1 and (are_images([labels]) or getattr(labels, "shape", (1,))[:1] != (1,))
        masks = [mask if are_images([mask]) else np.asarray(mask) for mask in ([labels] if is_single_mask else labels)]
        if len(masks) != len(images):
            raise InputError(f"There are {len(images):,} images, but {len(masks):,} masks. Each image needs one.")
        return decoding.read_images(origin, images, request, masks=masks)
    return decoding.read_images(
        origin, images, request, multilabel.parse_lists(multilabel.to_label_array(labels), request)
    )


def _are_masks(labels: Any) -> bool:
    """Return whether `labels` is a sequence of images, or of integer arrays that have a height and a width."""
    from partrain.data.image_formats import is_image_name

    def is_mask(label: Any) -> bool:
        if isinstance(label, np.ndarray):
            return label.squeeze().ndim == 2 and label.dtype.kind in "bui"
        return is_image_name(os.fspath(label)) if isinstance(label, str | os.PathLike) else hasattr(label, "getbands")

    return np.iterable(labels) and all(map(is_mask, labels))


def _open_path(path: Path, request: ReadRequest) -> Source:
    with files.translate_read_errors(path):
        if not path.is_dir():
            return _open_file(path, request)
        find_source = partial(_find_table_or_idx_source, request=request)
        options = request.options
        prefers_masks = request.task == "segment" and not (
            options.mask_column or options.image_column or options.group_column
        )
        if not prefers_masks and (source := find_source(path)):
            return source
        from partrain.data import directories, mask_layout
        from partrain.data.directory_layout import Directory

        root = directory = Directory(str(path), request.reader_version)
        masks = mask_layout.find_source(root, request) if request.task == "segment" or request.infers_task else None
        # A table that describes the samples comes first, also inside a wrapper directory.
        while masks and not prefers_masks and len(directory.subdirectories) == 1:
            directory = directory.subdirectories[0]
            if source := find_source(Path(directory.path)):
                return source
        return masks or (find_source(path) if prefers_masks else None) or directories.create_source(root, find_source)


def _find_table_or_idx_source(path: Path, request: ReadRequest) -> Source | None:
    if len(datasets := idx.find_datasets(path)) > 1:
        raise InputError(
            f"{path} holds the IDX sets {', '.join(map(repr, datasets))}. Name one, as in {path / max(datasets)}."
        )
    if datasets:
        return idx.create_source(*datasets.values())
    from partrain.data import table_directories

    return table_directories.find_source(path, request.options) if request.reader_version > 1 else None


def _open_member(archive_path: Path, request: ReadRequest, path: Path) -> Source:
    """Open `path`, which was unpacked from `archive_path`."""
    if _ARCHIVE_NAME.fullmatch(path.name):
        raise InputError(f"{archive_path} holds another archive, {path.name}. Unpack it, and pass that.")
    # Version 1 read no archives, so no stored run depends on its layouts.
    return _open_path(path, replace(request, reader_version=READER_VERSION))


def _open_file(path: Path, request: ReadRequest) -> Source:
    if not path.exists():
        if path.parent.is_dir() and (pairs := idx.find_datasets(path.parent).get(path.name.lower())):
            return idx.create_source(pairs)
        raise InputError(
            f"{path} does not exist. Give the path of a file or directory, or one of {', '.join(DATASET_NAMES)}."
        )
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, and samples are read more than once. Save it to a file.")
    if idx.FILE_NAME_PATTERN.fullmatch(path.name):
        return idx.create_file_source(path)
    if _ARCHIVE_NAME.fullmatch(path.name):
        from partrain.data import archives

        if archives.is_archive(path):
            return archives.create_source(path, partial(_open_member, path, request))
    match path.suffix.lower():
        case ".npz" | ".npy":
            from partrain.data import npz

            return npz.create_source(path)
        case ".h5" | ".hdf5" | ".hdf" | ".he5" | ".mat":
            from partrain.data import hdf5

            return hdf5.create_source(path)
        case ".parquet" | ".pq" | ".arrow":
            from partrain.data import parquet, tables

            return {"all": lambda request: tables.read_table(parquet.ArrowTable([path]), request)}
        case suffix if suffix not in (".csv", ".tsv", ".txt", ".jsonl", *files.COMPRESSION_SUFFIXES):
            from partrain.data.image_formats import is_dicom, is_image_name

            with path.open("rb") as file:
                if is_image_name(path.name) or is_dicom(file.read(132)):
                    return {"all": partial(_read_image_list, [path], None)}
    from partrain.data import delimited, tables

    return {"all": lambda request: tables.read_table(delimited.open_table(path, request), request)}
