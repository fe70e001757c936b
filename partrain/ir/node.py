"""An op, which defines a computation, and a node, which applies an op to named values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from partrain.ir.fusion import Access, Fusion
from partrain.ir.notation import Term
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.ir.parameters import Parameter
from partrain.kernels.layouts import Layout
from partrain.kernels.lazy_tensor import Label
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.tensors import PackedWeights
from partrain.shapes import Shape

LAYERS: dict[str, type[Layer]] = {}
"""The ops that a model can contain, by keyword. Defining a subclass of Layer adds it."""

type AddNode = Callable[..., str]
"""`add_node(op, *input_names)` appends a node to the graph under construction, and returns its name."""


class ShapeError(ValueError):
    """An op does not accept its input shapes. `requirement` continues a sentence about the op; `hint` is the remedy."""

    def __init__(self, requirement: str, hint: str) -> None:
        self.requirement, self.hint = requirement, hint


class Gradients(NamedTuple):
    """The names of the gradients with respect to an op's inputs, in order, and to its parameters, by name."""

    inputs: Sequence[str]
    parameters: Mapping[str, str] = {}


@dataclass(frozen=True)
class Op(Term):
    """An immutable value that defines one computation: its shape, parameters, gradient, kernel and ONNX form.

    The defaults describe an op without parameters that maps each value of one input to one output value.
    """

    extra_outputs: ClassVar[tuple[str, ...]] = ()
    """The names of further results, such as a mask for the gradient. Node `x` provides them as `x:name`."""

    @property
    def is_elementwise(self) -> bool:
        """Whether an output depends only on the input value at its position, so that unused ones can be cropped."""
        return False

    @property
    def is_monotonic(self) -> bool:
        """Whether it keeps the order of the values within a channel, and so commutes with a maximum or a minimum."""
        return False

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        """Return the shape of one sample's output. Raises ShapeError."""
        return input_shapes[0]

    def get_parameters(self, input_shape: Shape) -> dict[str, Parameter]:
        """Return the tensors that the op stores, by name."""
        return {}

    def count_flops(self, node: Node) -> int:
        """Return the multiplications and additions of one sample's forward pass, by the direct method."""
        return node.input_shape.size

    def decompose(self) -> Sequence[Op]:
        """Return the chain of simpler ops that computes this one."""
        return [self]

    def supports_layout(self, node: Node, layout: Layout) -> bool:
        """Return whether the op has kernels for `layout`. Every op supports sample lanes."""
        return True

    def get_training_op(self, node: Node) -> Op:
        """Return the op that replaces this one in a training step."""
        return self

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        """Add the nodes of all gradients. A later pass removes those that nothing uses."""
        raise NotImplementedError

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        """Return how the kernel reads each input, given the loops that would compute them."""
        return [Access.ONCE] * len(inputs)

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        """Return the state of the output's loop, after the inputs that need it have been stored."""
        return inputs[0].extend()

    emit_kernel: ClassVar[Callable[..., Any]]
    """`emit_kernel(program, node, *inputs)` emits the op's code. Activations are LazyTensors.

    It returns the output, or a tuple of that and the `extra_outputs`.
    """

    def __str__(self) -> str:
        return super().__str__() if hasattr(self, "keyword") else self.format_attributes()

    def format_attributes(self) -> str:
        """Return the class name and the attributes that differ from their defaults."""
        values = ((f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in values)})"


class Layer(Op):
    """An op that a model can contain. Setting `keyword` registers it for the notation and for checkpoints."""

    input_count: ClassVar[int | None] = 1
    """None for any number."""

    def __init_subclass__(cls) -> None:
        if "keyword" in vars(cls):
            LAYERS[cls.keyword] = cls

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        """Add the layer's ONNX nodes for inference, and return the name of their output."""
        raise NotImplementedError


@dataclass(frozen=True)
class Node:
    """One application of an op. Shapes are those of one sample."""

    name: str
    """Unique in the graph; also the name of the node's output."""
    op: Op
    inputs: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    output_shape: Shape
    layer_index: int | None = None
    """The model layer that the node belongs to. It names tensors, and seeds initial weights and dropout."""
    title: str = field(default="", compare=False)
    """How views show the layer."""
    depth: int = field(default=0, compare=False)
    """The number of blocks, such as `residual`, that enclose the layer."""
    is_frozen: bool = False
    """Whether training leaves the layer's tensors unchanged, and runs it as in inference."""
    keeps_statistics: bool = False
    """Whether a trainable batch norm uses its running statistics, and leaves them unchanged."""
    has_gradient: bool = False
    """Whether the graph contains the node's gradient, for which the kernel must save its `extra_outputs`."""
    fusion: Fusion | None = None

    @property
    def input_shape(self) -> Shape:
        """The shape of the first input."""
        return self.input_shapes[0]

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The op's tensors, by names such as "kernel"."""
        return self.op.get_parameters(self.input_shape) if self.inputs else {}

    @property
    def parameter_count(self) -> int:
        """The number of weights, without running statistics."""
        return sum(math.prod(parameter.shape) for parameter in self.parameters.values() if not parameter.is_statistic)

    @property
    def flop_count(self) -> int:
        """The multiplications and additions of one sample's forward pass."""
        return self.op.count_flops(self)

    def get_tensor_name(self, parameter_name: str) -> str:
        """Return the model-wide name of one of the layer's tensors, such as "0/kernel"."""
        return f"{self.layer_index}/{parameter_name}"

    def get_weights(self, program: ProgramBuilder, parameter_name: str) -> PackedWeights:
        """Return the storage of one of the layer's tensors."""
        return program.state.weights[self.get_tensor_name(parameter_name)]

    def get_label(self, name: str = "forward") -> Label:
        """Return the layer's profile row `name`."""
        return Label(self.layer_index, name)
