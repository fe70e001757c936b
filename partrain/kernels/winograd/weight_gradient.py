"""The Winograd weight gradient. The output gradient is transposed to channel lanes, so samples are a summed axis."""

import functools
import math
from collections.abc import Iterator, Sequence

from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums, iterate_transposed, load_partial_sums
from partrain.kernels.register_tile import CACHED_VECTOR_COUNT, emit_tile_product, select_tile_shape
from partrain.kernels.tensors import PackedWeights, count_blocks
from partrain.kernels.transforms import transform_from_points, transform_to_points
from partrain.kernels.winograd.tiling import WinogradTiling, create_patch_reader
from partrain_workers.staging.control import iterate_grid, iterate_tiles, loop, loop_unrolled, split_range, when
from partrain_workers.staging.indices import Int, is_equal, min_index, negate
from partrain_workers.staging.vectors import constant
from partrain_workers.target import LANES

_MAX_BLOCK_COUNT = 4
"""The number of blocks of output channels that are processed at a time."""


def emit_winograd_weight_gradient(
    program: ProgramBuilder, label: Label, tiling: WinogradTiling, inputs: LazyTensor, output_gradient: LazyTensor
) -> PartialSums:
    """Emit each group's weight gradient."""
    with program.emit_call(label):
        kernel = _WeightGradient(program, tiling, inputs, output_gradient)
        for outputs in iterate_tiles(output_gradient.shape.channels, _MAX_BLOCK_COUNT * LANES):
            for chunk in loop(kernel.chunk_count):
                kernel.accumulate_chunk(outputs, chunk)
    return load_partial_sums(kernel.weight_gradient)


class _WeightGradient:
    """Works through chunks of tiles and slices of input channels."""

    def __init__(
        self, program: ProgramBuilder, tiling: WinogradTiling, inputs: LazyTensor, output_gradient: LazyTensor
    ) -> None:
        self.program, self.tiling, self.inputs, self.output_gradient = program, tiling, inputs, output_gradient
        input_count, output_count = inputs.shape.channels, output_gradient.shape.channels
        block_count, point_count = min(count_blocks(output_count), _MAX_BLOCK_COUNT), tiling.point_count
        # Slices have at most 16 channels, and an even count of them partitions well.
        even_slice_count = 2 * count_blocks(-(-input_count // 2))
        self.slice_size = input_count if input_count < LANES else -(-input_count // even_slice_count)
        self.chunk_size = tiling.select_chunk_size(block_count * program.sample_count + self.slice_size, 8)
        self.chunk_count, self.slice_count = (
            -(-tiling.tile_count // self.chunk_size),
            -(-input_count // self.slice_size),
        )
        self.prefetches = inputs.shape.size + output_gradient.shape.size > CACHED_VECTOR_COUNT
        create_transposed = program.create_transposed_tensor
        self.transposed_tile = create_transposed((program.sample_count, *tiling.tile_size))
        self.gradient_points = create_transposed((point_count, self.chunk_size, program.sample_count, block_count))
        self.input_points = program.create_tensor((point_count, self.slice_size, self.chunk_size))
        # With one chunk, each slice is finished before the next begins, so they can share their sums.
        live_slice_count = self.slice_count if self.chunk_count > 1 else 1
        self.sums = create_transposed((point_count * live_slice_count, self.slice_size, block_count))
        inner_size = input_count * math.prod(tiling.kernel_size)
        self.weight_gradient = PackedWeights(output_count, inner_size, group_count=program.inputs.group_count)

    def accumulate_chunk(self, outputs: Sequence[Int], chunk: Int) -> None:
        """Add the products of one chunk of tiles for the channels `outputs`; after the last, transform back."""
        tiling, first_tile, block_count = self.tiling, chunk * self.chunk_size, count_blocks(len(outputs))
        tile_count = min_index(self.chunk_size, tiling.tile_count - first_tile)
        for slot in loop(tile_count):
            self._transform_gradient(outputs, tiling.assume_valid(first_tile + slot), slot)
        for inputs in iterate_tiles(self.inputs.shape.channels, self.slice_size, partitioned=True):
            slice_index = inputs[0] // self.slice_size
            first_sum = slice_index * tiling.point_count * (self.chunk_count > 1)
            for row in loop(len(inputs)):
                for slot in loop(tile_count):
                    origin = tiling.get_input_origin(tiling.assume_valid(first_tile + slot))
                    read = create_patch_reader(self.inputs, inputs[0] + row, origin)
                    for point, value in transform_to_points(tiling.input_matrices, read):
                        self.input_points[point, row, slot] = value
            for point in loop(tiling.point_count):
                if self.prefetches:
                    self._prefetch(outputs, slice_index, point, first_tile)
                self._emit_product(point, len(inputs), block_count, tile_count, first_sum, chunk)
            for _ in when(is_equal(chunk, self.chunk_count - 1)):
                for row, block in iterate_grid(len(inputs), block_count):
                    for y, x, value in transform_from_points(
                        tiling.kernel_matrices, lambda point: self.sums[first_sum + point, row, block]
                    ):
                        tap = ((inputs[0] + row) * tiling.kernel_size[0] + y) * tiling.kernel_size[1] + x
                        self.weight_gradient.locate_vector(outputs[0] // LANES + block, tap).store(value)

    def _prefetch(self, outputs: Sequence[Int], slice_index: Int, point: Int, first_tile: Int) -> None:
        """Prefetch one point's share of the next input slice and of the next chunk of the output gradient."""
        tiling, size, next_slice = self.tiling, self.chunk_size, slice_index + 1
        for index in loop(*split_range(self.slice_size * size, point, tiling.point_count)):
            channel = next_slice % self.slice_count * self.slice_size
            tile = first_tile + next_slice // self.slice_count * size
            tiling.prefetch(self.inputs, channel + index // size, tile + index % size, is_input=True)
        iteration, iteration_count = slice_index * tiling.point_count + point, self.slice_count * tiling.point_count
        for index in loop(*split_range(len(outputs) * size * (self.chunk_count > 1), iteration, iteration_count)):
            tiling.prefetch(self.output_gradient, outputs[0] + index // size, first_tile + size + index % size)

    def _transform_gradient(self, outputs: Sequence[Int], tile: Int, slot: Int) -> None:
        gradient, sample_count = self.output_gradient, self.program.sample_count
        top, left = self.tiling.get_output_origin(tile)
        for channels in iterate_tiles(len(outputs), LANES):
            first_channel = outputs[0] + channels[0]
            for y, x in iterate_grid(*self.tiling.tile_size):
                is_inside = (top + y < gradient.shape.height) & (left + x < gradient.shape.width)
                for _ in when(is_inside):
                    for _, sample, vector in iterate_transposed(
                        self.program, len(channels), lambda n: gradient.read(first_channel + n, top + y, left + x)
                    ):
                        self.transposed_tile[sample, y, x] = vector
                for _ in when(negate(is_inside)):
                    for lane in loop(sample_count):
                        self.transposed_tile[lane, y, x] = constant(0)
            for lane in loop(sample_count):
                for point, value in transform_to_points(
                    self.tiling.output_matrices, lambda y, x: self.transposed_tile[lane, y, x]
                ):
                    self.gradient_points[point, slot, lane, channels[0] // LANES] = value

    def _emit_product(
        self, point: Int, input_count: int, block_count: int, tile_count: Int, first_sum: Int, chunk: Int
    ) -> None:
        def iterate_steps() -> Iterator[tuple[Int, Int]]:
            for slot in loop(tile_count):
                for sample in loop_unrolled(self.program.sample_count, 4):
                    yield slot, sample

        shape = select_tile_shape(input_count, block_count)
        for rows in iterate_tiles(input_count, shape.row_count):
            for columns in iterate_tiles(block_count, shape.column_count):
                emit_tile_product(
                    shape,
                    (rows, lambda row, step: self.input_points.locate(point, row, step[0]).select_lane(step[1])),
                    (columns, lambda column, step: self.gradient_points.locate(point, *step, column)),
                    iterate_steps,
                    functools.partial(self.sums.locate, first_sum + point),
                    accumulate=chunk > 0,
                )
