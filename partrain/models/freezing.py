"""Freezing the first layers of a model, and splitting off the part whose output can be computed once."""

from dataclasses import replace

from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ops.batch_norm import BatchNorm


def freeze_layers(graph: Graph, fraction: float, *, keeps_statistics: bool = False) -> Graph:
    """Freeze the leading `fraction` of the layers that have parameters, but never the last one.

    Frozen layers behave as in inference. If `keeps_statistics`, so does batch norm in the trainable layers.
    """
    indices = [index for index, node in enumerate(graph.nodes) if node.parameter_count]
    frozen_count = min(int(fraction * len(indices)), len(indices) - 1)
    # Dropout in front of the first trainable layer stays active, so freezing ends with the last frozen parameter.
    stop = indices[frozen_count - 1] + 1 if frozen_count > 0 else 0
    nodes = [
        replace(node, is_frozen=index < stop, keeps_statistics=keeps_statistics)
        for index, node in enumerate(graph.nodes)
    ]
    return replace(graph, nodes=tuple(nodes))


def split_graph(graph: Graph, value: str) -> tuple[Graph, Graph]:
    """Return the model up to the node `value`, and the rest, whose input is that node's output.

    Nothing after `value` may read an earlier value. Layers keep their indices, and so the names of their tensors.
    """
    stop = 1 + graph.nodes.index(graph.nodes_by_name[value])
    builder = GraphBuilder(graph.nodes_by_name[value].output_shape)
    builder.replacements[value] = INPUT
    for node in graph.nodes[stop:]:
        builder.copy(node)
    suffix = replace(builder.build(graph.outputs, graph.description), layout=graph.layout)
    return replace(graph, nodes=graph.nodes[:stop], outputs={OUTPUT: value}), suffix


def find_cacheable_node(graph: Graph) -> str | None:
    """Return the last node at which `split_graph` can cut so that the first part is the same in every step."""
    constant_count = next(
        (
            index
            for index, node in enumerate(graph.nodes)
            if not node.is_frozen and (node.parameters or node.op.get_training_op(node) != node.op)
        ),
        len(graph.nodes),
    )
    return next((graph.nodes[index].name for index in list_cuts(graph)[::-1] if index < constant_count), None)


def find_last_stage(graph: Graph) -> float:
    """Return the fraction for `freeze_layers` that freezes up to the block that produces the final resolution."""
    nodes = graph.nodes
    sizes = [node.output_shape[1:] for node in nodes]
    final_size = next((size for size in reversed(sizes) if size != (1, 1)), (1, 1))
    # A batch norm belongs to the convolution in front of it.
    cuts = (i for i in list_cuts(graph) if sizes[i] == final_size and not isinstance(nodes[i + 1].op, BatchNorm))
    has_parameters = [node.parameter_count > 0 for node in nodes]
    frozen_count, layer_count = sum(has_parameters[: next(cuts, len(nodes) // 2) + 1]), sum(has_parameters)
    fractions = (round((frozen_count + 0.5) / layer_count, digit_count) for digit_count in range(1, 10))
    return min(1.0, next(fraction for fraction in fractions if int(fraction * layer_count) == frozen_count))


def list_cuts(graph: Graph) -> list[int]:
    """Return the indices of the nodes after which no earlier value is read."""
    last_reads = {value: index for index, node in enumerate(graph.nodes) for value in node.inputs}
    cuts, furthest_read = [], last_reads[INPUT]
    for index, node in enumerate(graph.nodes[:-1]):
        if furthest_read <= index:
            cuts.append(index)
        furthest_read = max(furthest_read, last_reads.get(node.name, index))
    return cuts
