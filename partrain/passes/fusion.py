"""Decides which activations are written to memory. Every other op joins the loop of the op before it."""

from collections import defaultdict

from partrain.ir.fusion import Access, Fusion
from partrain.ir.graph import Graph, GraphBuilder
from partrain.ops.storage import Store
from partrain.passes.step import LOSS

MAX_FUSION_DEPTH = 8
"""The number of ops in one loop beyond which registers spill."""


def _requires_store(access: Access, fusion: Fusion, has_later_consumer: bool) -> bool:
    if access is Access.PACKED or fusion.is_stored:
        return access is Access.PACKED
    return (
        fusion.depth >= MAX_FUSION_DEPTH
        or {
            Access.ONCE: has_later_consumer,
            Access.UNORDERED: has_later_consumer or fusion.is_streamed,
            Access.REDUCTION: fusion.is_streamed,
            Access.REPEATED: not fusion.is_cheap,
            Access.STORED: True,
        }[access]
    )


def fuse_nodes(graph: Graph, *, recomputes: bool = False) -> Graph:
    """Insert a Store before each node that cannot read an input from inside its loop, and set each node's `fusion`.

    Later consumers of a stored value read the stored copy. If it `recomputes`, the backward pass instead computes
    cheap values again, so that the stored copy need not leave the cache.
    """
    builder, remaining_counts = GraphBuilder(graph.input_shape), graph.consumer_counts.copy()
    # Extra outputs are not part of any loop, and so count as stored.
    fusions: defaultdict[str, Fusion] = defaultdict(Fusion)
    for node in graph.nodes:
        if recomputes and node.name == LOSS:
            builder.replacements = {k: v for k, v in builder.replacements.items() if not fusions[k].is_cheap}
        accesses = node.op.get_input_access(node, *(fusions[value] for value in builder.get_inputs(node)))
        for value, access in zip(node.inputs, accesses, strict=True):
            remaining_counts[value] -= 1
            current = builder.replacements.get(value, value)
            is_shared = remaining_counts[value] > 0 and not (recomputes and fusions[current].is_cheap)
            if not isinstance(node.op, Store) and _requires_store(access, fusions[current], is_shared):
                store = Store(packed=access is Access.PACKED)
                builder.replacements[value] = builder.add(f"{value}.stored", store, [current])
        fusions[node.name] = node.op.infer_fusion(node, *(fusions[value] for value in builder.get_inputs(node)))
        builder.copy(node, fusion=fusions[node.name])
    return Graph(graph.input_shape, tuple(builder.nodes.values()), graph.outputs)
