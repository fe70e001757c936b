"""Resizes images as a `ResizeRule` specifies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from partrain.data.preprocessing import ResizeRule
from partrain.shapes import Shape


def resize_image(image: Image.Image, shape: Shape, rule: ResizeRule) -> Image.Image:
    """Return `image` at the height and width of `shape`."""
    method = Image.Resampling[rule.interpolation.upper()]
    if rule.mode == "pad":
        if image.size == (shape.width, shape.height):
            return image
        # With an extreme aspect ratio, the shorter side would round to 0 pixels.
        min_size = (-(-image.height // shape.height), -(-image.width // shape.width))
        if 2 * image.width <= min_size[0] + 1 or 2 * image.height <= min_size[1] + 1:
            image = image.resize((max(image.width, min_size[0]), max(image.height, min_size[1])))
        return ImageOps.pad(image, (shape.width, shape.height), method)
    height, width = rule.get_scaled_size(shape)
    if rule.mode == "center_crop" and height == width:
        width, height = (int(width * side / min(image.size)) for side in image.size)
    elif rule.mode == "center_crop":
        ratio = min(image.height / height, image.width / width)
        width, height = (round(side / ratio) for side in image.size)
    left, top = round((width - shape.width) / 2), round((height - shape.height) / 2)
    if width * height > 64 * shape.height * shape.width:
        # Scaling all of a very thin image would take gigabytes, so only the crop is computed.
        x_scale, y_scale = image.width / width, image.height / height
        box = (left * x_scale, top * y_scale, (left + shape.width) * x_scale, (top + shape.height) * y_scale)
        return image.resize((shape.width, shape.height), method, box)
    return image.resize((width, height), method).crop((left, top, left + shape.width, top + shape.height))


def resize_channels(channels: NDArray[Any], shape: Shape, rule: ResizeRule) -> NDArray[Any]:
    """Resize each of the (channels, height, width) `channels`. The result is uint8 if they are, and else float32."""
    channels = channels if channels.dtype == np.uint8 else channels.astype(np.float32)
    return np.array([np.asarray(resize_image(Image.fromarray(channel), shape, rule)) for channel in channels])


def resize_samples(samples: NDArray[Any], shape: Shape, rule: ResizeRule, depth: int) -> NDArray[Any]:
    """Resize (samples, channels, height, width) `samples` as image files are. With `depth` 16, integers stay so."""
    resized = []
    for sample in samples:
        is_8_bit = sample.dtype == np.uint8 or np.array_equal(sample, sample.astype(np.float64).clip(0, 255).round())
        channels = resize_channels(sample.astype(np.uint8) if is_8_bit else sample, shape, rule)
        if depth == 16 and not is_8_bit and np.array_equal(sample, sample.astype(np.float64).clip(0, 65535).round()):
            channels = channels.clip(0, 65535).round()
        resized.append(channels)
    return np.array(resized)
