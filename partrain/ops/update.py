"""The end of a step: weight gradients are summed over the groups, and the optimizer writes the next weights."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from partrain.ir.node import Node
from partrain.ir.parameters import Parameter
from partrain.kernels.lazy_tensor import Label
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.reductions import PartialSums, emit_batch_reduction, iterate_batch_sums
from partrain.kernels.register_tile import CACHED_VECTOR_COUNT
from partrain.kernels.tensors import PackedWeights
from partrain.ops.optimizers import Optimizer
from partrain.ops.storage import Sink
from partrain.shapes import Shape
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, loop, partition_range
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector, constant, fma, maximum, where
from partrain_workers.target import LANES

_STREAMING_BYTE_COUNT = 2**23
"""A tensor that is larger than this with its moments is written past the cache."""


def _store_gradient(
    program: ProgramBuilder, weights: PackedWeights, gradient: PartialSums | PackedWeights
) -> PackedWeights:
    if isinstance(gradient, PackedWeights):
        return gradient
    total = PackedWeights(weights.channel_count, weights.inner_size)
    emit_batch_reduction(program, Label(None, "sum"), gradient, total.buffer, Section.REDUCTION)
    return total


@dataclass(frozen=True)
class StoreGradient(Sink):
    """The gradient of the layer's parameter `name`, summed over the batch into a buffer that Python can read."""

    name: str

    def emit_kernel(self, program: ProgramBuilder, node: Node, gradient: PartialSums | PackedWeights) -> PackedWeights:
        total = _store_gradient(program, node.get_weights(program, self.name), gradient)
        total.buffer.persistent = True
        return total


@dataclass(frozen=True)
class Update(Sink):
    """One optimizer step for the layer's parameter `name`. Its input is the gradient; without one that is 0."""

    name: str
    parameter: Parameter
    optimizer: Optimizer

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(self.parameter.shape[0], 1, math.prod(self.parameter.shape[1:]))

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, gradient: PartialSums | PackedWeights | None = None
    ) -> None:
        weights = node.get_weights(program, self.name)
        if gradient and (self.parameter.is_normalized or program.subtrees is not None):
            gradient = _store_gradient(program, weights, gradient)
        with program.emit_call(node.get_label("update"), section=Section.UPDATE):
            finite_probe = VectorVariable(constant(0))
            emit_step = functools.partial(self._emit_step, program, node, finite_probe)
            if self.parameter.is_normalized:
                assert isinstance(gradient, PackedWeights)
                _emit_normalized_update(weights, gradient, emit_step)
            else:
                inverse_count = 1 / program.inputs.load_scalars().sample_count
                for index, vector in self._iterate_gradient(program, weights, gradient):
                    _store_for_next_step(program, weights.buffer, index, emit_step(index, vector * inverse_count))
            program.emit_finite_check(finite_probe.get())

    def _iterate_gradient(
        self, program: ProgramBuilder, weights: PackedWeights, gradient: PartialSums | PackedWeights | None
    ) -> Iterator[tuple[Int, Vector]]:
        if gradient is None:
            return ((index, constant(0)) for index in loop(*partition_range(weights.vector_count)))
        if isinstance(gradient, PackedWeights):
            return (
                (index, gradient.buffer.load(index * LANES)) for index in loop(*partition_range(weights.vector_count))
            )
        return iterate_batch_sums(program, gradient)

    def _emit_step(
        self, program: ProgramBuilder, node: Node, finite_probe: VectorVariable, index: Int, gradient: Vector
    ) -> Vector:
        """Store the next moments of the vector `index`, and return its next weights."""
        weights = node.get_weights(program, self.name)
        moments = [tensors[node.get_tensor_name(self.name)].buffer for tensors in program.state.moments.values()]
        for buffer in (weights.buffer, *moments) if weights.vector_count > CACHED_VECTOR_COUNT else ():
            # These cache lines arrive while the next gradients are summed.
            buffer.prefetch((index + 2 * LANES) * LANES)
        scalars = program.inputs.load_scalars(len(self.optimizer.compute_corrections(np.arange(0))))
        old_moments = [buffer.load(index * LANES) for buffer in moments]
        direction, new_moments = self.optimizer.emit_update(gradient, old_moments, scalars.corrections)
        for buffer, value in zip(moments, new_moments, strict=True):
            _store_for_next_step(program, buffer, index, value)
        weight = weights.buffer.load(index * LANES)
        weight = weight * scalars.decay_factor if self.parameter.has_weight_decay else weight
        weight = fma(-(scalars.learning_rate * self.parameter.rate_multiplier), direction, weight)
        zero = functools.reduce(lambda total, value: fma(value, 0, total), new_moments, weight * 0)
        finite_probe.set(finite_probe.get() + zero)
        return weight


def _store_for_next_step(program: ProgramBuilder, buffer: Buffer, index: Int, vector: Vector) -> None:
    is_large = buffer.byte_count * (1 + len(program.state.moments)) > _STREAMING_BYTE_COUNT
    (buffer.next_buffer.store_nontemporal if is_large else buffer.next_buffer.store)(index * LANES, vector)


def _emit_normalized_update(
    weights: PackedWeights, gradient: PackedWeights, emit_step: Callable[[Int, Vector], Vector]
) -> None:
    """Scale each output channel's gradient, and after the step its centered weights, to a maximum magnitude of 1."""
    outputs = weights.buffer.next_buffer
    for block in loop(*partition_range(weights.block_count)):
        indices = block * weights.inner_size, (block + 1) * weights.inner_size

        def find_max_magnitude(load: Callable[[Int], Vector]) -> Vector:
            magnitude = VectorVariable(constant(0))
            for index in loop(*indices):
                magnitude.set(maximum(magnitude.get(), abs(load(index * LANES))))
            return where(magnitude.get() > 0, magnitude.get(), 1)

        divisor, total = find_max_magnitude(gradient.buffer.load), VectorVariable(constant(0, DType.FLOAT64))
        for index in loop(*indices):
            outputs.store(index * LANES, weight := emit_step(index, gradient.buffer.load(index * LANES) / divisor))
            total.set(total.get() + weight.to(DType.FLOAT64))
        mean = (total.get() / weights.inner_size).to(DType.FLOAT32)
        divisor = find_max_magnitude(lambda offset: outputs.load(offset) - mean)
        for index in loop(*indices):
            outputs.store(index * LANES, (outputs.load(index * LANES) - mean) / divisor)
