"""An immutable list of nodes in execution order, and the builder that creates one and infers its shapes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from partrain.errors import InputError
from partrain.ir.node import Node, Op, ShapeError
from partrain.ir.parameters import Parameter
from partrain.kernels.layouts import SAMPLE_LANES, Layout
from partrain.shapes import Shape

INPUT = "input"
"""The name of the normalized image."""
OUTPUT = "output"
"""The key of a model's result in `Graph.outputs`."""


def get_producer_name(value: str) -> str:
    """Return the name of the node that computes `value`, which may be an extra output such as "relu_1:slope"."""
    return value.partition(":")[0]


@dataclass(frozen=True)
class Graph:
    """A model, or a step that passes derive from one. `str` gives `description`."""

    input_shape: Shape
    nodes: tuple[Node, ...]
    outputs: Mapping[str, str]
    """The values that are results, by role."""
    description: str = field(default="", compare=False)
    """The model in the notation, or the name of the model that it was imported from."""
    layout: Layout = SAMPLE_LANES
    """A model's layout. It determines the order of sums, and so is stored with the model."""

    def __str__(self) -> str:
        return self.description

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        """The nodes by name."""
        return {node.name: node for node in self.nodes}

    @cached_property
    def consumer_counts(self) -> Counter[str]:
        """How often each value is an input or a result."""
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs.values()])

    @property
    def output_shape(self) -> Shape:
        """The shape of one sample's output."""
        return self.nodes_by_name[self.outputs[OUTPUT]].output_shape

    @cached_property
    def layers(self) -> tuple[Node, ...]:
        """A model's nodes by `layer_index`. In the notation, that is reading order."""
        return tuple(sorted(self.nodes, key=lambda node: node.layer_index or 0))

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """All stored tensors, by names such as "0/kernel"."""
        return {node.get_tensor_name(name): spec for node in self.layers for name, spec in node.parameters.items()}

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of all stored tensors."""
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    @property
    def trainable_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the optimizer updates."""
        shapes = self.mutable_shapes
        return {name: shapes[name] for name in shapes if not self.parameters[name].is_statistic}

    @property
    def mutable_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that a training step changes: trainable ones and running statistics."""
        return {
            node.get_tensor_name(name): parameter.shape
            for node in self.layers
            for name, parameter in node.parameters.items()
            if not (node.is_frozen or (parameter.is_statistic and node.keeps_statistics))
        }

    @property
    def parameter_count(self) -> int:
        """The number of weights, without running statistics."""
        return sum(node.parameter_count for node in self.nodes)

    @property
    def flop_count(self) -> int:
        """The multiplications and additions of one sample's forward pass."""
        return sum(node.flop_count for node in self.nodes)

    def format_nodes(self) -> str:
        """Return a listing with one line per node."""
        lines = [
            f"{n.name} = {n.op.format_attributes()} [{', '.join(n.inputs)}] -> {n.output_shape}" for n in self.nodes
        ]
        return "\n".join([*lines, *(f"return {role} = {value}" for role, value in self.outputs.items())])


class GraphBuilder:
    """Appends nodes and infers their shapes. A pass copies the nodes of a graph through it, with its changes."""

    def __init__(self, input_shape: Shape) -> None:
        self.input_shape = input_shape
        self.nodes: dict[str, Node] = {}
        self.replacements: dict[str, str] = {}
        """For a value of the graph being copied, the value that later nodes read instead."""

    @staticmethod
    def extend(graph: Graph) -> GraphBuilder:
        """Return a builder that starts with the nodes of `graph`."""
        builder = GraphBuilder(graph.input_shape)
        builder.nodes = dict(graph.nodes_by_name)
        return builder

    def get_shape(self, value: str) -> Shape:
        """Return the shape of `value`, which for an extra output is that of its node."""
        return self.input_shape if value == INPUT else self.nodes[get_producer_name(value)].output_shape

    def add(self, name: str, op: Op, inputs: Sequence[str], **metadata: Any) -> str:
        """Append a node, and return its name: `name`, with a suffix if that is taken.

        `metadata` sets further fields of Node. Raises InputError if `op` does not accept the shapes of `inputs`.
        """
        while name in self.nodes:
            name += "'"
        input_shapes = tuple(map(self.get_shape, inputs))
        try:
            output_shape = op.infer_shape(*input_shapes)
        except ShapeError as error:
            origin = self._describe_origin(inputs[0])
            raise InputError(f"{metadata.get('title') or op} {error.requirement}, but {origin}. {error.hint}") from None
        self.nodes[name] = Node(name, op, tuple(inputs), input_shapes, output_shape, **metadata)
        return name

    def _describe_origin(self, value: str) -> str:
        """Name the last node that changed the shape of `value`."""
        while value != INPUT and (node := self.nodes[value]).output_shape == node.input_shape:
            value = node.inputs[0]
        source = "the data is" if value == INPUT else f"{self.nodes[value].title} produces"
        return f"{source} {self.get_shape(value)}"

    def get_inputs(self, node: Node) -> list[str]:
        """Return the inputs of `node`, of the graph being copied, after `replacements`."""
        return [self.replacements.get(value, value) for value in node.inputs]

    def copy(self, node: Node, inputs: Sequence[str] | None = None, **changes: Any) -> str:
        """Append `node` with `changes` to its fields. It reads `inputs`, by default its own after `replacements`."""
        assert node.name not in self.nodes
        inputs = tuple(self.get_inputs(node) if inputs is None else inputs)
        input_shapes = tuple(map(self.get_shape, inputs))
        output_shape = changes.get("op", node.op).infer_shape(*input_shapes)
        self.nodes[node.name] = replace(
            node, inputs=inputs, input_shapes=input_shapes, output_shape=output_shape, **changes
        )
        return node.name

    def derive(self, node: Node, op: Op, *inputs: str) -> str:
        """Append a node that belongs to the same layer as `node`, and return its name."""
        suffix = re.sub(r"(?<!^)(?=[A-Z])", "_", type(op).__name__).lower()
        return self.add(f"{node.name}.{suffix}", op, inputs, layer_index=node.layer_index, is_frozen=node.is_frozen)

    def build(self, outputs: Mapping[str, str], description: str = "") -> Graph:
        """Return the graph with the results `outputs`, after `replacements`."""
        outputs = {role: self.replacements.get(value, value) for role, value in outputs.items()}
        return Graph(self.input_shape, tuple(self.nodes.values()), outputs, description)
