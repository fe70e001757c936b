"""The fully connected layer and its two gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Node
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.dense import emit_dense_product, emit_dense_weight_gradient
from partrain.kernels.layouts import Layout
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums
from partrain.ops.convolution import Convolution
from partrain.ops.linear import LinearLayer
from partrain.ops.storage import Sink
from partrain.shapes import Shape


@dataclass(frozen=True)
class Dense(LinearLayer):
    """weight @ input + bias, with the input flattened in the order channel, row, column."""

    keyword = "dense"

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(self.channel_count, 1, 1)

    def get_weight_shape(self, input_shape: Shape) -> tuple[int, ...]:
        return self.channel_count, input_shape.size

    def supports_layout(self, node: Node, layout: Layout) -> bool:
        return layout.has_sample_order or self.to_convolution(node.input_shape).supports_layout(node, layout)

    def to_convolution(self, input_shape: Shape) -> Convolution:
        """Return the convolution whose kernel covers the whole input, and which has the same weight."""
        return Convolution(kernel_size=input_shape[1:], **vars(self))

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        weight_gradient = add_node(DenseWeightGradient(), output_gradient, *node.inputs)
        return Gradients([add_node(DenseInputGradient(node.input_shape), output_gradient)], {"kernel": weight_gradient})

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.PACKED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion()

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        label, weight = node.get_label(), node.get_weights(program, "kernel")
        outputs = emit_dense_product(program, label, weight, inputs.stored, node.output_shape, transposed=False)
        return LazyTensor.from_tensor(outputs, label)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        weight = builder.add_weight(node.get_tensor_name("kernel"))
        bias = [builder.add_weight(node.get_tensor_name("bias"), (-1,))] if self.bias != "none" else []
        return builder.add_node("Gemm", builder.flatten(*inputs), weight, *bias, transB=1)


@dataclass(frozen=True)
class DenseInputGradient(Sink):
    """weight.T @ output_gradient, of `shape`."""

    shape: Shape

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return self.shape

    def emit_kernel(self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor) -> LazyTensor:
        label, weight = node.get_label("input gradient"), node.get_weights(program, "kernel")
        gradient = emit_dense_product(program, label, weight, output_gradient.stored, self.shape, transposed=True)
        return LazyTensor.from_tensor(gradient, label)


class DenseWeightGradient(Sink):
    """output_gradient @ input.T, summed over the samples."""

    input_access = Access.STORED, Access.PACKED

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(input_shapes[0].channels, 1, input_shapes[1].size)

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor, inputs: LazyTensor
    ) -> PartialSums:
        label = node.get_label("weight gradient")
        return emit_dense_weight_gradient(program, label, inputs.stored, output_gradient.stored)
