"""Forward passes. Samples are copied into shared memory one chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.ir.graph import Graph
from partrain.kernels.step_inputs import StepInputs
from partrain.kernels.tensors import Tensor
from partrain.ops.loss import Loss
from partrain.shapes import Shape
from partrain_workers.buffers import Buffer
from partrain_workers.executor import Executor
from partrain_workers.program import Program
from partrain_workers.target import LANES


def create_inference_inputs(graph: Graph, group_count: int) -> StepInputs:
    """Create the inputs of one step, with buffers for the images and targets of `group_count` groups."""
    sizes = graph.input_shape.size, graph.output_shape.size
    buffers = (Buffer(group_count * graph.layout.samples_per_group * size, persistent=True) for size in sizes)
    return StepInputs(graph.layout, group_count, 1, *buffers)


def write_chunk(
    executor: Executor,
    inputs: StepInputs,
    loss: Loss | None,
    images: NDArray[Any],
    targets: NDArray[Any] | None,
    indices: NDArray[np.int64],
    class_weights: Sequence[float] | None = None,
) -> None:
    """Copy the samples `indices` of `images` and `targets` into `inputs`."""
    labels, target_values = (None, targets) if loss and loss.reads_target_values else (targets, None)
    for buffer, values in ((inputs.images, images), (inputs.targets, target_values)):
        if values is not None:
            destination = executor.get_array(buffer).view(values.dtype)[: len(indices) * values[0].size]
            np.take(values, indices, axis=0, out=destination.reshape(len(indices), *values.shape[1:]), mode="clip")
    lanes = np.minimum(np.arange(inputs.capacity), len(indices) - 1)[None]
    labels = None if labels is None else labels[indices][lanes]
    inputs.write_samples(executor.get_array, images.dtype, lanes, np.array([len(indices)]), labels, class_weights)


class Evaluator(NamedTuple):
    """The compiled inference step, and the tensors that hold its results."""

    inputs: StepInputs
    loss: Loss | None
    program: Program
    """Its leading per-batch phases depend only on the weights."""
    latency_program: Program | None
    """For one sample."""
    outputs: Tensor
    output_shape: Shape
    scores: Tensor | None

    def prepare(self, executor: Executor) -> None:
        """Compute what depends only on the weights, such as Winograd's transforms. Call it after they have changed."""
        if phase_count := self._count_preparation_phases():
            executor.run(self.program, np.array([LANES]), phases=range(phase_count))

    def _count_preparation_phases(self) -> int:
        return next(index for index, phase in enumerate(self.program.compute_phases) if not phase.per_batch)

    def iterate_chunks(
        self, executor: Executor, images: NDArray[Any], indices: NDArray[np.int64], targets: NDArray[Any] | None
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float32]]]:
        """Yield the outputs and the losses of the samples `indices`. Without `targets` the losses are meaningless."""
        chunk_size = self.inputs.capacity
        for start in range(0, len(indices), chunk_size):
            chunk = indices[start : start + chunk_size]
            write_chunk(executor, self.inputs, self.loss, images, targets, chunk)
            batch_sizes = self.inputs.count_lanes(np.array([len(chunk)]))
            if self.latency_program and len(chunk) == 1:
                executor.run(self.latency_program, batch_sizes)
            else:
                executor.run(
                    self.program, batch_sizes, phases=range(self._count_preparation_phases(), len(self.program.phases))
                )
            layout = self.inputs.layout
            group_count, lane_stride = layout.count_groups(len(chunk)), LANES // layout.samples_per_group
            values = executor.get_array(self.outputs.buffer)[:group_count]
            if self.loss and self.loss.is_dense:
                samples = values[:, : layout.samples_per_group * self.output_shape.size]
                yield np.array(samples).reshape(-1, *self.output_shape)[: len(chunk)], np.zeros(len(chunk), np.float32)
            elif self.scores is None:
                yield (
                    layout.unpack(self.outputs, values, self.output_shape)[: len(chunk)],
                    np.zeros(len(chunk), np.float32),
                )
            else:
                # The loss has sample lanes in any layout.
                losses = self.scores.unpack(executor.get_array(self.scores.buffer)[:group_count])[:, 0, 0, 0]
                yield self.outputs.unpack(values)[::lane_stride][: len(chunk)], losses[::lane_stride][: len(chunk)]
