"""A model's graph as plain data, which a checkpoint stores."""

from collections.abc import Sequence
from dataclasses import dataclass

from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ir.notation import parse_notation
from partrain.models.notation import get_layers
from partrain.shapes import Shape

MAX_NODE_COUNT = 10_000
_METADATA = "layer_index", "title", "depth", "is_frozen", "keeps_statistics"


@dataclass(frozen=True)
class StoredNode:
    """The fields of a Node that shapes do not imply. `op` is in the notation."""

    name: str
    op: str
    inputs: tuple[str, ...]
    layer_index: int
    title: str
    depth: int
    is_frozen: bool = False
    keeps_statistics: bool = False


def serialize_graph(graph: Graph) -> list[StoredNode]:
    """Return the nodes of the model `graph` in execution order. The last one is its output."""
    return [
        StoredNode(n.name, str(n.op), n.inputs, n.layer_index or 0, n.title, n.depth, n.is_frozen, n.keeps_statistics)
        for n in graph.nodes
    ]


def deserialize_graph(nodes: Sequence[StoredNode], input_shape: Shape, description: str) -> Graph:
    """Rebuild a model from `nodes`, which are not trusted. Raises ValueError if they are inconsistent."""
    if not 0 < len(nodes) <= MAX_NODE_COUNT or sorted(node.layer_index for node in nodes) != list(range(len(nodes))):
        raise ValueError(f"the layers are not numbered from 0, or there are more than {MAX_NODE_COUNT:,}")
    builder = GraphBuilder(input_shape)
    for node in nodes:
        [op] = parse_notation(node.op, get_layers())
        has_new_name = node.name != INPUT and node.name not in builder.nodes and ":" not in node.name
        has_inputs = node.inputs and all(name == INPUT or name in builder.nodes for name in node.inputs)
        if not (has_new_name and has_inputs and op.input_count in (None, len(node.inputs)) and 0 <= node.depth < 100):
            raise ValueError(f"layer {node.layer_index} has an invalid name, depth or inputs")
        builder.add(node.name, op, node.inputs, **{name: getattr(node, name) for name in _METADATA})
    return builder.build({OUTPUT: nodes[-1].name}, description)
