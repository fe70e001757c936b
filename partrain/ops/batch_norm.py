"""Batch norm over the whole batch. In training each pass has one barrier, at which the groups' sums are added."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op
from partrain.ir.notation import argument, float_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.ir.parameters import Parameter
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.reductions import emit_batch_reduction, emit_sample_reduction, sum_positions
from partrain.kernels.tensors import MemoryRef, PackedWeights, count_blocks
from partrain.ops.storage import Sink
from partrain.shapes import Shape
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import loop, partition_range
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector, fma, maximum, sqrt, where


class Statistics(NamedTuple):
    """What the forward pass normalized with, per channel. `gain` is `inverse_std` times the layer's scale."""

    mean: PackedWeights
    inverse_std: PackedWeights
    gain: PackedWeights


@dataclass(frozen=True)
class BatchNorm(Layer):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias per channel, as PyTorch's BatchNorm2d."""

    keyword, extra_outputs = "batchnorm", ("statistics",)
    epsilon: float = argument(float_reader(1e-30, 1), 1e-5, named=True)
    momentum: float = argument(float_reader(1e-6, 1), 0.1, named=True)
    uses_batch_statistics: bool = field(default=False, kw_only=True)
    """If so, it also updates the running statistics, which it uses otherwise."""

    def get_parameters(self, input_shape: Shape) -> dict[str, Parameter]:
        shape = (input_shape.channels,)
        return {
            "scale": Parameter(shape, 1.0),
            "bias": Parameter(shape),
            "mean": Parameter(shape, is_statistic=True),
            "variance": Parameter(shape, 1.0, is_statistic=True),
        }

    def get_training_op(self, node: Node) -> Op:
        return replace(self, uses_batch_statistics=not node.keeps_statistics)

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        statistics = f"{node.name}:statistics"
        sums = add_node(BatchNormParameterGradient(), output_gradient, statistics, *node.inputs)
        batch_inputs = [*node.inputs, f"{sums}:coefficients"] if self.uses_batch_statistics else []
        input_gradient = add_node(
            BatchNormInputGradient(self.uses_batch_statistics), output_gradient, statistics, *batch_inputs
        )
        return Gradients([input_gradient], {"scale": sums, "bias": f"{sums}:bias"})

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED if self.uses_batch_statistics else Access.ONCE]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=True)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> tuple[LazyTensor, Statistics]:
        scale, bias = node.get_weights(program, "scale"), node.get_weights(program, "bias")
        statistics = Statistics(*(PackedWeights(scale.channel_count) for _ in Statistics._fields))
        for block, mean, variance in (
            self._measure_batch(program, node, inputs)
            if self.uses_batch_statistics
            else self._load_running(program, node)
        ):
            statistics.mean.locate_vector(block).store(mean)
            statistics.inverse_std.locate_vector(block).store(inverse_std := 1 / sqrt(variance + self.epsilon))
            statistics.gain.locate_vector(block).store(inverse_std * scale.locate_vector(block).load())

        def normalize(x: Vector, plane: Int, *_: Int) -> Vector:
            centered = x - program.layout.load_parameter(statistics.mean, plane)
            return fma(
                centered,
                program.layout.load_parameter(statistics.gain, plane),
                program.layout.load_parameter(bias, plane),
            )

        return inputs.map(normalize, node.get_label()), statistics

    def _load_running(self, program: ProgramBuilder, node: Node) -> Iterator[tuple[Int, Vector, Vector]]:
        """Emit a loop over blocks of channels, and yield each index, running mean and running variance."""
        means, variances = node.get_weights(program, "mean"), node.get_weights(program, "variance")
        with program.emit_call(node.get_label(), section=Section.PREPARATION):
            for block in loop(means.block_count):
                yield block, means.locate_vector(block).load(), variances.locate_vector(block).load()

    def _measure_batch(
        self, program: ProgramBuilder, node: Node, inputs: LazyTensor
    ) -> Iterator[tuple[Int, Vector, Vector]]:
        """As `_load_running`, but yield the batch's statistics, and move the running ones toward them."""
        (channel_count, height, width), label = node.input_shape, node.get_label("statistics")
        sums = program.create_tensor((program.layout.count_planes(channel_count), 2), DType.FLOAT64)
        with program.emit_call(label):
            for plane in loop(*partition_range(sums.shape[0])):
                # Float32 sums around one of the sample's own values lose nothing to a large mean.
                origin = inputs.read(plane, 0, 0)
                shifted_sums = sum_positions(
                    inputs, plane, lambda x, *_: [(shifted := x - origin), shifted * shifted], 2
                )
                first, second, wide_origin = (value.to(DType.FLOAT64) for value in (*shifted_sums, origin))
                total = fma(wide_origin, height * width, first)
                sums[plane, 0] = program.mask_samples(total)
                sums[plane, 1] = program.mask_samples(fma(wide_origin, total + first, second))
        totals = PackedWeights(channel_count, 2, DType.FLOAT64)
        group_sums = emit_sample_reduction(program, label, channel_count, 2, lambda *index: sums[index], DType.FLOAT64)
        emit_batch_reduction(program, label, group_sums, totals.buffer, Section.PASSES)
        with program.emit_call(label, per_batch=True):
            for block in loop(count_blocks(channel_count)):
                count = program.inputs.load_scalars().sample_count.to(DType.FLOAT64) * (height * width)
                mean, mean_square = (totals.locate_vector(block, index).load() / count for index in (0, 1))
                variance = maximum(0, fma(-mean, mean, mean_square))
                for name, measured in (("mean", mean), ("variance", variance * count / (count - 1))):
                    running = node.get_weights(program, name)
                    old = running.locate_vector(block).load()
                    new = where(count > 1, fma(measured.to(DType.FLOAT32) - old, self.momentum, old), old)
                    MemoryRef(running.buffer.next_buffer, running.locate_vector(block).offset).store(new)
                    program.emit_finite_check(new * 0)
                yield block, mean.to(DType.FLOAT32), variance.to(DType.FLOAT32)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        tensors = (builder.add_weight(node.get_tensor_name(name)) for name in node.parameters)
        return builder.add_node("BatchNormalization", *inputs, *tensors, epsilon=self.epsilon)


class BatchNormParameterGradient(Sink):
    """The gradients of the scale and the bias, and the two coefficients per channel that the input gradient needs."""

    extra_outputs, input_access = ("bias", "coefficients"), (Access.REDUCTION,)

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(input_shapes[0].channels, 1, 1)

    def emit_kernel(
        self,
        program: ProgramBuilder,
        node: Node,
        output_gradient: LazyTensor,
        statistics: Statistics,
        inputs: LazyTensor,
    ) -> tuple[PackedWeights, PackedWeights, tuple[PackedWeights, PackedWeights]]:
        (channel_count, height, width), label = node.input_shape, node.get_label("input gradient")
        sums = program.create_tensor((program.layout.count_planes(channel_count), 2))
        with program.emit_call(label):
            for plane in loop(*partition_range(sums.shape[0])):

                def get_terms(gradient: Vector, *position: Int) -> list[Vector]:
                    return [
                        gradient,
                        gradient
                        * (inputs.read(plane, *position) - program.layout.load_parameter(statistics.mean, plane)),
                    ]

                plain, weighted = sum_positions(output_gradient, plane, get_terms, 2)
                sums[plane, 0], sums[plane, 1] = (
                    plain,
                    weighted * program.layout.load_parameter(statistics.inverse_std, plane),
                )
        totals = PackedWeights(channel_count, 2)
        group_sums = emit_sample_reduction(program, label, channel_count, 2, lambda *index: sums[index])
        emit_batch_reduction(program, label, group_sums, totals.buffer, Section.PASSES)
        scale_gradient, bias_gradient, offset, slope = (PackedWeights(channel_count) for _ in range(4))
        with program.emit_call(label, per_batch=True):
            for block in loop(count_blocks(channel_count)):
                plain, weighted = (totals.locate_vector(block, index).load() for index in (0, 1))
                bias_gradient.locate_vector(block).store(plain)
                scale_gradient.locate_vector(block).store(weighted)
                inverse_count = 1 / (program.inputs.load_scalars().sample_count * (height * width))
                inverse_std = statistics.inverse_std.locate_vector(block).load()
                offset.locate_vector(block).store(plain * inverse_count)
                slope.locate_vector(block).store(-weighted * inverse_count * inverse_std)
        return scale_gradient, bias_gradient, (offset, slope)


@dataclass(frozen=True)
class BatchNormInputGradient(Op):
    """The input gradient. Only if it `uses_batch_statistics` does it read the input and the coefficients."""

    uses_batch_statistics: bool

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return inputs[0].extend(is_cheap=True)

    def emit_kernel(
        self,
        program: ProgramBuilder,
        node: Node,
        output_gradient: LazyTensor,
        statistics: Statistics,
        inputs: LazyTensor | None = None,
        coefficients: tuple[PackedWeights, PackedWeights] | None = None,
    ) -> LazyTensor:
        def backward(gradient: Vector, plane: Int, row: Int, column: Int) -> Vector:
            if not (inputs and coefficients):
                return gradient * program.layout.load_parameter(statistics.gain, plane)
            offset, slope = (program.layout.load_parameter(values, plane) for values in coefficients)
            centered = inputs.read(plane, row, column) - program.layout.load_parameter(statistics.mean, plane)
            gradient = fma(centered, slope, gradient - offset) * program.layout.load_parameter(statistics.gain, plane)
            return program.mask_samples(gradient)

        label = node.get_label("input gradient")
        return replace(output_gradient.map(backward, label), label=label)
