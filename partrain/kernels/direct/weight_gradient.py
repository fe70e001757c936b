"""The weight gradient of a direct convolution: output gradient times input, summed over samples and positions."""

import functools
from collections.abc import Iterator

from partrain.kernels.direct.index_map import AxisIndexMap
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums, emit_lane_reduction, iterate_transposed, load_partial_sums
from partrain.kernels.register_tile import CACHED_VECTOR_COUNT, RegisterTile, emit_tile_product, select_tile_shape
from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor, count_blocks
from partrain.shapes import WindowAxes
from partrain_workers.staging.control import (
    IndexRange,
    iterate_grid,
    iterate_tile_patterns,
    iterate_tiles,
    loop,
    loop_unrolled,
    partition_range,
    when,
)
from partrain_workers.staging.indices import Int, is_equal, min_index
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.target import LANES

_TRANSPOSED_CHANNEL_COUNT = 4 * LANES
"""The number of output channels whose gradient is transposed at a time."""


def emit_direct_weight_gradient(
    program: ProgramBuilder,
    label: Label,
    inputs: Tensor,
    output_gradient: LazyTensor,
    axes: WindowAxes,
    channel_group_count: int,
) -> PartialSums:
    """Emit the weight gradient by the method that takes fewer cycles per weight, as estimated from the shapes."""
    input_count, (output_count, height, width) = inputs.shape[0], output_gradient.shape
    tap_count = axes[0].kernel_size * axes[1].kernel_size
    sample_lane_cycles = height * width * (0.6 if input_count * output_count * tap_count < CACHED_VECTOR_COUNT else 0.8)
    stall_factor = max(1, 9 / (input_count * count_blocks(min(output_count, _TRANSPOSED_CHANNEL_COUNT))))
    product_cycles = stall_factor * program.sample_count * count_blocks(output_count) / output_count / 2
    channel_lane_cycles = height * width * (product_cycles + 4 / (input_count * tap_count))
    kernel = _WeightGradient(program, inputs, output_gradient, axes, channel_group_count)
    if channel_group_count > 1 or (sample_lane_cycles + 12 < channel_lane_cycles and kernel.horizontal.is_unrollable):
        return kernel.emit_with_sample_lanes(label)
    return kernel.emit_with_channel_lanes(label)


class _WeightGradient:
    """Both methods work through the output gradient in bands of rows, which stay in the cache."""

    def __init__(
        self,
        program: ProgramBuilder,
        inputs: Tensor,
        output_gradient: LazyTensor,
        axes: WindowAxes,
        channel_group_count: int,
    ) -> None:
        self.program, self.inputs, self.output_gradient = program, inputs, output_gradient
        self.vertical, self.horizontal = map(AxisIndexMap, axes)
        self.channel_group_count = channel_group_count
        channel_count, self.height, self.width = output_gradient.shape
        self.input_count, self.output_count = (n // channel_group_count for n in (inputs.shape[0], channel_count))
        self.kernel_height, self.kernel_width = (axis.kernel_size for axis in axes)
        self.inner_size = self.input_count * self.kernel_height * self.kernel_width
        self.band_height = min(self.height, max(1, 96 // self.width))

    def _iterate_bands(self) -> Iterator[IndexRange]:
        for band in loop(-(-self.height // self.band_height)):
            yield IndexRange(band * self.band_height, min_index(self.height, (band + 1) * self.band_height))

    def _get_inner_index(self, input_channel: Int, y: Int, x: Int) -> Int:
        return (input_channel * self.kernel_height + y) * self.kernel_width + x

    def _locate_input(self, channel: Int, y: Int, x: Int, row: Int, column: Int) -> MemoryRef:
        return self.inputs.locate(channel, self.vertical.get_source(row, y), self.horizontal.get_source(column, x))

    def emit_with_sample_lanes(self, label: Label) -> PartialSums:
        """Sum each sample in its own lane, and add the lanes last. No lane is idle when there are few channels."""
        program, gradient, kernel_width = self.program, self.output_gradient, self.kernel_width
        sums = program.create_tensor((gradient.shape.channels, self.inner_size))
        with program.emit_call(label):
            shape = select_tile_shape(
                self.output_count,
                self.input_count * kernel_width,
                program.stored_lane_count,
                column_multiple=kernel_width,
                vector_rows=True,
            )
            band = program.create_tensor((shape.row_count, self.band_height, self.width))
            inputs_per_tile = shape.column_count // kernel_width
            candidates = {
                "groups": self.channel_group_count > 1,
                "outputs": self.output_count > 1.5 * shape.row_count,
                "inputs": self.input_count > 1.5 * inputs_per_tile,
                "rows": True,
            }
            partitioned = next(name for name, is_long_enough in candidates.items() if is_long_enough)
            for group in loop(*partition_range(self.channel_group_count)) if partitioned == "groups" else [0]:
                for output_tile in iterate_tiles(
                    self.output_count, shape.row_count, partitioned=partitioned == "outputs"
                ):
                    outputs = [group * self.output_count + channel for channel in output_tile]
                    for rows in self._iterate_bands():
                        for index in loop(len(outputs)):
                            for row in loop(*rows):
                                for column in gradient.iterate_columns(IndexRange(0, self.width)):
                                    band[index, row - rows.start, column] = gradient.read(
                                        outputs[0] + index, row, column
                                    )
                        for inputs in iterate_tiles(
                            self.input_count, inputs_per_tile, partitioned=partitioned == "inputs"
                        ):
                            y_range = (
                                partition_range(self.kernel_height)
                                if partitioned == "rows"
                                else (0, self.kernel_height)
                            )
                            for y in loop(*y_range):
                                for first_lane in shape.iterate_slices():
                                    tile = RegisterTile(
                                        len(outputs), len(inputs) * kernel_width, first_lane, shape.lane_count
                                    )
                                    channels = [group * self.input_count + channel for channel in inputs]
                                    self._accumulate_band(tile, band, outputs, channels, y, rows)
                                    taps = [self._get_inner_index(c, y, x) for c in inputs for x in range(kernel_width)]
                                    tile.store(lambda i, j: sums.locate(outputs[i], taps[j]), accumulate=rows.start > 0)
        return emit_lane_reduction(program, label, gradient.shape.channels, self.inner_size, lambda *index: sums[index])

    def _accumulate_band(
        self, tile: RegisterTile, band: Tensor, outputs: list[Int], inputs: list[Int], y: Int, rows: IndexRange
    ) -> None:
        gradient, taps = self.output_gradient, range(self.kernel_width)
        prefetches = gradient.shape.size > CACHED_VECTOR_COUNT and gradient.column_period == 1

        def get_pattern(columns: range) -> list[bool]:
            return [self.horizontal.has_source(columns[0], x) for x in taps]

        for row in loop(*self.vertical.clip_outputs(y, rows)):
            for [column], has_source in iterate_tile_patterns(self.width, 1, get_pattern):
                for _ in when(prefetches and is_equal(inputs[0] + y + tile.first_lane, 0)):
                    with emit_as_prefetch():
                        for channel in outputs:
                            gradient.read(channel, row + self.band_height, column)
                tile.accumulate(
                    [band.locate(index, row - rows.start, column) for index in range(len(outputs))],
                    [self._locate_input(c, y, x, row, column) if has_source[x] else None for c in inputs for x in taps],
                )

    def emit_with_channel_lanes(self, label: Label) -> PartialSums:
        """Transpose the output gradient to one channel per lane, which makes the samples one more axis of the sum."""
        program, gradient = self.program, self.output_gradient
        sums = PackedWeights(self.output_count, self.inner_size, group_count=program.inputs.group_count)
        block_count = count_blocks(min(self.output_count, _TRANSPOSED_CHANNEL_COUNT))
        band = program.create_transposed_tensor((self.band_height, self.width, program.sample_count, block_count))
        with program.emit_call(label):
            for outputs in iterate_tiles(self.output_count, _TRANSPOSED_CHANNEL_COUNT):
                for rows in self._iterate_bands():
                    for row in loop(*rows):
                        for column in loop(self.width):
                            for block, sample, vector in iterate_transposed(
                                program, len(outputs), lambda index: gradient.read(outputs[0] + index, row, column)
                            ):
                                band[row - rows.start, column, sample, block] = vector
                    self._multiply_band(sums, band, outputs, rows)
        return load_partial_sums(sums)

    def _multiply_band(self, sums: PackedWeights, band: Tensor, outputs: list[Int], rows: IndexRange) -> None:
        def iterate_steps(y: Int, x: Int) -> Iterator[tuple[Int, Int, Int]]:
            for row in loop(*self.vertical.clip_outputs(y, rows)):
                for column in loop(*self.horizontal.clip_outputs(x, IndexRange(0, self.width))):
                    for sample in loop_unrolled(self.program.sample_count, 4):
                        yield row, column, sample

        shape = select_tile_shape(self.input_count, count_blocks(len(outputs)))
        for inputs in iterate_tiles(self.input_count, shape.row_count, partitioned=True):
            for y, x in iterate_grid(self.kernel_height, self.kernel_width):
                for blocks in iterate_tiles(count_blocks(len(outputs)), shape.column_count):
                    emit_tile_product(
                        shape,
                        (inputs, lambda c, step: self._locate_input(c, y, x, step[0], step[1]).select_lane(step[2])),
                        (blocks, lambda block, step: band.locate(step[0] - rows.start, step[1], step[2], block)),
                        functools.partial(iterate_steps, y, x),
                        lambda c, block: sums.locate_vector(
                            outputs[0] // LANES + block, self._get_inner_index(c, y, x)
                        ),
                        accumulate=rows.start > 0,
                    )
