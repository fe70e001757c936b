"""Draws true and predicted segmentation masks over their images."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.preprocessing import IGNORED_CLASS

_MASK_OPACITY = 0.55
_ERROR_RGB = (255, 60, 60)
_GOLDEN_RATIO = 0.618034


def get_class_color(class_index: int) -> tuple[int, ...]:
    """Return the RGB color of `class_index`. Steps of the golden ratio keep any number of hues apart."""
    hue, lightness = (0.6 + class_index * _GOLDEN_RATIO) % 1, (0.5, 0.65, 0.38)[class_index // 5 % 3]
    return tuple(round(255 * value) for value in colorsys.hls_to_rgb(hue, lightness, 0.85))


def draw_overlays(pixels: NDArray[Any], mask: NDArray[np.uint8], prediction: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Return the image `pixels` (height, width, 3) under `mask`, under `prediction`, and with the wrong pixels in red.

    Both masks are class indices, (height, width). Ignored pixels are black in the first overlay and are never wrong.
    """
    palette = np.array([*map(get_class_color, range(IGNORED_CLASS)), (0, 0, 0)])
    gray = pixels.mean(axis=2, keepdims=True)
    actual, predicted = ((1 - _MASK_OPACITY) * gray + _MASK_OPACITY * palette[labels] for labels in (mask, prediction))
    is_labeled = (mask != IGNORED_CLASS)[..., None]
    errors = np.where(is_labeled & (mask != prediction)[..., None], _ERROR_RGB, (1 - _MASK_OPACITY) * gray)
    return [actual * is_labeled, predicted, errors]
