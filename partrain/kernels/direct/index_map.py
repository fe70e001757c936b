"""The index arithmetic of a convolution along one axis."""

from collections.abc import Iterator
from typing import NamedTuple

from partrain.shapes import WindowAxis
from partrain_workers.staging.control import IndexRange, loop, when
from partrain_workers.staging.indices import Int, is_equal, is_in_range, max_index, min_index

type BorderPattern = list[list[bool]]
"""For each tap, which of a tile's positions have a source. Empty if the taps are not unrolled."""


class AxisIndexMap(NamedTuple):
    """Maps each computed position to the source positions that it reads.

    Positions are outputs and sources are inputs. If `transposed`, as for the input gradient, it is the reverse.
    """

    axis: WindowAxis
    transposed: bool = False

    @property
    def position_count(self) -> int:
        """The number of computed positions."""
        return self.axis.input_size if self.transposed else self.axis.output_size

    @property
    def source_count(self) -> int:
        """The number of positions that can be read."""
        return self.axis.output_size if self.transposed else self.axis.input_size

    @property
    def is_unrollable(self) -> bool:
        """Whether there are few enough taps to unroll them, with a version of the code for each border."""
        return self.axis.extent <= 11 and self.axis.stride <= 4

    def get_source(self, position: Int, tap: Int) -> Int:
        """Return the source that `position` reads through the kernel's `tap`."""
        if self.transposed:
            return (position + self.axis.padding - tap * self.axis.dilation) // self.axis.stride
        return position * self.axis.stride - self.axis.padding + tap * self.axis.dilation

    def get_source_stop(self, position: Int) -> Int:
        """Return one more than the last source that `position` may read."""
        return self.get_source(position, 0 if self.transposed else self.axis.kernel_size - 1) + 1

    def has_source(self, position: int, tap: int) -> bool:
        """Return whether that source exists: it is neither padding nor between two strides."""
        is_skipped = self.transposed and (position + self.axis.padding - tap * self.axis.dilation) % self.axis.stride
        return not is_skipped and self.get_source(position, tap) in range(self.source_count)

    def iterate_taps(self, position: Int) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over the (tap, source) pairs of `position` whose source exists, in ascending tap order."""
        _, _, kernel_size, stride, padding, dilation = self.axis
        if dilation > 1:
            for tap in loop(kernel_size):
                source = self.get_source(position, tap)
                is_on_stride = not self.transposed or is_equal((position + padding - tap * dilation) % stride, 0)
                for _ in when(is_in_range(source, self.source_count) & is_on_stride):
                    yield tap, source
        elif self.transposed:
            first_tap, last_source = (position + padding) % stride, (position + padding) // stride
            start = max_index(0, last_source - self.source_count + 1)
            for step in loop(start, min_index(last_source + 1, (kernel_size - first_tap + stride - 1) // stride)):
                yield first_tap + step * stride, last_source - step
        else:
            origin = self.get_source(position, 0)
            for tap in loop(max_index(0, -origin), min_index(kernel_size, self.source_count - origin)):
                yield tap, origin + tap

    def get_border_pattern(self, positions: range) -> BorderPattern:
        """Return the pattern of the tile `positions`. Tiles with equal patterns share their code."""
        taps = range(self.axis.kernel_size if self.is_unrollable else 0)
        return [[self.has_source(position, tap) for position in positions] for tap in taps]

    def iterate_tile_taps(self, positions: list[Int], pattern: BorderPattern) -> Iterator[tuple[Int, list[Int | None]]]:
        """Yield each tap with the source of each of `positions`, or None. Unless unrolled, a tile has one position."""
        if not self.is_unrollable:
            for tap, source in self.iterate_taps(positions[0]):
                yield tap, [source]
        for tap, has_sources in enumerate(pattern):
            pairs = zip(positions, has_sources, strict=True)
            yield tap, [self.get_source(position, tap) if has_source else None for position, has_source in pairs]

    def clip_outputs(self, tap: Int, outputs: IndexRange) -> IndexRange:
        """Return those of `outputs` that read an input, not padding, through `tap`."""
        offset, stride = tap * self.axis.dilation - self.axis.padding, self.axis.stride
        return IndexRange(
            max_index(outputs.start, -(offset // stride)),
            min_index(outputs.stop, (self.axis.input_size - 1 - offset) // stride + 1),
        )
