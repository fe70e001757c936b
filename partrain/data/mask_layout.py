"""Pairs the images below a directory with their segmentation masks, by the names of their directories and files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from partrain.data import decoding
from partrain.data.directory_layout import IMAGE_AFFIX, MASK_STEM, MASK_WORD, Directory
from partrain.data.labels import UnlabelledError
from partrain.data.samples import RawSamples, ReadRequest, Source, format_names
from partrain.data.split_names import find_split_name, resolve_split_name
from partrain.errors import InputError

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_a-zA-Z]+")
_MASK_WORD = re.compile(rf"{MASK_WORD}|ann|annot|trimaps?|truth")
_IMAGE_WORD = re.compile(r"images?|imgs?|raw|inputs?|photos?|frames?")
_GENERIC_WORD = re.compile(r"jpe?g|png|tiff?|class|ground|sets?|data|dir")


class _Location(NamedTuple):
    """What the names of the directories above a file say about it."""

    split_name: str = "all"
    words: tuple[str, ...] = ()
    """The words that name neither a split nor images or masks. An image and its mask have the same."""
    has_masks: bool = False


class _File(NamedTuple):
    path: str
    stem: str
    location: _Location


def find_source(root: Directory, request: ReadRequest) -> Source | None:
    """Return a source for the images and masks below `root`, or None if there are no such pairs.

    Unless the task is known to be segmentation, pairs in class directories are left to be classified.
    """
    is_required = request.task == "segment"
    try:
        # The name of a wrapper directory, such as `segmentation`, says nothing about its files.
        while len(root.subdirectories) == 1 and not root.has_image_files:
            root = root.subdirectories[0]
        directories = list(_iterate_directories(root, _Location(), is_required))
    except InputError:
        if is_required:
            raise
        return None  # The reader of class directories reports it, unless it ignores that directory.
    if not any(location.has_masks or directory.mask_names for directory, location in directories):
        return None
    files = [
        _File(entry.path, entry.name.rpartition(".")[0].casefold() or entry.name, location)
        for directory, location in directories
        for entry in directory.entries
        if directory.is_image(entry)
    ]
    if any(file.location.has_masks for file in files):
        masks = [file for file in files if file.location.has_masks]
    else:
        # Beside seg_1_mask.png, seg_1.png is an image.
        image_stems = {_strip_mask_affix(file.stem) for file in files}
        masks = [file for file in files if _strip_mask_affix(file.stem) and file.stem not in image_stems]
    mask_paths = {mask.path for mask in masks}
    images = [file for file in files if file.path not in mask_paths]
    pairs = _pair_files(images, masks)
    if not is_required:
        paired_words = {image.location.words for image, _ in pairs}
        common_words = os.path.commonprefix([file.location.words for file in files])  # noqa: RUF071
        if paired_words != {tuple(common_words)}:
            return None
    elif not images or not (pairs or request.labelled):
        return None

    all_names = {image.location.split_name for image in images}
    paired_names = {image.location.split_name for image, _ in pairs}
    source: Source = {}
    for split_name in sorted(all_names | {mask.location.split_name for mask in masks}):
        # Images that lie beside the splits and have no masks are illustrations.
        if split_name != "all" or "all" in paired_names or all_names == {"all"}:
            name = resolve_split_name(split_name, all_names)
            name = "train" if name == "all" and len(all_names) > 1 and "train" not in all_names else name
            split_images, split_masks = (
                [file for file in group if file.location.split_name == split_name] for group in (images, masks)
            )
            source[name] = partial(_read_pairs, root.path, split_images, split_masks)
    return source


def _iterate_directories(
    directory: Directory, location: _Location, is_required: bool
) -> Iterator[tuple[Directory, _Location]]:
    """Yield `directory`, which is at `location`, and all directories below it, each with its location."""
    yield directory, location
    for child in directory.subdirectories:
        split_name, has_masks, words = location.split_name, location.has_masks, []
        names = [word.casefold() for word in _WORD.findall(child.name.replace("annot", "_annot"))]
        for word in names:
            if found := find_split_name(word):
                split_name = found
            elif not (_MASK_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word) or _GENERIC_WORD.fullmatch(word)):
                words.append(word)
        # `face_mask` is a class. `seg_images` holds images, and `mask_images` masks.
        roles = [word for word in names if _MASK_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word)]
        if words and roles == ["mask"] and not is_required:
            words = names
        elif roles:
            has_masks = "mask" in roles or bool(_MASK_WORD.fullmatch(roles[-1]))
        yield from _iterate_directories(child, _Location(split_name, (*location.words, *words), has_masks), is_required)


def _strip_mask_affix(stem: str) -> str | None:
    return match[1] or match[2] if (match := MASK_STEM.fullmatch(stem)) else None


def _pair_files(images: list[_File], masks: list[_File]) -> list[tuple[_File, _File]]:
    """Return every image and mask whose names correspond. A file can be in several pairs."""
    by_stem, by_short_stem = defaultdict(list), defaultdict(list)
    for image in images:
        by_stem[image.location[:2], image.stem].append(image)
        by_short_stem[image.location[:2], IMAGE_AFFIX.sub("", image.stem)].append(image)
    pairs = []
    for mask in masks:
        # Some data sets end the names of their masks in a word of their own, as in 0001_L.png.
        stems = [mask.stem, _strip_mask_affix(mask.stem) or "", re.sub(r"[-_.][a-z]+\d?$", "", mask.stem)]
        matches = (table.get((mask.location[:2], stem)) for stem in stems for table in (by_stem, by_short_stem))
        pairs += [(image, mask) for image in next(filter(None, matches), ())]
    return pairs


def _read_pairs(origin: str, images: list[_File], masks: list[_File], request: ReadRequest) -> RawSamples:
    """Read the `images` of one split with their `masks`. Raise InputError that names the files without a partner."""
    pairs = _pair_files(images, masks)
    if pairs:
        used_directories = {os.path.dirname(file.path) for pair in pairs for file in pair}  # noqa: PTH120
        ignored = {file.path: None for file in (*images, *masks) if os.path.dirname(file.path) not in used_directories}  # noqa: PTH120
        images, masks = ([file for file in group if file.path not in ignored] for group in (images, masks))
        if ignored:
            request.add_note(
                f"Ignored the images in directories without a pair of image and mask: {format_names(list(ignored))}."
            )
    if not request.labelled:
        return decoding.read_images(origin, [image.path for image in images], request)
    if not masks:
        raise UnlabelledError(f"{images[0].path} has no mask. Images without masks can only be given to predict.")

    partners = defaultdict(list)
    for image, mask in pairs:
        partners[image.path].append(mask.path)
        partners[mask.path].append(image.path)
    for path, others in partners.items():
        if len(others) > 1:
            raise InputError(f"{path} could be paired with {others[0]} or {others[1]}. Merge them, or remove one.")
    problems = [
        f"{noun} {format_names(paths, 10)}"
        for noun, group in (("no image for the masks", masks), ("no mask for the images", images))
        if (paths := [file.path for file in group if file.path not in partners])
    ]
    if problems and not (pairs and request.options.skip_invalid_images):
        raise InputError(
            f"{origin} has {', and '.join(problems)}. An image and its mask have the same stem. "
            "Add or rename the files, or pass --skip-invalid-images."
        )
    for problem in problems:
        request.add_note(f"There is {problem}, so they are skipped.")
    if request.infers_task:
        request.add_note(f"The task is inferred to be segment, with masks such as {pairs[0][1].path} (--task).")
    paths = [image.path for image in images if image.path in partners]
    return decoding.read_images(origin, paths, request, masks=[partners[path][0] for path in paths])
