"""Depthwise convolution, in either layout. Sums run over kernel row, then source column."""

from collections.abc import Iterator

from partrain.kernels.direct.index_map import AxisIndexMap, BorderPattern
from partrain.kernels.lazy_tensor import Block, Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums, emit_sample_reduction
from partrain.kernels.tensors import MemoryRef, PackedWeights, divide_evenly
from partrain.shapes import Size, WindowAxes
from partrain_workers.staging.control import (
    IndexRange,
    IndexVariable,
    VectorVariable,
    iterate_tile_patterns,
    loop,
    partition_range,
)
from partrain_workers.staging.indices import Int, max_index, min_index
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.staging.vectors import Vector, constant, fma
from partrain_workers.target import LANES

_MAX_TILE_WIDTH = 14
_BAND_POSITIONS = 200
_PREFETCH_POSITIONS = 48


class _RowCache:
    """The latest `row_count` rows of one plane of `values`, each computed once. Stored values are read in place."""

    def __init__(self, program: ProgramBuilder, values: LazyTensor, plane: Int, row_count: int) -> None:
        self.values, self.plane, (_, height, width) = values, plane, values.shape
        self.holds_plane = height * width <= _BAND_POSITIONS or row_count >= height
        self.capacity = height if self.holds_plane else 1 << (row_count - 1).bit_length()
        self.rows = program.create_tensor((1, self.capacity, width))
        self.next_row = IndexVariable(0, (0, height))
        if self.holds_plane:
            self._compute_rows(0, height)

    def advance(self, stop: Int) -> None:
        """Compute the rows up to `stop`, which must not decrease."""
        if not self.holds_plane:
            start, stop = self.next_row.get(), max_index(0, min_index(stop, self.values.shape.height))
            self._compute_rows(start, stop)
            self.next_row.set(stop)

    def _compute_rows(self, start: Int, stop: Int) -> None:
        for row in () if self.values.tensor else loop(start, stop):
            for column in self.values.iterate_columns(IndexRange(0, self.values.shape.width)):
                self.rows[0, row % self.capacity, column] = self.values.read(self.plane, row, column)
                with emit_as_prefetch():
                    self.values.read(self.plane, row + -(-_PREFETCH_POSITIONS // self.values.shape.width), column)

    def locate(self, row: Int, column: Int) -> MemoryRef:
        """Return the address of a value in one of the latest rows."""
        if self.values.tensor:
            return self.values.tensor.locate(self.plane, row, column)
        return self.rows.locate(0, row if self.holds_plane else row % self.capacity, column)

    def load(self, row: Int, column: Int) -> Vector:
        """Emit a load of that value."""
        address = self.locate(row, column)
        return address.memory.load(address.offset, self.rows.width).resize(LANES)


class DepthwiseConvolution:
    """Produces the output from `sources` or, if `transposed`, the input gradient. A block is some rows of one plane."""

    def __init__(
        self, program: ProgramBuilder, weight: PackedWeights, sources: LazyTensor, axes: WindowAxes, *, transposed: bool
    ) -> None:
        self.program, self.weight, self.sources = program, weight, sources
        self.vertical, self.horizontal = (AxisIndexMap(axis, transposed) for axis in axes)

    def read(self, plane: Int, row: Int, column: Int) -> Vector:
        """Emit a load from the current block."""
        return self.band[0, row - self.first_row, column]

    def iterate_blocks(self, window: Size) -> Iterator[Block]:
        """Emit the loop over blocks, which are `window[0]` rows high."""
        target, axis, width = self.program.target, self.horizontal.axis, self.horizontal.position_count
        lane_count = min(self.program.stored_lane_count, target.register_lanes)
        # The registers hold one row of the kernel, one source and the sums.
        tile_width = max(1, min(_MAX_TILE_WIDTH, target.register_count - axis.kernel_size - 1))
        tile_width = divide_evenly(width, tile_width)
        if self.horizontal.transposed:
            tile_width = max(1, tile_width // axis.stride) * axis.stride
        self.band = self.program.create_tensor((1, window[0], width))
        for plane in loop(*partition_range(self.sources.shape.channels)):
            rows = _RowCache(self.program, self.sources, plane, self.vertical.axis.extent)
            for band in loop(self.vertical.position_count // window[0]):
                self.first_row = band * window[0]
                for row in loop(window[0]):
                    rows.advance(self.vertical.get_source_stop(self.first_row + row))
                    for columns, pattern in iterate_tile_patterns(
                        width, tile_width, self.horizontal.get_border_pattern
                    ):
                        if window == (1, 1):
                            next_row = band + -(-_PREFETCH_POSITIONS // width)
                            with emit_as_prefetch():
                                yield Block.create((plane, next_row, columns[0]), column_count=len(columns))
                        for slice_index in loop(self.program.stored_lane_count // lane_count):
                            self._emit_tile(rows, row, columns, pattern, slice_index * lane_count, lane_count)
                band_rows = IndexRange(self.first_row, self.first_row + window[0])
                yield Block(IndexRange(plane, plane + 1), band_rows, IndexRange(0, width))

    def _emit_tile(
        self, rows: _RowCache, row: Int, columns: list[Int], pattern: BorderPattern, first_lane: Int, lane_count: int
    ) -> None:
        sums = [VectorVariable(constant(0, width=lane_count)) for _ in columns]
        # Each source is loaded once, for all the columns that read it.
        first_source = self.horizontal.get_source(columns[0], 0)
        uses: dict[int, list[tuple[int, VectorVariable]]] = {}
        for x, sources in self.horizontal.iterate_tile_taps(columns, pattern):
            for source, total in zip(sources, sums, strict=True):
                if source is not None:
                    offset = source - first_source
                    assert isinstance(offset, int) and isinstance(x, int)
                    uses.setdefault(offset, []).append((x, total))
        for y, source_row in self.vertical.iterate_taps(self.first_row + row):
            taps = (y * len(pattern) + x for x in range(len(pattern)))
            weights = [
                self.program.layout.locate_parameter(self.weight, rows.plane, t).load(first_lane, lane_count)
                for t in taps
            ]
            for offset in sorted(uses):
                value = rows.locate(source_row, first_source + offset).load(first_lane, lane_count)
                for x, total in uses[offset]:
                    total.set(fma(weights[x], value, total.get()))
        for column, total in zip(columns, sums, strict=True):
            self.band.locate(0, row, column).store(total.get(), first_lane)


def emit_depthwise_weight_gradient(
    program: ProgramBuilder,
    label: Label,
    inputs: LazyTensor,
    output_gradient: LazyTensor,
    axes: WindowAxes,
    channel_count: int,
) -> PartialSums:
    """Emit each group's weight gradient, one row of the kernel and one band of output rows at a time."""
    (vertical, horizontal), (plane_count, height, width) = map(AxisIndexMap, axes), output_gradient.shape
    kernel_height, kernel_width = (axis.kernel_size for axis in axes)
    band_height = max(n for n in range(1, height + 1) if height % n == 0 and (n == 1 or n * width <= _BAND_POSITIONS))
    sums = program.create_tensor((plane_count, kernel_height * kernel_width))
    with program.emit_call(label):
        for plane in loop(*partition_range(plane_count)):
            for tap in loop(kernel_height * kernel_width):
                sums[plane, tap] = constant(0)
            input_rows = _RowCache(program, inputs, plane, (band_height - 1) * axes[0].stride + axes[0].extent)
            gradient_rows = _RowCache(program, output_gradient, plane, band_height)
            for band in loop(height // band_height):
                input_rows.advance(vertical.get_source_stop((band + 1) * band_height - 1))
                gradient_rows.advance((band + 1) * band_height)
                for y in loop(kernel_height):
                    totals = [VectorVariable(constant(0)) for _ in range(kernel_width)]
                    for row in loop(
                        *vertical.clip_outputs(y, IndexRange(band * band_height, (band + 1) * band_height))
                    ):
                        for [column], pattern in iterate_tile_patterns(width, 1, horizontal.get_border_pattern):
                            gradient = gradient_rows.load(row, column)
                            for x, total in enumerate(totals):
                                if pattern[x][0]:
                                    value = input_rows.load(
                                        vertical.get_source(row, y), horizontal.get_source(column, x)
                                    )
                                    total.set(fma(gradient, value, total.get()))
                    for x, total in enumerate(totals):
                        sums[plane, y * kernel_width + x] += total.get()
    return emit_sample_reduction(
        program, label, channel_count, kernel_height * kernel_width, lambda *index: sums[index]
    )
