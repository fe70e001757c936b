"""Mutual exclusion of trainers on a run directory. A killed trainer's lock never has to be removed by hand.

The lock is an flock on `.lock`, whose content identifies the owner. Where flock fails, a trainer creates an empty claim
file whose name identifies it instead. Every trainer first announces itself and then looks for other owners, so two
cannot both succeed, even if flock works for only one of them.
"""

import contextlib
import errno
import fcntl
import os
import random
import re
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

from partrain.errors import InputError

LOCK_FILE = ".lock"
HEARTBEAT_TIMEOUT_SECONDS = 60
"""A trainer on another host counts as alive for this long after its last write."""

_ACQUIRE_TIMEOUT_SECONDS = 0.5
_START_TIME_TOLERANCE_SECONDS = 2
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # In an untrusted directory, the name could be a link or a FIFO.
_OWNER_ID = re.compile(r"\.lock-(?P<pid>\d{1,9})-(?P<start_time>\d{1,12})-(?P<inode>\d+)-[0-9a-f]+-(?P<host>\S*)")

_open_locks: set[DirectoryLock] = set()
_fork_mutex = threading.RLock()


@dataclass(frozen=True)
class _Owner:
    pid: int
    host: str
    heartbeat_time: float


class DirectoryLock:
    """The exclusive lock on the directory descriptor `dir_fd`, which the caller keeps open until `release`.

    Raises InputError, naming `path`, if a live trainer has the lock, and OSError if the directory is not writable.
    """

    def __init__(self, dir_fd: int, path: Path) -> None:
        self._dir_fd, self._has_flock = dir_fd, False
        self._owner_id = (
            f"{LOCK_FILE}-{os.getpid()}-{psutil.Process().create_time():.0f}-{os.fstat(dir_fd).st_ino}-"
            f"{secrets.token_hex(4)}-{quote(socket.gethostname(), safe='')}"
        )
        with _fork_mutex:
            self._descriptor = os.open(LOCK_FILE, os.O_RDWR | os.O_CREAT | _OPEN_FLAGS, 0o666, dir_fd=dir_fd)
            _open_locks.add(self)
        try:
            self._acquire(path)
        except BaseException:
            self.release()
            raise

    def _acquire(self, path: Path) -> None:
        start_time, remote_owner = time.monotonic(), None
        while (owner := self._try_acquire()) is not None:
            elapsed_seconds = time.monotonic() - start_time
            # Only a new heartbeat distinguishes a live trainer on another host from one that was just killed.
            if isinstance(owner, _Owner) and owner.host != socket.gethostname():
                remote_owner = remote_owner or owner
                is_refused = owner != remote_owner or elapsed_seconds > 2 * HEARTBEAT_TIMEOUT_SECONDS
            else:
                # A monitor, or a trainer that starts at the same time, holds the lock for an instant.
                is_refused = elapsed_seconds > _ACQUIRE_TIMEOUT_SECONDS
            if is_refused:
                name = f"process {owner.pid} on {owner.host}" if isinstance(owner, _Owner) else owner
                raise InputError(f"{path} is being trained by {name}. Stop that first, or choose another --run.")
            time.sleep(random.SystemRandom().uniform(0.01, 0.05))
        for name in os.listdir(self._dir_fd):  # noqa: PTH208  Path cannot list a descriptor.
            if name != self._owner_id and _OWNER_ID.fullmatch(name) and not _parse_live_owner(name, self._dir_fd, name):
                self._remove_claim(name)

    def _try_acquire(self) -> _Owner | str | None:
        """Return None on success, and otherwise the other owner or its description."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return _read_lock_file(self._descriptor).partition("\n")[0] or "another process"
        except OSError:
            os.close(os.open(self._owner_id, os.O_WRONLY | os.O_CREAT | _OPEN_FLAGS, 0o666, dir_fd=self._dir_fd))
        else:
            self._has_flock = True
            with contextlib.suppress(OSError):  # A full disk must not prevent locking.
                os.ftruncate(self._descriptor, 0)
                description = f"process {os.getpid()} on {socket.gethostname()}\n{self._owner_id}\n"
                os.pwrite(self._descriptor, description.encode(), 0)
        if owner := _find_live_owner(self._dir_fd, None if self._has_flock else self._descriptor, self._owner_id):
            self._withdraw()
        return owner

    def _withdraw(self) -> None:
        if self._has_flock:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, 0)
            # Closing alone would leave the lock with a child that C code forked.
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self._has_flock = False
        self._remove_claim(self._owner_id)

    def _remove_claim(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self._dir_fd)

    def renew(self) -> bool:
        """Record a heartbeat. Return False if the lock is lost: its file was deleted, or this is a forked child."""
        name = LOCK_FILE if self._has_flock else self._owner_id
        if self not in _open_locks:
            return False
        try:
            file_status = os.stat(name, dir_fd=self._dir_fd, follow_symlinks=False)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise
        if self._has_flock and not os.path.samestat(file_status, os.fstat(self._descriptor)):
            return False
        with contextlib.suppress(OSError):
            os.utime(name, dir_fd=self._dir_fd, follow_symlinks=False)
        return True

    def release(self) -> None:
        """Release the lock. Does nothing in a forked child, or when called again."""
        with _fork_mutex:
            if self in _open_locks:
                _open_locks.remove(self)
                self._withdraw()
                os.close(self._descriptor)


def is_locked(path: Path) -> bool:
    """Return whether a live trainer has locked the run directory `path`. Writes nothing."""
    with contextlib.suppress(OSError), _fork_mutex, contextlib.ExitStack() as stack:
        dir_fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, dir_fd)
        descriptor = os.open(LOCK_FILE, os.O_RDONLY | _OPEN_FLAGS, dir_fd=dir_fd)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return _find_live_owner(dir_fd, descriptor) is not None
        return _find_live_owner(dir_fd, None) is not None
    return False


def _find_live_owner(dir_fd: int, lock_descriptor: int | None, ignored_id: str = "") -> _Owner | str | None:
    """Search the claim files, and the content of `lock_descriptor` if flock cannot tell whether it is locked."""
    for name in os.listdir(dir_fd):
        if name != ignored_id and (owner := _parse_live_owner(name, dir_fd, name)):
            return owner
    if lock_descriptor is None:
        return None
    try:
        content = os.pread(lock_descriptor, 1024, 0).decode(errors="replace")
    except PermissionError:
        return "another process"  # SMB's locks are mandatory: a locked file cannot be read.
    return _parse_live_owner(content.partition("\n")[2].strip(), dir_fd, LOCK_FILE)


def _parse_live_owner(owner_id: str, dir_fd: int, heartbeat_file: str) -> _Owner | None:
    """Return the trainer that `owner_id` identifies, or None if it has exited or the text is no owner ID."""
    if not (fields := _OWNER_ID.fullmatch(owner_id)):
        return None
    try:
        heartbeat_time = os.stat(heartbeat_file, dir_fd=dir_fd, follow_symlinks=False).st_mtime
        owner = _Owner(int(fields["pid"]), unquote(fields["host"]), heartbeat_time)
        if owner.host != socket.gethostname():
            return owner if time.time() - heartbeat_time < HEARTBEAT_TIMEOUT_SECONDS else None
        # The inode differs in a copy of a locked directory, and the start time differs if the PID was reused.
        process = psutil.Process(owner.pid)
        is_alive = (
            int(fields["inode"]) == os.fstat(dir_fd).st_ino
            and abs(process.create_time() - int(fields["start_time"])) <= _START_TIME_TOLERANCE_SECONDS
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except FileNotFoundError, psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        return owner
    return owner if is_alive else None


def _read_lock_file(descriptor: int) -> str:
    with contextlib.suppress(OSError):
        return os.pread(descriptor, 300, 0).decode(errors="replace")
    return ""


def _close_inherited_locks() -> None:
    """A forked child shares its parent's flock, and would keep it after the parent is killed."""
    while _open_locks:
        os.close(_open_locks.pop()._descriptor)
    _fork_mutex.release()


os.register_at_fork(
    before=_fork_mutex.acquire, after_in_parent=_fork_mutex.release, after_in_child=_close_inherited_locks
)
