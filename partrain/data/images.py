"""Converts single images to a model's input, as `Preprocessing.image_rule` describes."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from partrain.data.image_formats import (
    PNG_SIGNATURE,
    UNSUPPORTED_SUFFIXES,
    BandImage,
    get_orientation,
    open_image,
)
from partrain.data.preprocessing import LIGHT_FOREGROUND, Preprocessing, ResizeRule
from partrain.data.resizing import resize_channels, resize_image
from partrain.data.storage import iterate_slices
from partrain.errors import InputError
from partrain.shapes import Shape

type ImageInput = str | os.PathLike[str] | bytes | Image.Image
"""A path, the bytes of an image file, or a Pillow image."""

DTYPES = {8: np.uint8, 16: np.uint16, 32: np.float32}
"""The dtype for each `Preprocessing.depth`."""
_GRAY_MODES = ("1", "L", "LA")
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)
_TRANSPOSE_METHODS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))
"""The method that turns an image upright, by EXIF orientation."""
_PNG_METADATA = re.compile(rb"tRNS|acTL|eXIf|zTXt|iTXt|exif")


class PixelFormat(NamedTuple):
    """The channel count and bit depth that store an image without loss."""

    channels: int
    """Not counting a band that the file declares as opacity."""
    depth: int
    is_float: bool = False
    """Whether the file stores floats. Other images of depth 32 are on the scale of 16-bit integers."""
    alpha: Literal["none", "opaque", "varying"] = "none"
    """The content of a BandImage's opacity band."""


@dataclass
class DecodeReport:
    """The pixel formats of some decoded files, how many were resized or animated, and which are invalid."""

    pixel_formats: Counter[PixelFormat] = field(default_factory=Counter)
    resized_count: int = 0
    animated_count: int = 0
    errors: dict[int, str] = field(default_factory=dict)
    """Why each invalid image cannot be decoded, by index."""

    def update(self, other: DecodeReport) -> None:
        """Add the formats, counts and errors of `other`."""
        self.pixel_formats.update(other.pixel_formats)
        self.resized_count += other.resized_count
        self.animated_count += other.animated_count
        self.errors |= other.errors


def read_metadata(source: ImageInput, reader_version: int) -> tuple[PixelFormat, int, int] | str:
    """Return the pixel format, height and width of `source` when upright, or why it cannot be decoded."""
    try:
        content = _read_content(source)
        # Pillow decodes all of a PNG file to look for an orientation.
        if isinstance(content, bytes) and (shape := _get_plain_png_shape(content)):
            return PixelFormat(shape.channels, 8), shape.height, shape.width
        image = _open_content(content, reader_version)
        if isinstance(image, BandImage):
            return _get_pixel_format(image), image.bands.shape[1], image.bands.shape[2]
        # Pillow gives a TIFF's size upright already.
        height, width = image.size if image.format != "TIFF" and get_orientation(image) > 4 else image.size[::-1]
        return _get_pixel_format(image), height, width
    except Exception as error:
        return describe_error(error)


def decode_images(
    images: Sequence[ImageInput], chunk_slice: slice, preprocessing: Preprocessing, reader_version: int
) -> tuple[NDArray[Any], DecodeReport]:
    """Decode the valid ones of `images[chunk_slice]` to an array of (samples, channels, height, width)."""
    indices, report = range(len(images))[chunk_slice], DecodeReport()
    pixels: NDArray[Any] = np.empty((len(indices), *preprocessing.shape), DTYPES[preprocessing.depth])
    for index, sample in zip(indices, pixels, strict=True):
        if cause := decode_image(images[index], sample, preprocessing.resize_rule, reader_version, report):
            report.errors[index] = cause
    return pixels[[index not in report.errors for index in indices]] if report.errors else pixels, report


def decode_image(
    source: ImageInput, sample: NDArray[Any], rule: ResizeRule, reader_version: int, report: DecodeReport
) -> str | None:
    """Decode `source` to the (channels, height, width) and dtype of `sample`, or return why that is impossible.

    `rule` resizes it, and `report` is updated.
    """
    shape, depth, sample = Shape(*sample.shape), 8 * sample.itemsize, sample.transpose(1, 2, 0)
    try:
        content = _read_content(source)
        can_be_plain = depth == 8 and shape.channels in (1, 3) and rule.get_scaled_size(shape) == shape[1:]
        if can_be_plain and isinstance(content, bytes) and _decode_plain_image(content, sample):
            report.pixel_formats[PixelFormat(shape.channels, 8)] += 1
            return None
        image = _open_content(content, reader_version, shape.channels)
        report.pixel_formats[pixel_format := _get_pixel_format(image)] += 1
        converted: NDArray[Any] | Image.Image
        if isinstance(image, BandImage):
            report.resized_count += image.bands.shape[1:] != shape[1:]
            converted = _convert_band_image(image, pixel_format, shape, rule).transpose(1, 2, 0)
        else:
            converted = _convert_pillow_image(image, shape, rule, reader_version, report)
        # Converting a few rows at a time avoids further copies of a large image.
        for rows in iterate_slices(shape.height, shape.channels * shape.width):
            if isinstance(converted, Image.Image):
                values = np.atleast_3d(np.asarray(converted.crop((0, rows.start, shape.width, rows.stop))))
            else:
                values = converted[rows]
            if depth < 32 and not depth == pixel_format.depth == 8:
                max_value = 2**depth - 1
                values = np.clip(np.rint(values * (max_value / (2**pixel_format.depth - 1))), 0, max_value)
            sample[rows] = values
    except Exception as error:
        return describe_error(error)
    return None


def open_upright(source: ImageInput, reader_version: int) -> Image.Image | BandImage:
    """Decode `source` without converting its values. A Pillow image keeps its `format`."""
    if isinstance(image := _open_content(_read_content(source), reader_version), BandImage):
        return image
    upright = _turn_upright(image)
    upright.format = image.format
    return upright


def describe_error(error: Exception) -> str:
    """Return why an image cannot be decoded. Decoders raise every type, but some errors are not the image's fault."""
    if isinstance(error, InputError | ImportError | MemoryError):
        raise error
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, Image.DecompressionBombError):
        return f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, which is the limit"
    if isinstance(error, UnidentifiedImageError):
        return "not a known image format"
    return " ".join(str(error).split())[:200] or type(error).__name__


def _read_content(source: ImageInput) -> bytes | Image.Image:
    if not isinstance(source, str | os.PathLike):
        return source
    if os.fspath(source).lower().endswith(UNSUPPORTED_SUFFIXES):
        raise ValueError("its format is not supported: export it as JPEG, PNG or TIFF")
    with open(source, "rb", buffering=0) as file:  # noqa: PTH123  A Path costs a fifth of a small JPEG.
        return file.readall()


def _open_content(content: bytes | Image.Image, reader_version: int, channel_count: int = 0) -> Image.Image | BandImage:
    """Return a Pillow image if `content` has 8 bits of gray or color. `channel_count` is the model's, if known."""
    image = open_image(content, reader_version) if isinstance(content, bytes) else content.copy()
    if isinstance(image, BandImage):
        return image
    has_model_bands = image.mode in ("LA", "RGBA", "RGBX") and len(image.getbands()) == channel_count
    if image.mode[0] in "IF" or has_model_bands:
        return BandImage(np.atleast_3d(np.asarray(_turn_upright(image))).transpose(2, 0, 1), image.mode[-1] == "A")
    return image


def _turn_upright(image: Image.Image) -> Image.Image:
    image.load()
    method = _TRANSPOSE_METHODS.get(get_orientation(image))
    return image if method is None else image.transpose(method)


def _get_pixel_format(image: Image.Image | BandImage) -> PixelFormat:
    if not isinstance(image, BandImage):
        colors = np.asarray(image.convert("RGB")) if image.mode == "P" else None
        is_gray = image.mode in _GRAY_MODES or (colors is not None and (colors == colors[..., :1]).all())
        return PixelFormat(1 if is_gray else 3, 8)
    bands = image.bands
    is_float = bands.dtype.kind == "f"
    if bands.dtype.kind not in "uif" or (is_float and not np.isfinite(bands).all()):
        raise ValueError("it has values that are not finite real numbers")
    depth = 8 if bands.dtype == np.uint8 else 32 if is_float or bands.min() < 0 or bands.max() >= 2**16 else 16
    if not image.has_alpha:
        return PixelFormat(len(bands), depth, is_float and not image.is_measurement)
    is_opaque = bands[-1].min() == (1 if is_float else 2**depth - 1)
    return PixelFormat(len(bands) - 1, depth, is_float, "opaque" if is_opaque else "varying")


def _get_plain_png_shape(content: bytes) -> Shape | None:
    """Return the shape of a PNG file of 8-bit gray or color within Pillow's size limit, unless its metadata matters."""
    if not content.startswith(PNG_SIGNATURE) or content[24:26] not in (b"\x08\0", b"\x08\x02"):
        return None
    position = len(PNG_SIGNATURE)
    while position < len(content):
        end = position + int.from_bytes(content[position : position + 4]) + 12
        # Searching the compressed pixels too would take as long as decoding them.
        if content[position + 4 : position + 8] != b"IDAT" and _PNG_METADATA.search(content, position, end):
            return None
        position = end
    height, width = int.from_bytes(content[20:24]), int.from_bytes(content[16:20])
    return (
        Shape(content[25] + 1, height, width) if 0 < height * width <= 2 * (Image.MAX_IMAGE_PIXELS or 2**30) else None
    )


def _decode_plain_image(content: bytes, sample: NDArray[Any]) -> bool:
    """Decode a file that needs no conversion into `sample`, or return False. Pillow is 3x slower on small files."""
    height, width, channels = sample.shape
    try:
        if content.startswith(b"\xff\xd8") and b"Exif" not in content and b"Orientation" not in content:
            if simplejpeg.decode_jpeg_header(content)[:3] == (height, width, "YCbCr" if channels == 3 else "Gray"):
                sample[:] = simplejpeg.decode_jpeg(content, "RGB" if channels == 3 else "GRAY")
                return True
        elif _get_plain_png_shape(content) == (channels, height, width):
            import imagecodecs

            sample[:] = np.atleast_3d(imagecodecs.png_decode(content))
            return True
    except ValueError, RuntimeError:
        pass  # Pillow decides whether the file is valid.
    return False


def _convert_pillow_image(
    image: Image.Image, shape: Shape, rule: ResizeRule, reader_version: int, report: DecodeReport
) -> Image.Image:
    """Return the 8-bit `image` in the channels, height and width of `shape`, and update `report`."""
    if shape.channels not in (1, 3):
        raise ValueError(f"it is gray or color, but the samples have {shape.channels} channels")
    # A camera's JPEG with a preview inside counts as two frames.
    report.animated_count += image.format != "MPO" and getattr(image, "is_animated", False)
    # A JPEG decodes much faster at a half, a quarter or an eighth of its size.
    image.draft(None, (2 * max(rule.get_scaled_size(shape)),) * 2)
    image = _turn_upright(image)
    report.resized_count += image.size != (shape.width, shape.height)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        gray, alpha = np.asarray(image.convert("LA")).transpose(2, 0, 1)
        background = "black" if reader_version > 1 and _is_light_foreground(gray, alpha, 255) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    mode = "RGB" if shape.channels == 3 else "L"
    return resize_image(image if image.mode == mode else image.convert(mode), shape, rule)


def _is_light_foreground(gray: NDArray[Any], alpha: NDArray[Any], max_value: int) -> bool:
    """Return whether the visible part of `gray` would vanish on white. `max_value` is the value of white."""
    return bool(alpha.any() and np.average(gray, weights=alpha) >= LIGHT_FOREGROUND * max_value / 255)


def _convert_band_image(image: BandImage, pixel_format: PixelFormat, shape: Shape, rule: ResizeRule) -> NDArray[Any]:
    """Return `image` as (channels, height, width) values on its own scale. A gray image may keep one channel."""
    bands = image.bands
    if len(bands) != shape.channels:
        if not {pixel_format.channels, shape.channels} <= {1, 3}:
            raise ValueError(f"it has {len(bands)} bands or pages, but the samples have {shape.channels} channels")
        bands, alpha = bands[: pixel_format.channels], bands[-1]
        if pixel_format.alpha == "varying" or len(bands) > shape.channels:
            gray = (bands * _LUMA_WEIGHTS).sum(axis=0, keepdims=True) if len(bands) == 3 else bands
            converted = gray if shape.channels == 1 else bands
            if pixel_format.alpha == "varying":
                max_value = 1 if pixel_format.is_float else 2**pixel_format.depth - 1
                background = 0 if _is_light_foreground(gray[0], alpha, max_value) else max_value
                converted = converted * (alpha / max_value) + background * (1 - alpha / max_value)
            bands = converted.round().astype(np.uint8) if pixel_format.depth == 8 else converted
    if rule.mode == "pad" and bands.shape[1:] == shape[1:] and pixel_format.depth == 8:
        return bands
    return resize_channels(bands, shape, rule)
