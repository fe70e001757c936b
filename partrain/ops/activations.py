"""Activation functions, as in PyTorch. Each defines its value, its derivative and its ONNX form."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from partrain.ir.fusion import Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node
from partrain.ir.notation import argument, choice_reader, float_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.lazy_tensor import LazyTensor, Read
from partrain.kernels.program_builder import ProgramBuilder
from partrain.ops.elementwise import ElementwiseGradient, emit_elementwise
from partrain_workers.staging.math import exp, expm1, log1p, normal_cdf, sigmoid
from partrain_workers.staging.vectors import Vector, fma, maximum, minimum, where


class Activation(Layer):
    """A function of each value. A subclass defines `evaluate`, and `onnx_operator` or `export_onnx`."""

    extra_outputs, is_elementwise = ("derivative",), True
    is_monotonic = False
    is_cheap: ClassVar[bool] = False
    """Whether evaluating it again costs less than storing its value or its derivative."""
    onnx_operator: ClassVar[str]

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        """Emit the value and the derivative at `x`. A derivative that is always 0 or 1 is a mask."""
        raise NotImplementedError

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(ElementwiseGradient(), output_gradient, f"{node.name}:derivative")])

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        # Computing the derivative again would keep a stored input alive, which a saved mask does not.
        return inputs[0].extend(is_cheap=self.is_cheap and not inputs[0].is_stored)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> tuple[LazyTensor, Read]:
        return emit_elementwise(program, node, inputs, lambda x, *_: self.evaluate(x))

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node(self.onnx_operator, *inputs)


def _emit_sigmoid(x: Vector) -> Vector:
    # `sigmoid` rounds differently, which would change the outputs of stored models with these layers.
    return 1 / (1 + exp(-x))


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    keyword, onnx_operator, is_monotonic = "sigmoid", "Sigmoid", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        y = _emit_sigmoid(x)
        return y, fma(-y, y, y)


class Tanh(Activation):
    """The hyperbolic tangent."""

    keyword, onnx_operator, is_monotonic = "tanh", "Tanh", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        numerator = expm1(2 * x)
        y = numerator / (numerator + 2)
        return y, fma(-y, y, 1)


class Relu(Activation):
    """max(0, x)."""

    keyword, onnx_operator, is_monotonic, is_cheap = "relu", "Relu", True, True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        return maximum(0, x), x > 0


class Relu6(Activation):
    """x, clipped to 0..6."""

    keyword, is_monotonic, is_cheap = "relu6", True, True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        return minimum(6, maximum(0, x)), (x > 0) & (x < 6)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Clip", *inputs, builder.add_constant(0), builder.add_constant(6))


@dataclass(frozen=True)
class LeakyRelu(Activation):
    """x above 0, else `slope` * x."""

    keyword, is_cheap = "leaky_relu", True
    slope: float = argument(float_reader(), 0.01)

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        slope = where(x > 0, 1, self.slope)
        return x * slope, slope

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("LeakyRelu", *inputs, alpha=self.slope)


@dataclass(frozen=True)
class Elu(Activation):
    """x above 0, else `alpha` * (exp(x) - 1)."""

    keyword, is_monotonic = "elu", True
    alpha: float = argument(float_reader(0), 1.0)

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        negative_branch = self.alpha * expm1(x)
        return where(x > 0, x, negative_branch), where(x > 0, 1, negative_branch + self.alpha)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Elu", *inputs, alpha=self.alpha)


@dataclass(frozen=True)
class Gelu(Activation):
    """x * Φ(x), with the normal distribution function Φ itself or approximated by (1 + tanh(u)) / 2 = sigmoid(2u)."""

    keyword = "gelu"
    approximate: Literal["tanh", "none"] = argument(choice_reader("tanh", "none"), "tanh", named=True)

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        if self.approximate == "none":
            probability, density = normal_cdf(x), exp(x * x * -0.5)
            return x * probability, fma(x * density, 1 / math.sqrt(2 * math.pi), probability)
        linear = 2 * math.sqrt(2 / math.pi)
        cubic = 0.044715 * linear
        square = x * x
        gate = _emit_sigmoid(x * fma(square, cubic, linear))
        y = x * gate
        return y, fma(y * (1 - gate), fma(square, 3 * cubic, linear), gate)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Gelu", *inputs, approximate=self.approximate)


@dataclass(frozen=True)
class Swish(Activation):
    """x * sigmoid(`beta` * x), which is SiLU if `beta` is 1."""

    keyword = "swish"
    beta: float = argument(float_reader(), 1.0)

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        gate = sigmoid(self.beta * x)
        y = x * gate
        return y, fma(self.beta * y, 1 - gate, gate)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        scaled = builder.add_node("Mul", *inputs, builder.add_constant(self.beta))
        return builder.add_node("Mul", *inputs, builder.add_node("Sigmoid", scaled))


class Softplus(Activation):
    """log(1 + exp(x))."""

    keyword, onnx_operator, is_monotonic = "softplus", "Softplus", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        decay = exp(-abs(x))
        return maximum(0, x) + log1p(decay), where(x > 0, 1, decay) / (1 + decay)


class Softsign(Activation):
    """x / (1 + |x|)."""

    keyword, onnx_operator, is_monotonic = "softsign", "Softsign", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        reciprocal = 1 / (1 + abs(x))
        return x * reciprocal, reciprocal * reciprocal


class HardTanh(Activation):
    """x, clipped to -1..1."""

    keyword, is_monotonic = "hard_tanh", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        return minimum(1, maximum(-1, x)), abs(x) < 1

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Clip", *inputs, builder.add_constant(-1), builder.add_constant(1))


class HardSigmoid(Activation):
    """x / 6 + 1 / 2, clipped to 0..1."""

    keyword, is_monotonic = "hard_sigmoid", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        return minimum(1, maximum(0, fma(x, 1 / 6, 0.5))), where(abs(x) < 3, 1 / 6, 0)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("HardSigmoid", *inputs, alpha=1 / 6, beta=0.5)


class HardSwish(Activation):
    """x * hard_sigmoid(x)."""

    keyword, onnx_operator, is_cheap = "hard_swish", "HardSwish", True

    def evaluate(self, x: Vector) -> tuple[Vector, Vector]:
        gate = minimum(1, maximum(0, fma(x, 1 / 6, 0.5)))
        return x * gate, where(abs(x) < 3, fma(x, 1 / 6, gate), gate)
