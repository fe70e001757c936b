"""A pointwise convolution: one band of positions at a time, by Strassen's algorithm or in bfloat16 where that pays."""

from collections.abc import Iterator

from partrain.kernels import strassen
from partrain.kernels.channel_lanes.products import WeightProduct
from partrain.kernels.dense import DEPTH_BLOCK
from partrain.kernels.lazy_tensor import Block, Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.register_tile import Progress
from partrain.kernels.strassen import Strassen
from partrain.kernels.tensors import PackedWeights, Tensor, count_blocks, divide_evenly
from partrain.shapes import Size
from partrain_workers.staging.bfloat16 import pack_pair
from partrain_workers.staging.control import IndexRange, iterate_grid, iterate_tiles, loop, partition_range
from partrain_workers.staging.indices import Int, min_index
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.staging.vectors import Vector, where
from partrain_workers.target import LANES

_MAX_BAND_POSITIONS = 224


class PointwiseConvolution:
    """Produces `weight.channel_count` channels from `sources`, in blocks of a few planes by a band of rows.

    `sources` are computed into a buffer band by band, unless the product can read them where they are stored.
    """

    def __init__(self, program: ProgramBuilder, label: Label, weight: PackedWeights, sources: LazyTensor) -> None:
        self.program, self.sources, self.strassen = program, sources, Strassen()
        self.is_paired = program.uses_bfloat16 and weight.inner_size > LANES
        if self.is_paired:
            weight = _emit_weight_pairs(program, label, weight)
        elif not program.layout.has_sample_order:
            position_count = self._select_band_height(1) * sources.shape.width
            self.strassen = Strassen.select(position_count, weight.inner_size, weight.channel_count)
        self.weight = _emit_weight_transform(program, label, weight, self.strassen)
        self.source_count = self.weight.inner_size // self.strassen.point_count

    def _select_band_height(self, multiple: int) -> int:
        _, height, width = self.sources.shape
        return multiple * divide_evenly(height // multiple, max(1, _MAX_BAND_POSITIONS // (width * multiple)))

    def read(self, plane: Int, row: Int, column: Int) -> Vector:
        """Emit a load from the current block."""
        position = (row - self.first_row) * self.sources.shape.width + column
        return self.band[self.part, plane - self.first_plane, position]

    def iterate_blocks(self, window: Size) -> Iterator[Block]:
        """Emit the loop over blocks, whose height is a multiple of `window[0]`."""
        (_, height, width), plane_count = self.sources.shape, self.weight.block_count
        part_count, point_count = self.strassen.part_count, self.strassen.point_count
        band_height = self._select_band_height(window[0])
        band_count, position_count = -(-height // band_height), band_height * width
        tile_count = -(-position_count // part_count)
        depth = DEPTH_BLOCK if self.program.layout.has_sample_order else None
        product = WeightProduct(
            self.weight, point_count, self.source_count, tile_count, depth=depth, is_paired=self.is_paired
        )
        panel_size = product.shape.column_count
        is_in_place = self.sources.tensor and part_count == 1 and not self.is_paired
        points = self.program.create_tensor((point_count * count_blocks(self.source_count), 1, tile_count))
        products = self.band = self.program.create_tensor((point_count, panel_size, tile_count))
        if part_count > 1:
            self.band = self.program.create_tensor((part_count, panel_size, tile_count * part_count))
        panel_count = -(-plane_count // panel_size)
        by_bands = band_count >= min(4, panel_count)
        for band in loop(*partition_range(band_count)) if by_bands else loop(band_count):
            # A short last band starts earlier, and its block omits the rows that it repeats.
            self.first_row = min_index(band * band_height, height - band_height)
            first_position = self.first_row * width
            if not is_in_place:
                self._pack_band(points, position_count)
            for planes in iterate_tiles(plane_count, panel_size, partitioned=not by_bands):
                operands = (self.sources.stored, first_position) if is_in_place else (points, 0)
                for progress in product.emit_planes(planes, *operands, products):
                    if window == (1, 1):
                        yield from self._prefetch_outputs(progress, planes, position_count)
                    index = planes[0] // panel_size * progress.tile_count + progress.tile_index
                    if band_count > 1:
                        self._prefetch_next_band(Progress(index, panel_count * progress.tile_count), band_height)
                for column, tile in iterate_grid(len(planes), tile_count) if part_count > 1 else ():
                    for offset, part, value in self.strassen.invert(
                        strassen.OUTPUTS, lambda point: products[point, column, tile]
                    ):
                        self.band[part, column, tile * part_count + offset] = value
                for self.part in loop(part_count):
                    self.first_plane = self.part * plane_count + planes[0]
                    yield Block(
                        IndexRange(self.first_plane, self.first_plane + len(planes)),
                        IndexRange(band * band_height, self.first_row + band_height),
                        IndexRange(0, width),
                    )

    def _pack_band(self, points: Tensor, position_count: int) -> None:
        plane_count, part_count = count_blocks(self.source_count), self.strassen.part_count
        source_plane_count, _, width = self.sources.shape

        def read(plane: Int, position: Int) -> Vector:
            return self.sources.read_flat(plane, self.first_row * width + min_index(position, position_count - 1))

        for plane, tile in iterate_grid(plane_count, points.shape[-1]):
            if self.is_paired:
                # The weights of a plane past the last are 0.
                second_plane = min_index(2 * plane + 1, source_plane_count - 1)
                points[plane, 0, tile] = pack_pair(read(2 * plane, tile), read(second_plane, tile))
                continue
            for point, value in self.strassen.transform(
                strassen.INPUTS, lambda offset, part: read(part * plane_count + plane, tile * part_count + offset)
            ):
                points[point * plane_count + plane, 0, tile] = value
                if part_count > 1:
                    # There are more streams than the hardware prefetcher tracks.
                    points.locate(point * plane_count + plane, 0, tile + 2).prefetch()

    def _prefetch_outputs(self, progress: Progress, planes: list[Int], position_count: int) -> Iterator[Block]:
        """Have the consumer prefetch what it will read and write for `planes`."""
        width = self.sources.shape.width
        for index, position in progress.iterate_share(self.strassen.part_count * len(planes), position_count):
            plane = index // len(planes) * self.weight.block_count + planes[0] + index % len(planes)
            row, column = self.first_row + position // width, position % width
            with emit_as_prefetch():
                yield Block.create((plane, row, column))

    def _prefetch_next_band(self, progress: Progress, band_height: int) -> None:
        plane_count, _, width = self.sources.shape
        for plane, position in progress.iterate_share(plane_count, band_height * width):
            with emit_as_prefetch():
                self.sources.read_flat(plane, (self.first_row + band_height) * width + position)


def emit_taps_first(program: ProgramBuilder, label: Label, weight: PackedWeights, input_count: int) -> PackedWeights:
    """Emit, once per step, the weight with the inner axes [tap][input channel], which unfolded inputs have."""
    if weight.inner_size == input_count:
        return weight
    reordered, tap_count = PackedWeights(weight.channel_count, weight.inner_size), weight.inner_size // input_count
    with program.emit_call(label, section=Section.PREPARATION):
        for plane in loop(*partition_range(weight.block_count)):
            for channel, tap in iterate_grid(input_count, tap_count):
                vector = weight.locate_vector(plane, channel * tap_count + tap).load()
                reordered.locate_vector(plane, tap * input_count + channel).store(vector)
    return reordered


def _emit_weight_transform(
    program: ProgramBuilder, label: Label, weight: PackedWeights, algorithm: Strassen
) -> PackedWeights:
    """Emit, once per step, the weight of each point. Its inner axes are [point][input channel]."""
    if algorithm.part_count == 1:
        return weight
    input_count = weight.inner_size // algorithm.part_count
    transformed = PackedWeights(weight.channel_count // algorithm.part_count, algorithm.point_count * input_count)
    plane_count = transformed.block_count
    with program.emit_call(label, section=Section.PREPARATION):
        for plane in loop(*partition_range(plane_count)):
            for channel in loop(input_count):
                for point, value in algorithm.transform(
                    strassen.WEIGHTS,
                    lambda i, j: weight.locate_vector(j * plane_count + plane, i * input_count + channel).load(),
                ):
                    transformed.locate_vector(plane, point * input_count + channel).store(value)
    return transformed


def _emit_weight_pairs(program: ProgramBuilder, label: Label, weight: PackedWeights) -> PackedWeights:
    """Emit, once per step, the weight in bfloat16. Input channels that are one plane apart form a pair."""
    input_count = weight.inner_size
    pairs = PackedWeights(weight.channel_count, LANES * -(-input_count // (2 * LANES)))
    with program.emit_call(label, section=Section.PREPARATION):
        for plane in loop(*partition_range(weight.block_count)):
            for index in loop(pairs.inner_size):
                first = index + index // LANES * LANES
                halves = (
                    where(
                        channel < input_count,
                        weight.locate_vector(plane, min_index(channel, input_count - 1)).load(),
                        0,
                    )
                    for channel in (first, first + LANES)
                )
                pairs.locate_vector(plane, index).store(pack_pair(*halves))
    return pairs
