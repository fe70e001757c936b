"""Inference on one image, for which the time in Python and the empty lanes of a group would otherwise dominate."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from partrain.engine.engine import Engine
from partrain.ir.graph import Graph
from partrain.kernels.layouts import SAMPLE_LANES, ChannelLanes

_SAMPLE_ORDER = ChannelLanes(has_sample_order=True)


def select_sample_graph(graph: Graph) -> Graph:
    """Return the fastest form of the model `graph` for one sample. Its outputs have the same bits."""
    if graph.layout == SAMPLE_LANES and all(node.op.supports_layout(node, _SAMPLE_ORDER) for node in graph.nodes):
        return replace(graph, layout=_SAMPLE_ORDER)
    return graph


class SampleRunner:
    """Runs `engine`, which must have a loss that is not dense and must not train, on one uint8 image at a time."""

    def __init__(self, engine: Engine) -> None:
        self.engine, evaluator, get_array = engine, engine.evaluator, engine.executor.get_array
        self.program = evaluator.latency_program or evaluator.program
        self.phases = range(sum(phase.per_batch for phase in self.program.compute_phases), len(self.program.phases))
        self.is_short = len(self.phases) == 1 and self.program.compute_phases[-1].part_count == 1
        input_shape, self.batch_sizes = engine.graph.input_shape, evaluator.inputs.count_lanes(np.ones(1, np.int64))
        self.image = get_array(evaluator.inputs.images).view(np.uint8)[: input_shape.size].reshape(1, *input_shape)
        self.values = get_array(evaluator.outputs.buffer)[0]
        self.output_indices = evaluator.outputs.unpack(np.arange(len(self.values))[None])[:1]
        self.run_count = -1

    def compute_outputs(self, image: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the outputs, (1, *output_shape), of `image`, (1, *input_shape)."""
        if not self.is_short or self.engine.executor.run_count != self.run_count:
            outputs, _ = self.engine.evaluate(image)
        else:
            # All other inputs are still those that `evaluate` wrote.
            self.image[...] = image
            self.engine.executor.run(self.program, self.batch_sizes, phases=self.phases)
            outputs = self.values[self.output_indices]
        self.run_count = self.engine.executor.run_count
        return outputs
