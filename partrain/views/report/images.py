"""Encodes arrays as data URIs: WebP for photos, and PNG for images whose single pixels are meant to be seen."""

import base64
import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_PHOTO_SIDE_PIXELS = 256
MAX_OVERLAY_SIDE_PIXELS = 400
MAX_HEATMAP_SIDE_PIXELS = 96

_MAX_PIXELATED_SIDE_PIXELS = 64
_POSITIVE_RGB, _NEGATIVE_RGB = (240, 110, 40), (50, 140, 245)


def subsample_image[T: np.generic](image: NDArray[T]) -> NDArray[T]:
    """Return a view of `image` (..., height, width) with evenly spaced pixels, if it is far larger than it is shown."""
    stride = math.ceil(max(image.shape[-2:]) / (2 * MAX_OVERLAY_SIDE_PIXELS))
    return image[..., ::stride, ::stride]


def convert_to_rgb(image: NDArray[Any], min_value: float, max_value: float) -> NDArray[np.float32]:
    """Return `image` (channel, height, width) as (height, width, 3), with `min_value` as 0 and `max_value` as 255.

    Three channels are RGB. Any other channel count is averaged to grayscale.
    """
    channels = image if len(image) == 3 else image.mean(axis=0, keepdims=True).repeat(3, axis=0)
    scaled = (channels.transpose(1, 2, 0).astype(np.float64) - min_value) * (255 / (max_value - min_value or 1))
    return scaled.astype(np.float32)


def encode_photo(pixels: NDArray[Any], max_side_pixels: int = MAX_PHOTO_SIDE_PIXELS) -> str:
    """Encode `pixels` (height, width, 3) in 0..255, scaled down to `max_side_pixels`."""
    image = _create_image(pixels)
    image.thumbnail((max_side_pixels, max_side_pixels))
    return _encode_uri(image, "webp" if max(image.size) > _MAX_PIXELATED_SIDE_PIXELS else "png")


def encode_heatmap(values: NDArray[Any], max_magnitude: float, max_side_pixels: int = MAX_HEATMAP_SIDE_PIXELS) -> str:
    """Encode `values` (height, width) in orange if positive and blue if negative, reduced to `max_side_pixels`.

    Opacity rises from 0 at zero to 1 at `max_magnitude`, which suits both light and dark backgrounds.
    """
    colors = np.where(values[..., None] >= 0, _POSITIVE_RGB, _NEGATIVE_RGB)
    # Most values are far below the maximum, and would be nearly invisible on a linear scale.
    opacity = (np.abs(values.astype(np.float64)) / (max_magnitude or 1)) ** 0.65
    image = _create_image(np.dstack([colors, 255 * opacity]))
    return _encode_uri(image.reduce(math.ceil(max(image.size) / max_side_pixels)), "png")


def _create_image(pixels: NDArray[Any]) -> Image.Image:
    return Image.fromarray(np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8))


def _encode_uri(image: Image.Image, file_format: str) -> str:
    image.save(buffer := io.BytesIO(), file_format)
    return f"data:image/{file_format};base64," + base64.b64encode(buffer.getvalue()).decode()
