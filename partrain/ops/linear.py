"""What convolutions and dense layers share: their arguments, their parameters and the addition of the bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op
from partrain.ir.notation import argument, choice_reader, float_reader, integer_reader
from partrain.ir.parameters import INITIALIZERS, HeUniform, Initializer, Parameter
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums, emit_sample_reduction, sum_positions
from partrain.ops.storage import Sink
from partrain.shapes import MAX_CHANNELS, Shape
from partrain_workers.staging.control import loop, partition_range
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector


@dataclass(frozen=True)
class LinearLayer(Layer):
    """A layer with a weight, which is named "kernel", and `channel_count` outputs per position.

    Its kernel omits the bias: `decompose` makes that an AddBias op.
    """

    channel_count: int = argument(integer_reader(1, MAX_CHANNELS), keyword="maps")
    bias: Literal["map", "position", "none"] = argument(choice_reader("map", "position", "none"), "map", named=True)
    init: Initializer = argument(lambda parser: parser.read_term(INITIALIZERS), HeUniform(), named=True)
    rate: float = argument(float_reader(0), 1.0, named=True)
    bias_rate: float = argument(float_reader(0), 1.0, named=True)
    update: Literal["plain", "normalized"] = argument(choice_reader("plain", "normalized"), "plain", named=True)

    def get_weight_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return the shape of the weight, with PyTorch's axes."""
        raise NotImplementedError

    def get_bias_op(self) -> AddBias | None:
        """Return the op that adds this layer's bias, if it has one."""
        return None if self.bias == "none" else AddBias(self.bias == "position", self.bias_rate)

    def get_parameters(self, input_shape: Shape) -> dict[str, Parameter]:
        weight = Parameter(
            self.get_weight_shape(input_shape),
            self.init,
            rate_multiplier=self.rate,
            has_weight_decay=True,
            is_normalized=self.update == "normalized",
        )
        bias_op = self.get_bias_op()
        return {"kernel": weight} | (bias_op.get_parameters(self.infer_shape(input_shape)) if bias_op else {})

    def decompose(self) -> Sequence[Op]:
        return [replace(self, bias="none"), bias_op] if (bias_op := self.get_bias_op()) else [self]

    def count_flops(self, node: Node) -> int:
        return 2 * node.output_shape.size * math.prod(self.get_weight_shape(node.input_shape)[1:])


@dataclass(frozen=True)
class AddBias(Op):
    """Adds one value per channel or `per_position`."""

    per_position: bool = False
    rate_multiplier: float = 1.0

    @property
    def is_elementwise(self) -> bool:
        return not self.per_position

    @property
    def is_monotonic(self) -> bool:
        return not self.per_position

    def get_parameters(self, input_shape: Shape) -> dict[str, Parameter]:
        shape = tuple(input_shape) if self.per_position else (input_shape.channels,)
        return {"bias": Parameter(shape, rate_multiplier=self.rate_multiplier)}

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=not inputs[0].is_stored)

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        per_position = self.per_position and node.input_shape[1:] != (1, 1)
        return Gradients([output_gradient], {"bias": add_node(BiasGradient(per_position), output_gradient)})

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        bias = node.get_weights(program, "bias")

        def add_bias(x: Vector, plane: Int, row: Int, column: Int) -> Vector:
            return x + program.layout.load_parameter(
                bias, plane, (row * inputs.shape.width + column) * self.per_position
            )

        return inputs.map(add_bias, node.get_label())


@dataclass(frozen=True)
class BiasGradient(Sink):
    """The output gradient, summed over the samples and, unless `per_position`, over the positions."""

    per_position: bool = False

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return input_shapes[0] if self.per_position else Shape(input_shapes[0].channels, 1, 1)

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED if node.output_shape == node.input_shape else Access.REDUCTION]

    def emit_kernel(self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor) -> PartialSums:
        label, (channel_count, height, width) = node.get_label("weight gradient"), node.output_shape
        if node.output_shape == node.input_shape:
            sums = output_gradient.stored
        else:
            sums = program.create_activation(node.output_shape)
            with program.emit_call(label):
                for plane in loop(*partition_range(sums.shape[0])):
                    [sums[plane, 0, 0]] = sum_positions(output_gradient, plane, lambda gradient, *_: [gradient], 1)
        return emit_sample_reduction(
            program, label, channel_count, height * width, lambda plane, index: sums[plane, 0, index]
        )
