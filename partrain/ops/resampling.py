"""The augmentations of photos: random resized crop, rotation and color jitter.

They differ for each sample in every pixel, so they run on one sample at a time, with 16 columns in a vector, before
the gather. They therefore precede all other augmentations, in whatever order they are written.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from partrain.ir.node import Node
from partrain.ir.notation import argument, float_reader
from partrain.kernels.lazy_tensor import Label
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.step_inputs import Window
from partrain.ops.augmentation import Augmentation, Flip, Shift
from partrain.ops.gather import GatherImages, SampleArray
from partrain.ops.storage import Sink
from partrain.shapes import Shape
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, iterate_tiles, loop, when
from partrain_workers.staging.indices import Int
from partrain_workers.staging.lanes import get_lane_indices, sum_and_broadcast
from partrain_workers.staging.math import evaluate_polynomial
from partrain_workers.staging.vectors import Value, Vector, broadcast, constant, fma, maximum, minimum, where
from partrain_workers.target import LANES

_LUMA_WEIGHTS = 0.299, 0.587, 0.114
_OUTSIDE_MASK_VALUE = 255
"""Above every class index."""


class Resampling(Augmentation):
    """An augmentation that only the op Resample applies."""


@dataclass(frozen=True)
class Crop(Resampling):
    """Enlarges a random rectangle, whose sides are each at least `min_fraction` of the image's, to the full size."""

    keyword = "crop"
    min_fraction: float = argument(float_reader(0.01, 1), keyword="fraction")


@dataclass(frozen=True)
class Rotate(Resampling):
    """Rotates by up to `degrees` either way, and repeats the edge."""

    keyword = "rotate"
    degrees: float = argument(float_reader(0, 180.001))


@dataclass(frozen=True)
class ColorJitter(Resampling):
    """Scales the brightness, the contrast and, for three channels, the saturation by 1 ± up to `strength` each."""

    keyword, is_geometric = "color", False
    strength: float = argument(float_reader(0, 1))


class TakeWindow(Resampling):
    """Reads each sample's `Window` of a larger or smaller image. The engine adds it to segmentation's augmentations."""


@dataclass(frozen=True)
class Resample(Sink):
    """The samples that `gather` would load, after `augmentations`, as float32 [sample][channel][pixel].

    With TakeWindow, it applies flips and shifts too. A mask gets the nearest pixel's value, and is ignored outside.
    """

    gather: GatherImages
    augmentations: tuple[Augmentation, ...]
    is_mask: bool = False

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return self.gather.shape

    def emit_kernel(self, program: ProgramBuilder, node: Node) -> SampleArray:
        shape, source = self.gather.shape, self.gather.get_source(program)
        outputs = Buffer(program.sample_count * shape.size, group_count=program.inputs.group_count)
        with program.emit_call(Label(None, "augment")):
            for sample in loop(program.sample_count):
                if TakeWindow() in self.augmentations:
                    window = program.inputs.load_window(sample)
                else:
                    window = Window(source.get_index(sample) * shape.height * shape.width, *shape[1:], 0, 0)
                self._emit_warp(source, window, self._draw_transform(program, sample), outputs, sample * shape.size)
                for op in self.augmentations:
                    if isinstance(op, ColorJitter):
                        factors = [
                            op.draw_uniform(program, sample, n, 1 - op.strength, 1 + op.strength) for n in range(3)
                        ]
                        _emit_color_jitter(outputs, sample * shape.size, shape, *factors)
        return SampleArray.from_buffer(outputs)

    def _draw_transform(self, program: ProgramBuilder, sample: Int) -> list[list[Vector]]:
        """Return the 2x3 matrix from an output's (row, column, 1) to its source's, all relative to the center."""
        matrix = [[constant(i == j) for j in range(3)] for i in range(2)]

        def transform_axis(axis: int, factor: Value, offset: Value) -> None:
            for row in matrix:
                row[2], row[axis] = fma(row[axis], offset, row[2]), row[axis] * factor

        for op in self.augmentations:
            if isinstance(op, Crop):
                for axis, size in enumerate(self.gather.shape[1:]):
                    fraction = op.draw_uniform(program, sample, axis, op.min_fraction, 1)
                    offset = op.draw_uniform(program, sample, 2 + axis, -size / 2, size / 2) * (1 - fraction)
                    transform_axis(axis, fraction, offset)
            elif isinstance(op, Rotate):
                limit = math.radians(op.degrees)
                sine, cosine = _emit_sine_and_cosine(op.draw_uniform(program, sample, 0, -limit, limit))
                for row in matrix:
                    row[0], row[1] = row[0] * cosine + row[1] * sine, row[1] * cosine - row[0] * sine
            elif isinstance(op, Flip):
                transform_axis(op.axis, where(op.draw_uniform(program, sample, 0, -1, 1) < 0, -1, 1), 0)
            elif isinstance(op, Shift):
                for axis, distance in enumerate(op.max_distance):
                    draw = op.draw_uniform(program, sample, axis, 0, 2 * distance + 1).to(DType.INT32)
                    transform_axis(axis, 1, minimum(draw.to(DType.FLOAT32) - distance, distance))
        return matrix

    def _emit_warp(
        self, source: SampleArray, window: Window, matrix: Sequence[Sequence[Vector]], outputs: Buffer, offset: Int
    ) -> None:
        """Emit the stores of one sample in `outputs` from `offset` on."""
        channel_count, height, width = self.gather.shape
        is_bilinear = not self.is_mask and any(isinstance(op, Crop | Rotate) for op in self.augmentations)
        last_indices = [broadcast(size - 1) for size in (window.height, window.width)]
        centers = [
            row[2] + (broadcast(start).to(DType.FLOAT32) + (size - 1) / 2)
            for row, start, size in zip(matrix, (window.top, window.left), (height, width), strict=True)
        ]
        for row in loop(height):
            y = broadcast(row).to(DType.FLOAT32) - (height - 1) / 2
            for columns in iterate_tiles(width, LANES):
                x = (broadcast(columns[0]) + get_lane_indices()).to(DType.FLOAT32) - (width - 1) / 2
                neighbors, fractions, is_outside = [], [], constant(0, DType.BOOL)
                for (by_y, by_x, _), center, last in zip(matrix, centers, last_indices, strict=True):
                    unclamped = fma(by_x, x, fma(by_y, y, center))
                    position = minimum(last.to(DType.FLOAT32), maximum(0, unclamped))
                    is_outside |= abs(unclamped - position) > 0.5
                    index = (position if is_bilinear else position + 0.5).to(DType.INT32)
                    neighbors.append([index, where(index < last, index + 1, index)] if is_bilinear else [index])
                    fractions.append(position - index.to(DType.FLOAT32))
                offsets = [i * broadcast(window.width) + j for i in neighbors[0] for j in neighbors[1]]
                for channel in loop(channel_count):
                    plane_offset = window.offset * channel_count + channel * (window.height * window.width)
                    corners = [VectorVariable(constant(0)) for _ in offsets]
                    for dtype, is_current in source.dtypes.items():
                        for _ in when(is_current()):
                            for corner, indices in zip(corners, offsets, strict=True):
                                corner.set(source.buffer.gather(plane_offset, indices, dtype).to(DType.FLOAT32))
                    value = corners[0].get()
                    if is_bilinear:
                        a, b, c, d = (corner.get() for corner in corners)
                        top, bottom = fma(b - a, fractions[1], a), fma(d - c, fractions[1], c)
                        value = fma(bottom - top, fractions[0], top)
                    elif self.is_mask:
                        value = where(is_outside, _OUTSIDE_MASK_VALUE, value)
                    outputs.store(offset + (channel * height + row) * width + columns[0], value.resize(len(columns)))


def _emit_sine_and_cosine(angle: Vector) -> tuple[Vector, Vector]:
    """Use Taylor series, which are accurate to float32 for angles from -π to π."""
    sine, cosine = ([(-1) ** n / math.factorial(2 * n + parity) for n in range(10)] for parity in (1, 0))
    return angle * evaluate_polynomial(angle * angle, sine), evaluate_polynomial(angle * angle, cosine)


def _emit_color_jitter(
    images: Buffer, offset: Int, shape: Shape, brightness: Vector, contrast: Vector, saturation: Vector
) -> None:
    """Change in place the image at `offset`, which the same call has written."""
    total, pixel_count = VectorVariable(constant(0)), shape.height * shape.width
    for indices in iterate_tiles(shape.size, LANES):
        total.set(total.get() + images.load(offset + indices[0], len(indices)).resize(LANES))
    mean = sum_and_broadcast(total.get()) * (1 / shape.size)
    for channels in iterate_tiles(shape.channels, 3 if shape.channels == 3 else 1):
        for pixels in iterate_tiles(pixel_count, LANES):
            starts = [offset + channel * pixel_count + pixels[0] for channel in channels]
            values = [images.load(start, len(pixels)).resize(LANES) for start in starts]
            if len(values) == 3:
                gray = sum((value * weight for value, weight in zip(values, _LUMA_WEIGHTS, strict=True)), constant(0))
                values = [fma(value - gray, saturation, gray) for value in values]
            for start, value in zip(starts, values, strict=True):
                images.store(start, (fma(value - mean, contrast, mean) * brightness).resize(len(pixels)))
