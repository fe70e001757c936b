"""Reads image directories: CLASS/*, SPLIT/CLASS/* or CLASS/SPLIT/*, below any number of wrapper directories."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from partrain.data import decoding
from partrain.data.directory_layout import Directory, find_splits, find_version_1_splits
from partrain.data.labels import UnlabelledError
from partrain.data.samples import RawSamples, ReadRequest, Source, format_names
from partrain.errors import InputError

_PARTITION_NAME = re.compile(r"(?i)(fold|part|batch|split|set|session)[-_ ]?\d+$")


def create_source(root: Directory, find_other_source: Callable[[Path], Source | None]) -> Source:
    """Return a source with one reader for each split of the directory `root`, or one for all of it.

    `find_other_source` returns the source for a wrapped directory of tables or IDX files, or None.
    """
    directory = root
    if root.reader_version == 1:
        directory, splits = find_version_1_splits(root)
        if not splits:
            return {"all": partial(_read_directory, directory, None, ())}
    else:
        # The inner directory of train/train is a wrapper, not one split among several.
        while [child.name for child in directory.children] == [directory.name] or not (
            splits := find_splits(directory)
        ):
            if len(children := directory.children or directory.subdirectories) != 1:
                return _create_class_first_source(directory) or {"all": partial(_read_directory, root, None, ())}
            directory = children[0]
            if source := find_other_source(Path(directory.path)):
                return source
    ignored = [child.name for child in directory.subdirectories if child not in splits.values()]
    return {
        name: partial(_read_directory, split, None if name == "train" else splits.get("train"), ignored)
        for name, split in splits.items()
    }


def _create_class_first_source(directory: Directory) -> Source | None:
    """Return a source if every subdirectory of `directory` holds only splits, with a training split, or else None."""
    if directory.has_image_files or not directory.children:
        return None
    classes: dict[str, dict[str, Directory]] = {}
    for child in directory.children:
        splits = {} if child.has_image_files else _find_splits_in_class(child)
        if "train" not in splits or len(splits) != len(child.children):
            return None
        for name, split in splits.items():
            classes.setdefault(name, {})[child.name] = split
    if len(classes) < 2:
        return None
    if all(split.has_classes for split in classes["train"].values()):
        first, *_ = directory.children
        raise InputError(
            f"{directory.path} has two readings: it holds several data sets, or {first.name} is a class. "
            f"For the first, pass one, such as {first.path}. "
            f"For the second, arrange the directories as train/{first.name}."
        )
    return {name: partial(_read_classes, directory.path, splits) for name, splits in classes.items()}


def _find_splits_in_class(directory: Directory) -> dict[str, Directory]:
    try:
        return find_splits(directory)
    except InputError:
        # The directories inside a class may have any names.
        return {}


def _unwrap_directory(directory: Directory, class_names: Collection[str]) -> Directory:
    """Descend from `directory` while its only subdirectory has subdirectories and is not in `class_names`."""
    while directory.reader_version > 1 and not directory.has_image_files and len(directory.children) == 1:
        child = directory.children[0]
        if not child.children or _normalize_class_name(child.name).casefold() in class_names:
            break
        directory = child
    return directory


def _read_directory(
    directory: Directory, train: Directory | None, ignored_names: Sequence[str], request: ReadRequest
) -> RawSamples:
    """Read the class directories in `directory`. `train` is the training split, if `directory` is held out from it."""
    if ignored_names:
        request.add_note(f"Ignored directories that are not splits: {format_names(ignored_names)}.")
    if not directory.has_image_files and not directory.children:
        other_paths: list[str] = []
        list(directory.iterate_images(other_paths, []))
        hint = "Put them in a directory for each class"
        if other_paths := [path for path in other_paths if not path.endswith(os.sep)]:
            hint = f"If the samples are in a file such as {other_paths[0]}, give that"
        raise InputError(f"{directory.path} holds no images. {hint}.")
    if not request.labelled or request.task == "segment":
        return _read_classes(directory.path, {"": directory}, request)

    known_names = request.classes or [child.name for child in (_unwrap_directory(train, ()).children if train else ())]
    class_names = {_normalize_class_name(name).casefold() for name in known_names}
    directory = _unwrap_directory(directory, class_names)
    loose_paths = [entry.path for entry in directory.entries if directory.is_image(entry)]
    if loose_paths and directory.children:
        raise InputError(f"{loose_paths[0]} has no label, as it is not in a class directory. Move it into one.")
    # One directory such as test/images or test/unknown is a container, unless the training data has that class.
    names = [_normalize_class_name(child.name).casefold() for child in directory.children]
    is_container = len(names) == 1 and bool(class_names) and names[0] not in class_names
    if loose_paths or is_container:
        raise UnlabelledError(
            f"{next(directory.iterate_images([], []))} has no label, as it is not in a class directory. "
            "Sort the images into a directory for each class, or pass a table of file names and labels."
        )
    classes = _select_class_directories(directory)
    if ignored_paths := [entry.path for entry in directory.entries if entry.name not in classes]:
        request.add_note(f"Ignored entries beside the class directories: {format_names(ignored_paths)}.")
    return _read_classes(directory.path, classes, request)


def _select_class_directories(directory: Directory) -> dict[str, Directory]:
    """Return the children of `directory` that are classes, by name. Raise InputError if their children could be."""
    classes = {child.name: child for child in directory.children}
    if directory.reader_version == 1 or len(classes) < 2:
        return classes
    first, *others = directory.children
    inner_names = [inner.name for inner in first.children]
    if (
        len(inner_names) > 1
        and all(_PARTITION_NAME.search(name) and not child.has_image_files for name, child in classes.items())
        and all([inner.name for inner in other.children] == inner_names for other in others)
    ):
        raise InputError(
            f"{directory.path} has two readings: {first.name} is a class, or it holds classes such as "
            f"{inner_names[0]}. For the first, move its images up into it. "
            f"For the second, arrange the directories as {inner_names[0]}/{first.name}."
        )

    def list_files(children: list[Directory]) -> list[tuple[str, str]]:
        return [(child.name, entry.name) for child in children for entry in child.entries]

    # Many published archives hold the class directories a second time, in a wrapper directory beside them.
    for name, child in classes.items():
        if len(child.children) == len(others) > 1 and list_files(child.children) == list_files(
            [other for other in directory.children if other is not child]
        ):
            return {other: classes[other] for other in classes if other != name}
    return classes


def _read_classes(origin: str, class_directories: dict[str, Directory], request: ReadRequest) -> RawSamples:
    """Read the images below each of `class_directories`, whose keys are their labels."""
    if request.task == "segment" and request.labelled:
        raise UnlabelledError(
            f"{origin} has no masks. Put them in masks/ beside images/, or name them NAME_mask.png beside NAME.png."
        )
    paths: list[str] = []
    labels: list[str] = []
    ignored_paths: list[str] = []
    mask_paths: list[str] = []
    for name, directory in class_directories.items():
        paths += directory.iterate_images(ignored_paths, mask_paths)
        labels += [_normalize_class_name(name)] * (len(paths) - len(labels))
    if ignored_paths:
        request.add_note(f"Ignored files that are not images: {format_names(ignored_paths)}.")
    if mask_paths:
        request.add_note(f"Ignored the masks of other images: {format_names(mask_paths)}.")
        if request.infers_task:
            request.add_note("The directories are the classes. To train on the masks instead, pass --task segment.")
    samples = decoding.read_images(origin, paths, request, np.array(labels) if request.labelled else None)
    if samples.labels is not None and not request.reference and (lost := set(labels) - set(samples.labels.tolist())):
        raise InputError(f"{origin}: no image of the class {min(lost)!r} can be decoded. Replace or remove them.")
    return samples


def _normalize_class_name(name: str) -> str:
    """Return `name` in NFC, which macOS does not use, with bytes that are not UTF-8 escaped."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
