"""The on-disk cache of compiled code. Its entries are executed, so only those that no other user can write are read."""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import platformdirs

MAX_CACHE_BYTES = 2**30
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _compute_checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


class FileCache:
    """Checksummed byte strings by name, in the user's cache directory. Every failure counts as a cache miss."""

    def __init__(self) -> None:
        self.directory: Path | None = None
        with contextlib.suppress(OSError):
            directory = platformdirs.user_cache_path("partrain") / "kernels"
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self.directory = directory if _is_private(directory.stat()) else None

    def read(self, name: str) -> bytes:
        """Return the content of the entry `name` and mark it as recently used. Return b"" on a miss."""
        if self.directory:
            with contextlib.suppress(OSError), (self.directory / name).open("rb") as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
                if _is_private(os.fstat(file.fileno())) and checksum == _compute_checksum(name, content):
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())
                    return content
        return b""

    def write(self, name: str, content: bytes) -> None:
        """Atomically replace the entry `name` with `content`."""
        if self.directory:
            with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=self.directory) as file:
                file.write(_compute_checksum(name, content) + content)
                file.flush()
                Path(file.name).replace(self.directory / name)

    def evict_entries(self) -> None:
        """Delete the least recently used entries beyond `MAX_CACHE_BYTES`."""
        if self.directory:
            with contextlib.suppress(OSError):
                byte_count = 0
                for entry in sorted(os.scandir(self.directory), key=lambda entry: -entry.stat().st_mtime_ns):
                    byte_count += entry.stat().st_blocks * 512
                    if byte_count > MAX_CACHE_BYTES:
                        Path(entry).unlink(missing_ok=True)


class CompilationCache:
    """Caches pickled results of the Python source under `source_directories` and in this package.

    A change to any of that source invalidates every entry. Create the cache at import time, so that it hashes the
    source that is loaded.
    """

    def __init__(self, *source_directories: Path) -> None:
        self.source_directories = Path(__file__).parent, *source_directories
        self.source_digest = self._hash_sources()

    def _hash_sources(self) -> str:
        digest = hashlib.sha256(f"{llvmlite.__version__} {sys.version}".encode())
        for directory in self.source_directories:
            for name in sorted(str(path) for path in directory.rglob("*.py")):
                # An editor's lock file can be a dangling link with this suffix.
                with contextlib.suppress(FileNotFoundError):
                    digest.update(os.fsencode(name.removeprefix(str(directory))) + b"\0" + Path(name).read_bytes())
        return digest.hexdigest()

    def get_or_create[T](self, key: str, create: Callable[[], T]) -> T:
        """Return the value stored under `key`, or call `create` and store its result."""
        cache, name = FileCache(), "d" + hashlib.sha256(f"{key} {self.source_digest}".encode()).hexdigest()[:40]
        if content := cache.read(name):
            value: T = pickle.loads(content)
            return value
        value = create()
        # After an upgrade under a running process, lazy imports mix two versions of the source.
        if self._hash_sources() == self.source_digest:
            cache.write(name, pickle.dumps(value))
            cache.evict_entries()
        return value
