"""A grouped convolution as a dense one in which each output plane reads only a window of the source planes."""

from collections.abc import Iterator
from typing import NamedTuple

from partrain.kernels.lazy_tensor import Label
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.tensors import MemoryRef, PackedWeights, count_blocks
from partrain_workers.staging.control import IndexRange, iterate_grid, loop, partition_range
from partrain_workers.staging.indices import Int, min_index
from partrain_workers.staging.vectors import constant
from partrain_workers.target import LANES


class ChannelGroups(NamedTuple):
    """`channel_count` channels, each computed from its own one of `group_count` ranges of `source_count` channels."""

    group_count: int
    source_count: int
    channel_count: int

    def transpose(self) -> ChannelGroups:
        """Return the groups of the input gradient."""
        return ChannelGroups(self.group_count, self.channel_count, self.source_count)

    def get_first_source(self, channel: Int) -> Int:
        """Return the first source channel of the group of `channel`."""
        return channel // (self.channel_count // self.group_count) * (self.source_count // self.group_count)

    @property
    def window_size(self) -> int:
        """The source channels that each plane reads."""
        plane_count = 1
        for first in range(0, self.channel_count, LANES):
            start, last = (self.get_first_source(c) for c in (first, min(first + LANES, self.channel_count) - 1))
            assert isinstance(start, int) and isinstance(last, int)
            plane_count = max(plane_count, count_blocks(last + self.source_count // self.group_count) - start // LANES)
        return min(self.source_count, plane_count * LANES)

    def get_window_start(self, plane: Int) -> Int:
        """Return the first source plane that `plane` reads."""
        last_start = count_blocks(self.source_count) - count_blocks(self.window_size)
        return min_index(self.get_first_source(plane * LANES) // LANES, last_start) if last_start else 0

    def locate(self, expanded: PackedWeights, channel: Int, source: Int, tap: Int) -> MemoryRef:
        """Return the address of one weight in `expanded`, whose inner axes are [channel of the window][tap]."""
        window_index = source - LANES * self.get_window_start(channel // LANES)
        return expanded.locate_scalar(channel, window_index * (expanded.inner_size // self.window_size) + tap)

    def iterate_entries(self, planes: IndexRange, tap_count: int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Emit a loop over the weights of `planes`. Yields (channel, source, index in the group, tap)."""
        for channel in loop(planes.start * LANES, min_index(planes.stop * LANES, self.channel_count)):
            for index, tap in iterate_grid(self.source_count // self.group_count, tap_count):
                yield channel, self.get_first_source(channel) + index, index, tap


def _iterate_cleared_planes(weight: PackedWeights) -> Iterator[IndexRange]:
    for plane in loop(*partition_range(weight.block_count)):
        for index in loop(weight.inner_size):
            weight.locate_vector(plane, index).store(constant(0))
        yield IndexRange(plane, plane + 1)


def emit_group_expansion(
    program: ProgramBuilder, label: Label, weight: PackedWeights, groups: ChannelGroups, *, transposed: bool
) -> PackedWeights:
    """Emit, once per step, `weight` with zeros for the rest of each window. If `transposed`, so is `groups`."""
    forward = groups.transpose() if transposed else groups
    tap_count = weight.inner_size * groups.group_count // forward.source_count
    expanded = PackedWeights(groups.channel_count, groups.window_size * tap_count)
    with program.emit_call(label, section=Section.PREPARATION):
        for planes in _iterate_cleared_planes(expanded):
            for channel, source, index, tap in groups.iterate_entries(planes, tap_count):
                output, index = (source, channel - forward.get_first_source(source)) if transposed else (channel, index)
                value = weight.locate_scalar(output, index * tap_count + tap).load(width=1)
                groups.locate(expanded, channel, source, tap).store(value)
    return expanded


def emit_group_extraction(
    program: ProgramBuilder, label: Label, expanded: PackedWeights, groups: ChannelGroups
) -> PackedWeights:
    """Emit the gradient of a weight from that of its expansion, which is summed over the batch."""
    tap_count = expanded.inner_size // groups.window_size
    gradient = PackedWeights(groups.channel_count, groups.source_count // groups.group_count * tap_count)
    with program.emit_call(label, section=program.section_after_reduction):
        for planes in _iterate_cleared_planes(gradient):
            for channel, source, index, tap in groups.iterate_entries(planes, tap_count):
                value = groups.locate(expanded, channel, source, tap).load(width=1)
                gradient.locate_scalar(channel, index * tap_count + tap).store(value)
    return gradient
