"""Reverse-mode differentiation of a step."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection

from partrain.ir.graph import Graph, GraphBuilder, get_producer_name
from partrain.ir.node import Node, Op
from partrain.ir.parameters import Parameter
from partrain.ops.merge import AddGradients
from partrain.passes.step import LOSS

GRADIENT = "gradient/"
"""The prefix in `Graph.outputs` of the gradient of a tensor or of a watched node."""


def build_gradients(
    graph: Graph, create_consumer: Callable[[str, Parameter], Op], watched_names: Collection[str] = ()
) -> Graph:
    """Append the backward pass from the loss to every trainable parameter, and to the nodes in `watched_names`.

    Each parameter's gradient goes to the op `create_consumer(name, parameter)`, which becomes a result. The gradients
    of an activation with several consumers are added in the order of those consumers.
    """

    def is_trainable(node: Node) -> bool:
        return node.parameter_count > 0 and not node.is_frozen

    builder = GraphBuilder(graph.input_shape)
    differentiated: set[str] = set()
    for node in graph.nodes:
        if is_trainable(node) or node.name in watched_names or differentiated.intersection(node.inputs):
            differentiated.add(node.name)
        builder.copy(node, has_gradient=node.name in differentiated)

    outputs = dict(graph.outputs)
    parameter_gradients: list[tuple[Node, str, str]] = []
    terms: defaultdict[str, list[str]] = defaultdict(list, {LOSS: [LOSS]})
    for node in reversed(graph.nodes):
        if node.name in differentiated and terms[node.name]:
            add_node = functools.partial(builder.derive, node)
            output_gradient = functools.reduce(functools.partial(add_node, AddGradients()), terms[node.name])
            gradients = node.op.build_gradient(node, output_gradient, add_node)
            for value, gradient in zip(node.inputs, gradients.inputs, strict=False):
                terms[value].insert(0, gradient)
            if is_trainable(node):
                parameter_gradients[:0] = [(node, name, gradient) for name, gradient in gradients.parameters.items()]
            if node.name in watched_names:
                outputs[GRADIENT + node.name] = gradients.inputs[0]
    for node, name, gradient in parameter_gradients:
        consumer = builder.derive(node, create_consumer(name, node.parameters[name]), gradient)
        outputs[GRADIENT + node.get_tensor_name(name)] = consumer
    return builder.build(outputs)


def eliminate_dead_nodes(graph: Graph) -> Graph:
    """Remove the nodes that no result depends on, such as the input gradient of the first trainable layer."""
    live_names = set(map(get_producer_name, graph.outputs.values()))
    for node in reversed(graph.nodes):
        if node.name in live_names:
            live_names.update(map(get_producer_name, node.inputs))
    return Graph(graph.input_shape, tuple(node for node in graph.nodes if node.name in live_names), graph.outputs)
