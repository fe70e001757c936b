"""The stored description of how the training samples were read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from partrain.data.limits import check_sample_shape
from partrain.data.options import MapsAxis, TaskName
from partrain.errors import InputError
from partrain.shapes import Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

type LabelType = Literal["int", "float", "bool", "str"]
type Label = int | float | bool | str

_LABEL_PARSERS: dict[LabelType, Callable[[str], Label]] = {
    "int": int,
    "float": float,
    "bool": "True".__eq__,
    "str": str,
}


READER_VERSION = 2
"""Version 1 reads EMNIST transposed, keeps held-out copies, splits near-duplicates apart and checks no values.

It also knows fewer directory layouts, reads masks as images, and decodes every format with Pillow, over white.
"""
LIGHT_FOREGROUND = 224
"""An image whose visible pixels have this mean gray level, of 255, is composited over black instead of white."""
IGNORED_CLASS = 255
"""The class index of the pixels that count in neither loss nor scores. It also limits the number of classes."""


@dataclass(frozen=True)
class MaskFormat:
    """How the training masks store their classes."""

    mode: Literal["gray", "palette", "rgb"]
    values: tuple[int, ...]
    """Each class's gray level, palette index, or color as 0xRRGGBB."""
    ignored_value: int | None = None
    """The value, in the same terms, that is read as IGNORED_CLASS."""
    palette: tuple[int, ...] = ()
    """For "palette", each class's color as 0xRRGGBB."""

    def __post_init__(self) -> None:
        limit = {"gray": 2**16, "palette": 2**8, "rgb": 2**24}[self.mode]
        if not 0 < len(self.values) <= IGNORED_CLASS or not all(0 <= value < limit for value in self.values):
            raise InputError(f"Masks must have 1 to {IGNORED_CLASS} classes, with values from 0 to {limit - 1:,}.")

    def format_value(self, value: int) -> str:
        """Return the class name of the mask value `value`: its number, or its color as #rrggbb."""
        return f"#{value:06x}" if self.mode == "rgb" else str(value)

    def to_values(self, class_indices: NDArray[Any]) -> NDArray[Any]:
        """Return the uint8 or uint16 mask values of `class_indices`. For "rgb", a last axis of 3 is added."""
        import numpy as np  # The command line imports this module before it knows whether it needs NumPy.

        if self.mode == "rgb":
            table = np.array([list(value.to_bytes(3)) for value in self.values], np.uint8)
        else:
            table = np.array(self.values, np.min_scalar_type(max(self.values)))
        return np.asarray(table[class_indices])


@dataclass(frozen=True)
class ValueRange:
    """The range of the raw training values."""

    minimum: float
    maximum: float
    low_peak: float
    """The 5th percentile of the largest magnitude in each non-zero sample: how dark training samples ordinarily get."""

    def __str__(self) -> str:
        return f"{self.minimum:g}..{self.maximum:g}"


@dataclass(frozen=True)
class ResizeRule:
    """How an image is brought to the model's height and width."""

    mode: Literal["pad", "squash", "center_crop"] = "pad"
    """Fit the whole image on black; scale each side separately; or scale in proportion and cut off the excess."""
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    crop_fraction: float = 1.0
    """timm's `crop_pct`: the image is scaled to the model's size divided by this, then cropped. "pad" ignores it."""

    def __post_init__(self) -> None:
        if not 0.25 <= self.crop_fraction <= 1:
            raise InputError(f"The crop fraction is {self.crop_fraction}. It must be from 0.25 to 1.")

    def get_scaled_size(self, shape: Shape) -> tuple[int, int]:
        """Return the height and width that an image is scaled to before it is cropped to `shape`."""
        fraction = 1 if self.mode == "pad" else self.crop_fraction
        return math.floor(shape.height / fraction), math.floor(shape.width / fraction)

    def describe_effect(self, shape: Shape) -> str:
        """Return a phrase that says what resizing to `shape` does to an image."""
        size = f"{shape.height}x{shape.width}"
        return {
            "pad": f"scaled to fit {size}, in proportion, on black",
            "squash": f"scaled to {size}, each side separately",
            "center_crop": f"scaled in proportion and cropped to the central {size}",
        }[self.mode]

    def describe_steps(self, shape: Shape) -> str:
        """Return the Pillow calls that resize `image` to `shape`."""
        method = f"Image.Resampling.{self.interpolation.upper()}"
        if self.mode == "pad":
            argument = "" if self.interpolation == "bicubic" else f", {method}"
            return (
                f"ImageOps.pad(image, ({shape.width}, {shape.height}){argument}), "
                f"which is {self.interpolation}, centered and on black"
            )
        height, width = self.get_scaled_size(shape)
        if self.mode == "squash":
            size = f"({width}, {height})"
        elif height == width:
            size = f"[int({width} * side / min(image.size)) for side in image.size]"
        else:
            size = f"[round(side / min(image.height / {height}, image.width / {width})) for side in image.size]"
        return (
            f"image = image.resize({size}, {method}); left = round((image.width - {shape.width}) / 2); "
            f"top = round((image.height - {shape.height}) / 2); "
            f"image = image.crop((left, top, left + {shape.width}, top + {shape.height}))"
        )


@dataclass(frozen=True)
class ImageSurvey:
    """The training source before it is resized or split."""

    sample_count: int
    height: int
    """The median height, in pixels."""
    width: int
    channels: int
    depth: int
    """As `Preprocessing.depth`."""
    has_uniform_aspect: bool = True
    """Whether 90% of the images are within 5% of the median aspect ratio."""
    has_masks: bool = False
    """Whether the task is segmentation. The images then keep their sizes, and the selected shape is that of a crop."""


@dataclass(frozen=True)
class InputRule:
    """The shape of a model's input, and how images are resized to it."""

    shape: Shape
    resize_rule: ResizeRule = ResizeRule()


type InputPolicy = Callable[[ImageSurvey], InputRule | None]
"""A pure function that selects the model's input. None leaves the choice to the reader."""


@dataclass(frozen=True)
class Preprocessing:
    """What is needed to read new samples as the training samples were read, and to validate them."""

    shape: Shape
    depth: int = 8
    """Bits per value: 8 for 0..255, 16 for 0..65535, or 32 for floats."""
    resize: bool = False
    """Whether arrays of another size are resized to `shape`. Image files always are."""
    maps_axis: MapsAxis | None = None
    """The channel axis of the training arrays."""
    flat_maps_axis: MapsAxis | None = None
    """The channel order of training samples that were flat rows."""
    label_side: Literal["first", "last"] | None = None
    """The position of the training table's label column."""
    label_name: str | None = None
    pixel_columns: tuple[str, ...] = ()
    """The pixel column names of the training table or data frame, in pixel order."""
    label_type: LabelType = "str"
    target_shape: Shape | None = None
    """The shape of one sample's regression targets. None for the other tasks."""
    value_range: ValueRange | None = None
    """None skips the range check of new samples."""
    reader_version: int = 1
    """The READER_VERSION that read and split the training data."""
    resize_rule: ResizeRule = ResizeRule()
    survey: ImageSurvey | None = None
    """What the InputPolicy was given. None in format 1 checkpoints."""
    image_column: str | None = None
    """The name of the training table's column of file names or encoded images."""
    is_multilabel: bool = False
    mask_format: MaskFormat | None = None
    """None unless the task is segmentation. `shape` is then that of a training crop, and no image is resized."""

    def __post_init__(self) -> None:
        if self.depth not in (8, 16, 32):
            raise InputError(f"Values of {self.depth} bits are not supported.")
        check_sample_shape("The model", self.shape)

    @property
    def task(self) -> TaskName:
        """The task that the training targets define."""
        if self.mask_format:
            return "segment"
        return "multilabel" if self.is_multilabel else "regress" if self.target_shape else "classify"

    def labels(self, classes: Sequence[str]) -> list[Label]:
        """Convert the names `classes` to the type that the training labels had."""
        return [_LABEL_PARSERS[self.label_type](name) for name in classes]

    @property
    def image_rule(self) -> str:
        """The steps that turn an image file into this model's input, for use without partrain."""
        channels, steps = self.shape.channels, self.resize_rule.describe_steps(self.shape)
        if channels not in (1, 3):
            return (
                f"Read the stored values of an image of {channels} bands or pages, as tifffile.imread does. With "
                f"Pillow, for each: image = Image.fromarray(band), in float32 unless it is uint8; {steps}."
                + (f" Round and clip to 0..{2**self.depth - 1}." if self.depth < 32 else "")
            )
        side = 2 * max(self.resize_rule.get_scaled_size(self.shape))
        background = "white"
        convert_float = "image = Image.fromarray(numpy.asarray(image, numpy.float32)), which keeps its values"
        if self.reader_version > 1:
            background += f" (black if the mean gray level, weighted by opacity, is {LIGHT_FOREGROUND} or more)"
            convert_float += " (read color with imagecodecs.imread instead, and convert and resize each channel)"
        convert_8_bit = f"composite transparency over {background} and convert to {'RGB' if channels == 3 else 'L'}"
        conversion, scaling = {
            8: (
                f"for an 8-bit image, {convert_8_bit}; for a 16-bit image, {convert_float}",
                "Values are 0..255: divide those of a 16-bit image by 257, then round and clip.",
            ),
            16: (
                f"for a 16-bit image, {convert_float}; for an 8-bit image, {convert_8_bit}",
                "Values are 0..65535: round and clip those of a 16-bit image, and multiply 8-bit ones by 257.",
            ),
            32: (
                f"the image must have floats or signed integers; {convert_float}",
                "Values are floats on the scale of the training data, and are not scaled, rounded or clipped.",
            ),
        }[self.depth]
        return (
            f"With Pillow: image.draft(None, ({side}, {side})); ImageOps.exif_transpose; {conversion}; "
            f"{steps}. {scaling}" + (" Repeat a single channel 3 times." if channels == 3 else "")
        )
