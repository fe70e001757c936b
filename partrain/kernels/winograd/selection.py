"""Whether Winograd is faster, and with which tile size. Only shapes are used, so every processor chooses alike."""

import math

from partrain.kernels.direct.index_map import AxisIndexMap
from partrain.kernels.layouts import CHANNEL_LANES, Layout
from partrain.kernels.winograd.channel_lanes import MIN_CHUNK_SIZE
from partrain.kernels.winograd.cook_toom import create_transforms
from partrain.kernels.winograd.tiling import WinogradTiling
from partrain.shapes import Size, WindowAxes, WindowAxis
from partrain_workers.target import LANES

_TILE_SIDES = range(1, 6)
"""Larger tiles have too much rounding error."""
_MAX_KERNEL_SIZE = 11


def select_tile_size(input_count: int, output_count: int, axes: WindowAxes, layout: Layout) -> Size | None:
    """Return the fastest tile size for these channel counts, or None if direct convolution is faster."""
    if any(not a.stride <= a.kernel_size <= _MAX_KERNEL_SIZE or a.stride > 2 or a.dilation > 1 for a in axes):
        return None
    if layout == CHANNEL_LANES and (min(input_count, output_count) < LANES or max(a.kernel_size for a in axes) == 1):
        return None
    pair_count = input_count * output_count

    def estimate_cycles(tiling: WinogradTiling) -> float:
        if layout == CHANNEL_LANES:
            product_cycles = max(tiling.tile_count, MIN_CHUNK_SIZE) * pair_count * 0.56
            # Rounding error and register spills both grow quickly beyond 36 points.
            transform_cycles = 6.0 if tiling.point_count <= 36 else 12 if max(tiling.tile_size) <= 4 else 24
            return tiling.point_count * (
                product_cycles + tiling.tile_count * (input_count + output_count) * transform_cycles
            )
        # A pool fuses only into tiles of even size, and many points overflow the cache.
        transform_cycles = 4 + 0.1 * sum(side % 2 for side in tiling.tile_size) + 2 * (tiling.point_count > 64)
        tile_cycles = pair_count * 0.56 + (input_count + output_count) * transform_cycles
        return tiling.point_count * (tiling.tile_count * tile_cycles + pair_count * 0.2)

    def count_products(axis: WindowAxis) -> int:
        index_map = AxisIndexMap(axis)
        return sum(index_map.has_source(i, tap) for i in range(axis.output_size) for tap in range(axis.kernel_size))

    vertical, horizontal = ([create_transforms(n, a.kernel_size, a.stride) for n in _TILE_SIDES] for a in axes)
    best = min((WinogradTiling(v, h, axes) for v in vertical for h in horizontal), key=estimate_cycles)
    direct_cycles = 0.5 * pair_count * math.prod(map(count_products, axes))
    if layout == CHANNEL_LANES:
        # A register tile is part of one row, and a short row leaves accumulators unused.
        direct_cycles *= 1 + 5 / axes[1].output_size
    return best.tile_size if estimate_cycles(best) < direct_cycles else None
