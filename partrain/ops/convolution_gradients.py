"""The two gradients of a convolution, and the geometry that selects their kernels and the forward pass's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import Node, Op
from partrain.kernels.channel_lanes.activations import ChannelLaneConvolution, emit_weight_transpose
from partrain.kernels.channel_lanes.groups import ChannelGroups, emit_group_expansion
from partrain.kernels.channel_lanes.pointwise import PointwiseConvolution
from partrain.kernels.channel_lanes.pointwise_gradient import emit_pointwise_weight_gradient
from partrain.kernels.channel_lanes.weight_gradient import emit_channel_lane_weight_gradient
from partrain.kernels.depthwise import DepthwiseConvolution, emit_depthwise_weight_gradient
from partrain.kernels.direct.activations import DirectConvolution
from partrain.kernels.direct.weight_gradient import emit_direct_weight_gradient
from partrain.kernels.layouts import CHANNEL_LANES, SAMPLE_LANES
from partrain.kernels.lazy_tensor import BlockProducer, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums
from partrain.kernels.tensors import PackedWeights
from partrain.kernels.windows import sum_windows, unfold
from partrain.kernels.winograd.activations import emit_winograd_input_gradient
from partrain.kernels.winograd.channel_lanes import emit_channel_lane_winograd_weight_gradient
from partrain.kernels.winograd.products import emit_weight_transform
from partrain.kernels.winograd.tiling import WinogradTiling
from partrain.kernels.winograd.weight_gradient import emit_winograd_weight_gradient
from partrain.ops.storage import Sink
from partrain.shapes import Shape, Size, WindowAxes, is_pointwise


class Geometry(NamedTuple):
    """What a convolution and its gradients share. `tile_size` is Winograd's, if that algorithm is used."""

    axes: WindowAxes
    group_count: int
    is_depthwise: bool
    tile_size: Size | None
    is_unfolded: bool

    @property
    def buffers_sources(self) -> bool:
        """Whether all its kernels compute their operands into a small buffer, so that these need not be stored."""
        return self.is_depthwise or self.is_unfolded


def create_direct_producer(
    program: ProgramBuilder, node: Node, geometry: Geometry, sources: LazyTensor, *, transposed: bool
) -> BlockProducer:
    """Return the kernel that computes the output of `node`, which if `transposed` is an input gradient."""
    axes, weight, label = geometry.axes, node.get_weights(program, "kernel"), node.get_label("transform")
    if geometry.is_depthwise:
        return DepthwiseConvolution(program, weight, sources, axes, transposed=transposed)
    groups = ChannelGroups(geometry.group_count, node.input_shape.channels, node.output_shape.channels)
    if program.layout == SAMPLE_LANES:
        return DirectConvolution(
            program, weight, sources.stored, groups.channel_count, axes, groups.group_count, transposed=transposed
        )
    if groups.group_count > 1:
        weight = emit_group_expansion(program, label, weight, groups, transposed=transposed)
    elif transposed:
        weight = emit_weight_transpose(program, label, weight, groups.channel_count)
    return ChannelLaneConvolution(program, weight, sources.stored, axes, groups, transposed=transposed)


@dataclass(frozen=True)
class ConvolutionInputGradient(Op):
    """The transposed convolution of the output gradient, of `shape`. The second input is the forward pass's weight."""

    geometry: Geometry
    shape: Shape

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return self.shape

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.REPEATED if self.geometry.buffers_sources else Access.STORED, Access.STORED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        if self.geometry.is_unfolded and not is_pointwise(self.geometry.axes):
            return Fusion().extend()
        return Fusion() if self.geometry.tile_size else Fusion.stream()

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor, weight: PackedWeights
    ) -> LazyTensor:
        geometry, label = self.geometry, node.get_label("input gradient")
        if geometry.is_unfolded:
            return self._emit_unfolded(program, node, output_gradient, weight)
        tiling = geometry.tile_size and WinogradTiling.create(geometry.tile_size, geometry.axes)
        if program.layout == CHANNEL_LANES and tiling:
            weight = emit_weight_transpose(
                program, node.get_label("transform"), node.get_weights(program, "kernel"), self.shape.channels
            )
            weight = emit_weight_transform(program, node.get_label("transform"), weight, tiling)
        if tiling:
            gradient = emit_winograd_input_gradient(
                program, label, tiling, weight, output_gradient, node.input_shape.channels, self.shape
            )
            return LazyTensor.from_tensor(gradient, label)
        producer = create_direct_producer(program, node, geometry, output_gradient, transposed=True)
        return LazyTensor.from_producer(producer, program.layout.get_grid(self.shape), label)

    def _emit_unfolded(
        self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor, weight: PackedWeights
    ) -> LazyTensor:
        label, transform_label = node.get_label("input gradient"), node.get_label("transform")
        weight = emit_weight_transpose(program, transform_label, weight, weight.inner_size)
        producer = PointwiseConvolution(program, transform_label, weight, output_gradient)
        windows = LazyTensor.from_producer(producer, output_gradient.shape._replace(channels=weight.block_count), label)
        if is_pointwise(self.geometry.axes):
            return windows
        stored, plane_count = program.store(windows).stored, program.layout.count_planes(self.shape.channels)
        return sum_windows(
            self.geometry.axes, plane_count, lambda tap, plane, *at: stored[tap * plane_count + plane, *at], label
        )


@dataclass(frozen=True)
class ConvolutionWeightGradient(Sink):
    """The correlation of the output gradient with the input, summed over the samples."""

    geometry: Geometry

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        (vertical, horizontal), (output_count, input_count) = self.geometry.axes, (s.channels for s in input_shapes)
        return Shape(
            output_count, input_count // self.geometry.group_count, vertical.kernel_size * horizontal.kernel_size
        )

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        if self.geometry.buffers_sources:
            return [Access.REPEATED, Access.REPEATED]
        return [Access.UNORDERED, Access.REPEATED if self.geometry.tile_size else Access.STORED]

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor, inputs: LazyTensor
    ) -> PartialSums | PackedWeights:
        axes, group_count, is_depthwise, tile_size, is_unfolded = self.geometry
        label = node.get_label("weight gradient")
        tiling, weight = tile_size and WinogradTiling.create(tile_size, axes), node.get_weights(program, "kernel")
        if program.layout == SAMPLE_LANES and tiling:
            return emit_winograd_weight_gradient(program, label, tiling, inputs, output_gradient)
        if program.layout == SAMPLE_LANES and not is_depthwise:
            return emit_direct_weight_gradient(program, label, inputs.stored, output_gradient, axes, group_count)
        if is_unfolded:
            tap_count = axes[0].kernel_size * axes[1].kernel_size
            return emit_pointwise_weight_gradient(
                program, label, unfold(inputs, axes), output_gradient, weight, tap_count
            )
        if tiling:
            return emit_channel_lane_winograd_weight_gradient(program, label, tiling, inputs, output_gradient, weight)
        if is_depthwise:
            return emit_depthwise_weight_gradient(program, label, inputs, output_gradient, axes, weight.channel_count)
        x, gradient = program.store(inputs).stored, program.store(output_gradient).stored
        groups = ChannelGroups(group_count, node.input_shapes[1].channels, weight.channel_count)
        return emit_channel_lane_weight_gradient(program, label, x, gradient, axes, groups)
