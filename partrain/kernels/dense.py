"""The matrix products of a dense layer."""

import functools
import math
from collections.abc import Callable, Iterator

from partrain.kernels.lazy_tensor import Label
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.reductions import PartialSums, iterate_transposed
from partrain.kernels.register_tile import (
    CACHED_VECTOR_COUNT,
    Progress,
    RegisterTile,
    emit_tile_product,
    select_streaming_tile,
    select_tile_shape,
)
from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor, count_blocks
from partrain.shapes import Shape
from partrain_workers.buffers import CACHE_LINE_BYTES
from partrain_workers.staging.control import (
    IndexRange,
    iterate_even_tiles,
    iterate_tiles,
    loop,
    loop_unrolled,
    partition_range,
    when,
)
from partrain_workers.staging.indices import Int, min_index
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES

DEPTH_BLOCK = 256
"""The number of terms that a tile adds before it is stored: as many as stay in the L1 cache."""
_PANEL_BLOCKS = 8


def emit_dense_product(
    program: ProgramBuilder, label: Label, weight: PackedWeights, inputs: Tensor, shape: Shape, *, transposed: bool
) -> Tensor:
    """Emit weight @ inputs, or weight.T @ inputs if `transposed`, into a packed tensor of `shape`.

    A weight that exceeds the cache is read once per batch, with the groups as the columns of the product.
    """
    outputs, depth = program.create_tensor(shape, packed=True), math.prod(inputs.shape)
    exceeds_cache = weight.vector_count > CACHED_VECTOR_COUNT
    per_batch = weight.vector_count > 2 * CACHED_VECTOR_COUNT and weight.channel_count >= 4 * LANES

    def locate_weight(row: Int, term: Int) -> MemoryRef:
        return weight.locate_scalar(term, row) if transposed else weight.locate_scalar(row, term)

    if per_batch and program.inputs.group_count > 1:
        with program.emit_call(label, per_batch=True):
            _emit_batch_product(program, locate_weight, inputs, outputs)
        return outputs

    def iterate_terms(depth_block: Int, rows: list[Int]) -> Iterator[Int]:
        for term in loop(depth_block * DEPTH_BLOCK, min_index(depth, (depth_block + 1) * DEPTH_BLOCK)):
            if exceeds_cache:
                next_row = rows[0] + 2 * LANES + term % LANES if transposed else rows[0] + LANES
                locate_weight(next_row, term).prefetch()
            yield term

    with program.emit_call(label):
        tile = select_tile_shape(shape.size, 1, program.stored_lane_count, aligned=exceeds_cache or not transposed)
        for depth_block in loop(-(-depth // DEPTH_BLOCK)):
            for rows in iterate_tiles(shape.size, tile.row_count, partitioned=True):
                emit_tile_product(
                    tile,
                    (rows, locate_weight),
                    ([0], lambda _, term: inputs.locate(0, 0, term)),
                    functools.partial(iterate_terms, depth_block, rows),
                    lambda row, _: outputs.locate(0, 0, row),
                    accumulate=depth_block > 0,
                )
    return outputs


def _emit_batch_product(
    program: ProgramBuilder, locate_weight: Callable[[Int, Int], MemoryRef], inputs: Tensor, outputs: Tensor
) -> None:
    """Emit the product for all groups. A panel of the weight stays in the L2 cache, and a group's inputs in L1."""
    row_count, depth, group_count = math.prod(outputs.shape), math.prod(inputs.shape), program.inputs.group_count
    shape = select_streaming_tile(LANES, group_count)
    column_tile_count, rows_per_block = -(-group_count // shape.column_count), -(-LANES // shape.row_count)
    start, stop = partition_range(count_blocks(row_count))
    for terms in iterate_tiles(depth, DEPTH_BLOCK):
        for panel in loop((stop - start + _PANEL_BLOCKS - 1) // _PANEL_BLOCKS):
            first_block = start + panel * _PANEL_BLOCKS
            blocks = IndexRange(first_block, min_index(stop, first_block + _PANEL_BLOCKS))
            for groups in iterate_tiles(group_count, shape.column_count):
                for _ in when(groups[0] < program.inputs.load_active_group_count()):
                    for block in iterate_tiles(row_count, LANES, tiles=blocks):
                        for index, rows in iterate_even_tiles(len(block), shape.row_count):
                            index += (block[0] // LANES - first_block) * rows_per_block
                            tile_count = _PANEL_BLOCKS * rows_per_block
                            progress = Progress(
                                groups[0] // shape.column_count * tile_count + index, column_tile_count * tile_count
                            )
                            # In either orientation, these addresses are one in each cache line of the next panel.
                            for row, term in progress.iterate_share(_PANEL_BLOCKS, len(terms)):
                                next_row = (first_block + _PANEL_BLOCKS + row) * LANES + term % LANES
                                locate_weight(next_row, terms[0] + term).prefetch()
                            tile = RegisterTile(len(rows), len(groups))
                            for lanes in iterate_tiles(len(terms), LANES):
                                for lane in loop_unrolled(len(lanes), 4):
                                    term = terms[0] + lanes[0] + lane
                                    tile.accumulate(
                                        [locate_weight(block[0] + row, term) for row in rows],
                                        [inputs.locate(0, 0, term, group=group) for group in groups],
                                    )
                            tile.store(
                                lambda i, j: outputs.locate(0, 0, block[0] + rows[i], group=groups[j]),
                                accumulate=terms[0] > 0,
                            )


def emit_dense_weight_gradient(
    program: ProgramBuilder, label: Label, inputs: Tensor, output_gradient: Tensor
) -> PartialSums:
    """Emit output_gradient @ inputs.T. No group's term is stored: the update computes them, one tile at a time."""
    input_count, output_count = math.prod(inputs.shape), output_gradient.shape[0]
    block_count = count_blocks(output_count)
    transposed = program.create_transposed_tensor((block_count, program.sample_count))
    with program.emit_call(label):
        for block, sample, vector in iterate_transposed(program, output_count, lambda row: output_gradient[row, 0, 0]):
            transposed[block, sample] = vector

    def emit_group_term(rows: list[Int], blocks: list[Int], group: Int) -> list[Vector]:
        for row in rows if inputs.buffer.total_byte_count > CACHED_VECTOR_COUNT * CACHE_LINE_BYTES else ():
            # Each group is a separate stream, and there are more than the hardware prefetcher tracks.
            inputs.buffer.prefetch(inputs.locate(0, 0, row + len(rows), group=group).offset)
        tile = RegisterTile(len(rows), len(blocks))
        for sample in loop(program.sample_count):
            tile.accumulate(
                [inputs.locate(0, 0, row, group=group).select_lane(sample) for row in rows],
                [transposed.locate(block, sample, group=group) for block in blocks],
            )
        return [row[column].get() for column in range(len(blocks)) for row in tile.sums]

    def iterate_terms() -> Iterator[tuple[list[Int], Callable[[Int], list[Vector]]]]:
        tile = select_tile_shape(input_count, min(block_count, 2), single_slice=True)
        for blocks in iterate_tiles(block_count, tile.column_count):
            for rows in iterate_tiles(input_count, tile.row_count, partitioned=True):
                indices = [block * input_count + row for block in blocks for row in rows]
                yield indices, functools.partial(emit_group_term, rows, blocks)

    return iterate_terms
