"""Atomic, durable file writes: each file is written under a temporary name, synced, and renamed."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Buffer, Iterable, Iterator
from pathlib import Path

from partrain.errors import InputError

TEMPORARY_PATTERN = ".partrain-*.tmp"
_MAX_SYMLINK_DEPTH = 40


@contextlib.contextmanager
def replace_atomically(path: str | Path, dir_fd: int | None = None) -> Iterator[Path]:
    """Yield an unused name beside `path`, and rename it to `path` unless the block raises.

    Both names are relative to the directory descriptor `dir_fd`, if it is given.
    """
    temporary_path = Path(path).with_name(TEMPORARY_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        yield temporary_path
        os.replace(temporary_path, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary_path, dir_fd=dir_fd)


@contextlib.contextmanager
def stage_file(
    path: str | Path, chunks: Iterable[Buffer], dir_fd: int | None = None, *, durable: bool = True
) -> Iterator[None]:
    """Write `chunks` to a temporary file on entry, and rename it to `path` on exit unless the block raises.

    `path` is relative to `dir_fd`, if it is given. An existing file's mode is kept, and its owner where permitted.
    `durable` syncs the content first; otherwise a power failure can leave `path` empty.
    """
    existing = None
    with contextlib.suppress(FileNotFoundError):
        existing = os.stat(path, dir_fd=dir_fd, follow_symlinks=False)
    if existing and not stat.S_ISREG(existing.st_mode):
        existing = None
    mode = stat.S_IMODE(existing.st_mode) if existing else 0o666
    with replace_atomically(path, dir_fd) as temporary_path:
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=dir_fd)
        with os.fdopen(descriptor, "wb") as file:
            if existing:
                # Only root can change the owner, and FAT has neither owners nor modes.
                with contextlib.suppress(OSError):
                    os.fchown(descriptor, existing.st_uid if os.geteuid() == 0 else -1, existing.st_gid)
                with contextlib.suppress(OSError):
                    os.fchmod(descriptor, mode)
            file.writelines(chunks)
            file.flush()
            if durable:
                sync_descriptor(descriptor)
        yield


def sync_descriptor(descriptor: int) -> None:
    """Flush the file or directory `descriptor` to permanent storage, as far as its file system supports that."""
    # On macOS, fsync leaves the data in the drive's cache. Network file systems reject F_FULLFSYNC.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def write_output(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to the user's output `path`. Raise InputError on failure, leaving an existing file unchanged.

    /dev/stdout, /dev/fd/N and links to them are written through the inherited descriptor, so that `>>` appends.
    """
    try:
        descriptor = _find_inherited_descriptor(path)
        if descriptor is not None or (path.exists() and not path.is_file()):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            with path.open("wb") if descriptor is None else os.fdopen(descriptor, "wb", closefd=False) as file:
                file.writelines(chunks)
            return
        target = path.resolve()
        with stage_file(target, chunks):
            pass
        # A directory can be writable without being readable.
        with contextlib.suppress(PermissionError), contextlib.ExitStack() as stack:
            dir_fd = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, dir_fd)
            sync_descriptor(dir_fd)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None


def _find_inherited_descriptor(path: Path) -> int | None:
    """Return N if `path` is /dev/fd/N or a chain of symbolic links to it. Path.resolve would go on to the file."""
    descriptor_directories = {Path(name).resolve() for name in ("/dev/fd", "/proc/self/fd", "/proc/thread-self/fd")}
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() in descriptor_directories and os.path.lexists(path):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
