"""The only step that emits code: each node's kernel, in order."""

from typing import Any

from partrain.ir.graph import Graph
from partrain.kernels.program_builder import ProgramBuilder


def lower_graph(graph: Graph, program: ProgramBuilder) -> dict[str, Any]:
    """Emit the calls of the fused `graph` into `program`, and return what holds each of `graph.outputs`."""
    values: dict[str, Any] = {}
    for node in graph.nodes:
        result = node.op.emit_kernel(program, node, *(values[name] for name in node.inputs))
        names = [node.name, *(f"{node.name}:{name}" for name in node.op.extra_outputs)]
        values.update(zip(names, result if node.op.extra_outputs else [result], strict=True))
    return {role: values[name] for role, name in graph.outputs.items()}
