"""Line charts in braille characters. Each character cell has 2 columns and 4 rows of dots."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from partrain.views.styled_lines import Line, create_span

SPLIT_COLORS = {"train": "cyan", "validation": "yellow", "test": "magenta"}
SPLIT_MARKERS = {"train": "━", "validation": "×", "test": "•"}

_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_AXIS_WIDTH = 7

type Point = tuple[float, float]
"""An x position, as a fraction of the chart's width, and a metric value."""


@dataclass(frozen=True)
class AxisScale:
    """A y axis: `transform` maps a value to a coordinate, `invert` maps it back, and `format_label` prints a value."""

    transform: Callable[[float], float]
    invert: Callable[[float], float]
    format_label: Callable[[float], str]


LOSS_SCALE = AxisScale(
    lambda loss: math.log(max(loss, 1e-30)),
    math.exp,
    lambda loss: f"{loss:.4g}" if 1e-3 <= loss < 1e4 else re.sub(r"\.0(?=e)|\+0?|(?<=-)0", "", f"{loss:.1e}"),
)
ACCURACY_SCALE = AxisScale(
    lambda accuracy: -math.log(1.01 - min(accuracy, 1)),
    lambda y: min(1.01 - math.exp(-y), 1),
    lambda accuracy: f"{100 * accuracy:.4g}%",
)
"""Logarithmic in the error rate, so that a change from 98% to 99% is visible."""


def render_chart(
    train_values: Sequence[float],
    train_fraction: float,
    markers: dict[str, list[Point]],
    scale: AxisScale,
    width: int,
    height: int,
) -> list[Line]:
    """Render a chart of `width` x `height` cells with the y axis `scale`, or no lines if no value is finite.

    `train_values` is drawn as a curve over the first `train_fraction` of the x axis. `markers` holds the points of
    each held-out split, by split name.
    """
    column_count = max(width - _AXIS_WIDTH, 1)
    dot_count = min(max(round(2 * column_count * train_fraction), 1), 2 * column_count)
    finite_values = [value for value in train_values if math.isfinite(value)]
    curve = [scale.transform(value) for value in resample_series(finite_values, dot_count)]
    # Without a moving average, a noisy series renders as a band.
    curve[1:-1] = [sum(window) / 3 for window in zip(curve, curve[1:], curve[2:], strict=False)]
    points = [
        (split, x, scale.transform(value)) for split in markers for x, value in markers[split] if math.isfinite(value)
    ]
    if not (y_values := curve + [y for _, _, y in points]):
        return []
    min_y, max_y = min(y_values), max(y_values)

    def get_dot_row(y: float) -> int:
        return round((max_y - y) / (max_y - min_y or 1) * (4 * height - 1))

    cells = [[0] * column_count for _ in range(height)]
    dot_rows = [get_dot_row(y) for y in curve]
    for x, (previous_row, row) in enumerate(zip(dot_rows[:1] + dot_rows, dot_rows, strict=False)):
        # Filling the rows between neighbors keeps a steep curve connected.
        for y in range(row, previous_row, 1 if previous_row > row else -1) or [row]:
            cells[y // 4][x // 2] |= _DOT_BITS[x % 2][y % 4]
    grid = [[("train", chr(0x2800 + cell) if cell else " ") for cell in row] for row in cells]
    for split, point_x, point_y in points:
        cell_row = grid[get_dot_row(point_y) // 4]
        column = min(max(math.ceil(point_x * column_count), 1), column_count) - 1
        if cell_row[column][0] not in ("train", split) and column_count > 1:
            column += -1 if column else 1
        cell_row[column] = split, SPLIT_MARKERS[split]

    ticks = _select_ticks(min_y, max_y, scale, height)
    lines = []
    for row_index, grid_row in enumerate(grid):
        label = scale.format_label(ticks[row_index]) if row_index in ticks else ""
        line = [create_span(f"{label:>{_AXIS_WIDTH - 1}} ", "dim")]
        for split, group in itertools.groupby(grid_row, key=lambda cell: cell[0]):
            line.append(create_span("".join(glyph for _, glyph in group), SPLIT_COLORS[split]))
        lines.append(line)
    return lines


def _select_ticks(min_y: float, max_y: float, scale: AxisScale, height: int) -> dict[int, float]:
    """Return round values by row index, for an axis of `height` rows from `max_y` down to `min_y`.

    A row's value is the roundest that would be drawn in it. The rows with the roundest values get the labels.
    """
    if max_y == min_y:
        return {0: scale.invert(max_y)}
    dot_height = (max_y - min_y) / (4 * height - 1)
    candidates = []
    for row_index in range(height):
        high, low = (scale.invert(max_y - (4 * edge - 0.5) * dot_height) for edge in (row_index, row_index + 1))
        exponent = math.ceil(math.log10(max(high, 1e-30)))
        steps = (factor * 10.0 ** (exponent - shift) for shift in range(1, 5) for factor in (10, 5, 2))
        for rank, step in enumerate(steps):
            if (value := math.floor(high / step + 1e-9) * step) >= low:
                candidates.append((rank, row_index, value))
                break
    ticks: dict[int, float] = {}
    for _, row_index, value in sorted(candidates):
        if all(abs(row_index - other) > 1 + (height > 12) for other in ticks):
            ticks[row_index] = value
    return ticks or {0: scale.invert(max_y)}


def resample_series(values: Sequence[float], count: int) -> list[float]:
    """Return `count` evenly spaced values: bin means if `values` is longer, linear interpolation if it is shorter."""
    if len(values) >= count:
        edges = [len(values) * index // count for index in range(count + 1)]
        return [sum(values[start:end]) / (end - start) for start, end in itertools.pairwise(edges)]
    positions = [(len(values) - 1) * index / (count - 1) for index in range(count)] if values else []
    return [values[int(x)] + (values[math.ceil(x)] - values[int(x)]) * (x % 1) for x in positions]
