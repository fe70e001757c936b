"""Reads zip and tar archives by unpacking them into a temporary directory."""

import contextlib
import shutil
import tarfile
import tempfile
import time
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from compression import lzma, zstd
from dataclasses import replace
from functools import partial
from pathlib import Path

import platformdirs

from partrain.data import files
from partrain.data.image_formats import is_image_name
from partrain.data.limits import MAX_ARCHIVE_RATIO, MIN_ARCHIVE_LIMIT
from partrain.data.samples import RawSamples, Reader, ReadRequest, Source
from partrain.errors import InputError

_STALE_SECONDS = 24 * 3600
_MIN_MEMBER_SIZE = 512
"""Empty members count as this many bytes, which limits their number."""
_BINARY_SUFFIXES = (".npz", ".npy", ".h5", ".hdf5", ".mat", ".parquet", ".arrow", ".zip")
_UTF_8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    """Return whether `path` is a tar file, or a zip file other than a single compressed table."""
    if path.suffix.lower() != ".zip":
        return True
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        names = files.list_zip_members(archive)
    return len(names) != 1 or is_image_name(names[0]) or names[0].lower().endswith(_BINARY_SUFFIXES)


def create_source(path: Path, open_path: Callable[[Path], Source]) -> Source:
    """Unpack the archive `path`, and return `open_path` of its content with paths such as set.zip/cat/1.png.

    The unpacked files are deleted when the source is no longer referenced.
    """
    archive = _UnpackedArchive(path)
    with archive.rename_in_errors():
        # zipfile raises RuntimeError for a password or a method that it does not know.
        with files.translate_read_errors(path, tarfile.TarError, lzma.LZMAError, zstd.ZstdError, RuntimeError):
            (archive.unpack_zip if path.suffix.lower() == ".zip" else archive.unpack_tar)()
        entries = files.list_entries(archive.directory)
        source = open_path(Path(entries[0].path) if len(entries) == 1 and entries[0].is_file() else archive.directory)
    return {name: partial(archive.read_split, reader) for name, reader in source.items()}


class _UnpackedArchive:
    """The temporary directory for the archive `path`, and the number of bytes that may be written to it."""

    def __init__(self, path: Path) -> None:
        # The system's temporary directory is often in memory.
        parent = platformdirs.user_cache_path("partrain") / "unpacked"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            # A killed process leaves its directory behind.
            for stale in parent.iterdir():
                with contextlib.suppress(OSError):
                    if stale.stat().st_mtime < time.time() - _STALE_SECONDS:
                        shutil.rmtree(stale)
            self.path, self.directory = path, Path(tempfile.mkdtemp(dir=parent))
        except OSError as error:
            raise InputError(
                f"Cannot unpack {path} in {parent}: {error.strerror}. Point XDG_CACHE_HOME at a writable directory."
            ) from None
        weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)
        self.size_limit = max(MIN_ARCHIVE_LIMIT, MAX_ARCHIVE_RATIO * path.stat().st_size)
        self.free_size, self.unpacked_size = shutil.disk_usage(parent).free, 0

    def check_member(self, name: str, size: int) -> None:
        """Raise InputError if the member `name` is outside the archive, or its `size` in bytes exceeds a limit."""
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{self.path} has the member {name!r:.200}, which is outside the archive. Remove it.")
        self.unpacked_size += max(size, _MIN_MEMBER_SIZE)
        if self.unpacked_size > self.size_limit:
            raise InputError(
                f"{self.path} unpacks to over {self.size_limit / 1e6:,.0f} MB, the limit for an archive of its size. "
                "If you trust it, unpack it and pass the directory."
            )
        if self.unpacked_size > self.free_size:
            raise InputError(
                f"{self.path} unpacks to more than the {self.free_size / 1e6:,.0f} MB that are free in "
                f"{self.directory.parent}. Point XDG_CACHE_HOME at a larger disk."
            )

    def unpack_zip(self) -> None:
        """Check all members of the zip file, then unpack them. A link becomes a regular file."""
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.infolist():
                # macOS writes UTF-8 names without declaring them, and some Windows programs write backslashes.
                if not member.flag_bits & _UTF_8_FLAG:
                    with contextlib.suppress(UnicodeError):
                        member.filename = member.filename.encode("cp437").decode()
                member.filename = member.filename.replace("\\", "/")
                self.check_member(member.filename.lstrip("/") if member.is_dir() else member.filename, member.file_size)
            archive.extractall(self.directory, archive.infolist())

    def unpack_tar(self) -> None:
        """Unpack the tar file in one pass, checking each member before it is written."""

        def filter_member(member: tarfile.TarInfo, directory: str) -> tarfile.TarInfo | None:
            self.check_member(member.name, member.size)
            try:
                return tarfile.data_filter(member, directory)
            except tarfile.FilterError:
                raise InputError(
                    f"{self.path} has the member {member.name!r:.200}, which is a special file or a link to outside "
                    "the archive. Remove it."
                ) from None

        with tarfile.open(self.path) as archive:
            archive.extractall(self.directory, filter=filter_member)
            # tarfile stops silently at a missing or damaged header. A complete archive goes on with a block of zeros,
            # and reading to its end makes the decompressor compare its checksum.
            assert archive.fileobj is not None
            if not (padding := archive.fileobj.read(2**20)) or any(padding):
                raise EOFError("the end-of-archive marker is missing")

    def rename_paths(self, text: str) -> str:
        """Return `text` with the archive's path in place of the temporary directory."""
        return text.replace(str(self.directory), str(self.path))

    @contextlib.contextmanager
    def rename_in_errors(self) -> Iterator[None]:
        """Apply `rename_paths` to the message of an InputError."""
        try:
            yield
        except InputError as error:
            error.args = (self.rename_paths(str(error)),)
            raise

    def read_split(self, reader: Reader, request: ReadRequest) -> RawSamples:
        """Call `reader`, and apply `rename_paths` to all that it reports."""

        def report_progress(description: str, done: int, total: int) -> None:
            request.progress(self.rename_paths(description), done, total)

        notes: list[str] = []
        with self.rename_in_errors():
            samples = reader(replace(request, progress=report_progress, notes=notes))
        for note in notes:
            request.add_note(self.rename_paths(note))
        names: Sequence[str | int] | None = samples.names
        if samples.paths and names:
            names = [self.rename_paths(name) if isinstance(name, str) else name for name in names]
        paths = samples.paths and list(map(self.rename_paths, samples.paths))
        return replace(samples, origin=self.rename_paths(samples.origin), paths=paths, names=names)
