"""The weight gradient of a pointwise convolution, or of each point of a transformed one."""

import functools
import math
from collections.abc import Callable, Iterator

from partrain.kernels.channel_lanes.products import MAX_DEPTH, GradientProduct, Panel
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.reductions import PartialSums, emit_group_reduction, load_partial_sums, sum_groups_in_memory
from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor, count_blocks, divide_evenly
from partrain_workers.staging.bfloat16 import pack_pair
from partrain_workers.staging.control import (
    IndexRange,
    iterate_tiles,
    loop,
    loop_unrolled,
    partition_range,
)
from partrain_workers.staging.indices import Int, min_index
from partrain_workers.staging.memory import emit_as_prefetch
from partrain_workers.staging.vectors import Vector, where
from partrain_workers.target import LANES

_MAX_STORED_VECTORS = 1200
"""The largest weight gradient that is stored for each sample."""
_PANEL_VECTORS = 2304
"""The sums that stay in the L2 cache beside the operands."""


def is_stored_per_sample(weight: PackedWeights, inputs: LazyTensor, output_gradient: LazyTensor) -> bool:
    """Return whether a copy of `weight` per sample is much less memory traffic than the operands of its gradient."""
    return weight.vector_count <= min(_MAX_STORED_VECTORS, (inputs.shape.size + output_gradient.shape.size) // 2)


def emit_pointwise_weight_gradient(
    program: ProgramBuilder,
    label: Label,
    inputs: LazyTensor,
    output_gradient: LazyTensor,
    weight: PackedWeights,
    tap_count: int,
) -> PartialSums | PackedWeights:
    """Emit the gradient of `weight`. `inputs` has all input channels for each of its `tap_count` taps."""
    channel_count, is_paired = weight.inner_size // tap_count, program.uses_bfloat16

    def get_inner_index(channel: Int) -> Int:
        return channel if tap_count == 1 else channel % channel_count * tap_count + channel // channel_count

    if is_stored_per_sample(weight, inputs, output_gradient):
        return _emit_sample_gradients(program, label, inputs, output_gradient, weight, get_inner_index)
    x, gradient = (_store_operand(program, values) for values in (inputs, output_gradient))
    return emit_batch_product(
        program, label, x, gradient, weight.inner_size, weight.channel_count, get_inner_index, is_paired=is_paired
    )


def _pack_terms(
    program: ProgramBuilder, values: LazyTensor, planes: IndexRange, first: Int, count: int, terms: Tensor
) -> None:
    """Store `count` positions from `first` on in `terms`: in bfloat16 if the program uses it, as adjacent pairs."""
    for plane in loop(*planes):
        if not program.uses_bfloat16:
            for index in loop(count):
                terms[plane, 0, index] = values.read_flat(plane, first + index)
            continue
        for index in loop(-(-count // 2)):
            second = values.read_flat(plane, first + min_index(2 * index + 1, count - 1))
            terms[plane, 0, index] = pack_pair(
                values.read_flat(plane, first + 2 * index), where(2 * index + 1 < count, second, 0)
            )


def _count_terms(program: ProgramBuilder, position_count: int) -> int:
    return -(-position_count // 2) if program.uses_bfloat16 else position_count


def _store_operand(program: ProgramBuilder, values: LazyTensor) -> Tensor:
    if not program.uses_bfloat16:
        return program.store(values).stored
    plane_count, height, width = values.shape
    terms = program.create_tensor((plane_count, 1, _count_terms(program, height * width)))
    with program.emit_call(values.label):
        _pack_terms(program, values, partition_range(plane_count), 0, height * width, terms)
    return terms


def _emit_sample_gradients(
    program: ProgramBuilder,
    label: Label,
    inputs: LazyTensor,
    output_gradient: LazyTensor,
    weight: PackedWeights,
    get_inner_index: Callable[[Int], Int],
) -> PartialSums:
    """Emit each sample's gradient. Its operands are computed one band at a time, and never stored whole."""
    sums = PackedWeights(weight.channel_count, weight.inner_size, group_count=program.inputs.group_count)
    position_count = inputs.shape.height * inputs.shape.width
    band_size = divide_evenly(position_count, MAX_DEPTH)
    with program.emit_call(label):
        part_count = min(weight.block_count, program.parts_per_group)
        for part in loop(*partition_range(part_count)):
            product = GradientProduct(
                weight.inner_size,
                weight.block_count,
                Panel((0, part), (1, part_count)),
                is_paired=program.uses_bfloat16,
            )
            for band in iterate_tiles(position_count, band_size):
                locators = []
                for values, planes in ((inputs, product.input_planes), (output_gradient, product.output_planes)):
                    if values.tensor and not program.uses_bfloat16:
                        locators.append(functools.partial(_locate_term, values.tensor, band[0]))
                        continue
                    terms = program.create_tensor((values.shape.channels, 1, _count_terms(program, len(band))))
                    _pack_terms(program, values, planes, band[0], len(band), terms)
                    locators.append(functools.partial(_locate_term, terms, 0))
                for progress in product.emit_terms(
                    functools.partial(loop_unrolled, _count_terms(program, len(band)), 4),
                    locators[0],
                    locators[1],
                    lambda plane, channel: sums.locate_vector(plane, get_inner_index(channel)),
                    accumulate=band[0] > 0,
                ):
                    for values in (inputs, output_gradient):
                        for plane, position in progress.iterate_share(values.shape.channels, band_size):
                            with emit_as_prefetch():
                                values.read_flat(plane, band[0] + band_size + position)
    return load_partial_sums(sums)


def _locate_term(tensor: Tensor, first_position: Int, plane: Int, position: Int) -> MemoryRef:
    return tensor.locate(plane, 0, first_position + position)


def _select_panel_counts(input_plane_count: int, output_plane_count: int, min_count: int) -> tuple[int, int]:
    """Return how often to split the input and the output planes, for at least `min_count` nearly square panels."""
    counts = [1, 1]
    while True:
        sizes = [-(-size // count) for size, count in zip((input_plane_count, output_plane_count), counts, strict=True)]
        is_enough = math.prod(counts) >= 4 * min_count or math.prod(counts) % min_count == 0
        if max(sizes) <= 2 or (math.prod(sizes) * LANES <= _PANEL_VECTORS and is_enough):
            return counts[0], counts[1]
        counts[sizes[1] >= sizes[0]] += 1


def emit_batch_product(
    program: ProgramBuilder,
    label: Label,
    inputs: Tensor,
    gradients: Tensor,
    input_count: int,
    output_count: int,
    get_inner_index: Callable[[Int], Int] = lambda channel: channel,
    *,
    is_paired: bool = False,
) -> PackedWeights:
    """Emit the sum over the batch and the positions of `gradients` times `inputs`, for each point that they hold.

    A work item owns a panel of the result, whose inner axes are [point][get_inner_index(input channel)]. It adds the
    samples of a leaf in order, and the leaves as a tree.
    """
    input_plane_count, plane_count = count_blocks(input_count), count_blocks(output_count)
    point_count, term_count = gradients.shape[0] // plane_count, math.prod(gradients.shape[1:])
    leaf_size, band_size = program.layout.groups_per_leaf, divide_evenly(term_count, MAX_DEPTH)
    chain_size = min(leaf_size, 1 << (MAX_DEPTH // band_size).bit_length() - 1)
    """The samples whose terms one tile adds before it is stored."""
    counts = _select_panel_counts(input_plane_count, plane_count, -(-program.slot_count // point_count))
    result = PackedWeights(output_count, point_count * input_count)

    def sum_groups(groups: IndexRange, max_count: int) -> Iterator[tuple[Int, Vector]]:
        for index in loop(*partition_range(point_count * math.prod(counts))):
            point = index // math.prod(counts)
            panel = Panel((index // counts[1] % counts[0], index % counts[1]), counts)
            product = GradientProduct(input_count, plane_count, panel, is_paired=is_paired)
            first_channel, row_size = product.input_planes.start * LANES, product.input_plane_count * LANES

            def locate_sum(sums: MemoryRef, plane: Int, channel: Int) -> MemoryRef:
                vector_index = (plane - product.output_planes.start) * (row_size + 1) + channel - first_channel
                return MemoryRef(sums.memory, sums.offset + vector_index * LANES)

            def locate_input(plane: Int, term: tuple[Int, Int]) -> MemoryRef:
                return inputs.locate(point * input_plane_count + plane, 0, term[1], group=term[0])

            def locate_gradient(plane: Int, term: tuple[Int, Int]) -> MemoryRef:
                return gradients.locate(point * plane_count + plane, 0, term[1], group=term[0])

            def emit_leaf(leaf: Int, sums: MemoryRef) -> None:
                start = groups.start + leaf * leaf_size
                sample_count = min_index(leaf_size, groups.stop - start)
                for chain in loop((sample_count + chain_size - 1) // chain_size):
                    first = start + chain * chain_size
                    stop = first + (min_index(chain_size, groups.stop - first) if chain_size > 1 else 1)
                    for band in iterate_tiles(term_count, band_size):
                        is_last = (band[-1] + 1) // term_count
                        next_group, next_position = first + is_last * chain_size, (band[-1] + 1) * (1 - is_last)
                        for progress in product.emit_terms(
                            functools.partial(_iterate_terms, IndexRange(first, stop), band),
                            locate_input,
                            locate_gradient,
                            functools.partial(locate_sum, sums),
                            accumulate=chain + band[0] > 0,
                        ):
                            for locate, first_plane, count in (
                                (locate_input, product.input_planes.start, product.input_plane_count),
                                (locate_gradient, product.output_planes.start, product.output_plane_count),
                            ):
                                for row, position in progress.iterate_share(chain_size * count, band_size):
                                    term = next_group + row // count, next_position + position
                                    locate(first_plane + row % count, term).prefetch()

            leaves = IndexRange(0, (groups.stop - groups.start + leaf_size - 1) // leaf_size)
            vector_count = product.output_plane_count * (row_size + 1)
            total = sum_groups_in_memory(emit_leaf, vector_count, leaves, -(-max_count // leaf_size))
            for plane in loop(*product.output_planes):
                for channel in loop(first_channel, min_index(input_count, product.input_planes.stop * LANES)):
                    inner_index = point * input_count + get_inner_index(channel)
                    yield plane * result.inner_size + inner_index, locate_sum(total, plane, channel).load()

    emit_group_reduction(program, label, sum_groups, result.buffer, Section.DEFERRED)
    return result


def _iterate_terms(groups: IndexRange, positions: list[Int]) -> Iterator[tuple[Int, Int]]:
    for group in loop(*groups):
        for offset in loop_unrolled(len(positions), 4):
            yield group, positions[0] + offset
