"""Refuses an output path that would overwrite a command's inputs or a checkpoint."""

import contextlib
import mimetypes
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from partrain.errors import InputError
from partrain.store.header import MAGIC
from partrain.store.lock import LOCK_FILE
from partrain.store.run_directory import CHECKPOINT_FILES, METRICS, STATUS

_RESULT_SUFFIXES = (".html", ".onnx")
_RESULT_PREFIXES = (b"record,prediction", b"record,label,prediction")
"""A report, an exported model or a table of predictions inside a data directory is a result, not a sample."""
_FORMAT_SUFFIXES = {
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".xml", ".xls", ".xlsx", ".parquet", ".arrow", ".html", ".pdf"),
    *(".npy", ".npz", ".h5", ".hdf5", ".mat", ".nii", ".dcm", ".pkl", ".onnx", ".pt", ".pth", ".safetensors"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
}

type _FileId = tuple[int, int]
"""A device number and an inode number."""


def validate_output_paths(output_paths: Iterable[Path], input_paths: Iterable[str | os.PathLike[str]]) -> None:
    """Raise InputError if writing any of `output_paths` would overwrite an input or a run's file, or add a sample.

    `input_paths` are the files and data directories that the command or its run reads; those that do not exist are
    ignored. Files are compared by inode, so symbolic links, hard links and redirections of /dev/stdout are detected.
    """
    inputs = [Path(path) for path in input_paths]
    input_files = {file_id: path for path in inputs if (file_id := _get_file_id(path))}
    input_directories = {file_id: path for path in inputs if (file_id := _get_file_id(path, stat.S_IFDIR))}
    possible_samples: dict[_FileId, Path] = {}
    for output_path in output_paths:
        target = output_path.resolve()
        if target.name in (*CHECKPOINT_FILES, METRICS, STATUS, LOCK_FILE) and any(
            os.path.lexists(target.with_name(name)) for name in (*CHECKPOINT_FILES, LOCK_FILE)
        ):
            raise _create_error(output_path, f"is a file of the run in {target.parent}")
        if (mimetypes.guess_file_type(target)[0] or "").startswith("image/"):
            for parent in target.parents:
                if (parent_id := _get_file_id(parent, stat.S_IFDIR)) in input_directories:
                    raise _create_error(output_path, f"would be a sample of the data in {input_directories[parent_id]}")
        if not (file_id := _get_file_id(output_path)):
            continue
        if file_id in input_files:
            raise _create_error(output_path, f"would overwrite the input {input_files[file_id]}")
        prefix = b""
        with contextlib.suppress(OSError), target.open("rb") as file:
            prefix = file.read(64)
        if prefix.startswith(MAGIC):
            raise _create_error(output_path, "would overwrite a checkpoint")
        # An empty file is exempt because a shell creates one for `>` before the command starts.
        if prefix and target.suffix not in _RESULT_SUFFIXES and not prefix.startswith(_RESULT_PREFIXES):
            possible_samples[file_id] = output_path
    if possible_samples:
        for path in _iterate_files(input_directories.values()):
            if (file_id := _get_file_id(path)) in possible_samples:
                raise _create_error(possible_samples[file_id], f"would overwrite the input {path}")


def validate_output_suffix(output: str, description: str, suffixes: Sequence[str]) -> None:
    """Raise InputError if the name `output` promises another format than the result, which is `description`.

    `suffixes` are those that fit. A suffix that names no format, such as that of "result.1", is accepted too.
    """
    suffix = Path(output).suffix.lower()
    is_image = (mimetypes.guess_file_type(f"name{suffix}")[0] or "").startswith("image/")
    if suffix not in suffixes and (is_image or suffix in _FORMAT_SUFFIXES):
        remedy = f"End it in {suffixes[0]}" if suffixes else "Name a directory"
        raise InputError(f"--output {output} has the suffix {suffix}, but the result is {description}. {remedy}.")


def _create_error(output_path: Path, cause: str) -> InputError:
    return InputError(f"--output {output_path} {cause}. Choose another --output.")


def _get_file_id(path: Path, file_type: int = stat.S_IFREG) -> _FileId | None:
    """Return the ID of what `path` resolves to, or None unless that exists and is of `file_type`."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_IFMT((status := path.stat()).st_mode) == file_type:
            return status.st_dev, status.st_ino
    return None


def _iterate_files(directories: Iterable[Path]) -> Iterator[Path]:
    """Yield every file below `directories`. Symbolic links are followed, but no directory is visited twice."""
    visited_ids = set()
    for directory in directories:
        for parent, subdirectory_names, file_names in directory.walk(follow_symlinks=True):
            if (directory_id := _get_file_id(parent, stat.S_IFDIR)) in visited_ids:
                subdirectory_names.clear()
            else:
                visited_ids.add(directory_id)
                yield from (parent / name for name in file_names)
