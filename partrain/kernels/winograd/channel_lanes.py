"""Winograd's products with channel lanes: for each point, scalars of transformed tiles times vectors of weights."""

import functools
import math
from collections.abc import Callable, Iterator

from partrain.kernels.channel_lanes.pointwise_gradient import emit_batch_product
from partrain.kernels.channel_lanes.products import MAX_DEPTH, GradientProduct, Panel, WeightProduct
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums, load_partial_sums
from partrain.kernels.register_tile import select_streaming_tile
from partrain.kernels.tensors import PackedWeights, Tensor, count_blocks, divide_evenly
from partrain.kernels.transforms import transform_from_points
from partrain.kernels.winograd.tiling import TileProducts, WinogradTiling
from partrain_workers.staging.control import IndexRange, iterate_tiles, loop, loop_unrolled, partition_range
from partrain_workers.staging.indices import Int
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES

MIN_CHUNK_SIZE = 16
"""Each weight is used for at least this many tiles, so that weights can stream from the last cache level."""
_CHUNK_VECTORS = 4000
_MAX_STORED_VECTORS = 9216
"""The largest weight gradient that is stored for each sample: that of a 3x3 kernel with 128 channels."""


class ChannelLaneProducts:
    """As WinogradProducts. If `transposed`, `weight` is the transform of the transposed weight."""

    def __init__(
        self,
        program: ProgramBuilder,
        tiling: WinogradTiling,
        weight: PackedWeights,
        sources: LazyTensor,
        source_count: int,
        *,
        transposed: bool,
    ) -> None:
        self.program, self.tiling, self.weight, self.sources = program, tiling, weight, sources
        self.source_count, self.transposed = source_count, transposed

    def iterate(self, tile_rows: IndexRange | None) -> Iterator[TileProducts]:
        """Emit the loop over all planes of `tile_rows`. If that is None, partition the planes of all tiles."""
        tiling, weight, plane_count = self.tiling, self.weight, self.sources.shape.channels
        max_size = max(MIN_CHUNK_SIZE + 2, _CHUNK_VECTORS // (tiling.point_count * plane_count))
        chunk_size = divide_evenly(tiling.tile_count, max_size)
        depth = LANES * plane_count if self.program.layout.has_sample_order else None
        product = WeightProduct(weight, tiling.point_count, self.source_count, chunk_size, depth=depth)
        panel_size = product.shape.column_count
        points = self.program.create_tensor((tiling.point_count * plane_count, 1, chunk_size))
        products = self.program.create_tensor((tiling.point_count, panel_size, chunk_size))
        for first_tile, tile_count in tiling.iterate_chunks(tile_rows, chunk_size):
            _store_points(points, tiling, self.sources, first_tile, tile_count, is_input=not self.transposed)
            for planes in iterate_tiles(weight.block_count, panel_size, partitioned=tile_rows is None):
                for progress in product.emit_planes(planes, points, 0, products):
                    for column, slot in progress.iterate_share(len(planes), chunk_size):
                        with emit_as_prefetch():
                            yield TileProducts(planes[0] + column, first_tile + slot, None)
                for column in loop(len(planes)):
                    for slot in loop(tile_count):
                        tile = tiling.assume_valid(first_tile + slot)
                        yield TileProducts(planes[0] + column, tile, lambda point: products[point, column, slot])


def emit_channel_lane_winograd_weight_gradient(
    program: ProgramBuilder,
    label: Label,
    tiling: WinogradTiling,
    inputs: LazyTensor,
    output_gradient: LazyTensor,
    weight: PackedWeights,
) -> PartialSums | PackedWeights:
    """Emit the gradient of `weight`.

    The points' sums are inverted for each sample if it has enough tiles to repay that and few enough for the cache.
    Otherwise they are inverted once for the batch.
    """
    tile_count, point_count = tiling.tile_count, tiling.point_count
    input_count, plane_count = weight.inner_size // math.prod(tiling.kernel_size), weight.block_count
    input_points = program.create_tensor((point_count * count_blocks(input_count), 1, tile_count))
    if 32 <= tile_count <= 256 and weight.vector_count <= _MAX_STORED_VECTORS:
        gradient = PackedWeights(weight.channel_count, weight.inner_size, group_count=program.inputs.group_count)
        with program.emit_call(label):
            _store_points(input_points, tiling, inputs, 0, tile_count, is_input=True)
            _emit_sample_gradient(program, tiling, input_points, output_gradient, gradient)
        return load_partial_sums(gradient)

    gradient_points = program.create_tensor((point_count * plane_count, 1, tile_count))
    for points, values, is_input in ((input_points, inputs, True), (gradient_points, output_gradient, False)):
        with program.emit_call(label):
            planes = partition_range(values.shape.channels)
            for (point, plane, tile), value in tiling.transform_tiles(
                values, 0, tile_count, is_input=is_input, planes=planes
            ):
                points.buffer.store_nontemporal(
                    points.locate(point * values.shape.channels + planes.start + plane, 0, tile).offset, value
                )
    sums = emit_batch_product(program, label, input_points, gradient_points, input_count, weight.channel_count)
    gradient = PackedWeights(weight.channel_count, weight.inner_size)
    with program.emit_call(label, section=program.section_after_reduction):
        for plane in loop(*partition_range(plane_count)):
            _emit_inverse_transform(
                tiling, gradient, plane, lambda point, c: sums.locate_vector(plane, point * input_count + c).load()
            )
    return gradient


def _store_points(
    points: Tensor, tiling: WinogradTiling, values: LazyTensor, first_tile: Int, tile_count: Int, *, is_input: bool
) -> None:
    for (point, plane, tile), value in tiling.transform_tiles(values, first_tile, tile_count, is_input=is_input):
        points[point * values.shape.channels + plane, 0, tile] = value


def _emit_sample_gradient(
    program: ProgramBuilder,
    tiling: WinogradTiling,
    input_points: Tensor,
    output_gradient: LazyTensor,
    gradient: PackedWeights,
) -> None:
    tile_count, point_count, plane_count = tiling.tile_count, tiling.point_count, gradient.block_count
    input_count = gradient.inner_size // math.prod(tiling.kernel_size)
    panel_count = -(-plane_count // select_streaming_tile(min(input_count, LANES), plane_count).column_count)
    for panel in loop(*partition_range(panel_count)):
        product = GradientProduct(input_count, plane_count, Panel((0, panel), (1, panel_count)), is_paired=False)
        planes = product.output_planes
        gradient_points = program.create_tensor((point_count, product.output_plane_count, tile_count))
        sums = program.create_tensor((point_count, product.output_plane_count, input_count))
        for at, value in tiling.transform_tiles(output_gradient, 0, tile_count, is_input=False, planes=planes):
            gradient_points[at] = value
        for point in loop(point_count):
            for band in iterate_tiles(tile_count, divide_evenly(tile_count, MAX_DEPTH)):
                for progress in product.emit_terms(
                    functools.partial(loop_unrolled, len(band), 4),
                    lambda plane, n: input_points.locate(point * count_blocks(input_count) + plane, 0, band[0] + n),
                    lambda plane, n: gradient_points.locate(point, plane - planes.start, band[0] + n),
                    lambda plane, channel: sums.locate(point, plane - planes.start, channel),
                    accumulate=band[0] > 0,
                ):
                    for plane, n in progress.iterate_share(count_blocks(input_count), len(band)):
                        input_points.locate((point + 1) * count_blocks(input_count) + plane, 0, band[0] + n).prefetch()
        for plane in loop(*planes):
            _emit_inverse_transform(tiling, gradient, plane, lambda point, c: sums[point, plane - planes.start, c])


def _emit_inverse_transform(
    tiling: WinogradTiling, gradient: PackedWeights, plane: Int, read_sum: Callable[[Int, Int], Vector]
) -> None:
    """Store one plane of `gradient` from `read_sum(point, input channel)`."""
    height, width = tiling.kernel_size
    for channel in loop(gradient.inner_size // (height * width)):
        for y, x, value in transform_from_points(tiling.kernel_matrices, lambda point: read_sum(point, channel)):
            gradient.locate_vector(plane, (channel * height + y) * width + x).store(value)
