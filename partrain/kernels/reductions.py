"""Sums over samples. They have one order: a fixed tree over a group's lanes, then a binary tree over the groups."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.tensors import MemoryRef, PackedWeights
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.program import Exchange
from partrain_workers.staging.control import (
    IndexRange,
    IndexVariable,
    VectorVariable,
    emit_block,
    iterate_grid,
    iterate_tiles,
    loop,
    loop_unrolled,
    partition_range,
    when,
)
from partrain_workers.staging.indices import Bool, Int, is_equal, min_index, negate
from partrain_workers.staging.lanes import sum_lanes, transpose
from partrain_workers.staging.memory import StackArray
from partrain_workers.staging.vectors import Vector, constant
from partrain_workers.target import LANES

type PartialSums = Callable[[], Iterator[tuple[list[Int], Callable[[Int], list[Vector]]]]]
"""Packed weights that are still to be summed over the groups.

Calling it emits a loop over tiles. It yields a tile's vector indices, and a function that emits one group's terms.
"""

_FLOAT32_TERM_COUNT = 1024
"""The number of positions that are added in float32 before their sum is added in float64."""
_ACCUMULATOR_COUNT = 4
"""Independent sums along a channel, so that no addition waits for the previous one."""


def _iterate_channel_blocks(channel_count: int, read: Callable[[Int], Vector]) -> Iterator[tuple[Int, list[Vector]]]:
    """Emit a loop over blocks of 16 channels, and yield each index with its values, padded with zeros."""
    for channels in iterate_tiles(channel_count, LANES):
        values = [read(channel_index) for channel_index in channels]
        yield channels[0] // LANES, values + [values[0].like(0)] * (LANES - len(channels))


def iterate_transposed(
    program: ProgramBuilder, channel_count: int, read: Callable[[Int], Vector]
) -> Iterator[tuple[Int, int, Vector]]:
    """Transpose `read(channel_index)`, and yield (block_index, sample_index, vector with one channel per lane)."""
    for block_index, values in _iterate_channel_blocks(channel_count, read):
        for sample_index, vector in enumerate(transpose(values)[: program.sample_count]):
            yield block_index, sample_index, vector


def sum_positions(
    values: LazyTensor, plane: Int, get_terms: Callable[[Vector, Int, Int], Sequence[Vector]], term_count: int
) -> list[Vector]:
    """Emit the sums over one plane's positions of the `term_count` vectors of `get_terms(value, row, column)`."""
    _, height, width = values.shape
    band_height = max(1, _FLOAT32_TERM_COUNT // width)
    totals = [VectorVariable(constant(0, DType.FLOAT64)) for _ in range(term_count)]
    for band in loop(-(-height // band_height)):
        accumulators = [[VectorVariable(constant(0)) for _ in range(term_count)] for _ in range(_ACCUMULATOR_COUNT)]
        for row in loop(band * band_height, min_index(height, (band + 1) * band_height)):
            for unroll_index, column in enumerate(values.iterate_columns(IndexRange(0, width))):
                terms = get_terms(values.read(plane, row, column), row, column)
                for accumulator, term in zip(accumulators[unroll_index % _ACCUMULATOR_COUNT], terms, strict=True):
                    accumulator.set(accumulator.get() + term)
        for total, a, b, c, d in zip(totals, *accumulators, strict=True):
            total.set(total.get() + ((a.get() + b.get()) + (c.get() + d.get())).to(DType.FLOAT64))
    return [total.get().to(DType.FLOAT32) for total in totals]


def emit_lane_reduction(
    program: ProgramBuilder,
    label: Label,
    channel_count: int,
    inner_size: int,
    read: Callable[[Int, Int], Vector],
    dtype: DType = DType.FLOAT32,
) -> PartialSums:
    """Emit a call that sums `read(channel_index, inner_index)` over each group's samples."""
    sums = PackedWeights(channel_count, inner_size, dtype, group_count=program.inputs.group_count)
    with program.emit_call(label):
        for inner_index in loop(*partition_range(inner_size)):
            for block_index, values in _iterate_channel_blocks(channel_count, lambda index: read(index, inner_index)):
                sums.locate_vector(block_index, inner_index).store(sum_lanes(values))
    return load_partial_sums(sums)


def emit_sample_reduction(
    program: ProgramBuilder,
    label: Label,
    channel_count: int,
    inner_size: int,
    read: Callable[[Int, Int], Vector],
    dtype: DType = DType.FLOAT32,
) -> PartialSums:
    """As `emit_lane_reduction`, but for `read(plane, inner_index)` in the program's layout."""
    if program.layout.samples_per_group > 1:
        return emit_lane_reduction(program, label, channel_count, inner_size, read, dtype)
    sums = PackedWeights(channel_count, inner_size, dtype, group_count=program.inputs.group_count)
    with program.emit_call(label):
        for plane, inner_index in iterate_grid(sums.block_count, inner_size):
            sums.locate_vector(plane, inner_index).store(read(plane, inner_index))
    return load_partial_sums(sums)


def load_partial_sums(sums: PackedWeights) -> PartialSums:
    """Wrap `sums`, which has one stored copy per group."""
    buffer = sums.buffer

    def iterate_terms() -> Iterator[tuple[list[Int], Callable[[Int], list[Vector]]]]:
        for indices in iterate_tiles(sums.vector_count, 4, partitioned=True):
            yield indices, lambda group: [buffer.load(index * LANES + group * buffer.stride) for index in indices]

    return iterate_terms


class _PairwiseAccumulator:
    """Adds lists of `length` vectors in binary tree order, like a binary counter: level n holds a sum of 2**n lists."""

    def __init__(self, length: int, dtype: DType, max_count: int) -> None:
        self.length, self.can_merge = length, max_count > 1
        self.stack = StackArray((max_count.bit_length() + 1) * length * LANES, dtype)
        self.level = IndexVariable(0)

    def get_offset(self, vector_index: Int) -> Int:
        """Return the offset in the stack of a vector of the current level."""
        return (self.level.get() * self.length + vector_index) * LANES

    def push(self, vectors: Sequence[Vector], list_index: Int, is_last: Bool) -> None:
        """Add one list. Each carry merges a level; the last list merges all, and leaves the total at the top."""
        sums, remaining_bits = [VectorVariable(vector) for vector in vectors], IndexVariable(list_index)
        self.level.set(0)
        for _ in when(self.can_merge):
            with emit_block(repeat=True) as break_if:
                has_carry = is_equal(remaining_bits.get() % 2, 1)
                break_if(negate(has_carry | (is_last & (remaining_bits.get() > 0))))
                for _ in when(has_carry):
                    for index, total in enumerate(sums):
                        total.set(self.stack.load(self.get_offset(index)) + total.get())
                self.level.set(self.level.get() + 1)
                remaining_bits.set(remaining_bits.get() // 2)
        for index, total in enumerate(sums):
            self.stack.store(self.get_offset(index), total.get())


def _sum_groups(sums: PartialSums, groups: IndexRange, max_count: int, dtype: DType) -> Iterator[tuple[Int, Vector]]:
    """Yield each vector's index and its sum over `groups`, of which there are from 1 to `max_count`."""
    group_count = groups.stop - groups.start
    for indices, get_terms in sums():
        accumulator = _PairwiseAccumulator(len(indices), dtype, max_count)
        for group in loop(group_count if max_count > 1 else 1):
            accumulator.push(get_terms(groups.start + group), group, is_equal(group, group_count - 1))
        # One loop per run of consecutive indices, so that the consumer's code is not emitted for every vector.
        starts = [n for n, index in enumerate(indices) if n == 0 or index - indices[n - 1] != 1]
        for start, stop in itertools.pairwise([*starts, len(indices)]):
            for offset in loop(stop - start):
                yield indices[start] + offset, accumulator.stack.load(accumulator.get_offset(start + offset))


def sum_groups_in_memory(
    emit_term: Callable[[Int, MemoryRef], None], vector_count: int, groups: IndexRange, max_count: int
) -> MemoryRef:
    """Return `_sum_groups` of the terms of `vector_count` vectors that `emit_term(group, address)` stores."""
    term_size, group_count = vector_count * LANES, groups.stop - groups.start
    stack, depth = StackArray((max_count.bit_length() + 1) * term_size), IndexVariable(0)
    for group in loop(group_count):
        emit_term(groups.start + group, MemoryRef(stack, depth.get() * term_size))
        remaining_bits = IndexVariable(group)
        with emit_block(repeat=True) as break_if:
            has_carry = is_equal(remaining_bits.get() % 2, 1)
            break_if(negate((has_carry | is_equal(group, group_count - 1)) & (depth.get() > 0)))
            depth.set(depth.get() - 1)
            first_offset = depth.get() * term_size
            for index in loop_unrolled(vector_count, 4):
                offset = first_offset + index * LANES
                stack.store(offset, stack.load(offset) + stack.load(offset + term_size))
            remaining_bits.set(remaining_bits.get() // 2)
        depth.set(depth.get() + 1)
    return MemoryRef(stack, 0)


def iterate_batch_sums(
    program: ProgramBuilder, sums: PartialSums, dtype: DType = DType.FLOAT32
) -> Iterator[tuple[Int, Vector]]:
    """Yield each vector's index and its sum over this rank's groups, without storing it."""
    groups = IndexRange(0, program.inputs.load_active_group_count())
    return _sum_groups(sums, groups, program.inputs.group_count, dtype)


def emit_batch_reduction(
    program: ProgramBuilder, label: Label, sums: PartialSums, outputs: Buffer, section: Section
) -> None:
    """Emit a call that stores in `outputs` the sum over all groups of all ranks."""
    emit_group_reduction(program, label, functools.partial(_sum_groups, sums, dtype=outputs.dtype), outputs, section)


def emit_group_reduction(
    program: ProgramBuilder,
    label: Label,
    sum_groups: Callable[[IndexRange, int], Iterator[tuple[Int, Vector]]],
    outputs: Buffer,
    section: Section,
) -> None:
    """As `emit_batch_reduction`, with `sum_groups(groups, max_count)` in the role of `_sum_groups`."""
    subtrees = [range(program.inputs.group_count)] if program.subtrees is None else program.subtrees
    sums = outputs if program.subtrees is None else Buffer(max(1, len(subtrees)) * outputs.size, outputs.dtype)
    with program.emit_call(label, per_batch=True, section=section):
        active_count = program.inputs.load_active_group_count()
        for subtree_index, subtree in enumerate(subtrees):
            for _ in when(program.subtrees is None or active_count > subtree.start):
                groups = IndexRange(subtree.start, min_index(subtree.stop, active_count))
                for index, vector in sum_groups(groups, len(subtree)):
                    sums.store(subtree_index * outputs.size + index * LANES, vector)
    if sums is not outputs:
        program.sections[Section.REDUCTION if section == Section.DEFERRED else section].append(
            Exchange([(sums, outputs)])
        )
