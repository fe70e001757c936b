"""The division of a convolution's output into tiles, and the two-dimensional transforms of one tile."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.register_tile import CACHED_VECTOR_COUNT
from partrain.kernels.transforms import Matrices, transform_to_points
from partrain.kernels.winograd.cook_toom import AxisTransforms, create_transforms
from partrain.shapes import Size, WindowAxes
from partrain_workers.staging.control import IndexRange, VectorVariable, loop, when
from partrain_workers.staging.indices import Int, assume_bounds, is_in_range, min_index
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.staging.vectors import Vector, constant


def create_patch_reader(
    values: LazyTensor, channel_index: Int, origin: tuple[Int, Int]
) -> Callable[[Int, Int], Vector]:
    """Return `read(y, x)` for one channel, relative to `origin` and with zero padding."""

    def read(y: Int, x: Int) -> Vector:
        row, column = origin[0] + y, origin[1] + x
        is_inside = is_in_range(row, values.shape.height) & is_in_range(column, values.shape.width)
        if is_inside is True:
            return values.read(channel_index, row, column)
        value = VectorVariable(constant(0))
        for _ in when(is_inside):
            value.set(values.read(channel_index, row, column))
        return value.get()

    return read


class TileProducts(NamedTuple):
    """The products of one tile of one plane. `read_point` is None while the consumer is emitted as a prefetch."""

    plane: Int
    tile: Int
    read_point: Callable[[Int], Vector] | None


class WinogradTiling(NamedTuple):
    """Tiles are indexed in row-major order. The last of a row or column may extend past the output."""

    vertical: AxisTransforms
    horizontal: AxisTransforms
    axes: WindowAxes

    @staticmethod
    def create(tile_size: Size, axes: WindowAxes) -> WinogradTiling:
        """Derive the transforms for tiles of `tile_size` outputs."""
        pairs = zip(tile_size, axes, strict=True)
        vertical, horizontal = (create_transforms(side, axis.kernel_size, axis.stride) for side, axis in pairs)
        return WinogradTiling(vertical, horizontal, axes)

    @property
    def input_matrices(self) -> Matrices:
        """Bᵀ of both axes."""
        return self.vertical.inputs, self.horizontal.inputs

    @property
    def kernel_matrices(self) -> Matrices:
        """G of both axes."""
        return self.vertical.kernel, self.horizontal.kernel

    @property
    def output_matrices(self) -> Matrices:
        """A of both axes."""
        return self.vertical.outputs, self.horizontal.outputs

    @property
    def tile_size(self) -> Size:
        """The outputs of one tile."""
        return self.vertical.tile_size, self.horizontal.tile_size

    @property
    def kernel_size(self) -> Size:
        """The taps of the kernel."""
        return self.axes[0].kernel_size, self.axes[1].kernel_size

    @property
    def point_count(self) -> int:
        """The number of products per tile and pair of channels."""
        return self.vertical.point_count * self.horizontal.point_count

    @property
    def grid_size(self) -> list[int]:
        """The number of tiles along each axis."""
        return [-(-axis.output_size // side) for axis, side in zip(self.axes, self.tile_size, strict=True)]

    @property
    def tile_count(self) -> int:
        """The number of tiles in a channel."""
        return math.prod(self.grid_size)

    def get_output_origin(self, tile: Int) -> tuple[Int, Int]:
        """Return the row and column of the tile's first output."""
        return tile // self.grid_size[1] * self.tile_size[0], tile % self.grid_size[1] * self.tile_size[1]

    def get_input_origin(self, tile: Int) -> tuple[Int, Int]:
        """Return the row and column of the first input of the tile's patch."""
        (top, left), (vertical, horizontal) = self.get_output_origin(tile), self.axes
        return top * vertical.stride - vertical.padding, left * horizontal.stride - horizontal.padding

    def assume_valid(self, tile: Int) -> Int:
        """Return `tile` with the bounds of a valid tile index."""
        return assume_bounds(tile, 0, self.tile_count - 1)

    def iterate_chunks(self, tile_rows: IndexRange | None, chunk_size: int) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over the tiles of `tile_rows`, by default all, and yield each chunk's first tile and size."""
        start, stop = (0, self.tile_count) if tile_rows is None else (n * self.grid_size[1] for n in tile_rows)
        for chunk in loop((stop - start + chunk_size - 1) // chunk_size):
            first_tile = start + chunk * chunk_size
            yield first_tile, min_index(chunk_size, stop - first_tile)

    def transform_tiles(
        self,
        values: LazyTensor,
        first_tile: Int,
        tile_count: Int,
        *,
        is_input: bool,
        planes: IndexRange | None = None,
    ) -> Iterator[tuple[tuple[Int, Int, Int], Vector]]:
        """Transform the input patches or output tiles of `values`. Yields (point, plane, tile) and each value."""
        get_origin = self.get_input_origin if is_input else self.get_output_origin
        first_plane, stop = planes or (0, values.shape.channels)
        for plane in loop(stop - first_plane):
            for slot in loop(tile_count):
                read = create_patch_reader(
                    values, first_plane + plane, get_origin(self.assume_valid(first_tile + slot))
                )
                for point, value in transform_to_points(
                    self.input_matrices if is_input else self.output_matrices, read
                ):
                    yield (point, plane, slot), value

    def select_chunk_size(self, channel_count: int, max_size: int, multiple: int = 1) -> int:
        """Return how many tiles to process together, so that `channel_count` channels of them stay in the cache."""
        unit_count = -(-self.tile_count // multiple)
        limit = min(unit_count, max(4, min(max_size, CACHED_VECTOR_COUNT // (self.point_count * channel_count))))
        return multiple * min(range(limit, 0, -1), key=lambda size: -(-unit_count // size) * (size + 0.7))

    def prefetch(self, values: LazyTensor, channel_index: Int, tile: Int, *, is_input: bool = False) -> None:
        """Prefetch a tile's outputs or, if `is_input`, the part of its patch that no earlier tile shares."""
        (top, left), (height, width), (vertical, horizontal) = self.get_output_origin(tile), self.tile_size, self.axes
        if is_input:
            top, left = self.get_input_origin(tile)
            top, left = top + vertical.kernel_size - vertical.stride, left + horizontal.kernel_size - horizontal.stride
            height, width = height * vertical.stride, width * horizontal.stride
        with emit_as_prefetch():
            for y in loop(height):
                for x in range(width):
                    values.read(channel_index, top + y, left + x)
