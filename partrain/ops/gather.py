"""Loads a group's samples as they are stored, one after the other, and transposes them into the lanes."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from partrain.ir.node import Node
from partrain.kernels.layouts import NARROW_LANE_COUNT, SAMPLE_LANES, Layout
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.step_inputs import IMAGE_DTYPES
from partrain.kernels.tensors import Tensor
from partrain.ops.storage import Sink
from partrain.shapes import Shape
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, iterate_tiles, loop, partition_range, when
from partrain_workers.staging.indices import Bool, Int
from partrain_workers.staging.lanes import transpose
from partrain_workers.staging.vectors import Vector, constant
from partrain_workers.target import LANES

_LABEL = Label(None, "gather")


class SampleArray(NamedTuple):
    """Samples with PyTorch's axes. `get_index(n)` emits the index in `buffer` of the group's sample number n."""

    buffer: Buffer
    get_index: Callable[[Int], Int]
    dtypes: Mapping[DType, Callable[[], Bool]]
    """The possible dtypes, each with a function that emits whether the samples have it."""

    @staticmethod
    def from_buffer(buffer: Buffer) -> SampleArray:
        """Wrap a float32 `buffer` that holds each group's own samples."""
        return SampleArray(buffer, lambda sample: sample, {DType.FLOAT32: lambda: True})


@dataclass(frozen=True)
class GatherImages(Sink):
    """The images, of `shape`, as (raw - mean) / std. Given an input, it loads that instead of the stored images."""

    shape: Shape

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return self.shape

    def get_source(self, program: ProgramBuilder) -> SampleArray:
        """Return the stored samples."""
        dtypes = {dtype: functools.partial(program.inputs.has_image_dtype, dtype) for dtype in IMAGE_DTYPES}
        return SampleArray(program.inputs.images, program.inputs.sample_indices.load_index, dtypes)

    def emit_kernel(self, program: ProgramBuilder, node: Node, source: SampleArray | None = None) -> LazyTensor:
        layout, normalization = program.layout, program.state.normalization

        def create_normalizer(plane: Int) -> Callable[[Vector], Vector]:
            mean, std = (layout.load_parameter(normalization[name], plane) for name in ("mean", "std"))
            inverse_std = layout.mask_channels(1 / std, plane, self.shape.channels)
            return lambda raw: (raw - mean) * inverse_std

        lane_count = (
            NARROW_LANE_COUNT if layout.channels_per_plane > NARROW_LANE_COUNT >= self.shape.channels else LANES
        )
        return emit_gather(
            program, _LABEL, source or self.get_source(program), self.shape, create_normalizer, lane_count
        )


@dataclass(frozen=True)
class GatherTargets(GatherImages):
    """The targets, of `shape` and stored as `dtype`. They have sample lanes in any layout, like the loss."""

    dtype: DType = DType.FLOAT32

    def get_source(self, program: ProgramBuilder) -> SampleArray:
        return SampleArray(program.inputs.targets, program.inputs.sample_indices.load_index, {self.dtype: lambda: True})

    def emit_kernel(self, program: ProgramBuilder, node: Node, source: SampleArray | None = None) -> LazyTensor:
        outputs, flat_shape = program.create_tensor(self.shape, packed=True), Shape(1, 1, self.shape.size)
        _emit_transposed_copy(
            program,
            _LABEL,
            SAMPLE_LANES,
            source or self.get_source(program),
            flat_shape,
            outputs,
            lambda _: lambda x: x,
        )
        return LazyTensor.from_tensor(outputs, _LABEL)


def emit_gather(
    program: ProgramBuilder,
    label: Label,
    source: SampleArray,
    shape: Shape,
    create_transform: Callable[[Int], Callable[[Vector], Vector]] = lambda _: lambda x: x,
    lane_count: int = LANES,
) -> LazyTensor:
    """Emit the copy of samples of `shape` from `source` to an activation, through `create_transform(plane)`."""
    layout = program.layout
    outputs = program.create_tensor(layout.get_grid(shape), lane_count=lane_count)
    _emit_transposed_copy(program, label, layout, source, shape, outputs, create_transform)
    return LazyTensor.from_tensor(outputs, label)


def emit_scatter(program: ProgramBuilder, values: LazyTensor, shape: Shape) -> Buffer:
    """Emit the inverse of `emit_gather`: copy the activation `values`, of `shape`, to samples with PyTorch's axes."""
    plane_width = program.layout.channels_per_plane
    outputs = Buffer(program.sample_count * shape.size, group_count=program.inputs.group_count)
    with program.emit_call(values.label):
        for channels in iterate_tiles(shape.channels, plane_width):
            lanes = list(itertools.product(range(program.sample_count), channels))
            for row in loop(*partition_range(shape.height)):
                for columns in iterate_tiles(shape.width, LANES):
                    vectors = [values.read(channels[0] // plane_width, row, column) for column in columns]
                    vectors = transpose(vectors + [constant(0)] * (LANES - len(columns)))
                    for (sample, channel), vector in zip(lanes, vectors, strict=False):
                        offset = sample * shape.size + (channel * shape.height + row) * shape.width + columns[0]
                        outputs.store(offset, vector.resize(len(columns)))
    return outputs


def _emit_transposed_copy(
    program: ProgramBuilder,
    label: Label,
    layout: Layout,
    source: SampleArray,
    shape: Shape,
    outputs: Tensor,
    create_transform: Callable[[Int], Callable[[Vector], Vector]],
) -> None:
    """Emit the copy from `source` to `outputs` through `create_transform(plane)`."""
    position_count = shape.height * shape.width
    with program.emit_call(label):
        for channels in iterate_tiles(shape.channels, layout.channels_per_plane):
            plane = channels[0] // layout.channels_per_plane
            transform, lanes = create_transform(plane), list(itertools.product(range(program.sample_count), channels))
            for positions in iterate_tiles(position_count, LANES, partitioned=True):
                rows = [VectorVariable(constant(0)) for _ in range(LANES)]
                for dtype, is_current in source.dtypes.items():
                    for _ in when(is_current()):
                        for row, (sample, channel) in zip(rows, lanes, strict=False):
                            offset = source.get_index(sample) * shape.size + channel * position_count + positions[0]
                            values = source.buffer.load(offset, len(positions), dtype=dtype)
                            row.set(values.resize(LANES).to(DType.FLOAT32))
                for position, vector in zip(positions, transpose([row.get() for row in rows]), strict=False):
                    outputs[plane, 0, position] = transform(vector)
