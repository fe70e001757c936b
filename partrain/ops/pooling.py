"""Average, maximum and minimum pools. A pool whose windows tile its input is fused into the kernel before it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Layer, Node, Op, ShapeError
from partrain.ir.notation import argument, choice_reader, size_reader
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.kernels.direct.activations import MAX_BAND_HEIGHT
from partrain.kernels.lazy_tensor import LazyTensor, Read
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.tensors import Tensor
from partrain.kernels.windows import MAX_UNROLLED_TAPS, get_source, sum_windows
from partrain.ops.convolution import infer_window_shape
from partrain.shapes import MAX_SIDE, Shape, Size, WindowAxes, WindowAxis
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, loop_or_unroll
from partrain_workers.staging.indices import Int, max_index, min_index
from partrain_workers.staging.vectors import Vector, broadcast, constant, maximum, minimum, where

_MAX_FLOAT32_TERMS = 64
"""A larger window is summed in float64."""
_GRADIENT_DEPTH = 3
"""The number of fused ops that a pool's gradient counts as."""


@dataclass(frozen=True)
class Pool(Layer):
    """One value per window of `size`. `stride` defaults to `size`.

    Leftover rows and columns are dropped or, if `rounding` is "ceil", get a window that extends past the input.
    """

    size: Size | Literal["all"] = argument(choice_reader("all", fallback=size_reader(1, MAX_SIDE)))
    stride: Size | None = argument(size_reader(1, MAX_SIDE), None, named=True)
    pad: Size | Literal["same"] = argument(choice_reader("same", fallback=size_reader(0, MAX_SIDE)), (0, 0), named=True)
    rounding: Literal["floor", "ceil"] = argument(choice_reader("floor", "ceil"), "floor", named=True)

    def get_axes(self, input_shape: Shape) -> WindowAxes:
        """Return the geometry of the window on an input of `input_shape`."""
        size = input_shape[1:] if self.size == "all" else self.size
        pads = [self.pad] * 2 if self.pad == "same" else self.pad
        axes = list(map(WindowAxis.fit, input_shape[1:], size, self.stride or size, pads, strict=True))
        for index, axis in enumerate(axes if self.rounding == "ceil" else ()):
            has_leftover = axis.used_input_size < axis.input_size + axis.padding
            starts_inside = axis.output_size * axis.stride - axis.padding < axis.input_size
            axes[index] = axis._replace(output_size=axis.output_size + (has_leftover and starts_inside))
        return axes[0], axes[1]

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        axes = self.get_axes(*input_shapes)
        if any(2 * axis.padding > axis.kernel_size for axis in axes):
            raise ShapeError("requires a pad of at most half its size", "Lower pad.")
        return infer_window_shape(input_shapes[0].channels, axes, "Remove it, or pad a convolution.")

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        (height, width), (vertical, horizontal) = inputs[0].window, self.get_axes(node.input_shape)
        return replace(inputs[0].extend(), window=(height * vertical.kernel_size, width * horizontal.kernel_size))

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        # Fusion requires that the windows read every value once, and lie inside the producer's blocks.
        [source], window = inputs, self.infer_fusion(node, *inputs).window
        axes = self.get_axes(node.input_shape)
        is_tiling = all(
            a.kernel_size == a.stride and not a.padding and a.output_size * a.stride == a.input_size for a in axes
        )
        is_small = source.window == (1, 1) or math.prod(window) <= 16
        if source.tile_size:
            fits_block = all(size % side == 0 for size, side in zip(source.tile_size, window, strict=True))
        else:
            fits_block = not source.is_streamed or window[0] <= MAX_BAND_HEIGHT
        return [Access.ONCE if is_tiling and is_small and fits_block else Access.STORED]

    def iterate_window(self, node: Node, inputs: LazyTensor, fill: float, *output: Int) -> Iterator[tuple[Int, Vector]]:
        """Emit a loop over the window of the position `output`, and yield each tap's index and value, or `fill`."""
        (plane, row, column), (vertical, horizontal) = output, self.get_axes(node.input_shape)
        height, width = vertical.kernel_size, horizontal.kernel_size
        for y in loop_or_unroll(height, height * width <= MAX_UNROLLED_TAPS):
            for x in loop_or_unroll(width, width <= MAX_UNROLLED_TAPS):
                source_row, has_row = get_source(vertical, row, y)
                source_column, has_column = get_source(horizontal, column, x)
                yield y * width + x, where(has_row & has_column, inputs.read(plane, source_row, source_column), fill)

    def create_output(self, program: ProgramBuilder, node: Node, inputs: LazyTensor, read: Read) -> LazyTensor:
        """Wrap the pool's `read` as its output."""
        assert node.fusion is not None
        return replace(
            inputs.derive(read, node.get_label()),
            shape=program.layout.get_grid(node.output_shape),
            window=node.fusion.window,
        )


@dataclass(frozen=True)
class AveragePool(Pool):
    """The mean of each window. Padding counts as zeros if `count_padding` is "yes", and is left out otherwise."""

    keyword = "avgpool"
    count_padding: Literal["yes", "no"] = argument(choice_reader("yes", "no"), "yes", named=True)

    def get_inverse_count(self, axes: WindowAxes, row: Int, column: Int) -> Vector | float:
        """Return 1 / the number of values that the output at `row` and `column` averages."""
        count: Int = 1
        for axis, index in zip(axes, (row, column), strict=True):
            start, (low, high) = index * axis.stride - axis.padding, (0, axis.input_size)
            if self.count_padding == "yes":
                low, high = (
                    -axis.padding,
                    max(high, axis.used_input_size) if self.pad == "same" else high + axis.padding,
                )
            is_whole = low == -axis.padding and axis.used_input_size <= high
            count *= axis.kernel_size if is_whole else min_index(start + axis.kernel_size, high) - max_index(start, low)
        return 1 / count if isinstance(count, int) else 1 / broadcast(count).to(DType.FLOAT32)

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(PoolGradient(self.get_axes(node.input_shape), self), output_gradient)])

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        tap_count = math.prod(axis.kernel_size for axis in self.get_axes(node.input_shape))
        dtype = DType.FLOAT64 if tap_count > _MAX_FLOAT32_TERMS else DType.FLOAT32

        def read(*output: Int) -> Vector:
            # Adding to -0 changes nothing, so LLVM removes the first addition.
            total = VectorVariable(constant(-0.0, dtype))
            for _, value in self.iterate_window(node, inputs, 0, *output):
                total.set(total.get() + value.to(dtype))
            factor = self.get_inverse_count(self.get_axes(node.input_shape), *output[1:])
            return (total.get() * (factor.to(dtype) if isinstance(factor, Vector) else factor)).to(DType.FLOAT32)

        return self.create_output(program, node, inputs, read)

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        x = builder.unflatten(inputs[0], node.input_shape)
        attributes: dict[str, Any] = {"count_include_pad": int(self.count_padding == "yes")}
        if self.rounding == "ceil" and self.count_padding == "yes" and self.pad != "same":
            # The part of a window that extends past the padding never counts.
            attributes |= {"ceil_mode": 1, "pads": self.pad * 2}
        return builder.add_window_node("AveragePool", self.get_axes(node.input_shape), x, **attributes)


class MaxPool(Pool):
    """The maximum of each window. In a tie the gradient goes to the first position, as in PyTorch."""

    keyword, extra_outputs = "maxpool", ("taps",)
    is_maximum: ClassVar[bool] = True

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients(
            [add_node(PoolGradient(self.get_axes(node.input_shape)), output_gradient, f"{node.name}:taps")]
        )

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> tuple[LazyTensor, Tensor]:
        tap_count = math.prod(axis.kernel_size for axis in self.get_axes(node.input_shape))
        selected_taps = program.create_activation(node.output_shape, DType.UINT8 if tap_count <= 256 else DType.INT32)

        def read(*output: Int) -> Vector:
            worst = -math.inf if self.is_maximum else math.inf
            best = VectorVariable(constant(worst))
            best_tap = VectorVariable(constant(0, DType.INT32))
            for tap, value in self.iterate_window(node, inputs, worst, *output):
                if tap == 0:
                    best.set(value)
                    continue
                is_better = value > best.get() if self.is_maximum else value < best.get()
                best_tap.set(where(is_better, broadcast(tap), best_tap.get()))
                best.set((maximum if self.is_maximum else minimum)(value, best.get()))
            if node.has_gradient:
                selected_taps[output] = best_tap.get().to(selected_taps.buffer.dtype)
            return best.get()

        return self.create_output(program, node, inputs, read), selected_taps

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        x = builder.unflatten(inputs[0], node.input_shape)
        return builder.add_window_node("MaxPool", self.get_axes(node.input_shape), x)


class MinPool(MaxPool):
    """The minimum of each window."""

    keyword, is_maximum = "minpool", False

    def export_onnx(self, builder: OnnxBuilder, node: Node, *inputs: str) -> str:
        return builder.add_node("Neg", super().export_onnx(builder, node, builder.add_node("Neg", *inputs)))


@dataclass(frozen=True)
class PoolGradient(Op):
    """Distributes each output's gradient evenly for an `average`, else to the tap that the second input names."""

    axes: WindowAxes
    average: AveragePool | None = None

    def infer_shape(self, *input_shapes: Shape) -> Shape:
        return Shape(input_shapes[0].channels, *(axis.input_size for axis in self.axes))

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        # Each gradient is read once per position of its window, which is acceptable only for a short fused loop.
        access = Access.STORED if inputs[0].depth >= _GRADIENT_DEPTH else Access.REDUCTION
        return [access] * len(inputs)

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion(inputs[0].depth + _GRADIENT_DEPTH, is_stored=False, is_cheap=False)

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, output_gradient: LazyTensor, selected_taps: Tensor | None = None
    ) -> LazyTensor:
        def read_term(tap: Int, *output: Int) -> Vector:
            gradient = output_gradient.read(*output)
            if selected_taps:
                return where(selected_taps[output].to(DType.INT32).equals(broadcast(tap)), gradient, 0)
            return gradient * self.average.get_inverse_count(self.axes, *output[1:]) if self.average else gradient

        return sum_windows(self.axes, output_gradient.shape.channels, read_term, node.get_label("input gradient"))
