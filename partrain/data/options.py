"""The options that control how a source is read."""

from dataclasses import dataclass
from typing import Literal

from partrain.shapes import Shape

type MapsAxis = Literal["first", "last"]
type TaskName = Literal["classify", "regress", "multilabel", "segment"]


@dataclass(frozen=True)
class ReaderOptions:
    """Reader options. Where one is None, the reader infers the value and reports it in a note."""

    shape: Shape | None = None
    label_column: str | None = None
    """A column's name, "first" or "last"."""
    header: bool | None = None
    maps_axis: MapsAxis | None = None
    task: TaskName | None = None
    loss: Literal["cross-entropy", "mse"] | None = None
    image_column: str | None = None
    image_directory: str | None = None
    group_column: str | None = None
    skip_invalid_images: bool = False
    allow_out_of_range: bool = False
    """Whether to accept outliers, and values on another scale than the training data."""
    mask_column: str | None = None
    ignore_index: int | None = None
    """The mask value that is not a class. See `MaskFormat.ignored_value`."""
