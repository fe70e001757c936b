"""Summarizes a deep network by stage: a run of layers that work at one resolution."""

from dataclasses import dataclass

from partrain.ir.graph import Graph
from partrain.ir.node import Node

MAX_LISTED_LAYERS = 40
"""`inspect` and the report summarize a deeper network by stage."""


@dataclass(frozen=True)
class LayerStage:
    """Consecutive `layers`, with a `name` such as "stage 2" or "head"."""

    name: str
    layers: tuple[Node, ...]

    @property
    def parameter_count(self) -> int:
        """The number of weights, without running statistics."""
        return sum(node.parameter_count for node in self.layers)

    @property
    def flop_count(self) -> int:
        """The multiplications and additions of one sample's forward pass."""
        return sum(node.flop_count for node in self.layers)

    @property
    def training_mode(self) -> str:
        """Whether the parameters are "frozen" or "partly frozen". Empty if none is."""
        flags = {node.is_frozen for node in self.layers if node.parameter_count}
        return "" if True not in flags else "partly frozen" if False in flags else "frozen"


def group_layers_by_stage(graph: Graph) -> list[LayerStage]:
    """Return the stages of `graph`. Each starts with the first layer whose output has a new height or width.

    A pooled branch, as in squeeze-and-excitation, stays in its stage. The final 1x1 outputs are the head.
    """
    layers = graph.layers
    head_index = 1 + max((index for index, node in enumerate(layers) if node.output_shape[1:] != (1, 1)), default=-1)
    groups: list[list[Node]] = []
    stage_sizes: list[tuple[int, ...]] = []
    for node in layers[:head_index]:
        size = node.output_shape[1:]
        # A side branch that merely stays at the previous stage's size does not return to that stage.
        recent_sizes = stage_sizes[-2:] if size == node.input_shape[1:] else stage_sizes[-1:]
        if not groups or size not in (*recent_sizes, (1, 1)):
            groups.append([])
            stage_sizes.append(size)
        groups[-1].append(node)
    stages = [LayerStage(f"stage {number}", tuple(group)) for number, group in enumerate(groups, 1)]
    return stages + [LayerStage("head", layers[head_index:])] * (head_index < len(layers))
