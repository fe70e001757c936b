"""Ops that combine several activations, or take one apart along its channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op, ShapeError
from partrain.ir.notation import argument, integer_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.layouts import Layout
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import sum_positions
from partrain.ops.storage import Sink, Store
from partrain.shapes import MAX_CHANNELS, Shape
from partrain_workers.staging.control import loop, partition_range
from partrain_workers.staging.indices import Int, clamp_index, is_in_range
from partrain_workers.staging.vectors import Vector, where


class Add(Layer):
    """The sum of two activations of the same shape, in the loop of the first."""

    keyword, input_count = "add", 2
    profile_name: ClassVar[str] = "forward"

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        first, second = input_shapes
        if first != second:
            hint = f"End its layers with {second.channels} channels and use pad=same, or give it a shortcut."
            raise ShapeError(f"requires the shape of its shortcut, {second}", hint)
        return first

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(Store(), output_gradient)] * 2)

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.ONCE, Access.UNORDERED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, first: LazyTensor, second: LazyTensor) -> LazyTensor:
        return first.map(lambda x, *position: x + second.read(*position), node.get_label(self.profile_name))

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Add", *map(builder.unflatten, inputs, node.input_shapes, strict=True))


class AddGradients(Add):
    """The sum of the gradients from two consumers of one activation."""

    profile_name = "input gradient"


class Multiply(Layer):
    """The product of an activation and a second one of the same shape or, as a gate, with one value per channel."""

    keyword, input_count = "multiply", 2
    profile_name: ClassVar[str] = "forward"

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        first, second = input_shapes
        if second not in (first, (first.channels, 1, 1)):
            raise ShapeError(f"requires an input that fits its factor, {second}", "Give both the same channels.")
        return first

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        first, second = node.inputs
        factor_op = MultiplyGradient() if node.input_shapes[1] == node.input_shape else SumProducts()
        factor_gradient = add_node(factor_op, output_gradient, first)
        return Gradients([add_node(MultiplyGradient(), output_gradient, second), factor_gradient])

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.ONCE, Access.UNORDERED if node.input_shapes[1] == node.input_shape else Access.STORED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=inputs[1].is_stored)

    def emit_kernel(self, program: ProgramBuilder, node: Node, first: LazyTensor, second: LazyTensor) -> LazyTensor:
        def multiply(x: Vector, plane: Int, row: Int, column: Int) -> Vector:
            return x * (second.read(plane, row, column) if second.shape == first.shape else second.read(plane, 0, 0))

        return first.map(multiply, node.get_label(self.profile_name))

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Mul", *map(builder.unflatten, inputs, node.input_shapes, strict=True))


class MultiplyGradient(Multiply):
    """The output gradient of a product times the other factor."""

    profile_name = "input gradient"


class SumProducts(Sink):
    """Each sample's and channel's sum over the positions of a gradient times an activation."""

    input_access = Access.REDUCTION, Access.REPEATED

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(input_shapes[0].channels, 1, 1)

    def emit_kernel(self, program: ProgramBuilder, node: Node, gradient: LazyTensor, inputs: LazyTensor) -> LazyTensor:
        label, sums = node.get_label("input gradient"), program.create_activation(node.output_shape)
        with program.emit_call(label):
            for plane in loop(*partition_range(gradient.shape.channels)):
                [sums[plane, 0, 0]] = sum_positions(gradient, plane, lambda g, *at: [g * inputs.read(plane, *at)], 1)
        return LazyTensor.from_tensor(sums, label)


class Concat(Layer):
    """Its inputs, one after the other along the channels."""

    keyword, input_count = "concat", None

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        first, last = input_shapes[0], input_shapes[-1]
        if any(shape[1:] != first[1:] for shape in input_shapes):
            raise ShapeError(f"requires inputs of one size, such as {last.height}x{last.width}", "Use pad=same.")
        return first._replace(channels=sum(shape.channels for shape in input_shapes))

    def supports_layout(self, node: Node, layout: Layout) -> bool:
        return all(shape.channels % layout.channels_per_plane == 0 for shape in node.input_shapes)

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        gradients, start = [], 0
        for shape in node.input_shapes:
            gradients.append(add_node(ChannelSlice(start, start + shape.channels), output_gradient))
            start += shape.channels
        return Gradients(gradients)

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion()

    def emit_kernel(self, program: ProgramBuilder, node: Node, *inputs: LazyTensor) -> LazyTensor:
        outputs, first_plane = program.create_activation(node.output_shape), 0
        for values in inputs:
            with program.emit_call(node.get_label() if values.tensor else values.label):
                values.store_values(outputs, first_plane)
            first_plane += values.shape.channels
        return LazyTensor.from_tensor(outputs, node.get_label())

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Concat", *map(builder.unflatten, inputs, node.input_shapes, strict=True), axis=1)


@dataclass(frozen=True)
class ChannelSlice(Layer):
    """The channels from `start` up to but not including `stop`."""

    keyword = "slice"
    start: int = argument(integer_reader(0, MAX_CHANNELS))
    stop: int = argument(integer_reader(1, MAX_CHANNELS))

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        if not self.start < self.stop <= input_shapes[0].channels:
            raise ShapeError(f"requires at least {self.stop} channels and start < stop", "Write slice(START,STOP).")
        return input_shapes[0]._replace(channels=self.stop - self.start)

    def supports_layout(self, node: Node, layout: Layout) -> bool:
        return self.start % layout.channels_per_plane == self.stop % layout.channels_per_plane == 0

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(PadChannels(self.start, node.input_shape.channels), output_gradient)])

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=True)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        first_plane, grid = program.layout.count_planes(self.start), program.layout.get_grid(node.output_shape)
        return LazyTensor(grid, lambda plane, *position: inputs.read(first_plane + plane, *position), node.get_label())

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node(
            "Slice", *inputs, *(builder.add_constant([n], np.int64) for n in (self.start, self.stop, 1))
        )


@dataclass(frozen=True)
class PadChannels(Op):
    """The gradient of a slice: `channel_count` channels, which are 0 but for the input's from `start` on."""

    start: int
    channel_count: int

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return input_shapes[0]._replace(channels=self.channel_count)

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, gradient: LazyTensor) -> LazyTensor:
        def read(plane: Int, row: Int, column: Int) -> Vector:
            source, count = plane - program.layout.count_planes(self.start), gradient.shape.channels
            return where(is_in_range(source, count), gradient.read(clamp_index(source, count), row, column), 0)

        return LazyTensor(program.layout.get_grid(node.output_shape), read, node.get_label("input gradient"))
