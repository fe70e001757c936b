"""The gradient of one output of a model with respect to the model's input, in inference mode."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from partrain.engine.compilation import link_programs
from partrain.engine.evaluator import create_inference_inputs, write_chunk
from partrain.engine.startup import translate_startup_errors
from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ir.node import AddNode, Gradients, Node
from partrain.ir.parameters import Weights
from partrain.kernels.model_state import ModelState
from partrain.kernels.program_builder import ProgramBuilder
from partrain.ops.loss import RegressionLoss
from partrain.ops.storage import Store
from partrain.ops.update import StoreGradient
from partrain.passes.algorithms import decompose_layers, select_algorithms
from partrain.passes.fusion import fuse_nodes
from partrain.passes.gradients import GRADIENT, build_gradients, eliminate_dead_nodes
from partrain.passes.lowering import lower_graph
from partrain.passes.pipelines import Pass, apply_passes, get_watch_name
from partrain.passes.step import attach_input, attach_loss
from partrain_workers.executor import Executor
from partrain_workers.target import LANES, Target

_WATCHED_INPUT, _WATCHED_OUTPUT = get_watch_name(INPUT), get_watch_name(OUTPUT)


class _GradientSeed(RegressionLoss):
    """Starts the backward pass from the targets, which are read as the gradient of the model's output."""

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([node.inputs[1]])


class InputGradient:
    """`graph` with `weights`, compiled for this process. Inputs are float32, and are not normalized."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._graph, layout, channel_count = graph, graph.layout, graph.input_shape.channels
        passes: list[Pass] = [
            _watch_input_and_output,
            decompose_layers,
            partial(select_algorithms, layout=layout),
            attach_input,
            partial(attach_loss, loss=_GradientSeed(), layout=layout),
            partial(
                build_gradients, create_consumer=lambda name, _: StoreGradient(name), watched_names=[_WATCHED_INPUT]
            ),
            eliminate_dead_nodes,
            fuse_nodes,
        ]
        state = ModelState(graph.tensor_shapes, channel_count)
        self._inputs = create_inference_inputs(graph, layout.count_groups(LANES))
        builder = ProgramBuilder(state, self._inputs, Target.get_default())
        self._results = lower_graph(apply_passes(graph, passes), builder)
        self._program = builder.build(1, updates_state=False)
        with translate_startup_errors("Use a model with a smaller --shape."):
            self._executor = Executor(link_programs([(builder, self._program)], 1, 1, guarded=False))
        state.write_normalization(self._executor.get_array, np.zeros(channel_count), np.ones(channel_count))
        state.weights.write(self._executor.get_array, {name: weights[name] for name in graph.parameters})

    def compute_gradients(self, inputs: NDArray[np.float32], output_index: int | None) -> NDArray[np.float32]:
        """Return the gradient of the output `output_index`, or else of each sample's largest, in the shape of `inputs`.

        `inputs` are (samples, channels, height, width).
        """
        graph, gradients = self._graph, np.empty_like(inputs)
        for start in range(0, len(inputs), self._inputs.capacity):
            batch = inputs[start : start + self._inputs.capacity]
            seeds = np.zeros((len(batch), graph.output_shape.size), np.float32)
            if output_index is None:
                self._run_batch(batch, seeds)
                outputs = self._read_result(_WATCHED_OUTPUT, len(batch)).reshape(len(batch), -1)
                seeds[np.arange(len(batch)), outputs.argmax(axis=1)] = 1
            else:
                seeds[:, output_index] = 1
            self._run_batch(batch, seeds)
            gradients[start : start + len(batch)] = self._read_result(GRADIENT + _WATCHED_INPUT, len(batch))
        return gradients

    def _run_batch(self, batch: NDArray[np.float32], seeds: NDArray[np.float32]) -> None:
        write_chunk(self._executor, self._inputs, _GradientSeed(), batch, seeds, np.arange(len(batch)))
        self._executor.run(self._program, self._inputs.count_lanes(np.array([len(batch)])))

    def _read_result(self, role: str, sample_count: int) -> NDArray[np.float32]:
        graph, tensor = self._graph, self._results[role].stored
        shape = graph.output_shape if role == _WATCHED_OUTPUT else graph.input_shape
        values: NDArray[np.float32] = graph.layout.unpack(tensor, self._executor.get_array(tensor.buffer), shape)
        return values[:sample_count]


def _watch_input_and_output(graph: Graph) -> Graph:
    """Store the input and the output of `graph`, and freeze its layers so that no weight gradient is computed."""
    builder = GraphBuilder(graph.input_shape)
    builder.replacements[INPUT] = builder.add(_WATCHED_INPUT, Store(persistent=True), [INPUT])
    for node in graph.nodes:
        builder.copy(replace(node, is_frozen=True))
    output = builder.add(_WATCHED_OUTPUT, Store(persistent=True), [graph.outputs[OUTPUT]])
    return builder.build({OUTPUT: output, _WATCHED_OUTPUT: output})
