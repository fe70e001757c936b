"""Rearranges channel lanes: into the sample lanes that the loss reads and back, and into a dense layer's input."""

from collections.abc import Sequence

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Node, Op
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.ops.gather import emit_scatter
from partrain.shapes import Shape
from partrain_workers.staging.indices import Int, clamp_index
from partrain_workers.staging.lanes import sum_lanes
from partrain_workers.staging.vectors import Vector, where
from partrain_workers.target import LANES


class ToSampleLanes(Op):
    """Broadcasts each value, which gives a group whose first lane is the sample and whose other lanes repeat it."""

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(ToChannelLanes(), output_gradient)])

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        def read(channel: Int, row: Int, column: Int) -> Vector:
            return inputs.stored.locate(channel // LANES, row, column).select_lane(channel % LANES).load()

        return LazyTensor(node.output_shape, read, inputs.label)


class Flatten(Op):
    """With channel lanes, makes each value a channel, in the order of a dense layer's weight. It has no gradient."""

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(input_shapes[0].size, 1, 1)

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion().extend(is_cheap=True)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        values, grid = emit_scatter(program, inputs, node.input_shape), program.layout.get_grid(node.output_shape)
        return LazyTensor(grid, lambda plane, *_: values.load(plane * LANES), inputs.label)


class ToChannelLanes(Op):
    """Collects the first lane of 16 channels of a gradient, whose other lanes are 0."""

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def emit_kernel(self, program: ProgramBuilder, node: Node, gradient: LazyTensor) -> LazyTensor:
        def read(plane: Int, row: Int, column: Int) -> Vector:
            channels, count = [plane * LANES + lane for lane in range(LANES)], gradient.shape.channels
            return sum_lanes([where(c < count, gradient.read(clamp_index(c, count), row, column), 0) for c in channels])

        return LazyTensor(program.layout.get_grid(node.output_shape), read, gradient.label)
