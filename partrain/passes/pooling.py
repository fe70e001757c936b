"""Rewrites that save work in front of a pool, and change no result beyond rounding."""

from dataclasses import replace

from partrain.ir.graph import Graph, GraphBuilder
from partrain.ir.node import Node
from partrain.ops.convolution import Convolution
from partrain.ops.linear import AddBias
from partrain.ops.merge import Add
from partrain.ops.pooling import AveragePool, MaxPool, Pool
from partrain.ops.scale import Scale
from partrain.shapes import Size, is_pointwise


def _get_exclusive_producer(graph: Graph, node: Node) -> Node | None:
    """Return the node that computes the first input of `node`, if nothing else reads it."""
    return graph.nodes_by_name.get(node.inputs[0]) if graph.consumer_counts[node.inputs[0]] == 1 else None


def hoist_pools(graph: Graph) -> Graph:
    """Move each maximum or minimum pool in front of the monotonic ops before it, which then get fewer values."""
    for name in [node.name for node in graph.nodes if isinstance(node.op, MaxPool)]:
        pool = graph.nodes_by_name[name]
        chain = [pool]
        while (producer := _get_exclusive_producer(graph, chain[0])) and producer.op.is_monotonic:
            chain.insert(0, producer)
        builder = GraphBuilder(graph.input_shape)
        for node in graph.nodes:
            if node is pool:
                value = builder.copy(pool, chain[0].inputs)
                for delayed in chain[:-1]:
                    value = builder.copy(delayed, [value])
                builder.replacements[name] = value
            elif node not in chain:
                builder.copy(node)
        graph = builder.build(graph.outputs)
    return graph


def hoist_average_pools(graph: Graph) -> Graph:
    """Move each global average pool in front of the pointwise convolution and the other linear ops before it.

    The last block of a ConvNeXt then computes its second convolution for one position instead of all.
    """

    def find_linear_producers(node: Node) -> list[Node]:
        producers = []
        for value in node.inputs:
            source = graph.nodes_by_name.get(value)
            if source and graph.consumer_counts[value] == 1 and _is_linear_and_pointwise(source):
                producers += [*find_linear_producers(source), source]
        return producers

    for name in [node.name for node in graph.nodes if isinstance(node.op, AveragePool)]:
        pool = graph.nodes_by_name[name]
        assert isinstance(pool.op, AveragePool)
        axes, chain = pool.op.get_axes(pool.input_shape), find_linear_producers(pool)
        is_global = all(axis.kernel_size == axis.input_size and not axis.padding for axis in axes)
        if is_global and any(isinstance(node.op, Convolution) for node in chain):
            builder, moved_names = GraphBuilder(graph.input_shape), {node.name for node in chain}
            for node in graph.nodes:
                if node is pool:
                    builder.replacements[name] = chain[-1].name
                elif node.name in moved_names:
                    inputs = [
                        x if x in moved_names else builder.derive(pool, pool.op, x) for x in builder.get_inputs(node)
                    ]
                    builder.copy(node, inputs)
                else:
                    builder.copy(node)
            graph = builder.build(graph.outputs)
    return graph


def _is_linear_and_pointwise(node: Node) -> bool:
    if isinstance(node.op, Convolution):
        return is_pointwise(node.op.get_axes(node.input_shape))
    return isinstance(node.op, Add | Scale) or (isinstance(node.op, AddBias) and not node.op.per_position)


def crop_convolutions(graph: Graph) -> Graph:
    """Leave out a convolution's last rows and columns if only a pool reads them, and it drops them."""
    cropped_sizes: dict[str, Size] = {}
    for node in graph.nodes:
        if isinstance(node.op, Pool):
            producer = _get_exclusive_producer(graph, node)
            while producer and producer.op.is_elementwise:
                producer = _get_exclusive_producer(graph, producer)
            height, width = (min(a.input_size, a.used_input_size) for a in node.op.get_axes(node.input_shape))
            if producer and (height, width) != producer.output_shape[1:]:
                cropped_sizes[producer.name] = height, width
    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        if isinstance(node.op, Convolution):
            builder.copy(node, op=replace(node.op, cropped_size=cropped_sizes.get(node.name)))
        else:
            builder.copy(node)
    return builder.build(graph.outputs)
