"""MNIST and Fashion-MNIST, fetched once into the user's cache."""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from partrain.data import files
from partrain.data.samples import ProgressCallback
from partrain.errors import InputError

_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_MAX_FILE_BYTES = 2**26
"""An upper bound on the size of a valid file, compressed or not."""
_TIMEOUT_SECONDS = 20
"""The socket timeout, after which the next mirror is tried."""


@dataclass(frozen=True)
class Download:
    """The base URLs of a data set's mirrors, and the digests of its files."""

    mirrors: tuple[str, ...]
    digests: tuple[str, ...]
    """The SHA-256 of each of _FILES decompressed, since mirrors compress them differently."""


DOWNLOADS = {
    "mnist": Download(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Download(
        ("https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def fetch_dataset(name: str, progress: ProgressCallback) -> Path:
    """Download the missing files of data set `name`, verify all digests, and return their directory."""
    download, directory = DOWNLOADS[name], platformdirs.user_cache_path("partrain") / "datasets" / name
    for stem, digest in zip(_FILES, download.digests, strict=True):
        uncompressed, compressed = directory / stem, directory / f"{stem}.gz"
        # The reader prefers a plain file, which only the user can have put here.
        if uncompressed.exists() and not _has_digest(uncompressed, digest):
            raise InputError(f"{uncompressed} is not {name}'s file of that name. Remove it.")
        if uncompressed.exists() or _has_digest(compressed, digest):
            continue
        for mirror in download.mirrors:
            if not (failure := _download_file(mirror + compressed.name, compressed, digest, progress)):
                break
        else:
            raise InputError(
                f"Cannot download {compressed.name} ({failure}).\n"
                f"Put {', '.join(f'{stem}.gz' for stem in _FILES)} from {download.mirrors[0]} into {directory}."
            )
    return directory


def _has_digest(path: Path, digest: str) -> bool:
    hasher = hashlib.sha256()
    try:
        with files.open_decompressed(path) as file:
            while file.tell() < _MAX_FILE_BYTES and (block := file.read(2**20)):
                hasher.update(block)
    except InputError:
        return False
    return hasher.hexdigest() == digest


@dataclass
class _ProgressBar:
    """The part of tqdm's interface that pooch calls. It also stops a response that is too long to be valid."""

    file_name: str
    progress: ProgressCallback
    total: int = 0
    done: int = 0

    def update(self, byte_count: int) -> None:
        self.done += byte_count
        if self.done > _MAX_FILE_BYTES:
            raise OSError(f"it exceeds {_MAX_FILE_BYTES:,} bytes")
        self.progress(f"Downloading {self.file_name}", min(self.done, self.total), self.total)

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass


def _download_file(url: str, path: Path, digest: str, progress: ProgressCallback) -> str | None:
    """Download `url` to `path` atomically if it matches `digest`. Return the cause of failure, or None."""
    import pooch  # type: ignore[import-untyped, unused-ignore]

    download = pooch.HTTPDownloader(_ProgressBar(path.name, progress), chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
            download(url, partial_path := Path(temporary_directory, path.name), None)
            if not _has_digest(partial_path, digest):
                return f"{url} has the wrong content"
            partial_path.replace(path)
    except OSError as error:
        return f"{url}: {error}"
    return None
