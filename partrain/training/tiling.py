"""Predicts images of any size in overlapping tiles, whose probabilities are blended so that no seam shows.

Results are produced from the top down, so only one row of tiles is in memory at a time.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.engine.engine import Engine
from partrain.tasks.base import FloatArray

_OVERLAP_FRACTION = 1 / 4
_MARGIN_FRACTION = 1 / 16
"""Of a tile's side. Outputs this close to its edge depend on padding, and count only at the edge of the image."""
_CHUNK_VALUES, _MIN_CHUNK_SIZE = 2**23, 16


class Band(NamedTuple):
    """The final `probabilities` (classes, rows, width) of some `rows` of an image. The next band overwrites them."""

    rows: slice
    probabilities: FloatArray


def plan_tiles(length: int, tile_length: int) -> list[tuple[slice, FloatArray]]:
    """Return the pixels that each tile covers along an axis of `length`, and their weights, which add up to 1."""
    extra_length = max(length - tile_length, 0)
    step_count = -(-extra_length // (tile_length - int(_OVERLAP_FRACTION * tile_length)))
    starts = (index * extra_length // max(step_count, 1) for index in range(step_count + 1))
    spans = [slice(start, min(start + tile_length, length)) for start in starts]
    ramp = np.maximum(np.arange(1, tile_length + 1) - int(_MARGIN_FRACTION * tile_length), 0)[:length]
    tile_weights, totals = [], np.zeros(length)
    for span in spans:
        rise, fall = np.where(span.start > 0, ramp, tile_length), np.where(span.stop < length, ramp[::-1], tile_length)
        tile_weights.append(np.minimum(rise, fall))
        totals[span] += tile_weights[-1]
    return [(span, (w / totals[span]).astype(np.float32)) for span, w in zip(spans, tile_weights, strict=True)]


def iterate_images(
    engine: Engine, split: DatasetSplit, on_progress: Callable[[int], None]
) -> Iterator[tuple[int, Iterator[Band]]]:
    """Yield each index of `split` with the bands of its image, which must be exhausted before the next index.

    Under MPI, all ranks must iterate together. `on_progress` receives the number of images done.
    """
    assert split.full_images is not None
    images, (class_count, tile_height, tile_width) = split.full_images, engine.graph.output_shape
    done_count = 0

    def iterate_tiles() -> Iterator[NDArray[Any]]:
        for image in map(images.__getitem__, split.index):
            plans = map(plan_tiles, image.shape[1:], (tile_height, tile_width), strict=True)
            for (rows, _), (columns, _) in itertools.product(*plans):
                tile = image[:, rows, columns]
                padding = (0, 0), (0, tile_height - tile.shape[1]), (0, tile_width - tile.shape[2])
                yield np.pad(tile, padding, "edge")

    def iterate_outputs() -> Iterator[FloatArray]:
        # A chunk spans images, so that small ones keep all workers busy too.
        chunk_size = _CHUNK_VALUES // (engine.graph.input_shape.size + engine.graph.output_shape.size)
        for tiles in itertools.batched(iterate_tiles(), max(chunk_size, _MIN_CHUNK_SIZE), strict=False):
            yield from engine.evaluate(np.stack(tiles), tick=lambda _: on_progress(done_count))[0]

    def iterate_bands(height: int, width: int) -> Iterator[Band]:
        row_plan, column_plan = plan_tiles(height, tile_height), plan_tiles(width, tile_width)
        sums = np.zeros((class_count, min(height, tile_height), width), np.float32)
        stops = [*(rows.start for rows, _ in row_plan[1:]), height]
        for (rows, row_weights), stop in zip(row_plan, stops, strict=True):
            for columns, column_weights in column_plan:
                weights = np.outer(row_weights, column_weights)
                sums[:, :, columns] += next(outputs)[:, : len(row_weights), : len(column_weights)] * weights
            final_count = stop - rows.start
            yield Band(slice(rows.start, stop), sums[:, :final_count])
            sums[:, :-final_count] = sums[:, final_count:]
            sums[:, -final_count:] = 0

    outputs = iterate_outputs()
    for index in split.index.tolist():
        yield index, iterate_bands(*images.sizes[index].tolist())
        on_progress(done_count := done_count + 1)
