"""Direct convolution and its input gradient. Sums run over channel, kernel row and kernel column."""

import functools
from collections.abc import Iterator

from partrain.kernels.channel_lanes.groups import ChannelGroups
from partrain.kernels.direct.index_map import AxisIndexMap, BorderPattern
from partrain.kernels.lazy_tensor import Block, Label
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.register_tile import RegisterTile, select_tile_shape
from partrain.kernels.tensors import PackedWeights, Tensor, count_blocks, divide_evenly
from partrain.shapes import Size, WindowAxes
from partrain_workers.staging.control import (
    IndexRange,
    iterate_tile_patterns,
    iterate_tiles,
    loop,
    partition_range,
)
from partrain_workers.staging.indices import Int
from partrain_workers.staging.lanes import transpose
from partrain_workers.staging.vectors import Vector, constant
from partrain_workers.target import LANES

_MAX_BAND_POSITIONS = 224
_MAX_DEPTH = 320
"""The terms that a tile adds before it is stored, unless one plane has more. It fixes the order of the sum."""


def emit_weight_transpose(
    program: ProgramBuilder, label: Label, weight: PackedWeights, input_count: int
) -> PackedWeights:
    """Emit, once per step, the weight with its `input_count` input channels in the lanes."""
    tap_count = weight.inner_size // input_count
    transposed = PackedWeights(input_count, weight.channel_count * tap_count)
    with program.emit_call(label, section=Section.PREPARATION):
        for inputs in iterate_tiles(input_count, LANES, partitioned=True):
            for outputs in iterate_tiles(weight.channel_count, LANES):
                for tap in loop(tap_count):
                    rows = [weight.locate_vector(outputs[0] // LANES, c * tap_count + tap).load() for c in inputs]
                    columns = transpose(rows + [constant(0)] * (LANES - len(rows)))
                    for channel, vector in zip(outputs, columns, strict=False):
                        transposed.locate_vector(inputs[0] // LANES, channel * tap_count + tap).store(vector)
    return transposed


class ChannelLaneConvolution:
    """Produces `groups.channel_count` channels from `sources`, in blocks of a few planes by a band of rows.

    If `transposed`, `sources` is the output gradient, and `weight` and `groups` are transposed.
    """

    def __init__(
        self,
        program: ProgramBuilder,
        weight: PackedWeights,
        sources: Tensor,
        axes: WindowAxes,
        groups: ChannelGroups,
        *,
        transposed: bool,
    ) -> None:
        self.program, self.weight, self.sources, self.groups = program, weight, sources, groups
        self.vertical, self.horizontal = (AxisIndexMap(axis, transposed) for axis in axes)
        self.tap_count = axes[0].kernel_size * axes[1].kernel_size

    def read(self, plane: Int, row: Int, column: Int) -> Vector:
        """Emit a load from the current block."""
        return self.band[plane - self.first_plane, row - self.first_row, column]

    def iterate_blocks(self, window: Size) -> Iterator[Block]:
        """Emit the loop over blocks, whose height is a multiple of `window[0]`."""
        horizontal, plane_count, source_count = self.horizontal, self.weight.block_count, self.groups.window_size
        height, width = self.vertical.position_count, horizontal.position_count
        heights = [n for n in range(window[0], height + 1, window[0]) if height % n == 0]
        band_height = max((n for n in heights if n * width <= _MAX_BAND_POSITIONS), default=window[0])
        band_count = height // band_height
        stride = horizontal.axis.stride if horizontal.transposed and horizontal.is_unrollable else 1
        shape = select_tile_shape(
            width if horizontal.is_unrollable else 1,
            plane_count if source_count == self.groups.source_count else 1,
            row_multiple=stride,
            single_slice=True,
        )
        depth = LANES * divide_evenly(count_blocks(source_count), max(1, _MAX_DEPTH // (LANES * self.tap_count)))
        depth = source_count if self.program.layout.has_sample_order else depth
        self.band = self.program.create_tensor((shape.column_count, band_height, width))
        by_bands = band_count >= 4 or band_count * shape.column_count >= plane_count
        for band in loop(*partition_range(band_count)) if by_bands else loop(band_count):
            for planes in iterate_tiles(plane_count, shape.column_count, partitioned=not by_bands):
                self.first_plane, self.first_row = planes[0], band * band_height
                for sources in iterate_tiles(source_count, depth):
                    for row in loop(band_height):
                        for columns, pattern in iterate_tile_patterns(
                            width, shape.row_count, horizontal.get_border_pattern
                        ):
                            self._emit_tile(planes, sources, row, columns, pattern)
                rows = IndexRange(self.first_row, self.first_row + band_height)
                yield Block(IndexRange(planes[0], planes[-1] + 1), rows, IndexRange(0, width))

    def _emit_tile(
        self, planes: list[Int], sources: list[Int], row: Int, columns: list[Int], pattern: BorderPattern
    ) -> None:
        """Add the terms of the channels `sources` of the window to some `columns` of the band's `row`."""
        tile, kernel_width = RegisterTile(len(columns), len(planes)), self.horizontal.axis.kernel_size
        for channels in iterate_tiles(len(sources), LANES):
            first_channel = sources[0] + channels[0]
            source_plane = self.groups.get_window_start(planes[0]) + first_channel // LANES
            for lane in loop(len(channels)):
                for y, source_row in self.vertical.iterate_taps(self.first_row + row):
                    locate_source = functools.partial(self.sources.locate, source_plane, source_row)
                    first_tap = (first_channel + lane) * self.tap_count + y * kernel_width
                    for x, source_columns in self.horizontal.iterate_tile_taps(columns, pattern):
                        tile.accumulate(
                            [None if at is None else locate_source(at).select_lane(lane) for at in source_columns],
                            [self.weight.locate_vector(plane, first_tap + x) for plane in planes],
                        )
        tile.store(lambda i, j: self.band.locate(j, row, columns[i]), accumulate=sources[0] > 0)
