"""The report's pictures of samples: training examples, their augmentations, and near-duplicates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.dataset import Dataset
from partrain.data.duplicates import group_across_splits
from partrain.data.samples import SPLIT_NAMES, DatasetSplit
from partrain.engine.previews import augment_images
from partrain.ops.augmentation import parse_augmentations
from partrain.shapes import Shape
from partrain.store.checkpoint import Checkpoint
from partrain.views.report.images import convert_to_rgb, encode_photo, subsample_image

MAX_SAMPLES = 24
MAX_DUPLICATE_GROUPS = 12
_MAX_GROUP_CARDS = 3
_AUGMENTED_SAMPLE_COUNT, _DRAW_COUNT = 4, 4


@dataclass(frozen=True)
class SampleCard:
    """A sample's image and captions. `prediction` and `prediction_score` are empty if it was not evaluated."""

    image_uri: str
    label: str
    name: str
    """Its path or table cell, or "sample N"."""
    split_name: str
    prediction: str = ""
    prediction_score: str = ""
    """The confidence or largest output for classification, or else the sample's loss or score."""
    overlay_uris: Sequence[str] = ()
    """Images derived from the sample: its heat map, its masks, or its augmentations."""

    @property
    def short_name(self) -> str:
        """The last two components of `name`."""
        return "/".join(PurePath(self.name).parts[-2:])


@dataclass(frozen=True)
class Duplicates:
    """Counts of near-duplicate samples, and `groups` of them that span splits or have different labels."""

    leaked_count: int
    """The held-out samples that resemble a sample of an earlier split."""
    conflict_count: int
    """The groups whose samples have different labels."""
    groups: list[list[SampleCard]]
    """The first MAX_DUPLICATE_GROUPS of `group_count`."""
    group_count: int


def _get_display_range(checkpoint: Checkpoint, images: NDArray[Any]) -> tuple[float, float]:
    """Return the raw values to draw as black and white: 0 and 255 for 8-bit photos, else the extremes of `images`."""
    is_photo = images.dtype == np.uint8 and checkpoint.std.max() > 16
    return (0, 255) if is_photo else (float(images.min()), float(images.max()))


def get_pixels(checkpoint: Checkpoint, image: NDArray[Any]) -> NDArray[np.float32]:
    """Return the raw `image` (channel, height, width) as RGB in 0..255, subsampled if it is very large."""
    image = subsample_image(image)
    return convert_to_rgb(image, *_get_display_range(checkpoint, image))


def fill_caption(checkpoint: Checkpoint, caption: str) -> str:
    """Return a target's or prediction's `caption`, or words for an empty set of the labels of `checkpoint`."""
    return caption or ("no label" if checkpoint.classes else "")


def create_card(checkpoint: Checkpoint, split: DatasetSplit, index: int) -> SampleCard:
    """Return the card of the sample `index` of `split.images`, with its label in the terms of `checkpoint`'s task."""
    assert split.targets is not None
    image, name = (split.full_images or split.images)[index], split.names[index]
    return SampleCard(
        encode_photo(get_pixels(checkpoint, image)),
        ""
        if checkpoint.task.is_dense
        else fill_caption(checkpoint, checkpoint.task.format_target(split.targets[index])),
        name if isinstance(name, str) else f"sample {name}",
        split.name,
    )


def preview_training_samples(checkpoint: Checkpoint, train: DatasetSplit) -> list[SampleCard]:
    """Return representative samples of `train`: MAX_SAMPLES, or a few with draws of the run's augmentations.

    For segmentation, each is the central crop of the model's input size.
    """
    assert train.targets is not None
    augmentations = parse_augmentations(checkpoint.settings.get("augment") or "")
    sample_count = _AUGMENTED_SAMPLE_COUNT if augmentations else MAX_SAMPLES
    # Adjacent samples are often alike, as the frames of a video are.
    shuffled = np.random.default_rng(0).permutation(train.index)
    indices = shuffled[checkpoint.task.select_examples(train.targets[shuffled], sample_count)]
    source = train.full_images or train.images
    images = np.stack([_crop_center(source[index], checkpoint.graph.input_shape) for index in indices])
    augmented = np.empty((0, *images.shape[1:]), np.float32)
    if augmentations:
        augmented = augment_images(images.repeat(_DRAW_COUNT, axis=0), checkpoint.mean, checkpoint.std, augmentations)
    cards = []
    for index, image, draws in zip(indices, images, np.split(augmented, len(images)), strict=True):
        value_range = _get_display_range(checkpoint, image)
        image_uri, *draw_uris = (encode_photo(convert_to_rgb(each, *value_range)) for each in (image, *draws))
        cards.append(replace(create_card(checkpoint, train, index), image_uri=image_uri, overlay_uris=draw_uris))
    return cards


def _crop_center(image: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Return the middle of `image` (channel, height, width) at `shape`. A smaller image has its edges repeated."""
    rows, columns = (
        (np.arange(length) + max(side - length, 0) // 2).clip(max=side - 1)
        for length, side in zip(shape[1:], image.shape[1:], strict=True)
    )
    return np.asarray(image[:, rows[:, None], columns])


def find_duplicates(checkpoint: Checkpoint, dataset: Dataset) -> Duplicates:
    """Find the copies and near-duplicates in `dataset` that span splits or, under classification, differ in label."""
    splits = [replace(split, name=name) for name in SPLIT_NAMES if (split := getattr(dataset, name))]
    _, groups = np.unique(group_across_splits(splits), return_inverse=True)
    split_numbers = np.repeat(np.arange(len(splits)), [len(split) for split in splits])
    indices = np.concatenate([split.index for split in splits])
    # The splits are in order, so a group's first sample is in its earliest split.
    first_members = np.unique(groups, return_index=True)[1][groups]
    is_leaked = split_numbers != split_numbers[first_members]
    is_conflict = np.zeros(len(groups), bool)
    if checkpoint.classes and not checkpoint.task.is_dense:
        labels = np.concatenate([split.targets[split.index] for split in splits]).reshape(len(groups), -1)
        is_conflict = (labels != labels[first_members]).any(axis=1)

    cards = []
    # Groups that do both come first, then leaks, which affect the scores.
    notable = list(dict.fromkeys([*groups[is_leaked & is_conflict], *groups[is_leaked], *groups[is_conflict]]))
    for group in notable[:MAX_DUPLICATE_GROUPS]:
        first, *others = np.flatnonzero(groups == group)
        members = [first, *sorted(others, key=lambda i: (not is_leaked[i], not is_conflict[i]))][:_MAX_GROUP_CARDS]
        cards.append([create_card(checkpoint, splits[split_numbers[i]], indices[i]) for i in members])
    return Duplicates(int(is_leaked.sum()), len(np.unique(groups[is_conflict])), cards, len(notable))
