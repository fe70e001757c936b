"""A learned factor per channel: ConvNeXt's layer scale, and the affine part of layer norm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from partrain.ir.fusion import Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op
from partrain.ir.notation import argument, choice_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.ir.parameters import Parameter
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.ops.linear import AddBias, BiasGradient
from partrain.ops.merge import SumProducts
from partrain.shapes import Shape


@dataclass(frozen=True)
class Scale(Layer):
    """x * scale per channel, plus a bias per channel if `bias` is "map"."""

    keyword = "scale"
    bias: Literal["map", "none"] = argument(choice_reader("map", "none"), "none", named=True)

    def get_parameters(self, input_shape: Shape) -> dict[str, Parameter]:
        bias = AddBias().get_parameters(input_shape) if self.bias == "map" else {}
        return {"scale": Parameter((input_shape.channels,), 1.0), **bias}

    def decompose(self) -> Sequence[Op]:
        return [Scale(), AddBias()] if self.bias == "map" else [self]

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        scale_gradient = add_node(BiasGradient(), add_node(SumProducts(), output_gradient, *node.inputs))
        return Gradients([add_node(ScaleGradient(), output_gradient)], {"scale": scale_gradient})

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=True)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        return _multiply_by_scale(program, node, inputs, "forward")

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        y = builder.unflatten(inputs[0], node.input_shape)
        for operator, name in zip(("Mul", "Add"), node.parameters, strict=False):
            y = builder.add_node(operator, y, builder.add_weight(node.get_tensor_name(name), (-1, 1, 1)))
        return y


class ScaleGradient(Op):
    """The output gradient times the scale."""

    def emit_kernel(self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor) -> LazyTensor:
        return _multiply_by_scale(program, node, output_gradient, "input gradient")


def _multiply_by_scale(program: ProgramBuilder, node: Node, values: LazyTensor, profile_name: str) -> LazyTensor:
    scale = node.get_weights(program, "scale")
    return values.map(
        lambda x, plane, *_: x * program.layout.load_parameter(scale, plane), node.get_label(profile_name)
    )
