"""Infers which axes of a sample are its channels, height and width."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data.options import MapsAxis
from partrain.data.samples import ReadRequest
from partrain.errors import InputError
from partrain.shapes import Shape

_MAX_INFERRED_CHANNELS = 4
"""An axis up to this length is the channel axis: gray, color, or either with alpha."""


@dataclass(frozen=True)
class AxisLayout:
    """The shape of a source's samples, and whether it stores their channels first or last."""

    shape: Shape
    maps_axis: MapsAxis = "first"

    def to_channels_first(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reshape `values`, which are in this layout, to (samples, channels, height, width)."""
        channels, height, width = self.shape
        if self.maps_axis == "last":
            return values.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
        return values.reshape(-1, channels, height, width)


def infer_square_shape(size: int) -> Shape | None:
    """Return the square shape with 1 or 3 channels that has `size` values, or None."""
    for channels in (1, 3):
        if size and channels * (side := math.isqrt(size // channels)) ** 2 == size:
            return Shape(channels, side, side)
    return None


def infer_flat_layout(origin: str, rows: NDArray[Any], request: ReadRequest) -> AxisLayout:
    """Infer the shape and channel order of flattened samples from `rows`, of shape (samples, values)."""
    size = rows.shape[1]
    shape = request.shape or infer_square_shape(size)
    # The training samples were resized, and these rows have their original size.
    survey = request.reference.survey if request.reference and request.reference.resize else None
    if survey and shape and shape.size != size == survey.channels * survey.height * survey.width:
        shape = Shape(survey.channels, survey.height, survey.width)
    if shape is None:
        raise InputError(
            f"{origin}: {size:,} values per sample cannot be reshaped to a square image. "
            "Pass --shape CHANNELSxHEIGHTxWIDTH."
        )
    if shape.size != size:
        hint = "Pass samples like those it was trained on" if request.reference else "Correct --shape or --label-column"
        shape_origin = "the model's input" if request.reference else "--shape"
        raise InputError(
            f"{origin} has {size:,} values per sample, but {shape_origin} {shape} needs {shape.size:,}. {hint}."
        )
    if request.shape is None:
        request.add_note(f"Rows of {size:,} values are reshaped to {shape} (--shape).")
    if shape.channels == 1 or request.options.maps_axis:
        return AxisLayout(shape, request.options.maps_axis or "first")
    if request.reference and request.reference.flat_maps_axis:
        return AxisLayout(shape, request.reference.flat_maps_axis)
    # Neighboring pixels are alike only in the right order. Noise is alike in neither, and keeps the order of --shape.
    first, last = AxisLayout(shape), AxisLayout(shape, "last")
    layout = (
        last
        if _compute_total_variation(last.to_channels_first(rows))
        < 0.9 * _compute_total_variation(first.to_channels_first(rows))
        else first
    )
    order = "pixel by pixel (channels last)" if layout is last else "channel by channel (channels first)"
    request.add_note(f"A row's values are inferred to be ordered {order} (--maps-axis).")
    return layout


def _compute_total_variation(images: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return sum(float(np.abs(np.diff(images.astype(np.float64), axis=axis)).sum()) for axis in (2, 3))


def infer_image_layout(origin: str, sample_shape: tuple[int, ...], request: ReadRequest) -> AxisLayout:
    """Infer the channel axis of `sample_shape`, which has two or three axes."""
    if len(sample_shape) == 2:
        return AxisLayout(Shape(1, *sample_shape))
    first, last = AxisLayout(Shape(*sample_shape)), AxisLayout(Shape(sample_shape[2], *sample_shape[:2]), "last")
    if request.options.maps_axis:
        return first if request.options.maps_axis == "first" else last
    for candidates in (
        [layout for layout in (first, last) if layout.shape == request.shape],
        [layout for layout in (first, last) if layout.shape.channels <= _MAX_INFERRED_CHANNELS],
        [
            layout
            for layout in (first, last)
            if layout.shape.channels <= _MAX_INFERRED_CHANNELS and layout.shape.height == layout.shape.width
        ],
        [layout for layout in (first, last) if request.reference and layout.maps_axis == request.reference.maps_axis],
    ):
        if len(candidates) == 1:
            layout = candidates[0]
            request.add_note(
                f"The channel axis is inferred to be {layout.maps_axis}, so samples are {layout.shape} (--maps-axis)."
            )
            return layout
    raise InputError(
        f"{origin}: samples of {first.shape} could have their channels first or last, or be 3D volumes. "
        "Pass --maps-axis first or last, which also reads a volume's slices as channels."
    )
