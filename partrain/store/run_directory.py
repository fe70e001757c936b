"""The run directory. Every file in it is complete whenever the trainer is killed."""

import contextlib
import dataclasses
import errno
import fcntl
import fnmatch
import io
import itertools
import os
import re
import socket
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec import Struct

from partrain.data.options import ReaderOptions
from partrain.errors import InputError
from partrain.ir.parameters import Weights
from partrain.store import format_1, format_2
from partrain.store.checkpoint import Checkpoint
from partrain.store.decoding import validate_checkpoint
from partrain.store.files import TEMPORARY_PATTERN, replace_atomically, stage_file, sync_descriptor
from partrain.store.header import (
    FORMAT_VERSION,
    NewerFormatError,
    read_body,
    read_header,
    read_unverified_index,
    verify_digest,
)
from partrain.store.lock import HEARTBEAT_TIMEOUT_SECONDS, DirectoryLock, is_locked
from partrain.store.metrics import encode_metrics
from partrain.store.serialization import decode_json, encode_json
from partrain.store.status import RunStatus

CHECKPOINT, PREVIOUS, BEST, METRICS, STATUS = "checkpoint.h5", "previous.h5", "best.h5", "metrics.h5", "status.json"
CHECKPOINT_FILES = (CHECKPOINT, PREVIOUS, BEST)

_MAX_STATUS_BYTES = 1 << 25
_COPY_CHUNK_BYTES = 1 << 20
_DECODERS = {1: format_1.decode_checkpoint, 2: format_2.decode_checkpoint}
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SETTINGS_THAT_RESUME_CAN_CHANGE = {"epochs", "model", "data", "test", "validation", "split_seed"} | {
    field.name for field in dataclasses.fields(ReaderOptions)
}
"""A resume can spell the same layers differently, and read the same samples from another source."""

type RunPath = str | os.PathLike[str]
"""A run directory, or one of its checkpoint files."""


class _StatusVersion(Struct):
    format_version: int = 1


class RunDirectory:
    """The run directory at `path`. While locked it is an open descriptor, which writes follow if it is renamed."""

    def __init__(self, path: RunPath) -> None:
        self._path = Path(path)
        self._lock: DirectoryLock | None = None
        self._dir_fd = -1
        self._initial_path = self._path
        """The absolute path when it was locked. A replacement directory is created beside it."""
        self._has_saved = False
        self._saved_best_weights: Weights | None = None

    @classmethod
    def from_run_path(cls, run: RunPath) -> Self:
        """Return the directory `run`, or the directory that contains the file `run`."""
        return cls(Path(run).parent if Path(run).is_file() else run)

    @classmethod
    def create_unique(cls, name: str, parent: Path = Path("runs")) -> Self:
        """Create `parent`/`name`-N with the next unused N. Concurrent calls get distinct directories."""
        name = re.sub(r"[^\w.]+", "-", name).strip("-.")[:50] or "run"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            matches = (re.fullmatch(rf"{re.escape(name)}-([0-9]+)", path.name) for path in parent.iterdir())
            suffixes = itertools.count(1 + max((int(match[1]) for match in matches if match), default=0))
            while True:
                with contextlib.suppress(FileExistsError):
                    (path := parent / f"{name}-{next(suffixes)}").mkdir()
                    return cls(path)
        except OSError as error:
            raise InputError(
                f"Cannot create a run directory in {parent}: {error.strerror}. Name one with --run."
            ) from None

    @property
    def path(self) -> Path:
        """The current location, which follows renames while locked. After a deletion, the last known location."""
        if self._lock and not self._is_located_at(self._path):
            with contextlib.suppress(OSError):
                if self._is_located_at(current_path := _get_descriptor_path(self._dir_fd)):
                    self._path = current_path
        return self._path

    def _is_located_at(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(path.stat(), os.fstat(self._dir_fd))
        return False

    @property
    def contains_run(self) -> bool:
        """Whether the directory contains a checkpoint file."""
        if self._lock:
            return any(map(self._contains, CHECKPOINT_FILES))
        return any((self._path / name).exists() for name in CHECKPOINT_FILES)

    def _contains(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._dir_fd)

    @contextlib.contextmanager
    def lock(self) -> Iterator[Self]:
        """Create, open and lock the directory for the block. Raise InputError if a live trainer has it."""
        self._initial_path = self._path.absolute()
        self._open(self._path)
        try:
            yield self
        finally:
            self._path = self.path
            self._close()

    def _open(self, path: Path) -> None:
        """Lock `path` in place of the current directory, and delete the temporary files of a killed trainer."""
        try:
            with contextlib.ExitStack() as on_failure:
                path.mkdir(parents=True, exist_ok=True)
                dir_fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                on_failure.callback(os.close, dir_fd)
                lock = DirectoryLock(dir_fd, path)
                on_failure.pop_all()
        except OSError as error:
            raise InputError(f"Cannot write to the run directory {path}: {error.strerror}.") from None
        self._close()
        self._path, self._dir_fd, self._lock = path, dir_fd, lock
        self._has_saved, self._saved_best_weights = False, None
        with contextlib.suppress(OSError):
            for name in fnmatch.filter(os.listdir(dir_fd), TEMPORARY_PATTERN):  # noqa: PTH208
                os.unlink(name, dir_fd=dir_fd)

    def _close(self) -> None:
        if self._lock:
            self._lock.release()
            os.close(self._dir_fd)
            self._lock, self._dir_fd = None, -1

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` and the files derived from it. On OSError, the previous save is unchanged.

        If the directory was deleted, write to a new one, which `path` then names. If it is not locked, lock it for
        the duration of the call.
        """
        if not self._lock:
            with self.lock():
                return self.save(checkpoint)
        try:
            if self._lock.renew():
                self._write_files(checkpoint)
        except OSError:
            if self._lock.renew():
                raise
        if self._lock.renew():
            return None
        try:
            self._open(self.create_unique(f"{self._initial_path.name[:40]}-continued", self._initial_path.parent).path)
        except InputError as error:
            raise OSError(errno.ENOENT, f"the run directory was deleted. {str(error).rstrip('.')}") from None
        return self._write_files(checkpoint)

    def _write_files(self, checkpoint: Checkpoint) -> None:
        """Write all files, then rename them in reverse order.

        So best.h5 and metrics.h5 are never older than a finished checkpoint.h5, and previous.h5 is replaced only once
        a newer checkpoint exists.
        """
        dir_fd, best_weights = self._dir_fd, checkpoint.best_weights
        with contextlib.ExitStack() as renames:
            self._stage_previous(renames)
            renames.enter_context(stage_file(CHECKPOINT, format_2.encode_checkpoint(checkpoint), dir_fd))
            renames.enter_context(stage_file(METRICS, encode_metrics(checkpoint.history), dir_fd))
            if best_weights is not None and (
                best_weights is not self._saved_best_weights
                or checkpoint.progress.state != "unfinished"
                or not self._contains(BEST)
            ):
                renames.enter_context(stage_file(BEST, format_2.encode_checkpoint(checkpoint.best()), dir_fd))
            if best_weights is None and self._contains(BEST):
                # After a resume from previous.h5, best.h5 can be of an epoch that the run has not reached again.
                os.unlink(BEST, dir_fd=dir_fd)
        sync_descriptor(dir_fd)
        self._has_saved, self._saved_best_weights = True, best_weights

    def _stage_previous(self, renames: contextlib.ExitStack) -> None:
        """Make checkpoint.h5 the next previous.h5 when `renames` exits, unless it is missing or damaged."""
        dir_fd = self._dir_fd
        try:
            file = _open_regular_file(CHECKPOINT, dir_fd)
        except OSError, ValueError:
            return
        with file:
            try:
                if not self._has_saved:
                    verify_digest(file)
            except OSError, ValueError:
                return
            try:
                with contextlib.ExitStack() as link:
                    temporary_path = link.enter_context(replace_atomically(PREVIOUS, dir_fd))
                    os.link(CHECKPOINT, temporary_path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
                    renames.enter_context(link.pop_all())
            except OSError:
                # FAT and some network file systems have no hard links.
                file.seek(0)
                renames.enter_context(stage_file(PREVIOUS, iter(lambda: file.read(_COPY_CHUNK_BYTES), b""), dir_fd))

    def write_status(self, status: RunStatus) -> None:
        """Write `status` to status.json if the lock is held. Errors are ignored, because training can continue."""
        with contextlib.suppress(OSError):
            if self._lock and self._lock.renew():
                fields = {field.name: getattr(status, field.name) for field in dataclasses.fields(status)}
                text = encode_json({"format_version": FORMAT_VERSION, **fields})
                with stage_file(STATUS, [text], self._dir_fd, durable=False):
                    pass

    def read_status(self) -> RunStatus | None:
        """Read status.json, or return None if it is missing or invalid. The state is "dead" if the trainer died."""
        path = self.path
        # Checking before and after the read keeps a trainer that is just starting or exiting from appearing dead.
        was_locked = is_locked(path)
        try:
            with _open_regular_file(path / STATUS) as file:
                text = file.read(_MAX_STATUS_BYTES)
            is_format_1 = decode_json(text, _StatusVersion).format_version == 1
            status = format_1.decode_status(text) if is_format_1 else decode_json(text, RunStatus)
        except OSError, ValueError:
            return None
        # Not every network file system shares its locks between hosts.
        is_remote = status.host != socket.gethostname() and time.time() - status.written_at < HEARTBEAT_TIMEOUT_SECONDS
        is_alive = was_locked or is_remote or is_locked(path)
        return dataclasses.replace(status, state="dead") if status.state == "running" and not is_alive else status


def _get_descriptor_path(descriptor: int) -> Path:
    if sys.platform == "darwin":
        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0]))
    return Path(f"/proc/self/fd/{descriptor}").readlink()


def _open_regular_file(path: str | Path, dir_fd: int | None = None) -> io.BufferedReader:
    """Open `path` for reading. Raise ValueError for a directory, FIFO or device, which could block or never end."""
    if not stat.S_ISREG(os.stat(path, dir_fd=dir_fd).st_mode):
        raise ValueError("is not a file")
    return os.fdopen(os.open(path, os.O_RDONLY, dir_fd=dir_fd), "rb")


def find_checkpoint(run: RunPath, prefer_best: bool = True) -> Path:
    """Return `run` if it is a file; else its best.h5 if `prefer_best` and that exists; else its checkpoint.h5."""
    path = Path(run)
    if not path.is_dir():
        return path
    return path / BEST if prefer_best and (path / BEST).exists() else path / CHECKPOINT


def read_checkpoint(run: RunPath, prefer_best: bool = True) -> Checkpoint:
    """Read the file that `find_checkpoint` selects, in any format. Its arrays are read-only.

    Raises InputError with the cause, and with the file to use instead if there is one.
    """
    path = find_checkpoint(run, prefer_best)
    checkpoint = _read_checkpoint_file(path)
    if path == Path(run) / BEST and checkpoint.progress.state == "unfinished":
        # Until the run ends, best.h5 is written only when its weights change, so its history can be out of date.
        with contextlib.suppress(InputError):
            latest = _read_checkpoint_file(path.with_name(CHECKPOINT))
            if latest.best().weights.keys() == checkpoint.weights.keys() and all(
                np.array_equal(values, checkpoint.weights[name]) for name, values in latest.best().weights.items()
            ):
                return dataclasses.replace(checkpoint, progress=latest.progress, history=latest.history)
    return checkpoint


def _read_checkpoint_file(path: Path) -> Checkpoint:
    hint = ""
    try:
        with _open_regular_file(path) as file:
            header = read_header(file)
            body = read_body(file, header)
        try:
            index_json = bytes(body[header.index_offset :][: header.index_size])
            checkpoint = _DECODERS[header.format_version](index_json, body)
            validate_checkpoint(checkpoint)
            return checkpoint
        except ValueError as error:
            cause = f"is not valid: {ascii(str(error)[:200])[1:-1].rstrip('.')}"
    except ValueError as error:
        cause = str(error)
    except MemoryError:
        cause = "needs more memory than this process may allocate"
    except FileNotFoundError, NotADirectoryError:
        cause, hint = "does not exist", " Name a run directory, or a checkpoint file in one."
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    for name, fallback_name, description in ((CHECKPOINT, PREVIOUS, "previous"), (BEST, CHECKPOINT, "latest")):
        if path.name == name and path.with_name(fallback_name).exists():
            hint = f" The {description} checkpoint is kept: name {path.with_name(fallback_name)} instead."
    raise InputError(f"{path} {cause}.{hint}")


class _IdentityEpoch(Struct):
    train_loss: float


class _IdentityHistory(Struct):
    epochs: list[_IdentityEpoch]


class _RunIdentity(Struct):
    """The index keys that identify a run, in every format."""

    model: str
    fingerprint: str
    settings: dict[str, Any]
    history: _IdentityHistory

    def matches(self, other: Self) -> bool:
        """Training is deterministic, so checkpoints of one run agree on every epoch that both contain."""
        names = (self.settings.keys() & other.settings.keys()) - _SETTINGS_THAT_RESUME_CAN_CHANGE
        return (
            (self.model, self.fingerprint) == (other.model, other.fingerprint)
            and all(self.settings[name] == other.settings[name] for name in names)
            and all(first == second for first, second in zip(self.history.epochs, other.history.epochs, strict=False))
        )


def is_in_own_run_directory(run: RunPath) -> bool:
    """Return whether resuming `run` in place would overwrite only files of the same run.

    `run` is a checkpoint file, or a directory, which stands for its checkpoint.h5. The result is False if the file is
    a symbolic link, has a name that no save writes, or is beside a checkpoint file of another run or program.
    """
    path = find_checkpoint(run, prefer_best=False)
    if path.name not in CHECKPOINT_FILES or path.is_symlink():
        return False
    identities = []
    for sibling in map(path.with_name, CHECKPOINT_FILES):
        # A missing or damaged sibling is expected: it is the reason to resume from previous.h5.
        with contextlib.suppress(FileNotFoundError, ValueError):
            try:
                with _open_regular_file(sibling) as file:
                    if file.peek().startswith(_HDF5_SIGNATURE):
                        return False
                    identities.append(decode_json(read_unverified_index(file), _RunIdentity))
            except NewerFormatError, PermissionError:
                return False
    return all(first.matches(second) for first, second in itertools.combinations(identities, 2))
