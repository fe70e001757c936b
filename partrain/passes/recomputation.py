"""Trades arithmetic for memory traffic: the backward pass evaluates an expensive activation again."""

from partrain.ir.graph import Graph, GraphBuilder, get_producer_name
from partrain.ir.node import Node
from partrain.ops.activations import Activation
from partrain.ops.merge import Multiply
from partrain.ops.storage import Store
from partrain.passes.step import LOSS


def recompute_activations(graph: Graph) -> Graph:
    """Give the backward pass its own copy of each expensive activation and of its product with a gate.

    Only the activation's input is then kept, or that of a batch norm before it, instead of its value and derivative.
    """
    builder, repeatable_names, copies = GraphBuilder(graph.input_shape), set[str](), dict[str, str]()

    def is_repeatable(node: Node) -> bool:
        if isinstance(node.op, Activation):
            return not node.op.is_cheap
        return isinstance(node.op, Multiply) and node.inputs[0] in repeatable_names

    def repeat(value: str) -> str:
        """Return the backward pass's copy of `value`, which is added where it is first needed."""
        name = get_producer_name(value)
        if name not in repeatable_names:
            return value
        if name not in copies:
            node = graph.nodes_by_name[name]
            inputs = [repeat(source) for source in node.inputs]
            copies[name] = builder.add(
                f"{name}.again", node.op, inputs, layer_index=node.layer_index, has_gradient=True
            )
            if isinstance(node.op, Activation):
                # The derivative is saved as the value is stored.
                copies[f"{name}:derivative"] = f"{copies[name]}:derivative"
                copies[name] = builder.derive(node, Store(), copies[name])
        return copies[value]

    loss_index = [node.name for node in graph.nodes].index(LOSS)
    for node in graph.nodes[:loss_index]:
        if node.has_gradient and is_repeatable(node):
            repeatable_names.add(node.name)
        builder.copy(node, has_gradient=node.has_gradient and node.name not in repeatable_names)
    builder.copy(graph.nodes[loss_index])
    for node in graph.nodes[loss_index + 1 :]:
        builder.copy(node, [repeat(value) for value in node.inputs])
    return builder.build(graph.outputs)
