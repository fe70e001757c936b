"""The layers of an imported model before they are numbered, and the rewrites that merge its affine layers."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ir.node import Layer
from partrain.ir.notation import parse_notation
from partrain.ir.parameters import Weights
from partrain.models.notation import get_layers
from partrain.ops.batch_norm import BatchNorm
from partrain.ops.convolution import Convolution
from partrain.ops.dense import Dense
from partrain.ops.layer_norm import LayerNorm
from partrain.ops.scale import Scale
from partrain.shapes import Shape


@dataclass
class _DraftLayer:
    op: Layer
    inputs: list[str]
    tensors: dict[str, NDArray[Any]]
    """By parameter name. The bias of a Scale may have a value per position until it is merged."""


class Draft:
    """Collects layers in execution order."""

    def __init__(self, input_shape: Shape) -> None:
        self.input_shape = input_shape
        self.normalization: tuple[NDArray[Any], NDArray[Any]] | None = None
        """The mean and the std that the file applies to its input, which `build` removes from the layers."""
        self._shapes = GraphBuilder(input_shape)
        self._layers: dict[str, _DraftLayer] = {}

    def get_shape(self, layer_name: str) -> Shape:
        """Return the shape of one sample of a layer's output."""
        return self._shapes.get_shape(layer_name)

    def add(self, onnx_name: str, op: Layer, inputs: list[str], **tensors: NDArray[Any]) -> str:
        """Append a layer with `tensors` by parameter name, and return its name. Raises ValueError."""
        # The notation's limits apply when a checkpoint is read, so a model that exceeds them must not be trained.
        parse_notation(str(op), get_layers())
        name = re.sub(r"\W+", ".", onnx_name, flags=re.ASCII).strip(".")[-100:]
        name = self._shapes.add(name if name not in ("", INPUT) else op.keyword, op, inputs, title=str(op))
        for parameter_name, parameter in self._shapes.nodes[name].parameters.items():
            if (shape := tensors[parameter_name].shape) != parameter.shape and not isinstance(op, Scale):
                raise ValueError(f"its {parameter_name} has the shape {shape} instead of {parameter.shape}")
        self._layers[name] = _DraftLayer(op, inputs, tensors)
        return name

    def build(self, output: str, description: str) -> tuple[Graph, Weights]:
        """Return the graph of the layers that `output` depends on, and its weights. Raises ValueError."""
        consumer_counts = Counter([output])
        for name, layer in reversed(self._layers.items()):
            if consumer_counts[name]:
                consumer_counts.update(layer.inputs)

        layers: dict[str, _DraftLayer] = {}
        replacements: dict[str, str] = {}
        for name, layer in self._layers.items():
            if consumer_counts[name]:
                is_only_consumer = consumer_counts[layer.inputs[0]] == 1
                layer.inputs = [replacements.get(value, value) for value in layer.inputs]
                source = layer.inputs[0]
                if is_only_consumer and isinstance(layer.op, Scale) and self._merge_affine(source, **layer.tensors):
                    replacements[name] = source
                else:
                    layers[name] = layer

        linear_names = [name for name, layer in layers.items() if isinstance(layer.op, Convolution | Dense)]
        if not linear_names:
            raise ValueError("it has neither a convolution nor a linear layer")
        self._convert_to_dense(linear_names[-1])

        builder, weights = GraphBuilder(self.input_shape), {}
        for index, (name, layer) in enumerate(layers.items()):
            if isinstance(layer.op, Scale) and not layer.tensors["bias"].any():
                layer.op = Scale(bias="none")
            node = builder.nodes[builder.add(name, layer.op, layer.inputs, layer_index=index, title=str(layer.op))]
            for parameter_name, parameter in node.parameters.items():
                values = np.ascontiguousarray(layer.tensors[parameter_name], np.float32)
                if values.size != np.prod(parameter.shape):
                    raise ValueError(f"{name} adds a constant that varies by position")
                if not np.isfinite(values).all():
                    raise ValueError(f"the {parameter_name} of {name} has NaN or infinite values")
                weights[node.get_tensor_name(parameter_name)] = values.reshape(parameter.shape)
        return builder.build({OUTPUT: replacements.get(output, output)}, description), weights

    def _merge_affine(self, name: str, scale: NDArray[Any], bias: NDArray[Any]) -> bool:
        """Make the value `name` include `value * scale + bias`, and return whether its layer can."""
        is_per_channel = bias.ndim == 1
        if name == INPUT:
            if not (is_per_channel and (scale > 0).all()):
                return False
            mean, std = self.normalization or (0.0, 1.0)
            self.normalization = mean - bias * std / scale, std / scale
            return True
        layer = self._layers[name]
        op, tensors = layer.op, layer.tensors
        previous_bias = tensors.get("bias", np.zeros_like(scale))
        if previous_bias.ndim > 1:
            return False
        # A factor after a convolution is a layer scale, which trains differently from a scaled kernel.
        if isinstance(op, Convolution) and (scale == 1).all():
            layer.op = replace(op, bias="map" if is_per_channel else "position")
            tensors["bias"] = bias + (previous_bias if is_per_channel else previous_bias[:, None, None])
        elif isinstance(op, Dense):
            layer.op = replace(op, bias="map" if "bias" in tensors or bias.any() else "none")
            tensors["kernel"] = tensors["kernel"] * scale[:, None].astype(np.float32)
            tensors["bias"] = previous_bias * scale + bias
        elif isinstance(op, LayerNorm | BatchNorm | Scale) and is_per_channel:
            tensors |= {"scale": tensors["scale"] * scale, "bias": previous_bias * scale + bias}
        else:
            return False
        return True

    def _convert_to_dense(self, name: str) -> None:
        """Make the layer `name` dense, and so a head, if it is a 1x1 convolution of one position."""
        op, node = self._layers[name].op, self._shapes.nodes[name]
        has_one_position = node.input_shape[1:] == node.output_shape[1:] == (1, 1)
        if (
            isinstance(op, Convolution)
            and has_one_position
            and (op.kernel_size, op.pad, op.groups) == ((1, 1), (0, 0), 1)
        ):
            self._layers[name].op = Dense(op.channel_count, bias=op.bias)
