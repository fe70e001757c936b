"""Reads IDX, the format of MNIST: one image file and one label file per split."""

import contextlib
import re
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from partrain.data import arrays, files
from partrain.data.limits import MAX_COMPRESSION_RATIO, check_declared_size
from partrain.data.samples import RawSamples, ReadRequest, Source
from partrain.data.split_names import EXACT_SPLIT_NAMES
from partrain.errors import InputError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLIT_ALIASES = EXACT_SPLIT_NAMES | {"t10k": "test", "": "all"}
FILE_NAME_PATTERN = re.compile(
    r"(?P<set>.*?)[-_.]?(?P<part>train|validation|val|t10k|test|)[-_.]?(?P<kind>images|labels)"
    r"[-_.]idx\d?(?:[-_.](?:ubyte|byte|short|int|float|double))?(?:\.(?:gz|bz2|xz|zst|zip))?",
    re.IGNORECASE,
)

type _SplitFiles = dict[str, dict[str, Path]]
"""Paths by split name, then by "images" or "labels"."""


def find_datasets(directory: Path) -> dict[str, _SplitFiles]:
    """Group the IDX files in `directory` by name prefix. An uncompressed file precedes its compressed copy."""
    datasets: dict[str, _SplitFiles] = {}
    for entry in files.list_entries(directory):
        if (name := FILE_NAME_PATTERN.fullmatch(entry.name.lower())) and entry.is_file():
            pair = datasets.setdefault(name["set"], {}).setdefault(_SPLIT_ALIASES[name["part"]], {})
            pair.setdefault(name["kind"], directory / entry.name)
    return datasets


def create_source(pairs: _SplitFiles) -> Source:
    """Return a source with one reader for each split in `pairs`."""
    return {split_name: partial(_read_split, pair) for split_name, pair in pairs.items()}


def create_file_source(path: Path) -> Source:
    """Return a source for the IDX file `path` and the image or label file whose name matches it."""
    name = FILE_NAME_PATTERN.fullmatch(path.name.lower())
    assert name is not None
    pair = find_datasets(path.parent).get(name["set"], {}).get(_SPLIT_ALIASES[name["part"]], {})
    return create_source({"all": pair | {name["kind"]: path}})


def _read_split(pair: dict[str, Path], request: ReadRequest) -> RawSamples:
    if "images" not in pair:
        raise InputError(f"{pair['labels']} has no file of images beside it. Put that file in the same directory.")
    labels = None
    if request.labelled:
        if "labels" not in pair:
            raise InputError(f"{pair['images']} has no file of labels beside it. Put that file in the same directory.")
        with _open_array(pair["labels"]) as stream:
            labels = stream[0 : stream.shape[0]]
    is_transposed = pair["images"].name.lower().startswith("emnist") and request.reader_version > 1
    if is_transposed:
        request.add_note("EMNIST stores its images transposed. They are read upright.")
    with _open_array(pair["images"]) as stream:
        return arrays.read_arrays(str(pair["images"]), stream, labels, request, transpose=is_transposed)


@contextlib.contextmanager
def _open_array(path: Path) -> Iterator[arrays.ArrayStream]:
    with files.open_decompressed(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= 5:
            raise InputError(f"{path} does not begin like an IDX file. Copy or download it again.")
        if len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
            raise EOFError("it ends within its header")
        shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_DTYPES[magic[2]])
        check_declared_size(str(path), shape, dtype.itemsize, MAX_COMPRESSION_RATIO * path.stat().st_size)
        yield arrays.ArrayStream(file, shape, dtype)
