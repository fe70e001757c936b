"""Turns a classifier into a segmentation network: its convolutional layers, then a feature pyramid decoder.

The decoder follows Lin et al., 2017, "Feature Pyramid Networks for Object Detection". As in a U-Net, every level is
refined before it is upsampled, and the finer levels are narrower.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partrain.errors import InputError
from partrain.ir.graph import OUTPUT, Graph, GraphBuilder
from partrain.ir.node import Layer, Node
from partrain.ir.parameters import Weights
from partrain.models.freezing import list_cuts
from partrain.models.notation import parse_layers
from partrain.ops.activations import Activation
from partrain.ops.merge import Add
from partrain.shapes import Shape

_NAME_PREFIX = "decoder_"
_DESCRIPTION_SUFFIX = " with a decoder"
_HIDDEN_WEIGHT_FACTOR, _HEAD_INPUT_FACTOR, _MIN_PRIOR_RATIO = 0.4, 4, 0.01
_CHANNEL_COUNTS = 16, 32, 48, 64
"""Of the levels at the strides 1, 2, 4, and 8 or more."""


def count_backbone_nodes(graph: Graph) -> int:
    """Return the number of the nodes of `graph` that precede its decoder, or of all if it has none."""
    return sum(not node.name.startswith(_NAME_PREFIX) for node in graph.nodes)


def cut_backbone(graph: Graph) -> Graph:
    """Return the layers of `graph` up to the last feature map that a decoder reads. Raises InputError."""
    nodes = graph.nodes[: count_backbone_nodes(graph)]
    last = find_feature_maps(replace(graph, nodes=nodes))[-1]
    description = graph.description.removesuffix(_DESCRIPTION_SUFFIX)
    return replace(graph, nodes=nodes[: nodes.index(last) + 1], outputs={OUTPUT: last.name}, description=description)


def attach_decoder(graph: Graph, class_count: int) -> Graph:
    """Return `cut_backbone(graph)` followed by layers that output `class_count` logits for each pixel of the input."""
    backbone = cut_backbone(graph)
    builder = GraphBuilder.extend(backbone)

    def add_layer(op: Layer, *inputs: str) -> str:
        index = len(builder.nodes)
        return builder.add(f"{_NAME_PREFIX}{index}", op, inputs, layer_index=index, title=str(op))

    def add_layers(notation: str, value: str) -> str:
        for op in parse_layers(notation, class_count):
            assert isinstance(op, Layer)
            value = add_layer(op, value)
        return value

    value = None
    for features in reversed(find_feature_maps(backbone)):
        # Fewer channels than classes would limit which classes can be told apart.
        level = max(_get_level(graph, features), (class_count - 1) // _CHANNEL_COUNTS[0])
        channel_count = _CHANNEL_COUNTS[min(level, len(_CHANNEL_COUNTS) - 1)]
        lateral = add_layers(f"conv({channel_count},1,bias=none) batchnorm", features.name)
        if value:
            if builder.get_shape(value).channels != channel_count:
                value = add_layers(f"conv({channel_count},1,bias=none)", value)
            value = add_layers(_format_upsampling(builder.get_shape(value), features.output_shape, "nearest"), value)
            lateral = add_layer(Add(), lateral, value)
        value = add_layers(f"conv({channel_count},3,pad=1,bias=none) batchnorm relu", lateral)
    assert value is not None
    value = add_layers("conv(classes,1,init=uniform(-0.05,0.05))", value)
    if (shape := builder.get_shape(value))[1:] != graph.input_shape[1:]:
        value = add_layers(_format_upsampling(shape, graph.input_shape, "bilinear"), value)
    return builder.build({OUTPUT: value}, backbone.description + _DESCRIPTION_SUFFIX)


def adjust_initial_weights(graph: Graph, weights: Weights, pixel_counts: Sequence[int]) -> Weights:
    """Return the random `weights` of `graph` with those of its decoder, if it has one, set for a short run.

    Adam moves each weight by about the learning rate per step, so a layer learns faster the smaller its weights are
    under batch norm, and the larger its inputs are. The first predictions follow the classes' `pixel_counts`.
    """
    if not (nodes := [node for node in graph.nodes[count_backbone_nodes(graph) :] if node.parameters]):
        return weights
    *hidden_nodes, norm, head = nodes
    factors = {node.get_tensor_name("kernel"): _HIDDEN_WEIGHT_FACTOR for node in hidden_nodes}
    factors[norm.get_tensor_name("scale")] = _HEAD_INPUT_FACTOR
    # Rounding removes the last bits of the logarithm, which differ between processors.
    logits = np.log(np.maximum(np.divide(pixel_counts, max(pixel_counts)), _MIN_PRIOR_RATIO)).round(1)
    adjusted = {name: values * np.float32(factors.get(name, 1)) for name, values in weights.items()}
    return adjusted | {head.get_tensor_name("bias"): logits.astype(np.float32)}


def _format_upsampling(source: Shape, destination: Shape, mode: str) -> str:
    factor = destination.height // source.height
    if factor <= 32 and destination[1:] == (factor * source.height, factor * source.width):
        return f"upsample({factor},mode={mode})"
    return f"resize(({destination.height},{destination.width}))"


def _get_level(graph: Graph, node: Node) -> int:
    """Return log2 of the stride of `node`, rounded so that the border of an unpadded convolution does not count."""
    return round(math.log2(math.prod(graph.input_shape[1:]) / math.prod(node.output_shape[1:])) / 2)


def find_feature_maps(graph: Graph) -> list[Node]:
    """Return one node per resolution, finest first: the output of its last residual block, else its last layer."""
    feature_maps: dict[int, Node] = {}
    block_outputs: set[str] = set()
    for node in (graph.nodes[index] for index in [*list_cuts(graph), len(graph.nodes) - 1]):
        if node.output_shape[1:] == (1, 1):
            break
        if isinstance(node.op, Add) or (isinstance(node.op, Activation) and node.inputs[0] in block_outputs):
            block_outputs.add(node.name)
        level = _get_level(graph, node)
        # The layers after a stage's last block are the wide start of the next block, or of the classifier's head.
        if node.name in block_outputs or level not in feature_maps or feature_maps[level].name not in block_outputs:
            feature_maps[level] = node
    if not feature_maps:
        raise InputError(
            f"Segmentation requires convolutional layers, but the model's first layer, {graph.nodes[0].title}, has no "
            "spatial output. Pass another --model, or --model scratch."
        )
    return sorted(feature_maps.values(), key=graph.nodes.index)
