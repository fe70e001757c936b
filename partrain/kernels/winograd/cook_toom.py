"""Winograd's minimal filtering along one axis: m outputs of a kernel of r taps from m + r - 1 products.

outputs = Aᵀ [(G kernel) ⊙ (Bᵀ inputs)], by evaluating polynomials at a few points and interpolating (Cook and Toom).
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from partrain.kernels.transforms import Row, TransformMatrix

MAX_POINT_COUNT = 8

# Points come in pairs ±p, which share half of their arithmetic. These magnitudes have the least float32 error.
_PAIR_MAGNITUDES = (), (1,), (5 / 8, 3 / 2), (1 / 2, 1, 2)

_ZERO = Fraction(0)


class AxisTransforms(NamedTuple):
    """The matrices A (`outputs`), G (`kernel`) and Bᵀ (`inputs`) for tiles of `tile_size` outputs."""

    tile_size: int
    outputs: TransformMatrix
    kernel: TransformMatrix
    inputs: TransformMatrix

    @property
    def point_count(self) -> int:
        """The number of products per tile."""
        return len(self.inputs.rows)


@functools.cache
def create_transforms(tile_size: int, kernel_size: int, stride: int = 1) -> AxisTransforms:
    """Derive the matrices for any kernel.

    Taps one stride apart form a separate kernel of stride 1, and a long kernel is split. The results add up.
    """
    subkernels = []
    for phase in range(min(stride, kernel_size)):
        taps = range(phase, kernel_size, stride)
        count = math.ceil(len(taps) / (MAX_POINT_COUNT - tile_size + 1))
        subkernels += [taps[len(taps) * n // count : len(taps) * (n + 1) // count] for n in range(count)]
    parts = [(_create_unit_stride_transforms(tile_size, len(taps)), taps) for taps in subkernels]
    patch_size = (tile_size - 1) * stride + kernel_size
    return AxisTransforms(
        tile_size,
        _stack_matrices([(part.outputs, range(tile_size)) for part, _ in parts], tile_size),
        _stack_matrices([(part.kernel, taps) for part, taps in parts], kernel_size),
        _stack_matrices([(part.inputs, range(taps[0], patch_size, stride)) for part, taps in parts], patch_size),
    )


def _stack_matrices(matrices: Sequence[tuple[TransformMatrix, range]], width: int) -> TransformMatrix:
    """Concatenate the rows, the pairs first. Each matrix comes with the indices that its columns get."""
    paired_rows: list[Row] = []
    single_rows: list[Row] = []
    for matrix, columns in matrices:
        for row_index, row in enumerate(matrix.rows):
            entries = dict(zip(columns, row, strict=False))
            rows = paired_rows if row_index < 2 * matrix.pair_count else single_rows
            rows.append([entries.get(column, _ZERO) for column in range(width)])
    return TransformMatrix(paired_rows + single_rows, len(paired_rows) // 2)


def _create_unit_stride_transforms(tile_size: int, kernel_size: int) -> AxisTransforms:
    """The last point is infinity, where a polynomial's value is its leading coefficient."""
    if kernel_size == 1:
        identity = TransformMatrix([[Fraction(i == j) for j in range(tile_size)] for i in range(tile_size)], 0)
        return AxisTransforms(tile_size, identity, TransformMatrix([[Fraction(1)]] * tile_size, 0), identity)
    point_count = tile_size + kernel_size - 1
    pair_count, zero_count = divmod(point_count - 1, 2)
    points = [sign * Fraction(p) for p in _PAIR_MAGNITUDES[pair_count] for sign in (1, -1)] + [_ZERO] * zero_count
    other_points = [[other for other in points if other != point] for point in points]

    def expand_polynomial(roots: Sequence[Fraction]) -> Row:
        coefficients = [Fraction(1)]
        for root in roots:
            shifted = zip([_ZERO, *coefficients], [*coefficients, _ZERO], strict=True)
            coefficients = [low - root * high for low, high in shifted]
        return coefficients + [_ZERO] * (point_count - len(coefficients))

    def create_vandermonde(length: int, scales: Sequence[Fraction | int]) -> TransformMatrix:
        finite_rows = [[point**n / scale for n in range(length)] for point, scale in zip(points, scales, strict=True)]
        return TransformMatrix([*finite_rows, [Fraction(n == length - 1) for n in range(length)]], pair_count)

    norms = [math.prod(point - other for other in others) for point, others in zip(points, other_points, strict=True)]
    return AxisTransforms(
        tile_size,
        create_vandermonde(tile_size, [1] * len(points)),
        create_vandermonde(kernel_size, norms),
        TransformMatrix([*map(expand_polynomial, other_points), expand_polynomial(points)], pair_count),
    )
