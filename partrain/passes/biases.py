"""Removes the bias gradients that batch norm cancels."""

from partrain.ir.graph import Graph, GraphBuilder
from partrain.ops.batch_norm import BatchNormInputGradient
from partrain.ops.linear import BiasGradient
from partrain.ops.storage import Store
from partrain.ops.update import Update


def drop_zero_bias_gradients(graph: Graph) -> Graph:
    """Remove the gradient of a per-channel bias whose output goes only to a batch norm with batch statistics.

    That gradient is 0. Computing it would give rounding noise, which Adam would scale up to full-size steps.
    """

    def is_zero(value: str) -> bool:
        node = graph.nodes_by_name.get(value)
        if node is None or node.op != BiasGradient(per_position=False):
            return False
        node = graph.nodes_by_name.get(node.inputs[0])
        while node and isinstance(node.op, Store):
            node = graph.nodes_by_name.get(node.inputs[0])
        return node is not None and node.op == BatchNormInputGradient(uses_batch_statistics=True)

    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        builder.copy(node, () if isinstance(node.op, Update) and is_zero(*node.inputs) else None)
    return builder.build(graph.outputs)
