"""The inverse transforms: the output one tile at a time, and the input gradient one patch at a time."""

from collections.abc import Iterator

from partrain.kernels.layouts import SAMPLE_LANES
from partrain.kernels.lazy_tensor import Block, Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.tensors import PackedWeights, Tensor, count_blocks
from partrain.kernels.transforms import transform_from_points
from partrain.kernels.winograd.channel_lanes import ChannelLaneProducts
from partrain.kernels.winograd.products import WinogradProducts
from partrain.kernels.winograd.tiling import WinogradTiling
from partrain.shapes import Shape, Size
from partrain_workers.staging.control import IndexRange, VectorVariable, iterate_grid, loop, partition_range, when
from partrain_workers.staging.indices import Int, is_in_range, max_index, min_index
from partrain_workers.staging.memory import StackArray
from partrain_workers.staging.vectors import Vector, constant
from partrain_workers.target import LANES


def _create_products(
    program: ProgramBuilder,
    tiling: WinogradTiling,
    weight: PackedWeights,
    sources: LazyTensor,
    channel_counts: Size,
    *,
    transposed: bool,
) -> WinogradProducts | ChannelLaneProducts:
    """Return the layout's products. `channel_counts` are those of `sources` and of the result."""
    if program.layout == SAMPLE_LANES:
        return WinogradProducts(program, tiling, weight, sources, channel_counts[1], transposed=transposed)
    return ChannelLaneProducts(program, tiling, weight, sources, channel_counts[0], transposed=transposed)


class WinogradConvolution:
    """Produces the output from `inputs` and the transformed `weight`. A block is one tile of one channel."""

    def __init__(
        self,
        program: ProgramBuilder,
        tiling: WinogradTiling,
        weight: PackedWeights,
        inputs: LazyTensor,
        input_count: int,
    ) -> None:
        self.channel_counts = input_count, weight.channel_count
        self.program, self.tiling, self.weight, self.inputs = program, tiling, weight, inputs

    def read(self, channel_index: Int, row: Int, column: Int) -> Vector:
        """Emit a load from the current tile."""
        return self.tile.load(((row - self.origin[0]) * self.tiling.tile_size[1] + column - self.origin[1]) * LANES)

    def iterate_blocks(self, window: Size) -> Iterator[Block]:
        """Emit the loop over tiles, whose size must be a multiple of `window`."""
        tiling, weight, (height, width) = self.tiling, self.weight, self.tiling.tile_size
        products = _create_products(self.program, tiling, weight, self.inputs, self.channel_counts, transposed=False)
        by_rows = tiling.grid_size[0] >= min(4, 2 * weight.block_count) and tiling.tile_count > 8
        for channel, tile, read_point in products.iterate(partition_range(tiling.grid_size[0]) if by_rows else None):
            self.origin, self.tile = tiling.get_output_origin(tile), StackArray(height * width * LANES)
            for y, x, value in transform_from_points(tiling.output_matrices, read_point) if read_point else ():
                self.tile.store((y * width + x) * LANES, value)
            rows, columns = (
                IndexRange(
                    start, min_index(start + side, axis.output_size) if axis.output_size % side else start + side
                )
                for start, side, axis in zip(self.origin, tiling.tile_size, tiling.axes, strict=True)
            )
            yield Block(IndexRange(channel, channel + 1), rows, columns)


def emit_winograd_input_gradient(
    program: ProgramBuilder,
    label: Label,
    tiling: WinogradTiling,
    weight: PackedWeights,
    output_gradient: LazyTensor,
    output_count: int,
    shape: Shape,
) -> Tensor:
    """Emit the input gradient, of `shape`, from `output_count` channels.

    Each tile adds a patch that overlaps those above it and to its left.
    """
    gradient, vertical = program.create_activation(shape), tiling.axes[0]
    row_stride = tiling.tile_size[0] * vertical.stride
    shared_rows, shared_columns = (axis.kernel_size - axis.stride for axis in tiling.axes)
    with program.emit_call(label):
        tile_rows, rows = None, IndexRange(0, shape.height)
        if tiling.grid_size[0] > 4 * (count_blocks(shape.channels) - 1):
            # A work item owns some rows, and so recomputes the tiles above whose patches extend into them.
            start, stop = partition_range(-(-(shape.height + vertical.padding) // row_stride))
            first_row, stop_row = start * row_stride - vertical.padding, stop * row_stride - vertical.padding
            rows = IndexRange(max_index(0, first_row), min_index(shape.height, stop_row))
            tile_rows = IndexRange(
                max_index(0, start + -shared_rows // row_stride), min_index(stop, tiling.grid_size[0])
            )
        products = _create_products(
            program, tiling, weight, output_gradient, (output_count, shape.channels), transposed=True
        )
        for channel, tile, read_point in products.iterate(tile_rows):
            if not read_point:
                tiling.prefetch(LazyTensor.from_tensor(gradient, label), channel, tile, is_input=True)
                continue
            (top, left), origin = tiling.get_output_origin(tile), tiling.get_input_origin(tile)
            for y, x, value in transform_from_points(tiling.input_matrices, read_point):
                row, column = origin[0] + y, origin[1] + x
                for _ in when((row >= rows.start) & (row < rows.stop) & is_in_range(column, shape.width)):
                    total = VectorVariable(value)
                    for _ in when(((y < shared_rows) & (top > 0)) | ((x < shared_columns) & (left > 0))):
                        total.set(value + gradient[channel, row, column])
                    gradient[channel, row, column] = total.get()

        # If outputs were cropped, the last inputs may be in no patch.
        last_top, last_left = tiling.get_input_origin(tiling.tile_count - 1)
        covered_height = last_top + tiling.vertical.inputs.column_count
        covered_width = last_left + tiling.horizontal.inputs.column_count
        for _ in when((covered_height < shape.height) | (covered_width < shape.width)):
            for channel in loop(*partition_range(gradient.shape[0])):
                for row, column in iterate_grid(shape.height, shape.width):
                    for _ in when((row >= covered_height) | (column >= covered_width)):
                        gradient[channel, row, column] = constant(0)
    return gradient
