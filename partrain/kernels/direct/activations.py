"""The output and the input gradient of a direct convolution. Sums run over channel, kernel row and kernel column."""

from collections.abc import Iterator

from partrain.kernels.direct.index_map import AxisIndexMap, BorderPattern
from partrain.kernels.lazy_tensor import Block
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.register_tile import CACHED_VECTOR_COUNT, RegisterTile, TileShape, select_tile_shape
from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor
from partrain.shapes import Size, WindowAxes
from partrain_workers.staging.control import IndexRange, iterate_tile_patterns, iterate_tiles, loop, partition_range
from partrain_workers.staging.indices import Int
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES

MAX_BAND_HEIGHT = 4


class DirectConvolution:
    """Produces `channel_count` channels from `sources`, in blocks of a few channels by a band of rows.

    If `transposed`, `sources` is the output gradient and the result is the input gradient. Channels are divided into
    `channel_group_count` independent groups.
    """

    def __init__(
        self,
        program: ProgramBuilder,
        weight: PackedWeights,
        sources: Tensor,
        channel_count: int,
        axes: WindowAxes,
        channel_group_count: int,
        *,
        transposed: bool,
    ) -> None:
        self.program, self.weight, self.sources, self.transposed = program, weight, sources, transposed
        self.vertical, self.horizontal = (AxisIndexMap(axis, transposed) for axis in axes)
        self.channel_group_count = channel_group_count
        self.channels_per_group = channel_count // channel_group_count
        self.sources_per_group = sources.shape[0] // channel_group_count

    def read(self, channel_index: Int, row: Int, column: Int) -> Vector:
        """Emit a load from the current block."""
        return self.band[channel_index - self.first_channel, row - self.first_row, column]

    def iterate_blocks(self, window: Size) -> Iterator[Block]:
        """Emit the loop over blocks, which are `window[0]` rows high."""
        band_height, width, is_unrolled = window[0], self.horizontal.position_count, self.horizontal.is_unrollable
        lane_count, channel_count = self.program.stored_lane_count, self.channels_per_group
        # Input columns one stride apart use the same taps. So must tiles, and the columns that share a register.
        multiple = self.horizontal.axis.stride * LANES // lane_count if self.transposed and is_unrolled else 1
        tile = select_tile_shape(
            channel_count,
            width if is_unrolled else 1,
            lane_count,
            aligned=not self.transposed,
            column_multiple=multiple,
        )
        self.band = self.program.create_tensor((tile.row_count, band_height, width))
        band_count = self.vertical.position_count // band_height
        prefetches = window == (1, 1) and channel_count * band_count * width > CACHED_VECTOR_COUNT
        is_grouped = self.channel_group_count > 1
        by_bands = not is_grouped and band_count * tile.row_count >= channel_count
        for channel_group in loop(*partition_range(self.channel_group_count)) if is_grouped else [0]:
            for band in loop(*partition_range(band_count)) if by_bands else loop(band_count):
                for channels in iterate_tiles(channel_count, tile.row_count, partitioned=not (by_bands or is_grouped)):
                    self.first_channel, self.first_row = channel_group * channel_count + channels[0], band * band_height
                    channel_range = IndexRange(self.first_channel, self.first_channel + len(channels))
                    for row in loop(band_height):
                        for columns, pattern in iterate_tile_patterns(
                            width, tile.column_count, self.horizontal.get_border_pattern
                        ):
                            if prefetches:
                                with emit_as_prefetch():
                                    next_rows = IndexRange(band + 1, band + 2)
                                    yield Block(channel_range, next_rows, IndexRange(columns[0], columns[-1] + 1))
                            self._emit_tile(channel_group, channels, row, columns, pattern, tile)
                    rows = IndexRange(self.first_row, self.first_row + band_height)
                    yield Block(channel_range, rows, IndexRange(0, width))

    def _emit_tile(
        self,
        channel_group: Int,
        channels: list[Int],
        row: Int,
        columns: list[Int],
        pattern: BorderPattern,
        shape: TileShape,
    ) -> None:
        def locate_weight(channel: Int, source: Int, y: Int, x: Int) -> MemoryRef:
            output_channel, input_channel = (source, channel) if self.transposed else (channel, source)
            output_channel += channel_group * (self.weight.channel_count // self.channel_group_count)
            tap = (input_channel * self.vertical.axis.kernel_size + y) * self.horizontal.axis.kernel_size + x
            return self.weight.locate_scalar(output_channel, tap)

        for first_lane in shape.iterate_slices():
            tile = RegisterTile(len(channels), len(columns), first_lane, shape.lane_count)
            for source in loop(self.sources_per_group):
                source_channel = channel_group * self.sources_per_group + source
                for y, source_row in self.vertical.iterate_taps(self.first_row + row):
                    for x, source_columns in self.horizontal.iterate_tile_taps(columns, pattern):
                        values = [
                            None if column is None else self.sources.locate(source_channel, source_row, column)
                            for column in source_columns
                        ]
                        tile.accumulate([locate_weight(channel, source, y, x) for channel in channels], values)
            tile.store(lambda i, j: self.band.locate(i, row, columns[j]))
