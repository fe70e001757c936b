"""Small constant matrices, applied along one axis or two, as Winograd's and Strassen's algorithms need them."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from partrain.shapes import Size
from partrain_workers.staging.control import loop_or_unroll
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Int
from partrain_workers.staging.memory import StackArray
from partrain_workers.staging.vectors import Vector, fma
from partrain_workers.target import LANES

type Row = Sequence[Fraction]


class TransformMatrix(NamedTuple):
    """One row per point, the `pair_count` pairs first. The two rows of a pair differ only in some signs."""

    rows: Sequence[Row]
    pair_count: int

    @property
    def column_count(self) -> int:
        """The number of values that the matrix transforms."""
        return len(self.rows[0])

    def multiply(self, values: Sequence[Vector]) -> list[Vector]:
        """Emit matrix @ values."""
        results, paired_count = [], 2 * self.pair_count
        for first, second in zip(self.rows[:paired_count:2], self.rows[1:paired_count:2], strict=True):
            even_part = _emit_dot_product([(a + b) / 2 for a, b in zip(first, second, strict=True)], values)
            odd_factors = [(a - b) / 2 for a, b in zip(first, second, strict=True)]
            if not any(odd_factors):
                results += [even_part, even_part]
                continue
            scale = next(factor for factor in reversed(odd_factors) if factor)
            odd_part = _emit_dot_product([factor / scale for factor in odd_factors], values)
            results += [_emit_dot_product([Fraction(1), sign * scale], [even_part, odd_part]) for sign in (1, -1)]
        return results + [_emit_dot_product(row, values) for row in self.rows[paired_count:]]

    def multiply_transposed(self, values: Sequence[Vector]) -> list[Vector]:
        """Emit matrix.T @ values."""
        rows, folded = list(self.rows), list(values)
        for i in range(0, 2 * self.pair_count, 2):
            folded[i], folded[i + 1] = values[i] + values[i + 1], values[i] - values[i + 1]
            rows[i], rows[i + 1] = (
                [(a + sign * b) / 2 for a, b in zip(*self.rows[i : i + 2], strict=True)] for sign in (1, -1)
            )
        return [_emit_dot_product(column, folded) for column in zip(*rows, strict=True)]


def _emit_dot_product(factors: Row, values: Sequence[Vector]) -> Vector:
    """Emit Σ factor * value. Starting with a factor of 1, if there is one, saves a multiplication."""
    nonzero_terms = ((factor, value) for factor, value in zip(factors, values, strict=True) if factor)
    (factor, total), *terms = sorted(nonzero_terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * float(factor)
    for factor, value in terms:
        total = total + value if factor == 1 else total - value if factor == -1 else fma(value, float(factor), total)
    return total


type Matrices = tuple[TransformMatrix, TransformMatrix]
"""The vertical transform and the horizontal transform."""


def transform_to_points(matrices: Matrices, read: Callable[[Int, Int], Vector]) -> Iterator[tuple[Int, Vector]]:
    """Transform the patch `read(y, x)`, and yield each point's index and value."""
    vertical, horizontal = matrices
    size = vertical.column_count, horizontal.column_count
    for y, x, value in _transform_both_axes(matrices, TransformMatrix.multiply, size, read):
        yield y * len(horizontal.rows) + x, value


def transform_from_points(matrices: Matrices, read: Callable[[Int], Vector]) -> Iterator[tuple[Int, Int, Vector]]:
    """Transform the points `read(point)` with the transposed matrices, and yield (y, x, value) of the patch."""
    height, width = (len(matrix.rows) for matrix in matrices)
    multiply = TransformMatrix.multiply_transposed
    return _transform_both_axes(matrices, multiply, (height, width), lambda y, x: read(y * width + x))


def _transform_both_axes(
    matrices: Matrices,
    multiply: Callable[[TransformMatrix, list[Vector]], list[Vector]],
    size: Size,
    read: Callable[[Int, Int], Vector],
) -> Iterator[tuple[Int, Int, Vector]]:
    """Transform each column, then each row. The loops are unrolled if most values fit in registers."""
    (vertical, horizontal), (height, width), target = matrices, size, get_current_function().target
    unroll = len(vertical.rows) * len(horizontal.rows) * LANES <= 2 * target.register_count * target.register_lanes
    intermediate, row_count = StackArray(max(len(vertical.rows), vertical.column_count) * width * LANES), 0
    for x in loop_or_unroll(width, unroll):
        for row_count, value in enumerate(multiply(vertical, [read(y, x) for y in range(height)]), start=1):
            intermediate.store(((row_count - 1) * width + x) * LANES, value)
    for row in loop_or_unroll(row_count, unroll):
        values = [intermediate.load((row * width + x) * LANES) for x in range(width)]
        for column, value in enumerate(multiply(horizontal, values)):
            yield row, column, value
