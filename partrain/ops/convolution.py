"""The convolution layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Node, ShapeError
from partrain.ir.notation import argument, choice_reader, integer_reader, size_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.channel_lanes.pointwise import PointwiseConvolution, emit_taps_first
from partrain.kernels.channel_lanes.weight_gradient import MAX_TAP_COUNT
from partrain.kernels.direct.index_map import AxisIndexMap
from partrain.kernels.layouts import CHANNEL_LANES, NARROW_LANE_COUNT, Layout
from partrain.kernels.lazy_tensor import BlockProducer, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.tensors import PackedWeights
from partrain.kernels.windows import unfold
from partrain.kernels.winograd.activations import WinogradConvolution
from partrain.kernels.winograd.products import emit_weight_transform
from partrain.kernels.winograd.tiling import WinogradTiling
from partrain.ops.convolution_gradients import (
    ConvolutionInputGradient,
    ConvolutionWeightGradient,
    Geometry,
    create_direct_producer,
)
from partrain.ops.linear import LinearLayer
from partrain.shapes import MAX_CHANNELS, MAX_KERNEL_SIZE, Shape, Size, WindowAxes, WindowAxis


def infer_window_shape(channel_count: int, axes: WindowAxes, hint: str) -> Shape:
    """Return the output shape of a convolution or a pool. Raises ShapeError, with `hint`, if no window fits."""
    if min(axis.output_size for axis in axes) < 1:
        height, width = (max(1, axis.extent - 2 * axis.padding) for axis in axes)
        raise ShapeError(f"requires an input of at least {height}x{width}", hint)
    return Shape(channel_count, *(axis.output_size for axis in axes))


@dataclass(frozen=True)
class Convolution(LinearLayer):
    """Cross-correlation, as PyTorch's Conv2d. The smaller half of an odd padding goes on the top and the left."""

    keyword, extra_outputs = "conv", ("weight",)
    kernel_size: Size = argument(size_reader(1, MAX_KERNEL_SIZE), keyword="kernel")
    stride: Size = argument(size_reader(1, MAX_KERNEL_SIZE), (1, 1), named=True)
    pad: Size | Literal["same", "fit"] = argument(
        choice_reader("same", "fit", fallback=size_reader(0, MAX_KERNEL_SIZE)), (0, 0), named=True
    )
    groups: int | Literal["all"] = argument(
        choice_reader("all", fallback=integer_reader(1, MAX_CHANNELS)), 1, named=True
    )
    dilation: Size = argument(size_reader(1, MAX_KERNEL_SIZE), (1, 1), named=True)
    cropped_size: Size | None = field(default=None, kw_only=True)
    """The output size, if the pass `crop_convolutions` has reduced it."""
    tile_size: Size | None = field(default=None, kw_only=True)
    """Winograd's, if the pass `select_algorithms` has chosen it."""
    is_unfolded: bool = field(default=False, kw_only=True)
    """Whether that pass has made it a pointwise convolution of each window's values."""

    def get_axes(self, input_shape: Shape) -> WindowAxes:
        """Return the geometry of the window on an input of `input_shape`."""
        axes = []
        for index, input_size in enumerate(input_shape[1:]):
            pad = self.pad if isinstance(self.pad, str) else self.pad[index]
            axis = WindowAxis.fit(input_size, self.kernel_size[index], self.stride[index], pad, self.dilation[index])
            axes.append(axis._replace(output_size=self.cropped_size[index]) if self.cropped_size else axis)
        return axes[0], axes[1]

    def count_groups(self, input_shape: Shape) -> int:
        """Return the number of independent groups of channels."""
        return input_shape.channels if self.groups == "all" else self.groups

    def get_geometry(self, input_shape: Shape) -> Geometry:
        """Return what selects and shapes the kernels for an input of `input_shape`."""
        axes, group_count = self.get_axes(input_shape), self.count_groups(input_shape)
        is_depthwise = (
            NARROW_LANE_COUNT < group_count == input_shape.channels == self.channel_count
            and AxisIndexMap(axes[1]).is_unrollable
        )
        return Geometry(axes, group_count, is_depthwise, self.tile_size, self.is_unfolded)

    def supports_layout(self, node: Node, layout: Layout) -> bool:
        # Only the weight gradient with channel lanes limits the kernel, and `has_sample_order` is for inference.
        has_limit = layout == CHANNEL_LANES and not layout.has_sample_order
        return (
            not has_limit
            or math.prod(self.kernel_size) <= MAX_TAP_COUNT
            or self.get_geometry(node.input_shape).is_depthwise
        )

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        group_count = self.count_groups(*input_shapes)
        if input_shapes[0].channels % group_count or self.channel_count % group_count:
            raise ShapeError(
                f"requires input and output channels that are multiples of {group_count}", "Change groups."
            )
        return infer_window_shape(self.channel_count, self.get_axes(*input_shapes), "Add pad=same or remove a pool.")

    def get_weight_shape(self, input_shape: Shape) -> tuple[int, ...]:
        return self.channel_count, input_shape.channels // self.count_groups(input_shape), *self.kernel_size

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        geometry = self.get_geometry(node.input_shape)
        weight_gradient = add_node(ConvolutionWeightGradient(geometry), output_gradient, *node.inputs)
        input_op = ConvolutionInputGradient(geometry, node.input_shape)
        return Gradients([add_node(input_op, output_gradient, f"{node.name}:weight")], {"kernel": weight_gradient})

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        is_buffered = self.tile_size or self.get_geometry(node.input_shape).buffers_sources
        return [Access.REPEATED if is_buffered else Access.STORED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion.stream(self.tile_size)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> tuple[LazyTensor, PackedWeights]:
        geometry, weight = self.get_geometry(node.input_shape), node.get_weights(program, "kernel")
        producer: BlockProducer
        if self.tile_size:
            tiling = WinogradTiling.create(self.tile_size, geometry.axes)
            weight = emit_weight_transform(program, node.get_label("transform"), weight, tiling)
            producer = WinogradConvolution(program, tiling, weight, inputs, node.input_shape.channels)
        elif self.is_unfolded:
            label = node.get_label("transform")
            weight = emit_taps_first(program, label, weight, node.input_shape.channels)
            producer = PointwiseConvolution(program, label, weight, unfold(inputs, geometry.axes))
        else:
            producer = create_direct_producer(program, node, geometry, inputs, transposed=False)
        return LazyTensor.from_producer(producer, program.layout.get_grid(node.output_shape), node.get_label()), weight

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        x, weight = builder.unflatten(inputs[0], node.input_shape), builder.add_weight(node.get_tensor_name("kernel"))
        bias = [builder.add_weight(node.get_tensor_name("bias"))] if self.bias != "none" else []
        axes, group_count, *_ = self.get_geometry(node.input_shape)
        operands = x, weight, *bias * (self.bias == "map")
        y = builder.add_window_node("Conv", axes, *operands, group=group_count, dilations=self.dilation)
        return builder.add_node("Add", y, *bias) if self.bias == "position" else y
