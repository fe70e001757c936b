"""The types that readers take and return, and the split type that other packages use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.options import ReaderOptions, TaskName
from partrain.data.preprocessing import READER_VERSION, ImageSurvey, InputPolicy, Preprocessing
from partrain.data.ragged import RaggedArray
from partrain.shapes import Shape

type ProgressCallback = Callable[[str, int, int], None]
"""Called with a description, the completed count and the total count."""

SPLIT_NAMES = ("train", "validation", "test")
_CROP_SIDE = 256


def ignore_progress(description: str, done: int, total: int) -> None:
    """Discard a progress update."""


def format_names(names: Sequence[object], max_count: int = 3) -> str:
    """Return the first `max_count` of `names` and the number of the others, for messages."""
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + remainder


@dataclass(frozen=True, eq=False)
class DatasetSplit:
    """A subset of a source's samples: `index` selects them from `images`, `targets` and `names`."""

    images: NDArray[Any]
    """(samples, channels, height, width), as the narrowest of uint8, uint16 and float32 that holds the values.

    For segmentation these are small previews of `full_images`.
    """
    targets: NDArray[Any] | None
    """By task: int32 class indices; float32 (samples, channels, height, width) for regression; uint8 (samples, labels)
    of 0 and 1 for multi-label; and for segmentation each mask's int64 (samples, classes) pixel counts."""
    index: NDArray[np.int64]
    names: Sequence[str | int]
    """Each image's path or table cell, or its 0-based row index."""
    name: str = "all"
    """One of SPLIT_NAMES, or "all"."""
    guesses: tuple[str, ...] = ()
    """Notes on what `read_samples` inferred or ignored."""
    groups: Sequence[str] | None = None
    """Each image's value of --group-column. Indexed like `names`."""
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The cells of a table's other columns, by column name. Indexed like `names`."""
    full_images: RaggedArray | None = None
    """For segmentation, the images at their own sizes. Indexed like `names`."""
    masks: RaggedArray | None = None
    """For labelled `full_images`, each pixel's uint8 class index or IGNORED_CLASS, in one channel."""

    def __len__(self) -> int:
        return len(self.index)


@dataclass(frozen=True, eq=False)
class RawSamples:
    """A reader's result: images in shared memory, and labels that are not encoded yet."""

    origin: str
    images: NDArray[Any]
    labels: NDArray[Any] | None
    """As stored in the source: numbers, strings, tuples of labels, 0/1 rows or regression targets.

    With `masks`, the (samples, classes) pixel counts.
    """
    preprocessing: Preprocessing
    paths: Sequence[str] | None = None
    """For decoded images, each one's path, or a description if it has no file. None for arrays and pixel tables."""
    line_numbers: Sequence[int] | None = None
    source_dtype: np.dtype[Any] | None = None
    """An array source's dtype, before `images` was narrowed."""
    names: Sequence[str | int] | None = None
    """As `DatasetSplit.names`. None stands for the row indices."""
    groups: Sequence[str] | None = None
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    label_names: Sequence[str] = ()
    """The name of each column of `labels`, if they are several columns of a table."""
    full_images: RaggedArray | None = None
    masks: RaggedArray | None = None

    def locate(self, sample_index: int) -> str:
        """Return the line number, path or index of sample `sample_index`, for messages."""
        if self.line_numbers is not None:
            return f"{self.origin}, line {self.line_numbers[sample_index]:,}"
        return self.paths[sample_index] if self.paths else f"{self.origin}, sample {sample_index:,}"


@dataclass(frozen=True)
class ReadRequest:
    """A reader's arguments. The reader appends what it inferred or ignored to `notes`."""

    options: ReaderOptions
    progress: ProgressCallback = ignore_progress
    reference: Preprocessing | None = None
    """The training samples' preprocessing, which these must match. None when reading the training samples."""
    labelled: bool = True
    """Whether to read labels."""
    reader_version: int = READER_VERSION
    notes: list[str] = field(default_factory=list)
    select_input: InputPolicy | None = None
    """Selects the shape of the training samples, in place of `options.shape`. Not called if there is a `reference`."""
    classes: Sequence[str] = ()
    """The training classes, if there is a `reference`. They tell a class directory from one that only wraps others."""

    @property
    def checks_values(self) -> bool:
        """Whether `load_dataset` refuses outliers and held-out samples on another scale."""
        return self.reader_version > 1 and not self.options.allow_out_of_range

    @property
    def task(self) -> TaskName | None:
        """The task of the `reference` or of the options, or None if the reader infers it."""
        if self.reference:
            return self.reference.task
        has_mask_option = self.options.mask_column or self.options.ignore_index is not None
        return self.options.task or ("segment" if has_mask_option else None)

    @property
    def infers_task(self) -> bool:
        """Whether the targets may turn out to be multi-label or masks. Under `--loss mse` they are regression."""
        return self.task is None and self.reader_version > 1 and self.options.loss != "mse"

    @property
    def shape(self) -> Shape | None:
        """The required sample shape, or None if the reader infers it."""
        return self.reference.shape if self.reference else self.options.shape

    def select_crop_shape(self, survey: ImageSurvey) -> Shape:
        """Return the shape of the crops that a segmentation model is trained on, for the images of `survey`."""
        if self.select_input and (rule := self.select_input(survey)):
            return rule.shape
        return self.options.shape or Shape(
            survey.channels, min(survey.height, _CROP_SIDE), min(survey.width, _CROP_SIDE)
        )

    def add_note(self, note: str) -> None:
        """Append `note` to `notes` unless it is there already."""
        if note not in self.notes:
            self.notes.append(note)


type Reader = Callable[[ReadRequest], RawSamples]
type Source = dict[str, Reader]
"""Readers by split name. A source without splits has only the key "all"."""
