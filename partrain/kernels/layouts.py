"""What the 16 lanes of an activation's vectors hold. Kernels that never mix lanes are written once for both layouts.

An activation is a grid of vectors with the axes [plane][row][column]. A plane is one channel or 16 channels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from partrain.kernels.tensors import MemoryRef, PackedWeights, Tensor, count_blocks
from partrain.shapes import Shape
from partrain_workers.staging.control import VectorVariable, iterate_tiles, loop
from partrain_workers.staging.indices import Int
from partrain_workers.staging.lanes import get_lane_indices, sum_and_broadcast
from partrain_workers.staging.memory import StackArray
from partrain_workers.staging.vectors import Vector, broadcast, constant, where
from partrain_workers.target import LANES

NARROW_LANE_COUNT = 4
"""With channel lanes, an image of at most this many channels stores only this many lanes."""


@dataclass(frozen=True)
class Layout:
    """A group is the samples that one work item computes; a plane has `channels_per_plane` channels."""

    precision: str = field(default="float32", compare=False)
    """The number format of the operands of pointwise products. Only channel lanes have bfloat16."""
    has_sample_order: bool = field(default=False, compare=False)
    """Whether the forward pass adds in the order of sample lanes, and so gives their bits."""
    lane_name: ClassVar[str]
    samples_per_group: ClassVar[int]
    channels_per_plane: ClassVar[int]
    groups_per_leaf: ClassVar[int]
    """A leaf of the reduction tree. Its groups may be added in sequence, so one MPI rank computes all of them."""

    @property
    def name(self) -> str:
        """What a checkpoint stores."""
        return self.lane_name if self.precision == "float32" else f"{self.lane_name} in {self.precision}"

    def count_groups(self, sample_count: int) -> int:
        """Return the number of groups that hold `sample_count` samples."""
        return -(-sample_count // self.samples_per_group)

    def count_planes(self, channel_count: int) -> int:
        """Return the number of planes that hold `channel_count` channels."""
        return -(-channel_count // self.channels_per_plane)

    def get_grid(self, shape: Shape) -> Shape:
        """Return the grid of vectors that holds an activation of `shape`."""
        return shape._replace(channels=self.count_planes(shape.channels))

    def locate_parameter(self, weights: PackedWeights, plane: Int, inner_index: Int = 0) -> MemoryRef:
        """Return the address of the per-channel values that line up with the lanes of `plane`."""
        raise NotImplementedError

    def load_parameter(self, weights: PackedWeights, plane: Int, inner_index: Int = 0) -> Vector:
        """Load those values, outside of as many loops as possible. The call must not write them."""
        address = self.locate_parameter(weights, plane, inner_index)
        return address.memory.load_invariant(address.offset, is_scalar=address.is_scalar)

    def get_channel_indices(self, plane: Int) -> Vector:
        """Emit the channel index of each lane of `plane`."""
        raise NotImplementedError

    def mask_channels(self, value: Vector, plane: Int, channel_count: int) -> Vector:
        """Set the lanes past the last of `channel_count` channels to 0."""
        if channel_count % self.channels_per_plane == 0:
            return value
        return where(self.get_channel_indices(plane) < channel_count, value, 0)

    def sum_channels(self, read: Callable[[Int], Vector], channel_count: int) -> Vector:
        """Emit each sample's sum of `read(plane)` over all channels, in every lane that holds that sample."""
        total = VectorVariable(constant(0))
        if self.has_sample_order:
            lanes = StackArray(LANES)
            for channels in iterate_tiles(channel_count, LANES):
                lanes.store(0, read(channels[0] // LANES))
                for lane in loop(len(channels)):
                    total.set(total.get() + lanes.load_broadcast(lane))
            return total.get()
        for plane in loop(self.count_planes(channel_count)):
            total.set(total.get() + self.mask_channels(read(plane), plane, channel_count))
        return total.get() if self.channels_per_plane == 1 else sum_and_broadcast(total.get())

    def unpack(self, tensor: Tensor, values: NDArray[Any], shape: Shape) -> NDArray[Any]:
        """Copy the `values` of `tensor`, (group, element), to an array of shape (sample, *shape)."""
        raise NotImplementedError


class SampleLanes(Layout):
    """One sample per lane. Every kernel is as efficient for 6 channels as for 128, which suits small networks.

    A lane without a sample repeats the last sample, and its gradients are 0.
    """

    lane_name, samples_per_group, channels_per_plane, groups_per_leaf = "sample lanes", LANES, 1, 1

    def locate_parameter(self, weights: PackedWeights, plane: Int, inner_index: Int = 0) -> MemoryRef:
        return weights.locate_scalar(plane, inner_index)

    def get_channel_indices(self, plane: Int) -> Vector:
        return broadcast(plane)

    def unpack(self, tensor: Tensor, values: NDArray[Any], shape: Shape) -> NDArray[Any]:
        return tensor.unpack(values)


class ChannelLanes(Layout):
    """One channel per lane, and one sample per group, whose activations then fit in the cache even at 224x224.

    Lanes past the last channel are finite in activations, and 0 in gradients.
    """

    lane_name, samples_per_group, channels_per_plane, groups_per_leaf = "channel lanes", 1, LANES, 8

    def locate_parameter(self, weights: PackedWeights, plane: Int, inner_index: Int = 0) -> MemoryRef:
        return weights.locate_vector(plane, inner_index)

    def get_channel_indices(self, plane: Int) -> Vector:
        return broadcast(plane * LANES) + get_lane_indices()

    def unpack(self, tensor: Tensor, values: NDArray[Any], shape: Shape) -> NDArray[Any]:
        lanes = tensor.unpack(values).reshape(len(values), tensor.width, count_blocks(shape.channels), *shape[1:])
        return np.swapaxes(lanes, 1, 2).reshape(len(values), -1, *shape[1:])[:, : shape.channels]


SAMPLE_LANES, CHANNEL_LANES = SampleLanes(), ChannelLanes()
LAYOUTS = {layout.name: layout for layout in (SAMPLE_LANES, CHANNEL_LANES, ChannelLanes("bfloat16"))}
