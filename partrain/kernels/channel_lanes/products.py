"""The two blocked matrix products with channel lanes. Pointwise, unfolded and Winograd convolutions all use them.

Their operands have the axes [plane][0][position]. While one tile is computed, the operands of later ones are
prefetched, so that memory traffic overlaps arithmetic.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from partrain.kernels.register_tile import CACHED_VECTOR_COUNT, Progress, RegisterTile, select_streaming_tile
from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor, count_blocks, divide_evenly
from partrain_workers.staging.control import IndexRange, iterate_even_tiles, iterate_tiles, loop, loop_unrolled
from partrain_workers.staging.indices import Bool, Int, min_index
from partrain_workers.target import LANES

MAX_DEPTH = 128
"""The terms that a tile adds before it is stored: their vectors stay in the L1 cache. It fixes the order of sums."""


class WeightProduct:
    """products[point, plane, position] = Σ sources[point, channel, position] * weight[plane, point, channel].

    A point has `source_count` channels in whole planes of `sources`. If `is_paired`, the operands are bfloat16 pairs.
    `depth`, a multiple of 16, overrides the number of terms that are added before their sum is.
    """

    def __init__(
        self,
        weight: PackedWeights,
        point_count: int,
        source_count: int,
        position_count: int,
        *,
        depth: int | None = None,
        is_paired: bool = False,
    ) -> None:
        self.weight, self.point_count, self.source_count = weight, point_count, source_count
        self.position_count, self.is_paired = position_count, is_paired
        self.shape = select_streaming_tile(position_count, weight.block_count)
        self.depth = depth or LANES * divide_evenly(count_blocks(source_count), MAX_DEPTH // LANES)

    def emit_planes(
        self, planes: list[Int], sources: Tensor, first_position: Int, products: Tensor
    ) -> Iterator[Progress]:
        """Emit the products of `planes`, of which there are at most `shape.column_count`. Yields before each tile."""
        weight, point_stride = self.weight, self.weight.inner_size // self.point_count
        tile_count, block_count = -(-self.position_count // self.shape.row_count), -(-self.source_count // self.depth)
        prefetches_weights = weight.vector_count > CACHED_VECTOR_COUNT // 8 and tile_count > 1

        def iterate_terms(point: Int, block: list[Int], tile_index: Int, positions: list[Int]) -> Iterator[Int]:
            """Prefetch the next tile's sources, and this tile's share of the next block's weights."""
            is_last_tile = (tile_index + 1) // tile_count
            is_last_block = (point * block_count + block[0] // self.depth + 1) // (self.point_count * block_count)
            next_position = first_position + (positions[-1] + 1) * (1 - is_last_tile)
            next_plane = (point * count_blocks(self.source_count) + is_last_tile * count_blocks(len(block))) - (
                is_last_tile * is_last_block * (self.point_count * count_blocks(self.source_count))
            )
            share = -(-LANES // tile_count)
            next_weight = len(block) + tile_index * share + is_last_block * ((len(planes) - 1) * weight.inner_size)
            for channels in iterate_tiles(len(block), LANES):
                first = block[0] + channels[0]
                for row in range(self.shape.row_count):
                    sources.locate(next_plane + first // LANES, 0, next_position + row).prefetch()
                for plane in planes if prefetches_weights else ():
                    for line in range(share):
                        weight.locate_vector(plane, point * point_stride + first + next_weight + line).prefetch()
                for lane in loop_unrolled(len(channels), 8):
                    yield first + lane

        for point in loop(self.point_count):
            first_plane = point * count_blocks(self.source_count)
            for block in iterate_tiles(self.source_count, self.depth):
                for tile_index, positions in iterate_even_tiles(self.position_count, self.shape.row_count):
                    yield Progress(
                        (point * block_count + block[0] // self.depth) * tile_count + tile_index,
                        self.point_count * block_count * tile_count,
                    )
                    tile = RegisterTile(len(positions), len(planes), is_paired=self.is_paired)
                    for channel in iterate_terms(point, block, tile_index, positions):
                        source = functools.partial(sources.locate, first_plane + channel // LANES, 0)
                        tile.accumulate(
                            [source(first_position + position).select_lane(channel % LANES) for position in positions],
                            [weight.locate_vector(plane, point * point_stride + channel) for plane in planes],
                        )
                    tile.store(lambda i, j: products.locate(point, j, positions[i]), accumulate=block[0] > 0)


class Panel(NamedTuple):
    """The part `indices` of a weight gradient that is split into `counts` parts along its input and output planes."""

    indices: tuple[Int, Int]
    counts: tuple[int, int]


class GradientProduct:
    """sums[plane, channel] = Σ inputs[channel, term] * gradients[plane, term], for one `panel`.

    A panel consists of whole tiles, so its size varies by one tile. If `is_paired`, the operands are bfloat16 pairs.
    """

    def __init__(self, input_count: int, plane_count: int, panel: Panel, *, is_paired: bool) -> None:
        self.input_count, self.plane_count, self.is_paired = input_count, plane_count, is_paired
        self.shape = select_streaming_tile(min(input_count, LANES), plane_count)
        unit_counts = count_blocks(input_count), -(-plane_count // self.shape.column_count)
        self.input_planes, self.column_tiles = (
            IndexRange(index * unit_count // count, (index + 1) * unit_count // count)
            for index, count, unit_count in zip(*panel, unit_counts, strict=True)
        )
        self.input_plane_count, tile_count = (-(-a // b) for a, b in zip(unit_counts, panel.counts, strict=True))
        self.output_plane_count = min(plane_count, tile_count * self.shape.column_count)
        """With `input_plane_count`, the size of the largest panel."""
        start, stop = (tile * self.shape.column_count for tile in self.column_tiles)
        self.output_planes = IndexRange(start, min_index(stop, plane_count))

    def emit_terms[Term](
        self,
        iterate_terms: Callable[[], Iterator[Term]],
        locate_input: Callable[[Int, Term], MemoryRef],
        locate_gradient: Callable[[Int, Term], MemoryRef],
        locate_sum: Callable[[Int, Int], MemoryRef],
        *,
        accumulate: Bool,
    ) -> Iterator[Progress]:
        """Emit the sum over at most MAX_DEPTH terms, whose operands are located by plane. Yields before each tile."""
        rows_per_plane = -(-min(self.input_count, LANES) // self.shape.row_count)
        tile_count = -(-self.output_plane_count // self.shape.column_count) * self.input_plane_count * rows_per_plane
        planes: Sequence[Int]
        for planes in iterate_tiles(self.plane_count, self.shape.column_count, tiles=self.column_tiles):
            column_index = planes[0] // self.shape.column_count - self.column_tiles.start
            for channels in iterate_tiles(self.input_count, LANES, tiles=self.input_planes):
                plane = channels[0] // LANES
                first_tile = (column_index * self.input_plane_count + plane - self.input_planes.start) * rows_per_plane
                for row_index, lanes in iterate_even_tiles(len(channels), self.shape.row_count):
                    yield Progress(first_tile + row_index, tile_count)
                    tile = RegisterTile(len(lanes), len(planes), is_paired=self.is_paired)
                    for term in iterate_terms():
                        tile.accumulate(
                            [locate_input(plane, term).select_lane(lane) for lane in lanes],
                            [locate_gradient(column, term) for column in planes],
                        )
                    tile.store(lambda i, j: locate_sum(planes[j], channels[0] + lanes[i]), accumulate=accumulate)
