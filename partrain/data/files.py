"""Classifies file names, and opens files that may be compressed."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from compression import lzma, zstd
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib

from partrain.errors import InputError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_READ_ERRORS: tuple[Any, ...] = (OSError, EOFError, zlib.error, isal_zlib.error, zipfile.BadZipFile)
_SYSTEM_FILE_NAMES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "icon\r")
_TABLE_NAME = re.compile(r".*\.((csv|tsv|txt|jsonl)(\.(gz|bz2|xz|zst|zip))?|parquet|pq|arrow)", re.IGNORECASE)


def is_table_name(name: str) -> bool:
    """Return whether the file `name` has the suffix of a table format."""
    return bool(_TABLE_NAME.fullmatch(name))


def is_visible(name: str) -> bool:
    """Return whether the file `name` is neither hidden nor created by the operating system."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the visible entries of `directory`, sorted by name."""
    with translate_read_errors(directory), os.scandir(directory) as entries:
        return sorted((entry for entry in entries if is_visible(entry.name)), key=lambda entry: entry.name)


def list_zip_members(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the visible files in `archive`."""
    return [name for name in archive.namelist() if name[-1:] != "/" and all(map(is_visible, name.split("/")))]


@contextlib.contextmanager
def translate_read_errors(origin: str | Path, *error_types: type[Exception]) -> Iterator[None]:
    """Convert I/O errors, decompression errors and `error_types` to an InputError that names `origin`."""
    error_types += _READ_ERRORS
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise InputError(f"Cannot read {origin}: {error.strerror}.") from None
        cause = str(error).partition("\n")[0].rstrip(".")[:200] or type(error).__name__
        raise InputError(f"{origin} is truncated or damaged ({cause}). Copy or save it again.") from None


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for reading. Its content selects the codec, since browsers decompress files without renaming them."""
    # zipfile raises RuntimeError for a password or an unknown method. A descriptor hides the suffix from xopen.
    with (
        translate_read_errors(path, lzma.LZMAError, zstd.ZstdError, RuntimeError),
        os.fdopen(os.open(path, os.O_RDONLY), "rb") as file,
    ):
        if file.peek(4).startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            if len(names := list_zip_members(archive)) != 1:
                raise InputError(f"{path} holds {len(names)} files. Unpack it, or save a spreadsheet as CSV.")
            yield archive.open(names[0])
        elif file.peek(2).startswith(b"\x1f\x8b"):
            # xopen would make the same call, but importing it takes half as long as loading the bundled digits.
            with igzip.open(file) as stream:  # type: ignore[no-untyped-call]
                yield stream
        else:
            from xopen import xopen

            with xopen(file, "rb", threads=0) as stream:
                yield stream


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open the UTF-8 text file `path`, compressed or not."""
    with open_decompressed(path) as file, io.TextIOWrapper(file, "utf-8-sig") as stream:
        try:
            yield stream
        except UnicodeDecodeError as error:
            context = error.object[max(0, error.start - 12) : error.end + 12]
            raise InputError(f"{path} is not UTF-8 text, near {context!r}. Save it as UTF-8.") from None
