"""A trained model from another source, and its adaptation to another input shape and another number of outputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError
from partrain.ir.graph import OUTPUT, Graph, GraphBuilder
from partrain.ir.node import Node
from partrain.ir.parameters import Weights
from partrain.ops.convolution import Convolution
from partrain.ops.dense import Dense
from partrain.shapes import Shape

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
"""Per RGB channel, for values in 0..1."""


@dataclass(frozen=True, eq=False)
class PretrainedModel:
    """A graph that outputs logits, its weights, and the preprocessing that it was trained with."""

    graph: Graph
    weights: Weights
    """Adapted models share these arrays, so they must not be modified."""
    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    """Per input channel. The graph reads (raw - mean) / std, where 8-bit raw values are in 0..255."""
    source: str
    """The Hugging Face id or the path."""
    interpolation: str = "bicubic"
    crop_fraction: float = 1.0
    """The model's input size divided by the size that an image is resized to before the central crop."""
    crop_mode: str = "center"
    """`center` fits the shorter side, `border` the longer one, and `squash` both."""
    label_names: tuple[str, ...] | None = None
    license: str | None = None
    timm_config: dict[str, Any] | None = None
    """The JSON values that an export to timm's format requires. None for a model of another format."""

    def adapt(self, input_shape: Shape | None = None, output_count: int | None = None) -> PretrainedModel:
        """Return the model for `input_shape` and, given an `output_count`, with a new head. Raises InputError."""
        graph, weights, label_names = self.graph, self.weights, self.label_names
        graph, weights = adapt_graph(graph, weights, input_shape or graph.input_shape, output_count)
        mean, std = (adapt_statistic(values, graph.input_shape.channels) for values in (self.mean, self.std))
        label_names = label_names if output_count is None else None
        return replace(self, graph=graph, weights=weights, mean=mean, std=std, label_names=label_names)


def find_head(graph: Graph) -> Node | None:
    """Return the last dense layer of `graph`, whose input is the embedding, or None if there is no dense layer."""
    return next((node for node in reversed(graph.nodes) if isinstance(node.op, Dense)), None)


def adapt_statistic(values: NDArray[np.float32], channel_count: int) -> NDArray[np.float32]:
    """Return a per-channel mean or std for `channel_count` channels: the average for one, else repeated cyclically."""
    return values.mean(keepdims=True) if channel_count == 1 else np.resize(values, channel_count)


def adapt_graph(
    graph: Graph, weights: Weights, input_shape: Shape, output_count: int | None = None
) -> tuple[Graph, Weights]:
    """Return `graph` and `weights` for samples of `input_shape` and, given an `output_count`, with a new head.

    The new head's tensors are 0. It replaces the last dense layer, or follows the output if there is none. Layers keep
    their indices and share their tensors with `weights`. Raises InputError if a trained tensor does not fit.
    """
    builder, head, output = GraphBuilder(input_shape), find_head(graph), graph.outputs[OUTPUT]
    for node in graph.nodes:
        op, title = node.op, node.title
        if node is head and output_count is not None:
            assert isinstance(op, Dense)
            op = replace(op, channel_count=output_count)
            title = title.replace(str(node.op), str(op))
        builder.add(node.name, op, node.inputs, layer_index=node.layer_index, title=title, depth=node.depth)
    if head is None and output_count is not None:
        op = Dense(output_count)
        output = builder.add("head", op, [output], layer_index=len(graph.nodes), title=str(op))
    adapted = builder.build({OUTPUT: output}, graph.description)
    if output_count is not None and adapted.output_shape != (output_count, 1, 1):
        raise InputError(
            f"The model has no head to replace: the layers after its last dense layer produce {adapted.output_shape}. "
            "Start from a model that ends with a dense layer."
        )

    new_head = find_head(adapted) if output_count is not None else None
    adapted_weights = {}
    for node in adapted.nodes:
        for parameter_name, parameter in node.parameters.items():
            name = node.get_tensor_name(parameter_name)
            if node is new_head:
                adapted_weights[name] = np.zeros(parameter.shape, np.float32)
            elif weights[name].shape == parameter.shape:
                adapted_weights[name] = weights[name]
            elif (
                isinstance(node.op, Convolution)
                and parameter_name == "kernel"
                and (weights[name].shape[1], parameter.shape[1]) == (graph.input_shape.channels, input_shape.channels)
            ):
                adapted_weights[name] = _adapt_input_kernel(weights[name], input_shape.channels)
            else:
                raise InputError(
                    f"The model cannot take samples of {input_shape}: layer {node.layer_index}, {node.title}, was "
                    f"trained on an input of {graph.nodes_by_name[node.name].input_shape} and would get "
                    f"{node.input_shape}. Use --shape {graph.input_shape}."
                )
    return adapted, adapted_weights


def _adapt_input_kernel(kernel: NDArray[np.float32], channel_count: int) -> NDArray[np.float32]:
    """Return a kernel for `channel_count` inputs, whose response to a gray image has about the same magnitude."""
    if channel_count == 1:
        return kernel.sum(axis=1, keepdims=True)
    trained_count: int = kernel.shape[1]
    return kernel.take(range(channel_count), axis=1, mode="wrap") * np.float32(trained_count / channel_count)
