"""Infers which directories are splits, classes, masks or wrappers."""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from partrain.data import files
from partrain.data.image_formats import is_dicom, is_image_name
from partrain.data.split_names import EXACT_SPLIT_NAMES, parse_split_name, resolve_split_name
from partrain.errors import InputError

_AUXILIARY_NAME = re.compile(r"(?i)pred|unlabel|unknown|infer|sample|submi|preview|^(new|demo|misc|docs?|extra)(_|$)")
"""Names of directories that hold images beside a split, and are not classes."""
_IMAGE_DIRECTORY_NAME = re.compile(r"(?i)images?|imgs?")
MASK_WORD = r"(?:masks?|labels?|seg|segmentations?|annotations?|gt|ground_?truth)"
MASK_STEM = re.compile(rf"(?i)(.+)[-_. ]{MASK_WORD}(?:[-_]?\d+)?|{MASK_WORD}[-_](.+)")
IMAGE_AFFIX = re.compile(r"(?i)[-_. ](image|img|raw)$|^(image|img|raw)[-_]")
_MASK_DIRECTORY_NAME = re.compile(r"(?i)(.+)[-_. ](?:masks|segmentations|annotations|gt|ground_?truth)")
"""The singular is missing, because `face_mask` is a class."""


class Directory:
    """A directory that is listed once, on demand. `ancestors` are the real paths above it, to detect link cycles."""

    def __init__(self, path: str, reader_version: int, ancestors: tuple[str, ...] = ()) -> None:
        self.path, self.reader_version, self.ancestors = path, reader_version, ancestors
        self.name = os.path.basename(os.path.abspath(path))  # noqa: PTH100, PTH119  Links must not be resolved.

    @cached_property
    def entries(self) -> list[Directory | os.DirEntry[str]]:
        """The visible subdirectories and files, sorted by name."""
        if (real_path := os.path.realpath(self.path)) in self.ancestors:
            raise InputError(f"{self.path} links to a parent directory. Remove the link.")
        return [
            Directory(entry.path, self.reader_version, (*self.ancestors, real_path)) if entry.is_dir() else entry
            for entry in files.list_entries(self.path)
        ]

    @cached_property
    def subdirectories(self) -> list[Directory]:
        """All visible subdirectories."""
        return [entry for entry in self.entries if isinstance(entry, Directory)]

    @cached_property
    def mask_names(self) -> set[str]:
        """The names of the entries that are segmentation masks of other entries, or directories of them."""
        if self.reader_version == 1:
            return set()
        children = {child.name: child for child in self.subdirectories}
        names = set()
        if any(map(_IMAGE_DIRECTORY_NAME.fullmatch, children)):
            names = {name for name in children if re.fullmatch(f"(?i){MASK_WORD}|.+[-_ ]masks", name)}
        for name, child in children.items():
            if (match := _MASK_DIRECTORY_NAME.fullmatch(name)) and match[1] in children:
                mask_stems, image_stems = (
                    {entry.name.partition(".")[0] for entry in other.entries} for other in (child, children[match[1]])
                )
                names |= {name} if mask_stems <= image_stems else set()
        # One search of all names is much faster than parsing each.
        if re.search("mask|label|seg|annot|gt|truth", "/".join([entry.name for entry in self.entries]).lower()):
            stems = {entry.name: entry.name.rpartition(".")[0] for entry in self.entries if self.is_image(entry)}
            known_stems = {*stems.values(), *(IMAGE_AFFIX.sub("", stem) for stem in stems.values())}
            matches = ((name, MASK_STEM.fullmatch(stem)) for name, stem in stems.items())
            names |= {name for name, match in matches if match and (match[1] or match[2]) in known_stems}
        return names

    @cached_property
    def children(self) -> list[Directory]:
        """The subdirectories that hold images other than masks, at any depth."""
        return [
            child
            for child in self.subdirectories
            if (child.has_image_files or child.children) and child.name not in self.mask_names
        ]

    @cached_property
    def has_image_files(self) -> bool:
        """Whether any image is directly in this directory."""
        return any(map(self.is_image, self.entries))

    @property
    def has_classes(self) -> bool:
        """Whether this directory, or the one that it wraps, has several subdirectories of images."""
        return self.children[0].has_classes if len(self.children) == 1 else len(self.children) > 1

    def is_image(self, entry: Directory | os.DirEntry[str]) -> bool:
        """Return whether `entry` is an image file."""
        if isinstance(entry, Directory):
            return False
        if is_image_name(entry.name):
            return self.reader_version > 1 or not entry.name.lower().endswith((".dicom", ".hif"))
        # Scanners name DICOM files by a counter or an identifier, without a suffix.
        if self.reader_version > 1 and re.fullmatch(r"[^.]*\d|.*\.\d+", entry.name) and entry.is_file():
            with files.translate_read_errors(entry.path), open(entry, "rb") as file:  # noqa: PTH123
                return is_dicom(file.read(132))
        return False

    def iterate_images(self, ignored_paths: list[str], mask_paths: list[str]) -> Iterator[str]:
        """Yield the image paths at any depth, sorted. Append other paths to `ignored_paths` or `mask_paths`."""
        for entry in self.entries:
            if entry.name in self.mask_names:
                mask_paths.append(entry.path)
            elif isinstance(entry, Directory):
                if not entry.entries:
                    ignored_paths.append(entry.path + os.sep)
                yield from entry.iterate_images(ignored_paths, mask_paths)
            elif not self.is_image(entry):
                ignored_paths.append(entry.path)
            elif entry.is_file() or (self.reader_version > 1 and not os.path.exists(entry)):  # noqa: PTH110
                # Decoding reports a broken link together with the other invalid images.
                yield entry.path
            else:
                raise InputError(f"{entry.path} is a broken link, or not a regular file. Replace or remove it.")


def find_splits(directory: Directory) -> dict[str, Directory]:
    """Return the subdirectories of `directory` that are splits, by split name. Raise InputError if it is ambiguous."""
    candidates = _find_split_candidates(directory)
    others = [child for child in directory.children if child not in candidates]
    is_single_split = len(set(candidates.values())) == 1
    has_classes = any(child.has_classes for child in candidates)
    # Among bus/ and car/, train/ is a class.
    if not candidates or (is_single_split and len(directory.children) > 1 and not has_classes):
        return {}
    possible_classes = [child for child in others if not _AUXILIARY_NAME.search(child.name)]
    split = min(candidates, key=lambda child: candidates[child] != "train")
    subdirectory_names = {child.name for child in split.children}
    alike_count = sum({child.name for child in other.children} == subdirectory_names for other in possible_classes)
    if possible_classes and (is_single_split or not has_classes or alike_count > 1):
        raise InputError(
            f"{directory.path} has two readings: {split.name} is a split, or it is a class like "
            f"{possible_classes[0].name}. For the first, pass {split.path} itself. "
            f"For the second, rename it, as in {split.name}_class."
        )
    matches: dict[str, list[Directory]] = {}
    for child, word in candidates.items():
        matches.setdefault(resolve_split_name(word, candidates.values()), []).append(child)
    splits = {}
    for name, children in matches.items():
        # Beside `test`, a directory such as `test2` is ignored.
        splits[name], *rivals = [child for child in children if child.name.lower() in EXACT_SPLIT_NAMES] or children
        if rivals:
            raise InputError(
                f"{directory.path} has two {name} splits, {splits[name].name} and {rivals[0].name}. "
                "Merge them, or pass the directories to use as --data, --test and --validation."
            )
    return splits


def _find_split_candidates(directory: Directory) -> dict[Directory, str]:
    """Return the children of `directory` whose names may denote a split, each with the name of that split."""
    parsed = {child: result for child in directory.children if (result := parse_split_name(child.name))}
    plain = {child: word for child, (word, qualifier) in parsed.items() if not qualifier}
    # `train_station` is a class, but `seg_train` is a split beside `seg_test`, or beside nothing but `test`.
    has_only_splits = len({word for word, _ in parsed.values()}) == len(directory.children)
    accepts_all = has_only_splits and bool(plain) and any(child.has_classes for child in parsed)
    candidates = plain | {
        child: word
        for child, (word, qualifier) in parsed.items()
        if word not in plain.values()
        and (accepts_all or any(other[0] != word and other[1] == qualifier for other in parsed.values()))
    }
    if "train" in candidates.values():
        return candidates
    return {child: word for child, word in candidates.items() if child.name.lower() in EXACT_SPLIT_NAMES}


def find_version_1_splits(directory: Directory) -> tuple[Directory, dict[str, Directory]]:
    """Return the directory that reader version 1 reads for `directory`, and its splits by name."""

    def select_splits(parent: Directory) -> list[Directory]:
        return [child for child in parent.subdirectories if child.name.lower() in EXACT_SPLIT_NAMES]

    if len(directory.subdirectories) == 1 and not select_splits(directory):
        directory = directory.subdirectories[0] if select_splits(directory.subdirectories[0]) else directory
    splits = select_splits(directory)
    is_class = len(splits) == 1 < len(directory.subdirectories) and (
        splits[0].has_image_files or len(splits[0].subdirectories) < 2
    )
    return directory, {} if is_class else {EXACT_SPLIT_NAMES[child.name.lower()]: child for child in splits}
