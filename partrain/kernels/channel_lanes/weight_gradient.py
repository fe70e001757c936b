"""The weight gradient of a direct convolution: scalar inputs times vectors of the output gradient."""

import functools
import math
from collections.abc import Callable, Iterator

from partrain.kernels.channel_lanes.groups import ChannelGroups, emit_group_extraction
from partrain.kernels.direct.index_map import AxisIndexMap
from partrain.kernels.lazy_tensor import Label
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.reductions import (
    PartialSums,
    emit_batch_reduction,
    emit_group_reduction,
    load_partial_sums,
    sum_groups_in_memory,
)
from partrain.kernels.register_tile import emit_tile_product, select_tile_shape
from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor, count_blocks, divide_evenly
from partrain.shapes import WindowAxes
from partrain_workers.staging.control import IndexRange, iterate_grid, iterate_tiles, loop
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES

MAX_TAP_COUNT = 49
"""A larger kernel's panels would not fit on the stack."""
_MAX_STORED_VECTORS = 2400
"""The largest weight gradient that is stored for each sample."""
_PANEL_VECTORS = 1800
_BAND_POSITIONS = 128


def emit_channel_lane_weight_gradient(
    program: ProgramBuilder,
    label: Label,
    inputs: Tensor,
    output_gradient: Tensor,
    axes: WindowAxes,
    groups: ChannelGroups,
) -> PartialSums | PackedWeights:
    """Emit the gradient of the weight."""
    kernel = _WeightGradient(inputs, output_gradient, axes, groups)
    gradient = _emit_dense_gradient(program, label, kernel)
    if groups.group_count == 1:
        return gradient
    if not isinstance(sums := gradient, PackedWeights):
        gradient = PackedWeights(groups.channel_count, groups.window_size * kernel.tap_count)
        emit_batch_reduction(program, label, sums, gradient.buffer, Section.DEFERRED)
    assert isinstance(gradient, PackedWeights)
    return emit_group_extraction(program, label, gradient, groups)


def _emit_dense_gradient(program: ProgramBuilder, label: Label, kernel: _WeightGradient) -> PartialSums | PackedWeights:
    """Emit the gradient for all channels of each plane's window.

    A small one is stored for each sample. For a large one, each work item sums a panel of it over the whole batch.
    """
    weight = PackedWeights(kernel.groups.channel_count, kernel.groups.window_size * kernel.tap_count)
    input_count, plane_count = kernel.groups.window_size, weight.block_count
    activation_size = math.prod(kernel.inputs.shape) + math.prod(kernel.output_gradient.shape)
    if weight.vector_count <= min(_MAX_STORED_VECTORS, activation_size // 2):
        sums = PackedWeights(weight.channel_count, weight.inner_size, group_count=program.inputs.group_count)
        with program.emit_call(label):
            kernel.emit_panel(0, 0, plane_count, 0, input_count, sums.locate_vector, partitioned=True)
        return load_partial_sums(sums)

    panel_inputs = LANES * divide_evenly(count_blocks(input_count), 3)
    panel_planes = divide_evenly(plane_count, max(1, min(8, _PANEL_VECTORS // (panel_inputs * kernel.tap_count))))
    by_planes = plane_count * panel_inputs >= input_count * panel_planes

    def sum_groups(groups: IndexRange, max_count: int) -> Iterator[tuple[Int, Vector]]:
        for planes in iterate_tiles(plane_count, panel_planes, partitioned=by_planes):
            for channels in iterate_tiles(input_count, panel_inputs, partitioned=not by_planes):
                row_size = len(channels) * kernel.tap_count

                def emit_term(group: Int, panel: MemoryRef) -> None:
                    def locate(plane: Int, index: Int) -> MemoryRef:
                        return MemoryRef(panel.memory, panel.offset + (plane * row_size + index) * LANES)

                    kernel.emit_panel(group, planes[0], len(planes), channels[0], len(channels), locate)

                total = sum_groups_in_memory(emit_term, len(planes) * row_size, groups, max_count)
                for plane, index in iterate_grid(len(planes), row_size):
                    vector_index = (planes[0] + plane) * weight.inner_size + channels[0] * kernel.tap_count + index
                    yield vector_index, total.memory.load(total.offset + (plane * row_size + index) * LANES)

    emit_group_reduction(program, label, sum_groups, weight.buffer, Section.DEFERRED)
    return weight


class _WeightGradient:
    def __init__(self, inputs: Tensor, output_gradient: Tensor, axes: WindowAxes, groups: ChannelGroups) -> None:
        self.inputs, self.output_gradient, self.groups = inputs, output_gradient, groups
        self.vertical, self.horizontal = map(AxisIndexMap, axes)
        self.kernel_height, self.kernel_width = (axis.kernel_size for axis in axes)
        self.tap_count = self.kernel_height * self.kernel_width
        _, self.height, self.width = output_gradient.shape
        # The bands fix the order of the sum, so their height depends only on shapes.
        heights = (n for n in range(1, self.height + 1) if self.height % n == 0 and n * self.width <= _BAND_POSITIONS)
        self.band_height = max(heights, default=1)

    def emit_panel(
        self,
        group: Int,
        first_plane: Int,
        plane_count: int,
        first_channel: Int,
        channel_count: int,
        locate_output: Callable[[Int, Int], MemoryRef],
        *,
        partitioned: bool = False,
    ) -> None:
        """Store one sample's gradient for some output planes and input channels at `locate_output(plane, index)`."""

        def locate_input(plane: Int, y: Int, x: Int, channel: Int, position: tuple[Int, Int]) -> MemoryRef:
            row, column = self.vertical.get_source(position[0], y), self.horizontal.get_source(position[1], x)
            channel += first_channel + LANES * self.groups.get_window_start(first_plane + plane)
            return self.inputs.locate(channel // LANES, row, column, group=group).select_lane(channel % LANES)

        def locate_gradient(plane: Int, position: tuple[Int, Int]) -> MemoryRef:
            return self.output_gradient.locate(first_plane + plane, *position, group=group)

        has_one_window = self.groups.window_size == self.groups.source_count
        shape = select_tile_shape(channel_count, plane_count if has_one_window else 1, single_slice=True)
        for band in loop(self.height // self.band_height):
            for planes in iterate_tiles(plane_count, shape.column_count):
                for channels in iterate_tiles(channel_count, shape.row_count, partitioned=partitioned):
                    for y, x in iterate_grid(self.kernel_height, self.kernel_width):
                        tap = y * self.kernel_width + x
                        emit_tile_product(
                            shape,
                            (channels, functools.partial(locate_input, planes[0], y, x)),
                            (planes, locate_gradient),
                            functools.partial(self._iterate_positions, band, y, x),
                            lambda channel, plane: locate_output(plane, channel * self.tap_count + tap),
                            accumulate=band > 0,
                        )

    def _iterate_positions(self, band: Int, y: Int, x: Int) -> Iterator[tuple[Int, Int]]:
        rows = IndexRange(band * self.band_height, (band + 1) * self.band_height)
        for row in loop(*self.vertical.clip_outputs(y, rows)):
            for column in loop(*self.horizontal.clip_outputs(x, IndexRange(0, self.width))):
                yield row, column
