"""Nearest-neighbor and bilinear upsampling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op
from partrain.ir.notation import argument, choice_reader, integer_reader, size_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.shapes import MAX_SIDE, Shape, Size
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, iterate_grid, loop_or_unroll
from partrain_workers.staging.indices import Int, clamp_index, is_in_range
from partrain_workers.staging.vectors import Vector, broadcast, constant, fma, maximum, where

_MAX_UNROLLED_TAP_COUNT = 4


def _locate_source(index: Int, input_size: int, output_size: int) -> tuple[Int, int]:
    """Return the input position that is aligned with the center of output `index`, as a numerator and a denominator."""
    divisor = math.gcd(input_size, output_size)
    return (2 * index + 1) * (input_size // divisor) - output_size // divisor, 2 * output_size // divisor


def _to_fraction(numerator: Int, denominator: int) -> Vector:
    return broadcast(numerator).to(DType.FLOAT32) * (1 / denominator)


class Interpolation(Layer):
    """Bilinear interpolation to the output's size, as PyTorch's `interpolate` with align_corners=False."""

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(InterpolationGradient(node.input_shape), output_gradient)])

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        def find_neighbors(index: Int, axis: int) -> tuple[list[Int], Vector]:
            size = node.input_shape[axis]
            numerator, denominator = _locate_source(index, size, node.output_shape[axis])
            neighbors = [clamp_index(numerator // denominator + offset, size) for offset in (0, 1)]
            return neighbors, _to_fraction(numerator % denominator, denominator)

        def read(plane: Int, row: Int, column: Int) -> Vector:
            (rows, row_fraction), (columns, column_fraction) = find_neighbors(row, 1), find_neighbors(column, 2)
            pairs = ([inputs.read(plane, y, x) for y in rows] for x in columns)
            left, right = (fma(bottom - top, row_fraction, top) for top, bottom in pairs)
            return fma(right - left, column_fraction, left)

        return LazyTensor(program.layout.get_grid(node.output_shape), read, node.get_label())

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        x, size = builder.unflatten(inputs[0], node.input_shape), builder.add_constant(node.output_shape[1:], np.int64)
        leading = builder.add_node("Shape", x, end=2)
        return builder.add_node("Resize", x, "", "", builder.add_node("Concat", leading, size, axis=0), mode="linear")


@dataclass(frozen=True)
class InterpolationGradient(Op):
    """The gradient of an Interpolation whose input has `shape`."""

    shape: Shape

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return self.shape

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.REPEATED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, gradient: LazyTensor) -> LazyTensor:
        def iterate_taps(index: Int, axis: int) -> Iterator[tuple[Int, Vector]]:
            """Yield the outputs within one input pixel of the input `index`, each with the weight that it gave it."""
            input_size, output_size = self.shape[axis], node.input_shape[axis]
            numerator, denominator = _locate_source(index - 1, output_size, input_size)
            tap_count = -(-2 * output_size // input_size)
            for tap in loop_or_unroll(tap_count, tap_count <= _MAX_UNROLLED_TAP_COUNT):
                output_index = numerator // denominator + 1 + tap
                position, unit = _locate_source(output_index, input_size, output_size)
                distance = _to_fraction(clamp_index(position, (input_size - 1) * unit + 1) - index * unit, unit)
                weight = where(is_in_range(output_index, output_size), maximum(1 - abs(distance), 0), 0)
                yield clamp_index(output_index, output_size), weight

        def read(plane: Int, row: Int, column: Int) -> Vector:
            total = VectorVariable(constant(0))
            for y, row_weight in iterate_taps(row, 1):
                row_total = VectorVariable(constant(0))
                for x, column_weight in iterate_taps(column, 2):
                    row_total.set(fma(gradient.read(plane, y, x), column_weight, row_total.get()))
                total.set(fma(row_total.get(), row_weight, total.get()))
            return total.get()

        return LazyTensor(program.layout.get_grid(self.shape), read, node.get_label("input gradient"))


@dataclass(frozen=True)
class Resize(Interpolation):
    """Interpolates to the height and width `size`."""

    keyword = "resize"
    size: Size = argument(size_reader(1, MAX_SIDE))

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(input_shapes[0].channels, *self.size)


@dataclass(frozen=True)
class Upsample(Interpolation):
    """Enlarges the height and the width by `factor`: by repeating each value, or as `Resize` does."""

    keyword = "upsample"
    factor: int = argument(integer_reader(1, 32))
    mode: Literal["nearest", "bilinear"] = argument(choice_reader("nearest", "bilinear"), "nearest", named=True)

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        channel_count, height, width = input_shapes[0]
        return Shape(channel_count, height * self.factor, width * self.factor)

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        if self.mode == "bilinear":
            return super().build_gradient(node, output_gradient, add_node)
        return Gradients([add_node(UpsampleGradient(self.factor, node.input_shape), output_gradient)])

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=self.mode == "nearest")

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        if self.mode == "bilinear":
            return super().emit_kernel(program, node, inputs)

        def read(plane: Int, row: Int, column: Int) -> Vector:
            return inputs.read(plane, row // self.factor, column // self.factor)

        return LazyTensor(program.layout.get_grid(node.output_shape), read, node.get_label())

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        if self.mode == "bilinear":
            return super().export_onnx(builder, node, *inputs)
        x, scales = builder.unflatten(inputs[0], node.input_shape), builder.add_constant([1, 1, *[self.factor] * 2])
        return builder.add_node(
            "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )


@dataclass(frozen=True)
class UpsampleGradient(Op):
    """The sum of the output gradient over each `factor` x `factor` window, of `shape`."""

    factor: int
    shape: Shape

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return self.shape

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.UNORDERED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, gradient: LazyTensor) -> LazyTensor:
        def read(plane: Int, row: Int, column: Int) -> Vector:
            total = VectorVariable(constant(0))
            for y, x in iterate_grid(self.factor, self.factor):
                total.set(total.get() + gradient.read(plane, row * self.factor + y, column * self.factor + x))
            return total.get()

        return LazyTensor(program.layout.get_grid(self.shape), read, node.get_label("input gradient"))
