"""The base of ops that change each value independently, and dropout."""

from collections.abc import Callable
from dataclasses import dataclass

from partrain.ir.fusion import Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op
from partrain.ir.notation import argument, float_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.lazy_tensor import LazyTensor, Read
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.rng import generate_bits, to_bernoulli
from partrain.kernels.tensors import Tensor
from partrain.shapes import Shape
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector, where


def emit_elementwise(
    program: ProgramBuilder,
    node: Node,
    inputs: LazyTensor,
    evaluate: Callable[[Vector, Int, Int, Int], tuple[Vector, Vector]],
) -> tuple[LazyTensor, Read]:
    """Apply `evaluate(x, plane, row, column)`, which gives a value and its derivative, to `inputs`.

    Returns the output and a reader of the derivative. The derivative is saved, as one bit if it is a mask, unless the
    node is cheap to compute again.
    """
    if node.fusion and node.fusion.is_cheap:
        outputs = inputs.map(lambda *arguments: evaluate(*arguments)[0], node.get_label())
        return outputs, lambda *position: evaluate(inputs.read(*position), *position)[1]
    saved: list[Tensor] = []

    def forward(x: Vector, *position: Int) -> Vector:
        value, derivative = evaluate(x, *position)
        if node.has_gradient:
            saved[:] = saved or [program.create_tensor(inputs.shape, derivative.dtype)]
            saved[0][position] = derivative
        return value

    return inputs.map(forward, node.get_label()), lambda *position: saved[0][position]


@dataclass(frozen=True)
class ElementwiseGradient(Op):
    """The output gradient times `scale` and the derivative."""

    scale: float = 1

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor, read_derivative: Read
    ) -> LazyTensor:
        def backward(gradient: Vector, *position: Int) -> Vector:
            derivative = read_derivative(*position)
            gradient = gradient if self.scale == 1 else gradient * self.scale
            return gradient * derivative if derivative.is_float else where(derivative, gradient, 0)

        return output_gradient.map(backward, node.get_label("input gradient"))


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each value with `probability` and scales up the others. In inference, the identity."""

    keyword, is_elementwise = "dropout", True
    probability: float = argument(float_reader(0, 1))

    def get_training_op(self, node: Node) -> Op:
        return RandomMask(self.probability, node.input_shape)

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([output_gradient])

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0]

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        return inputs

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return inputs[0]


@dataclass(frozen=True)
class RandomMask(Op):
    """Dropout in training. A value's draw is its flat index in `shape`, which cropping does not change."""

    extra_outputs, is_elementwise = ("derivative",), True
    probability: float
    shape: Shape

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        op = ElementwiseGradient(1 / (1 - self.probability))
        return Gradients([add_node(op, output_gradient, f"{node.name}:derivative")])

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> tuple[LazyTensor, Read]:
        def evaluate(x: Vector, plane: Int, row: Int, column: Int) -> tuple[Vector, Vector]:
            assert node.layer_index is not None
            layout, (_, height, width) = program.layout, self.shape
            index = (plane * layout.channels_per_plane * height + row) * width + column
            bits = generate_bits(
                program.inputs, node.layer_index, index, layout.get_channel_indices(0) * (height * width)
            )
            is_kept = to_bernoulli(bits, 1 - self.probability)
            return where(is_kept, x * (1 / (1 - self.probability)), 0), is_kept

        return emit_elementwise(program, node, inputs, evaluate)
