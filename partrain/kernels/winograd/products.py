"""The products behind the output and the input gradient: the transformed weight times a chunk of transformed tiles."""

import functools
from collections.abc import Iterator

from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.register_tile import CACHED_VECTOR_COUNT, emit_tile_product, select_tile_shape
from partrain.kernels.tensors import MemoryRef, PackedWeights, count_blocks
from partrain.kernels.transforms import transform_to_points
from partrain.kernels.winograd.tiling import TileProducts, WinogradTiling
from partrain_workers.staging.control import (
    IndexRange,
    iterate_tiles,
    loop,
    loop_unrolled,
    partition_range,
    split_range,
)
from partrain_workers.staging.indices import Int
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.target import LANES


def emit_weight_transform(
    program: ProgramBuilder, label: Label, weight: PackedWeights, tiling: WinogradTiling
) -> PackedWeights:
    """Emit G g once per step, with the inner axes [point][input channel]."""
    kernel_height, kernel_width = tiling.kernel_size
    input_count = weight.inner_size // (kernel_height * kernel_width)
    point_stride = input_count | 1
    transformed = PackedWeights(weight.channel_count, tiling.point_count * point_stride)
    with program.emit_call(label, section=Section.PREPARATION):
        for block in loop(weight.block_count):
            for channel in loop(*partition_range(input_count)):
                for point, value in transform_to_points(
                    tiling.kernel_matrices,
                    lambda y, x: weight.locate_vector(block, (channel * kernel_height + y) * kernel_width + x).load(),
                ):
                    transformed.locate_vector(block, point * point_stride + channel).store(value)
    return transformed


class WinogradProducts:
    """Multiplies `sources` by the transformed `weight`, or by its transpose, to give `channel_count` channels.

    During the products it prefetches the consumer's addresses, the next tiles and the next weights.
    """

    def __init__(
        self,
        program: ProgramBuilder,
        tiling: WinogradTiling,
        weight: PackedWeights,
        sources: LazyTensor,
        channel_count: int,
        *,
        transposed: bool,
    ) -> None:
        self.tiling, self.weight, self.sources = tiling, weight, sources
        self.channel_count, self.transposed = channel_count, transposed
        self.source_count, self.point_stride = sources.shape.channels, weight.inner_size // tiling.point_count
        # If the samples fill only half a vector, two adjacent tiles fill a whole one.
        self.tiles_per_vector = LANES // program.stored_lane_count
        self.chunk_size = tiling.select_chunk_size(self.source_count + LANES, 6, self.tiles_per_vector)
        self.points = program.create_tensor((tiling.point_count, self.source_count, self.chunk_size))
        self.products = program.create_tensor((tiling.point_count, min(channel_count, LANES), self.chunk_size))

    def iterate(self, tile_rows: IndexRange | None) -> Iterator[TileProducts]:
        """Emit the loop over all channels of `tile_rows`. If that is None, partition the channels of all tiles."""
        tiling = self.tiling
        for first_tile, tile_count in tiling.iterate_chunks(tile_rows, self.chunk_size):
            for at, value in tiling.transform_tiles(self.sources, first_tile, tile_count, is_input=not self.transposed):
                self.points[at] = value
            for channels in iterate_tiles(self.channel_count, LANES, partitioned=tile_rows is None):
                for point in loop(tiling.point_count):
                    yield from self._prefetch_activations(channels, point, first_tile)
                    self._emit_product(channels, point)
                for row in loop(len(channels)):
                    for slot in loop(tile_count):
                        tile = tiling.assume_valid(first_tile + slot)
                        yield TileProducts(channels[0] + row, tile, lambda point: self.products[point, row, slot])

    def _emit_product(self, channels: list[Int], point: Int) -> None:
        def locate_weight(row: Int, source: Int) -> MemoryRef:
            output, input_ = (source, channels[0] + row) if self.transposed else (channels[0] + row, source)
            return self.weight.locate_scalar(output, point * self.point_stride + input_)

        step = self.tiles_per_vector
        shape = select_tile_shape(len(channels), self.chunk_size // step)
        for rows in iterate_tiles(len(channels), shape.row_count):
            self._prefetch_weights(channels, rows, point + 2)
            for columns in iterate_tiles(self.chunk_size // step, shape.column_count):
                emit_tile_product(
                    shape,
                    (rows, locate_weight),
                    (columns, lambda column, source: self.points.locate(point, source, column * step)),
                    functools.partial(loop_unrolled, self.source_count, 2),
                    lambda row, column: self.products.locate(point, row, column * step),
                )

    def _prefetch_weights(self, channels: list[Int], rows: list[Int], point: Int) -> None:
        if self.weight.vector_count > CACHED_VECTOR_COUNT // 2:
            for line in loop_unrolled(count_blocks(self.source_count * len(rows)), 4):
                if self.transposed:
                    block, input_ = line // len(rows), channels[0] + rows[0] + line % len(rows)
                else:
                    block, input_ = channels[0] // LANES, rows[0] * self.source_count // LANES + line
                self.weight.buffer.prefetch(self.weight.locate_vector(block, point * self.point_stride + input_).offset)

    def _prefetch_activations(self, channels: list[Int], point: Int, first_tile: Int) -> Iterator[TileProducts]:
        tiling, size = self.tiling, self.chunk_size
        product_count = self.channel_count * tiling.tile_count * tiling.point_count
        if self.sources.shape.size + product_count // 2 > CACHED_VECTOR_COUNT:
            iteration = channels[0] // LANES * tiling.point_count + point
            iteration_count = count_blocks(self.channel_count) * tiling.point_count
            next_count = self.source_count * size * (tiling.tile_count > size)
            for index in loop(*split_range(next_count, iteration, iteration_count)):
                next_tile = first_tile + size + index % size
                tiling.prefetch(self.sources, index // size, next_tile, is_input=not self.transposed)
            for index in loop(*split_range(len(channels) * size, point, tiling.point_count)):
                with emit_as_prefetch():
                    yield TileProducts(channels[0] + index // size, first_tile + index % size, None)
