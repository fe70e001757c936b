"""The microkernel of every matrix product. Its size suits the processor, and never changes the order of a sum."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from partrain.kernels.tensors import MemoryRef, divide_evenly
from partrain.shapes import Size
from partrain_workers.staging.bfloat16 import add_pair_products
from partrain_workers.staging.control import VectorVariable, loop, when
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Bool, Int
from partrain_workers.staging.vectors import Vector, constant, fma, shuffle
from partrain_workers.target import LANES, Target

CACHED_VECTOR_COUNT = 8_000
"""The size of the working set that a product may reuse: half of a core's L2 cache."""
_FMA_PIPELINE_DEPTH = 8
"""The number of multiply-adds in flight that keep a core busy: two ports with a latency of four cycles."""


class TileShape(NamedTuple):
    """The accumulators of a tile. A vector is processed in `slice_count` slices of `lane_count` lanes."""

    row_count: int
    column_count: int
    lane_count: int
    slice_count: int

    def iterate_slices(self) -> Iterator[Int]:
        """Emit a loop over the first lane of each slice."""
        for slice_index in loop(self.slice_count):
            yield slice_index * self.lane_count


def select_tile_shape(
    row_count: int,
    column_count: int,
    lane_count: int = LANES,
    *,
    row_multiple: int = 1,
    column_multiple: int = 1,
    aligned: bool = False,
    vector_rows: bool = False,
    single_slice: bool = False,
) -> TileShape:
    """Return the fastest tile for a product with `row_count` x `column_count` vectors of `lane_count` lanes.

    Row operands are scalars unless `vector_rows`. If `aligned`, no tile's rows straddle a block of 16.
    """
    target = get_current_function().target
    native_count = min(lane_count, target.register_lanes)
    slice_widths = (lane_count,) if single_slice else (native_count,) if vector_rows else (native_count, lane_count)
    slicings = tuple((width, lane_count // width) for width in slice_widths)
    return _search_tile_shape(target, row_count, column_count, (row_multiple, column_multiple), aligned, slicings)


def select_streaming_tile(row_count: int, column_count: int) -> TileShape:
    """Return the tile for scalar rows that stream past whole-vector columns, which stay in the L1 cache.

    It has as few columns as keep the core busy. Tiles of `iterate_even_tiles` then have its rows or one fewer.
    """
    target = get_current_function().target
    vector_registers, free_count = LANES // target.register_lanes, target.register_count - 1
    height = divide_evenly(row_count, free_count // max(2, vector_registers) - 1)
    width = max(
        free_count // ((height + 1) * vector_registers), (free_count - height - 1) // (height * vector_registers)
    )
    return TileShape(height, divide_evenly(column_count, min(width, 8)), LANES, 1)


@functools.cache
def _search_tile_shape(
    target: Target, row_count: int, column_count: int, multiples: Size, aligned: bool, slicings: tuple[Size, ...]
) -> TileShape:
    def list_tile_sizes(count: int, size: int) -> list[tuple[int, int]]:
        return [(size, count // size), (count % size, count % size > 0)]

    def estimate_cost(tile: TileShape) -> tuple[bool, float]:
        def count_registers(vector_count: int) -> int:
            return -(-vector_count * tile.lane_count // target.register_lanes)

        operand_registers = min(tile.row_count + count_registers(1), count_registers(tile.column_count) + 1)
        cycles = 0.0
        for height, vertical_count in list_tile_sizes(row_count, tile.row_count):
            for width, horizontal_count in list_tile_sizes(column_count, tile.column_count):
                products, loads = height * count_registers(width), height + width * count_registers(1)
                cycles += (
                    vertical_count * horizontal_count * (max(products, loads, _FMA_PIPELINE_DEPTH) + loads / 4 + 1)
                )
        spills = tile.row_count * count_registers(tile.column_count) + operand_registers > target.register_count
        return spills, cycles * tile.slice_count

    def list_sizes(count: int, multiple: int, limit: int) -> range:
        return range(multiple, max(multiple, min(count + multiple - 1, limit)) + 1, multiple)

    heights = [
        n for n in list_sizes(row_count, multiples[0], 24) if not aligned or row_count <= LANES or LANES % n == 0
    ]
    widths = list_sizes(column_count, multiples[1], 12)
    shapes = (TileShape(height, width, *slicing) for slicing in slicings for width in widths for height in heights)
    return min(shapes, key=estimate_cost)


class Progress(NamedTuple):
    """A product is about to compute tile `tile_index` of `tile_count`."""

    tile_index: Int
    tile_count: int

    def iterate_share(self, row_count: int, column_count: int) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over this tile's share of a grid, in row-major order. The last shares extend past its end."""
        share = -(-row_count * column_count // self.tile_count)
        for offset in loop(share):
            index = self.tile_index * share + offset
            yield index // column_count, index % column_count


class RegisterTile:
    """`row_count` x `column_count` accumulators for the `lane_count` lanes from `first_lane` on.

    If those lanes fill only half a register, the first half of the columns shares registers with the second half.
    If `is_paired`, each lane of an operand is two bfloat16 terms of the sum.
    """

    def __init__(
        self,
        row_count: int,
        column_count: int,
        first_lane: Int = 0,
        lane_count: int = LANES,
        *,
        is_paired: bool = False,
    ) -> None:
        self._multiply_add = add_pair_products if is_paired else fma
        self.column_count, self.first_lane, self.lane_count = column_count, first_lane, lane_count
        self._register_lanes = get_current_function().target.register_lanes
        self._columns_per_register = 2 if column_count > 1 and lane_count < self._register_lanes else 1
        self._register_columns = -(-column_count // self._columns_per_register)
        zero = constant(0, width=lane_count * self._columns_per_register)
        self.sums = [[VectorVariable(zero) for _ in range(self._register_columns)] for _ in range(row_count)]

    def _load(self, operands: Sequence[MemoryRef | None]) -> Vector:
        """Load the operands that share a register. None stands for 0."""
        if operands[0] and operands[0].is_scalar:
            return operands[0].load(width=self.lane_count * self._columns_per_register)
        halves = [
            operand.load(self.first_lane, self.lane_count) if operand else constant(0, width=self.lane_count)
            for operand in operands
        ]
        if self._columns_per_register == 1:
            return halves[0]
        return shuffle(halves[0], halves[-1], range(2 * self.lane_count))

    def accumulate(self, rows: Sequence[MemoryRef | None], columns: Sequence[MemoryRef | None]) -> None:
        """Add the outer product of `rows` and `columns`. The shorter side is held in registers; the other streams."""
        stride = self._register_columns
        left: list[tuple[int, Sequence[MemoryRef | None]]] = [
            (i, [operand]) for i, operand in enumerate(rows) if operand
        ]
        right = [(j, columns[j::stride]) for j in range(stride) if any(columns[j::stride])]
        holds_rows = len(left) < len(right) * max(1, self.lane_count // self._register_lanes)
        held, streamed = (left, right) if holds_rows else (right, left)
        held_values = [(a, self._load(operands)) for a, operands in held]
        for b, operands in streamed if held_values else ():
            streamed_value = self._load(operands)
            for a, held_value in held_values:
                total = self.sums[a][b] if holds_rows else self.sums[b][a]
                total.set(self._multiply_add(held_value, streamed_value, total.get()))

    def store(self, locate: Callable[[int, int], MemoryRef], *, accumulate: Bool = False) -> None:
        """Store each sum at `locate(row, column)`. If `accumulate`, add the value that is there."""
        destinations = [
            (total, [locate(i, column) for column in range(j, self.column_count, self._register_columns)])
            for i, row in enumerate(self.sums)
            for j, total in enumerate(row)
        ]
        for _ in when(accumulate):
            for total, addresses in destinations:
                total.set(total.get() + self._load(addresses))
        for total, addresses in destinations:
            for half, address in enumerate(addresses):
                value, lanes = total.get(), range(half * self.lane_count, (half + 1) * self.lane_count)
                address.store(
                    value if self._columns_per_register == 1 else shuffle(value, value, lanes), self.first_lane
                )


type Operand[Step] = tuple[Sequence[Int], Callable[[Int, Step], MemoryRef]]
"""A tile's row or column indices, and the address of each one's factor at a step of the sum."""


def emit_tile_product[Step](
    shape: TileShape,
    left: Operand[Step],
    right: Operand[Step],
    iterate_steps: Callable[[], Iterator[Step]],
    locate_output: Callable[[Int, Int], MemoryRef],
    *,
    accumulate: Bool = False,
) -> None:
    """Emit one tile of a matrix product: output(row, column) = Σ left(row, step) * right(column, step)."""
    (rows, locate_left), (columns, locate_right) = left, right
    for first_lane in shape.iterate_slices():
        tile = RegisterTile(len(rows), len(columns), first_lane, shape.lane_count)
        for step in iterate_steps():
            tile.accumulate(
                [locate_left(row, step) for row in rows], [locate_right(column, step) for column in columns]
            )
        tile.store(lambda i, j: locate_output(rows[i], columns[j]), accumulate=accumulate)
