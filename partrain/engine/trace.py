"""One batch forward and backward with every layer's activation and gradients kept."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partrain.engine.compilation import link_programs
from partrain.engine.evaluator import create_inference_inputs, write_chunk
from partrain.engine.startup import translate_startup_errors
from partrain.ir.graph import Graph
from partrain.ir.node import Node
from partrain.ir.parameters import Weights
from partrain.kernels.model_state import ModelState
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.step_inputs import StepScalars
from partrain.ops.loss import Loss
from partrain.passes.gradients import GRADIENT
from partrain.passes.lowering import lower_graph
from partrain.passes.pipelines import apply_passes, get_watch_name, list_trace_passes
from partrain.shapes import Shape
from partrain_workers.executor import Executor
from partrain_workers.target import Target


@dataclass(frozen=True)
class LayerTrace:
    """One layer's values. The scale of a normalization counts as its `kernel`."""

    name: str
    outmaps: NDArray[np.float32]
    """The activation, of shape (N, channels, height, width)."""
    errors: NDArray[np.float32]
    """The gradient of each sample's loss with respect to the activation."""
    kernel: NDArray[np.float32] | None
    """The weight."""
    delta_kernel: NDArray[np.float32] | None
    """The gradient of the mean loss with respect to the weight."""
    delta_bias: NDArray[np.float32] | None
    """The gradient of the mean loss with respect to the bias."""


def trace_layers(
    graph: Graph,
    loss: Loss,
    mean: ArrayLike,
    std: ArrayLike,
    weights: Weights,
    images: NDArray[Any],
    targets: NDArray[Any],
    *,
    target: Target | None = None,
    guarded: bool = False,
) -> list[LayerTrace]:
    """Trace one batch in inference mode: no dropout, and running statistics. The parameters are those of Engine."""
    sample_count, state = len(images), ModelState(graph.tensor_shapes, graph.input_shape.channels)
    inputs = create_inference_inputs(graph, graph.layout.count_groups(sample_count))
    builder = ProgramBuilder(state, inputs, target or Target.get_default())
    results = lower_graph(apply_passes(graph, list_trace_passes(graph, loss)), builder)
    program = builder.build(1, updates_state=False)
    with translate_startup_errors("Trace fewer samples."):
        reserved_bytes = 8 * sample_count * sum(node.output_shape.size for node in graph.nodes)
        executor = Executor(link_programs([(builder, program)], 1, 1, guarded=guarded), reserved_bytes=reserved_bytes)
    state.write_normalization(executor.get_array, mean, std)
    state.weights.write(executor.get_array, weights)
    write_chunk(executor, inputs, loss, images, targets, np.arange(sample_count), loss.class_weights)
    inputs.write_scalars(executor.get_array, StepScalars(np.array([sample_count]), np.zeros(1), np.ones(1), []))
    executor.run(program, inputs.count_lanes(np.array([sample_count])))

    def read_activation(role: str, shape: Shape) -> NDArray[np.float32]:
        tensor = results[role].stored
        values: NDArray[np.float32] = graph.layout.unpack(tensor, executor.get_array(tensor.buffer), shape)[
            :sample_count
        ]
        return values

    def read_mean_gradient(name: str) -> NDArray[np.float32] | None:
        if (total := results.get(GRADIENT + name)) is None:
            return None
        values: NDArray[np.float32] = total.unpack(executor.get_array(total.buffer), weights[name].shape)
        return np.float32(1 / sample_count) * values

    def read_layer(node: Node) -> LayerTrace:
        weight_name = node.get_tensor_name("scale" if "scale" in node.parameters else "kernel")
        return LayerTrace(
            node.title,
            read_activation(get_watch_name(node.name), node.output_shape),
            read_activation(GRADIENT + get_watch_name(node.name), node.output_shape),
            weights[weight_name].copy() if weight_name in weights else None,
            read_mean_gradient(weight_name),
            read_mean_gradient(node.get_tensor_name("bias")),
        )

    return [read_layer(node) for node in graph.layers]
