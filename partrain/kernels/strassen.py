"""Strassen's algorithm: the product of two matrices of 2x2 blocks from 7 products of blocks instead of 8.

It has the form of Winograd's: outputs = Aᵀ [(G weights) · (Bᵀ inputs)]. A matrix's columns are the blocks in row-major
order, and two levels are the two axes of one transform.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

from partrain.kernels.transforms import TransformMatrix, transform_from_points, transform_to_points
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES


def _create_matrix(rows: str) -> TransformMatrix:
    return TransformMatrix([[Fraction("-0+".index(sign) - 1) for sign in row] for row in rows.split()], pair_count=0)


INPUTS = _create_matrix("+00+ 00++ +000 000+ ++00 -0+0 0+0-")
"""Of blocks [position][input channel]."""
WEIGHTS = _create_matrix("+00+ +000 0+0- -0+0 000+ ++00 00++")
"""Of blocks [input channel][output channel]."""
OUTPUTS = _create_matrix("+00+ 00+- 0+0+ +0+0 -+00 000+ +000")
"""Of blocks [position][output channel]."""
_IDENTITY = _create_matrix("+")

_MAX_LEVEL_COUNT = 2
"""Each level doubles the rounding error."""
_MIN_TILE_COUNT = 24
"""Each weight is used for at least this many tiles, so that weights can stream from main memory."""
_TRANSFORM_CYCLES = 8
"""Per vector of a transformed input or output, when other cores compete for the cache."""


class Strassen(NamedTuple):
    """`level_count` nested applications. With 0 there is one point, and the transforms change nothing.

    A tile is `part_count` adjacent positions. Input and output channels are each split into `part_count` ranges.
    """

    level_count: int = 0

    @property
    def part_count(self) -> int:
        """The blocks along each side of a matrix."""
        return 1 << self.level_count

    @property
    def point_count(self) -> int:
        """The number of products of blocks."""
        return int(7**self.level_count)

    @staticmethod
    def select(position_count: int, input_count: int, output_count: int) -> Strassen:
        """Return the fastest level count for a product of these sizes. Only they decide, on any processor."""

        def estimate_cycles(strassen: Strassen) -> float:
            size, tile_count = strassen.part_count, -(-position_count // strassen.part_count)
            transform_cycles = _TRANSFORM_CYCLES * (input_count + output_count) * (size > 1)
            return strassen.point_count * tile_count * (input_count * output_count / size + transform_cycles) / size

        candidates = [
            strassen
            for strassen in map(Strassen, range(1, _MAX_LEVEL_COUNT + 1))
            if input_count % (LANES * strassen.part_count) == output_count % (LANES * strassen.part_count) == 0
            and position_count >= _MIN_TILE_COUNT * strassen.part_count
        ]
        return min([Strassen(), *candidates], key=estimate_cycles)

    def _get_matrices(self, matrix: TransformMatrix) -> tuple[TransformMatrix, TransformMatrix]:
        return matrix if self.level_count > 1 else _IDENTITY, matrix if self.level_count else _IDENTITY

    def transform(self, matrix: TransformMatrix, read: Callable[[Int, Int], Vector]) -> Iterator[tuple[Int, Vector]]:
        """Transform the blocks `read(row, column)` by `matrix`, and yield each point's index and value."""
        return transform_to_points(self._get_matrices(matrix), lambda *block: read(*_locate_block(*block)))

    def invert(self, matrix: TransformMatrix, read: Callable[[Int], Vector]) -> Iterator[tuple[Int, Int, Vector]]:
        """Transform the points `read(point)` by the transposed `matrix`. Yields (row, column, block)."""
        for outer, inner, value in transform_from_points(self._get_matrices(matrix), read):
            yield *_locate_block(outer, inner), value


def _locate_block(outer: Int, inner: Int) -> tuple[Int, Int]:
    return outer // 2 * 2 + inner // 2, outer % 2 * 2 + inner % 2
