"""Sliding windows as index arithmetic: which inputs a window reads, and which windows read an input."""

import math
from collections.abc import Callable, Iterator

from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.shapes import Shape, WindowAxes, WindowAxis, is_pointwise
from partrain_workers.staging.control import VectorVariable, loop_or_unroll
from partrain_workers.staging.indices import Bool, Int, clamp_index, is_in_range, min_index
from partrain_workers.staging.vectors import Vector, constant, where

MAX_UNROLLED_TAPS = 9


def get_source(axis: WindowAxis, output: Int, tap: Int) -> tuple[Int, Bool]:
    """Return the nearest input to the one that `output` reads through `tap`, and whether it is that one."""
    source = output * axis.stride + tap - axis.padding
    if not axis.padding and axis.used_input_size <= axis.input_size:
        return source, True
    return clamp_index(source, axis.input_size), is_in_range(source, axis.input_size)


def unfold(values: LazyTensor, axes: WindowAxes) -> LazyTensor:
    """Return each window's values, with zero padding, as the planes [tap][plane] of the window's position."""
    if is_pointwise(axes):
        return values
    (vertical, horizontal), plane_count = axes, values.shape.channels
    tap_count = vertical.kernel_size * horizontal.kernel_size

    def read(plane: Int, row: Int, column: Int) -> Vector:
        tap, plane = (plane // plane_count, plane % plane_count) if tap_count > 1 else (0, plane)
        source_row, has_row = get_source(vertical, row, tap // horizontal.kernel_size)
        source_column, has_column = get_source(horizontal, column, tap % horizontal.kernel_size)
        return where(has_row & has_column, values.read(plane, source_row, source_column), 0)

    return LazyTensor(Shape(tap_count * plane_count, vertical.output_size, horizontal.output_size), read, values.label)


def sum_windows(
    axes: WindowAxes, plane_count: int, read_term: Callable[[Int, Int, Int, Int], Vector], label: Label
) -> LazyTensor:
    """Return, for each input, the sum of `read_term(tap, plane, row, column)` over the windows that read it."""
    vertical, horizontal = axes
    unroll = math.prod(-(-axis.kernel_size // axis.stride) for axis in axes) <= MAX_UNROLLED_TAPS

    def read(plane: Int, row: Int, column: Int) -> Vector:
        total = VectorVariable(constant(-0.0))
        for output_row, y, covers_row in _iterate_covering_windows(vertical, row, unroll):
            for output_column, x, covers_column in _iterate_covering_windows(horizontal, column, unroll):
                term = read_term(y * horizontal.kernel_size + x, plane, output_row, output_column)
                total.set(total.get() + where(covers_row & covers_column, term, 0))
        return total.get()

    shape = Shape(plane_count, vertical.input_size, horizontal.input_size)
    return LazyTensor(shape, read, label, column_period=horizontal.stride if horizontal.stride <= 4 else 1)


def _iterate_covering_windows(axis: WindowAxis, position: Int, unroll: bool) -> Iterator[tuple[Int, Int, Bool]]:
    """Yield the nearest output and tap to each that may cover the input `position`, and whether they do."""
    position += axis.padding
    for distance in loop_or_unroll(-(-axis.kernel_size // axis.stride), unroll):
        output, tap = position // axis.stride - distance, position % axis.stride + distance * axis.stride
        yield (
            clamp_index(output, axis.output_size),
            min_index(tap, axis.kernel_size - 1),
            is_in_range(output, axis.output_size) & (tap < axis.kernel_size),
        )
