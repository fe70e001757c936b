"""Memory layouts: tensors of vectors for activations, and blocks of 16 output channels for weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.indices import Int
from partrain_workers.staging.memory import Memory
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES

type Position = tuple[Int, ...]


def count_blocks(count: int) -> int:
    """Return the number of vectors that hold `count` values."""
    return -(-count // LANES)


def divide_evenly(count: int, max_size: int) -> int:
    """Return the smallest tile size that covers `count` with as few tiles as `max_size` does."""
    return -(-count // -(-count // max_size))


class MemoryRef(NamedTuple):
    """The address of a vector, or of a scalar that a load broadcasts to every lane. `offset` counts elements."""

    memory: Memory
    offset: Int
    is_scalar: bool = False

    def load(self, first_lane: Int = 0, width: int = LANES) -> Vector:
        """Emit a load of `width` lanes. It is volatile, so that LLVM keeps no operand of a tile in a register."""
        if self.is_scalar:
            return self.memory.load_broadcast(self.offset, width)
        return self.memory.load(self.offset + first_lane, width, volatile=True)

    def store(self, vector: Vector, first_lane: Int = 0) -> None:
        """Emit a store of `vector` into the lanes from `first_lane` on."""
        self.memory.store(self.offset + first_lane, vector)

    def prefetch(self) -> None:
        """Emit a prefetch of the address, which may be out of bounds."""
        self.memory.prefetch(self.offset)

    def select_lane(self, lane: Int) -> MemoryRef:
        """Return the address of one lane as a scalar."""
        return MemoryRef(self.memory, self.offset + lane, is_scalar=True)


class Tensor:
    """An array of vectors with any number of axes. An activation has the axes [channel][row][column].

    Only `width` lanes are stored; the others read as 0. Unless `packed`, the first axis has a padded stride. `options`
    go to the Buffer.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DType = DType.FLOAT32,
        width: int = LANES,
        *,
        packed: bool = False,
        **options: Any,
    ) -> None:
        self.shape, self.width = tuple(shape), width
        self.strides = [math.prod(shape[axis + 1 :]) * width for axis in range(len(shape))]
        plane_size = self.strides[0]
        if not packed and plane_size > width:
            # An odd number of cache lines per channel maps adjacent channels to different cache sets.
            self.strides[0] = (count_blocks(plane_size) | 1) * LANES
        self.is_packed = self.strides[0] == plane_size
        self.buffer = Buffer(shape[0] * self.strides[0], dtype, **options)

    def locate(self, *position: Int, group: Int = 0) -> MemoryRef:
        """Return the address of a vector, in the copy of the group `group` after the running call's own.

        The last index may run on into the following rows and, if the tensor is packed, the following channels.
        """
        offset = sum(stride * index for stride, index in zip(self.strides, position, strict=True))
        return MemoryRef(self.buffer, offset + group * self.buffer.stride)

    def __getitem__(self, position: Position) -> Vector:
        return self.buffer.load(self.locate(*position).offset, self.width).resize(LANES)

    def __setitem__(self, position: Position, vector: Vector) -> None:
        self.locate(*position).store(vector.resize(self.width))

    def unpack(self, values: NDArray[Any]) -> NDArray[Any]:
        """Copy the buffer's `values`, of shape (group, element), to an array of shape (group * lane, *shape)."""
        planes = values.reshape(len(values), self.shape[0], -1, self.width)[:, :, : math.prod(self.shape[1:])]
        return np.moveaxis(planes, -1, 1).copy().reshape(-1, *self.shape)


class PackedWeights:
    """A (channel_count, inner_size) matrix, stored as [channel / 16][inner index][channel % 16].

    Padding lanes hold 0. `options` go to the Buffer.
    """

    def __init__(self, channel_count: int, inner_size: int = 1, dtype: DType = DType.FLOAT32, **options: Any) -> None:
        self.channel_count, self.inner_size = channel_count, inner_size
        self.block_count = count_blocks(channel_count)
        self.vector_count = self.block_count * inner_size
        self.buffer = Buffer(self.vector_count * LANES, dtype, **options)

    def locate_vector(self, block_index: Int, inner_index: Int = 0) -> MemoryRef:
        """Return the address of the values of 16 channels."""
        return MemoryRef(self.buffer, (block_index * self.inner_size + inner_index) * LANES)

    def locate_scalar(self, channel_index: Int, inner_index: Int = 0) -> MemoryRef:
        """Return the address of one channel's value."""
        if self.inner_size == 1 or self.channel_count <= LANES:
            return MemoryRef(self.buffer, channel_index + inner_index * LANES, is_scalar=True)
        return self.locate_vector(channel_index // LANES, inner_index).select_lane(channel_index % LANES)

    def pack(self, tensor: NDArray[Any], values: NDArray[Any]) -> None:
        """Write `tensor`, which has PyTorch's axes, into the buffer's `values`."""
        rows = tensor.reshape(self.channel_count, self.inner_size)
        for block_index, block in enumerate(values.reshape(-1, self.inner_size, LANES)):
            block_rows = rows[block_index * LANES : (block_index + 1) * LANES]
            block[:, : len(block_rows)] = block_rows.T

    def unpack(self, values: NDArray[np.float32], shape: Sequence[int]) -> NDArray[np.float32]:
        """Copy the buffer's `values` to an array of `shape`, with PyTorch's axes."""
        rows = values.reshape(-1, self.inner_size, LANES).transpose(0, 2, 1).copy()
        return rows.reshape(-1, self.inner_size)[: self.channel_count].reshape(shape)
