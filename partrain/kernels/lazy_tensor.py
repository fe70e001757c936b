"""Activations that are not stored yet. An op wraps its input's `read`, which fuses it into the loop that stores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from partrain.kernels.tensors import Tensor
from partrain.shapes import Shape, Size
from partrain_workers.staging.control import IndexRange, iterate_tiles, loop, partition_range
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector, constant
from partrain_workers.target import LANES

type Read = Callable[[Int, Int, Int], Vector]
"""Emits the value at a plane, row and column."""


class Label(NamedTuple):
    """The row of the profile that a call's time is added to."""

    layer_index: int | None
    name: str


class Block(NamedTuple):
    """A box of positions in an activation."""

    planes: IndexRange
    rows: IndexRange
    columns: IndexRange

    @staticmethod
    def create(position: tuple[Int, Int, Int], column_count: int = 1) -> Block:
        """Return the block of `column_count` values from the plane, row and column `position` on."""
        plane, row, column = position
        return Block(IndexRange(plane, plane + 1), IndexRange(row, row + 1), IndexRange(column, column + column_count))


class BlockProducer(Protocol):
    """A kernel that computes its output one block at a time, into a buffer that stays in the cache."""

    def iterate_blocks(self, window: Size) -> Iterator[Block]:
        """Emit the loop over blocks. Each consists of whole windows of the size `window`.

        A block that is yielded under `emit_as_prefetch` has no values yet: the consumer prefetches its own addresses.
        """

    def read(self, plane: Int, row: Int, column: Int) -> Vector:
        """Emit a load from the current block."""


@dataclass(frozen=True)
class LazyTensor:
    """An activation or its gradient, as a function that emits the code for one position."""

    shape: Shape
    """The grid of vectors: planes, rows and columns."""
    read: Read
    label: Label
    """That of the first op in the fused loop."""
    producer: BlockProducer | None = None
    """If set, `read` is valid only inside the producer's current block."""
    tensor: Tensor | None = None
    """Where exactly these values are stored, if they are."""
    window: Size = (1, 1)
    """The number of the producer's positions that fused pools reduce to one of these."""
    column_period: int = 1
    """Unrolling the column loop by a multiple of this resolves the index arithmetic of `read` at compile time."""
    lane_count: int = LANES
    """The number of leading lanes that hold values."""

    @staticmethod
    def from_tensor(tensor: Tensor, label: Label) -> LazyTensor:
        """Wrap a stored activation."""
        return LazyTensor(
            Shape(*tensor.shape), lambda *position: tensor[position], label, tensor=tensor, lane_count=tensor.width
        )

    @staticmethod
    def from_producer(producer: BlockProducer, shape: Shape, label: Label) -> LazyTensor:
        """Wrap the output of a kernel that works block by block."""

        def read(*position: Int) -> Vector:
            return constant(0) if get_current_function().is_prefetching else producer.read(*position)

        return LazyTensor(shape, read, label, producer)

    @property
    def stored(self) -> Tensor:
        """The storage of an input that the op declared as Access.STORED or Access.PACKED."""
        assert self.tensor is not None
        return self.tensor

    def read_flat(self, plane: Int, position: Int) -> Vector:
        """Emit the value at a `position` in row-major order."""
        row = position // self.shape.width
        return self.read(plane, row, position - row * self.shape.width)

    def map(self, function: Callable[[Vector, Int, Int, Int], Vector], label: Label) -> LazyTensor:
        """Apply `function(value, plane, row, column)` to every value."""
        return self.derive(lambda *position: function(self.read(*position), *position), label)

    def derive(self, read: Read, label: Label) -> LazyTensor:
        """Return the tensor that `read` computes from this one, in the same loop."""
        return replace(self, read=read, label=label if self.tensor else self.label, tensor=None)

    def store_values(self, outputs: Tensor, first_plane: int = 0) -> None:
        """Emit the loops that read each position once and store it in `outputs`, from `first_plane` on."""
        for block in self._iterate_blocks():
            for plane in loop(*block.planes):
                for row in loop(*block.rows):
                    for column in self.iterate_columns(block.columns):
                        outputs[first_plane + plane, row, column] = self.read(plane, row, column)

    def _iterate_blocks(self) -> Iterator[Block]:
        plane_count, height, width = self.shape
        if self.producer:
            window_height, window_width = self.window
            for planes, (top, bottom), (left, right) in self.producer.iterate_blocks(self.window):
                rows = IndexRange(top // window_height, bottom // window_height)
                yield Block(planes, rows, IndexRange(left // window_width, right // window_width))
        elif plane_count >= min(height, 8):
            yield Block(partition_range(plane_count), IndexRange(0, height), IndexRange(0, width))
        else:
            yield Block(IndexRange(0, plane_count), partition_range(height), IndexRange(0, width))

    def iterate_columns(self, columns: IndexRange) -> Iterator[Int]:
        """Emit a loop over `columns`, unrolled to about four of the producer's values."""
        count = columns.stop - columns.start
        if not isinstance(count, int):
            yield from loop(*columns)
            return
        unroll_count = self.column_period * max(1, 4 // (self.column_period * self.window[0] * self.window[1]))
        for tile in iterate_tiles(count, unroll_count):
            for column in tile:
                yield columns.start + column
