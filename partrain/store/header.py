"""A checkpoint's first 512 bytes, HDF5's user block: the format version, a digest, and the index's offset.

Corrupt or malicious metadata can crash libhdf5 or make it open other files, so it never parses a checkpoint. The index
gives every array's offset in the body, which is the HDF5 file that follows the header.
"""

import hashlib
import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from partrain_workers import system

FORMAT_VERSION = 2
HEADER_BYTES = 512
MAGIC = b"partrain checkpoint, format "

_DIGESTS: dict[int, tuple[str, Callable[[], Any]]] = {1: ("sha256", hashlib.sha256), 2: ("xxh128", xxhash.xxh3_128)}
"""The digest's name and constructor, by format version."""
_VERSION_LINE = re.compile(MAGIC + rb"(\d{1,9})\n")
_FIELD_LINES = re.compile(rb"(\w+) ([0-9a-f]{32,64})\n(?=size (\d{1,18})\nindex (\d{1,18}) (\d{1,18})\n)")
_MAX_JSON_EXPANSION = 40
"""The maximum number of bytes of memory that one byte of JSON occupies once parsed."""


class NewerFormatError(ValueError):
    """The file's format version is greater than FORMAT_VERSION."""


@dataclass(frozen=True)
class Header:
    """A parsed header. Sizes and offsets are in bytes, and `index_offset` is relative to the body."""

    format_version: int
    digest: str
    digested_bytes: bytes
    """The part of the header that the digest covers."""
    body_size: int
    index_offset: int
    index_size: int

    def create_hasher(self) -> Any:
        """Return a hash object whose hexdigest is `digest` after it is updated with an intact body."""
        hasher = _DIGESTS[self.format_version][1]()
        hasher.update(self.digested_bytes)
        return hasher


def build_header(body: Sequence[memoryview], index_offset: int, index_size: int) -> bytes:
    """Return the header for the concatenated chunks of `body`. The digest covers every byte after its own line."""
    digest_name, create_hasher = _DIGESTS[FORMAT_VERSION]
    hasher = create_hasher()
    prefix = MAGIC + f"{FORMAT_VERSION}\n{digest_name} ".encode()
    fields = f"size {HEADER_BYTES + sum(chunk.nbytes for chunk in body)}\nindex {index_offset} {index_size}\n".encode()
    fields = fields.ljust(HEADER_BYTES - len(prefix) - 2 * hasher.digest_size - 1, b"\0")
    for chunk in (fields, *body):
        hasher.update(chunk)
    return prefix + f"{hasher.hexdigest()}\n".encode() + fields


def read_header(file: io.BufferedReader) -> Header:
    """Parse the header at the start of `file`. Raise ValueError with a predicate such as "is truncated"."""
    content = file.read(HEADER_BYTES)
    if len(content) < HEADER_BYTES:
        raise ValueError(f"is truncated, or not a checkpoint: it has only {len(content)} bytes")
    version_line = _VERSION_LINE.match(content)
    version = int(version_line[1]) if version_line else 0
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"has the newer format {version}, and this version reads up to {FORMAT_VERSION}. Upgrade partrain"
        )
    fields = _FIELD_LINES.match(content, version_line.end()) if version_line and version else None
    if not fields or fields[1].decode() != _DIGESTS[version][0]:
        raise ValueError("is not a checkpoint that partrain wrote, or its header is damaged")
    file_size, index_offset, index_size = map(int, fields.groups()[2:])
    if HEADER_BYTES + index_offset + index_size > file_size:
        raise ValueError("is damaged: its header places the index beyond the end of the file")
    return Header(
        version, fields[2].decode(), content[fields.end() :], file_size - HEADER_BYTES, index_offset, index_size
    )


def read_body(file: io.BufferedReader, header: Header) -> memoryview:
    """Read the rest of `file` into one read-only buffer and verify it. Raise ValueError as `read_header` does."""
    actual_size, expected_size = os.fstat(file.fileno()).st_size, HEADER_BYTES + header.body_size
    if actual_size < expected_size:
        raise ValueError(f"is truncated: it has {actual_size:,} of its {expected_size:,} bytes")
    _require_memory(expected_size + _MAX_JSON_EXPANSION * header.index_size)
    # A memory map would avoid this copy, but overwriting the file would then change or crash a loaded model.
    body = np.empty(header.body_size, np.uint8).data
    file.readinto(body)
    hasher = header.create_hasher()
    hasher.update(body)
    if actual_size > expected_size or hasher.hexdigest() != header.digest:
        raise ValueError(
            "is damaged, or was edited: its bytes do not match its digest. "
            "Restore a copy. To change weights, export an intact one and edit the ONNX file"
        )
    return body.toreadonly()


def read_unverified_index(file: io.BufferedReader) -> bytes:
    """Return the JSON index of the checkpoint `file` without reading its tensors or verifying its digest."""
    header = read_header(file)
    _require_memory(_MAX_JSON_EXPANSION * header.index_size)
    file.seek(HEADER_BYTES + header.index_offset)
    return file.read(header.index_size)


def verify_digest(file: io.BufferedReader) -> None:
    """Raise ValueError unless the checkpoint `file` matches its digest. Uses constant memory."""
    header = read_header(file)
    if hashlib.file_digest(file, header.create_hasher).hexdigest() != header.digest:
        raise ValueError("is damaged: its bytes do not match its digest")


def _require_memory(byte_count: int) -> None:
    if byte_count > system.get_free_memory():
        raise ValueError(f"needs {byte_count / 1e9:,.1f} GB of memory, which is more than is free")
