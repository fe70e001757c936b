"""What the families share: the base class of an architecture, and a builder that names layers as timm's modules."""

from typing import Annotated, ClassVar, Literal, NamedTuple

import msgspec

from partrain.ir.graph import OUTPUT, Graph, GraphBuilder
from partrain.ir.node import Layer
from partrain.ops.activations import Gelu, HardSwish, Relu, Relu6, Swish
from partrain.ops.convolution import Convolution
from partrain.ops.dense import Dense
from partrain.shapes import Shape

type Count = Annotated[int, msgspec.Meta(ge=1, le=8192)]
type Depth = Annotated[int, msgspec.Meta(ge=1, le=100)]
type Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
type ActivationName = Literal["relu", "relu6", "silu", "swish", "hard_swish", "gelu", "gelu_tanh"]

ACTIVATIONS: dict[ActivationName, Layer] = {
    "relu": Relu(),
    "relu6": Relu6(),
    "silu": Swish(),
    "swish": Swish(),
    "hard_swish": HardSwish(),
    "gelu": Gelu(approximate="none"),
    "gelu_tanh": Gelu(approximate="tanh"),
}

_TENSOR_SUFFIXES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}


class StoredTensor(NamedTuple):
    """The name and the shape of a tensor in model.safetensors."""

    name: str
    shape: tuple[int, ...]


class NetworkBuilder:
    """Appends layers in execution order. Values are node names, which are timm's module paths."""

    def __init__(self, input_shape: Shape) -> None:
        self.graph_builder = GraphBuilder(input_shape)
        self.stored_tensors: dict[str, StoredTensor] = {}
        """By the graph's tensor name."""

    def get_channel_count(self, x: str) -> int:
        """Return the number of channels of the value `x`."""
        return self.graph_builder.get_shape(x).channels

    def add(self, name: str, op: Layer, *inputs: str, stored_rank: int | None = None, is_tensor: bool = False) -> str:
        """Append `op` as the module `name`, and return its output.

        The stored tensors have at most `stored_rank` axes. With `is_tensor`, `name` is that of the op's only tensor.
        """
        name = self.graph_builder.add(name, op, inputs, layer_index=len(self.graph_builder.nodes), title=f"{name} {op}")
        node = self.graph_builder.nodes[name]
        for parameter_name, parameter in node.parameters.items():
            stored_name = name if is_tensor else f"{name}.{_TENSOR_SUFFIXES[parameter_name]}"
            stored_tensor = StoredTensor(stored_name, parameter.shape[:stored_rank])
            self.stored_tensors[node.get_tensor_name(parameter_name)] = stored_tensor
        return name

    def add_classifier(self, name: str, x: str, class_count: int) -> None:
        """Append the head, unless `class_count` is 0, as in a model that was published as a backbone."""
        if class_count:
            self.add(name, Dense(class_count), x)

    def build(self, description: str) -> Graph:
        """Return the graph whose output is the last layer."""
        return self.graph_builder.build({OUTPUT: next(reversed(self.graph_builder.nodes))}, description)


def create_convolution(
    channel_count: int,
    kernel_size: int = 1,
    stride: int = 1,
    *,
    groups: int = 1,
    pad: int | Literal["same"] | None = None,
    has_bias: bool = False,
) -> Convolution:
    """Return a square convolution. By default `pad` is half of `kernel_size` on every side."""
    if pad is None or (pad == "same" and stride == 1):
        pad = kernel_size // 2
    return Convolution(
        channel_count,
        kernel_size=(kernel_size, kernel_size),
        stride=(stride, stride),
        pad=pad if pad == "same" else (pad, pad),
        groups=groups,
        bias="map" if has_bias else "none",
    )


class Architecture(msgspec.Struct, frozen=True):
    """One row of a family's table."""

    model_arg_names: ClassVar[tuple[str, ...]]
    """The fields that `model_args` can set. They have the names of timm's arguments."""

    def add_layers(self, network: NetworkBuilder, class_count: int) -> None:
        """Append all layers, with a head of `class_count` outputs."""
        raise NotImplementedError
