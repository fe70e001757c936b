"""Chooses how each layer is computed. Only shapes decide, so that every processor gives the same bits."""

import math
from dataclasses import replace

from partrain.errors import InputError
from partrain.ir.graph import Graph, GraphBuilder
from partrain.kernels.layouts import CHANNEL_LANES, SAMPLE_LANES, Layout
from partrain.kernels.winograd.selection import select_tile_size
from partrain.ops.convolution import Convolution
from partrain.ops.dense import Dense
from partrain.ops.layout_conversion import Flatten
from partrain.shapes import Shape
from partrain_workers.target import LANES, Target


def prefer_channel_lanes(graph: Graph) -> Graph:
    """Return the model `graph` with channel lanes if all its layers have kernels for them, else with sample lanes."""
    is_supported = all(node.op.supports_layout(node, CHANNEL_LANES) for node in graph.nodes)
    return replace(graph, layout=CHANNEL_LANES if is_supported else SAMPLE_LANES)


def select_layout(graph: Graph) -> Graph:
    """Return the notation's model `graph` with channel lanes if wide 1x1 convolutions are most of its arithmetic."""
    pointwise_flops = sum(
        node.flop_count
        for node in graph.nodes
        if isinstance(node.op, Convolution) and (node.op.kernel_size, node.op.groups) == ((1, 1), 1)
        if min(node.input_shape.channels, node.op.channel_count) >= 2 * LANES
        if node.output_shape.height * node.output_shape.width >= 3 * LANES
    )
    return prefer_channel_lanes(graph) if 2 * pointwise_flops > graph.flop_count else graph


def set_precision(graph: Graph, precision: str) -> Graph:
    """Return the model `graph` in `precision`: float32, bfloat16, or auto for the faster on this processor.

    Raises InputError if the model has no bfloat16 kernels.
    """
    if precision == "auto":
        is_faster = graph.layout == CHANNEL_LANES and Target.get_default().is_bfloat16_faster
        precision = "bfloat16" if is_faster else "float32"
    if precision == "bfloat16":
        if node := next((node for node in graph.nodes if not node.op.supports_layout(node, CHANNEL_LANES)), None):
            raise InputError(f"--precision bfloat16 is not available for {node.title}. Pass --precision float32.")
        graph = replace(graph, layout=CHANNEL_LANES)
    return replace(graph, layout=replace(graph.layout, precision=precision))


def decompose_layers(graph: Graph) -> Graph:
    """Replace each layer by its chain of simpler ops. A bias, for example, becomes a node that a pool can precede."""
    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        first_op, *other_ops = node.op.decompose()
        value = builder.copy(node, op=first_op)
        for op in other_ops:
            value = builder.replacements[node.name] = builder.derive(node, op, value)
    return builder.build(graph.outputs)


def _can_unfold(op: Convolution, input_shape: Shape) -> bool:
    """Return whether the windows fill whole planes, and together are not much larger than the input."""
    axes = op.get_axes(input_shape)
    position_count = math.prod(axis.kernel_size * axis.output_size for axis in axes)
    return (
        op.count_groups(input_shape) == 1
        and op.dilation == (1, 1)
        and (op.kernel_size == (1, 1) or input_shape.channels % LANES == 0)
        and position_count <= 3 * input_shape.height * input_shape.width
    )


def select_algorithms(graph: Graph, layout: Layout) -> Graph:
    """Set a Winograd `tile_size` where that is faster. With channel lanes, lower dense layers to convolutions."""
    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        op, inputs = node.op, builder.get_inputs(node)
        if isinstance(op, Dense) and layout.has_sample_order:
            inputs = [builder.derive(node, Flatten(), *inputs)] if node.input_shape[1:] != (1, 1) else inputs
            op = replace(op.to_convolution(builder.get_shape(*inputs)), is_unfolded=True)
        elif isinstance(op, Dense) and layout == CHANNEL_LANES:
            op = op.to_convolution(node.input_shape)
        elif isinstance(op, Convolution) and op.count_groups(node.input_shape) == 1:
            axes, model = op.get_axes(node.input_shape), SAMPLE_LANES if layout.has_sample_order else layout
            op = replace(op, tile_size=select_tile_size(node.input_shape.channels, op.channel_count, axes, model))
        if layout == CHANNEL_LANES and not layout.has_sample_order and isinstance(op, Convolution):
            op = replace(op, is_unfolded=not op.tile_size and _can_unfold(op, node.input_shape))
        builder.copy(node, inputs, op=op)
    return builder.build(graph.outputs)
