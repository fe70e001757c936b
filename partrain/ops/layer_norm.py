"""Layer norm over the channels at each position, as in ConvNeXt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op
from partrain.ir.notation import argument, float_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.ir.parameters import Parameter
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.tensors import Tensor
from partrain.ops.scale import Scale
from partrain.shapes import Shape
from partrain_workers.staging.control import loop, partition_range
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector, fma, sqrt


@dataclass(frozen=True)
class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with the mean and the variance over the channels."""

    keyword = "layernorm"
    epsilon: float = argument(float_reader(1e-30, 1), 1e-5, named=True)

    def get_parameters(self, input_shape: Shape) -> dict[str, Parameter]:
        return Scale(bias="map").get_parameters(input_shape)

    def decompose(self) -> Sequence[Op]:
        return [NormalizeChannels(self.epsilon), *Scale(bias="map").decompose()]

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        x = builder.add_node("Transpose", builder.unflatten(inputs[0], node.input_shape), perm=[0, 2, 3, 1])
        tensors = (builder.add_weight(node.get_tensor_name(name)) for name in node.parameters)
        y = builder.add_node("LayerNormalization", x, *tensors, axis=-1, epsilon=self.epsilon)
        return builder.add_node("Transpose", y, perm=[0, 3, 1, 2])


def _iterate_positions(shape: Shape) -> Iterator[tuple[Int, Int]]:
    for row in loop(*partition_range(shape.height)):
        for column in loop(shape.width):
            yield row, column


def _normalize_value(x: Vector, statistics: Tensor, row: Int, column: Int) -> Vector:
    return (x - statistics[0, row, column]) * statistics[1, row, column]


@dataclass(frozen=True)
class NormalizeChannels(Op):
    """Layer norm without its scale and bias. `statistics` has each position's mean and inverse deviation."""

    extra_outputs = ("statistics",)
    epsilon: float

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients(
            [add_node(NormalizeChannelsGradient(), output_gradient, *node.inputs, f"{node.name}:statistics")]
        )

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=True)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> tuple[LazyTensor, Tensor]:
        count, sum_channels = node.input_shape.channels, program.layout.sum_channels
        statistics = program.create_tensor((2, *node.input_shape[1:]))
        with program.emit_call(node.get_label()):
            for row, column in _iterate_positions(node.input_shape):
                mean = sum_channels(lambda plane: inputs.read(plane, row, column), count) * (1 / count)
                squares = sum_channels(
                    lambda plane: (centered := inputs.read(plane, row, column) - mean) * centered, count
                )
                statistics[0, row, column] = mean
                statistics[1, row, column] = 1 / sqrt(fma(squares, 1 / count, self.epsilon))
        return inputs.map(
            lambda x, _, row, column: _normalize_value(x, statistics, row, column), node.get_label()
        ), statistics


class NormalizeChannelsGradient(Op):
    """(g - mean(g) - y * mean(g * y)) / deviation, for the output y and its gradient g."""

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.REDUCTION, Access.STORED, Access.STORED]

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, gradient: LazyTensor, inputs: LazyTensor, statistics: Tensor
    ) -> LazyTensor:
        count, layout, label = node.input_shape.channels, program.layout, node.get_label("input gradient")
        means = program.create_tensor((2, *node.input_shape[1:]))

        def read_output(plane: Int, row: Int, column: Int) -> Vector:
            return _normalize_value(inputs.read(plane, row, column), statistics, row, column)

        with program.emit_call(label):
            for at in _iterate_positions(node.input_shape):
                means[0, *at] = layout.sum_channels(lambda plane: gradient.read(plane, *at), count) * (1 / count)
                products = layout.sum_channels(lambda plane: gradient.read(plane, *at) * read_output(plane, *at), count)
                means[1, *at] = products * (-1 / count)

        def backward(g: Vector, plane: Int, row: Int, column: Int) -> Vector:
            g = fma(read_output(plane, row, column), means[1, row, column], g - means[0, row, column])
            return layout.mask_channels(g * statistics[1, row, column], plane, count)

        return gradient.map(backward, label)
