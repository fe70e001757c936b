"""The softmax and the loss of segmentation.

In either layout they work on one sample at a time with 16 pixels in a vector, so two classes fill every lane.
"""

from collections.abc import Callable
from dataclasses import dataclass

from partrain.ir.fusion import Access
from partrain.ir.node import Node
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.tensors import Tensor, count_blocks
from partrain.ops.gather import SampleArray, emit_gather, emit_scatter
from partrain.ops.loss import Loss
from partrain.ops.storage import Sink
from partrain.shapes import Shape
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, iterate_tiles, loop
from partrain_workers.staging.indices import Int
from partrain_workers.staging.lanes import get_lane_indices, sum_and_broadcast
from partrain_workers.staging.math import exp, log
from partrain_workers.staging.memory import StackArray
from partrain_workers.staging.vectors import Vector, broadcast, constant, fma, maximum, where
from partrain_workers.target import LANES

DICE_SMOOTHING = 1e-3
"""The fraction of a crop's pixels that is added to both terms of a Dice coefficient, to bound its gradient."""

_LABEL = Label(None, "loss")


class _Pixels:
    """Up to 16 adjacent pixels, `indices`, of the group's `sample` in buffers of [sample][*`shape`]."""

    def __init__(self, shape: Shape, sample: Int, indices: list[Int]) -> None:
        self.class_count, self.plane_size, self.width = shape.channels, shape.height * shape.width, len(indices)
        self.offset = sample * shape.size + indices[0]
        self.mask_offset = sample * self.plane_size + indices[0]

    def load(self, buffer: Buffer, class_index: Int) -> Vector:
        """Emit a load of the values of one class."""
        return buffer.load(self.offset + class_index * self.plane_size, self.width).resize(LANES)

    def store(self, buffer: Buffer, class_index: Int, values: Vector) -> None:
        """Emit a store of the `values` of one class."""
        buffer.store(self.offset + class_index * self.plane_size, values.resize(self.width))

    def load_labels(self, masks: Buffer) -> tuple[Vector, Vector]:
        """Emit the int32 class indices, which are -1 in the lanes without a labelled pixel, and where they are not."""
        labels = masks.load(self.mask_offset, self.width).resize(LANES).to(DType.INT32)
        is_labelled = (labels < self.class_count) & (get_lane_indices() < self.width)
        return where(is_labelled, labels, -1), is_labelled

    def sum_classes(self, get_term: Callable[[Int], Vector]) -> Vector:
        """Emit the sum of `get_term(class_index)`."""
        total = VectorVariable(constant(0))
        for class_index in loop(self.class_count):
            total.set(total.get() + get_term(class_index))
        return total.get()

    def emit_softmax(self, logits: Buffer, probabilities: Buffer) -> Vector:
        """Emit the stores of the softmax of `logits` in `probabilities`, and return log Σ exp(logit)."""
        largest = VectorVariable(self.load(logits, 0))
        for class_index in loop(1, self.class_count):
            largest.set(maximum(self.load(logits, class_index), largest.get()))

        def store_power(class_index: Int) -> Vector:
            self.store(probabilities, class_index, power := exp(self.load(logits, class_index) - largest.get()))
            return power

        total = self.sum_classes(store_power)
        inverse_total = 1 / total
        for class_index in loop(self.class_count):
            self.store(probabilities, class_index, self.load(probabilities, class_index) * inverse_total)
        # `log` works on the bits and would turn NaN into a number; adding total * 0 keeps the NaN.
        return fma(total, 0, log(total)) + largest.get()


class PixelSoftmax(Sink):
    """Each pixel's probabilities. The result's buffer holds a group's samples with PyTorch's axes, in any layout."""

    input_access = (Access.UNORDERED,)

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        shape, logits = node.input_shape, emit_scatter(program, inputs, node.input_shape)
        outputs = Tensor((count_blocks(logits.size), 1, 1), group_count=program.inputs.group_count, persistent=True)
        with program.emit_call(_LABEL):
            for indices in iterate_tiles(shape.height * shape.width, LANES, partitioned=True):
                for sample in loop(program.sample_count):
                    _Pixels(shape, sample, indices).emit_softmax(logits, outputs.buffer)
        return LazyTensor.from_tensor(outputs, _LABEL)


@dataclass(frozen=True)
class SegmentationLoss(Loss):
    """The mean cross-entropy of a crop's labelled pixels, each times the weight of its class.

    The function `dice` adds 1 less the mean soft Dice coefficient of the classes in the crop's mask. In that term a
    class that covers 1% of the crop counts as much as the background. The second input is the masks.
    """

    extra_outputs, input_access = ("scores", "gradient"), (Access.UNORDERED, Access.STORED)
    reads_target_values, target_dtype, is_dense = True, DType.UINT8, True

    def emit_kernel(  # type: ignore[override]
        self, program: ProgramBuilder, node: Node, inputs: LazyTensor, masks: SampleArray
    ) -> tuple[None, Tensor, LazyTensor]:
        shape, logits = node.input_shape, emit_scatter(program, inputs, node.input_shape)
        gradient, scores = Buffer(logits.size, group_count=logits.group_count), program.create_tensor((2, 1, 1))
        with program.emit_call(_LABEL):
            losses = VectorVariable(constant(0))
            for sample in loop(program.sample_count):
                loss_weight = program.inputs.loss_weights.load_broadcast(sample)
                loss = self._emit_sample(shape, sample, logits, masks.buffer, gradient, loss_weight)
                losses.set(where(get_lane_indices().equals(broadcast(sample)), loss, losses.get()))
            scores[0, 0, 0], scores[1, 0, 0] = losses.get(), constant(0)
        return None, scores, emit_gather(program, _LABEL, SampleArray.from_buffer(gradient), shape)

    def _emit_sample(
        self, shape: Shape, sample: Int, logits: Buffer, masks: Buffer, gradient: Buffer, loss_weight: Vector
    ) -> Vector:
        """Emit the stores of one sample's `gradient`, and return its loss. Both are multiplied by `loss_weight`."""
        class_count, pixel_count = shape.channels, shape.height * shape.width
        class_weights, floor = StackArray(class_count), self.label_smoothing / class_count
        for class_index, weight in enumerate(self.class_weights or [1.0] * class_count):
            class_weights.store(class_index, constant(weight, width=1))

        def get_target(is_class: Vector) -> Vector:
            return where(is_class, 1 - self.label_smoothing + floor, floor)

        def get_pixel_weight(pixels: _Pixels, labels: Vector) -> Vector:
            return pixels.sum_classes(lambda c: where(labels.equals(broadcast(c)), class_weights.load_broadcast(c), 0))

        # Per class and lane: Σ probability over its pixels, and Σ probability and the number of its pixels.
        overlaps, probability_sums, areas = sums = [StackArray(class_count * LANES) for _ in range(3)]
        for index in loop(class_count):
            for array in sums:
                array.store(index * LANES, constant(0))
        cross_entropy = VectorVariable(constant(0))
        for indices in iterate_tiles(pixel_count, LANES):
            pixels = _Pixels(shape, sample, indices)
            # `gradient` holds the probabilities until the second loop replaces them.
            log_total, (labels, is_labelled) = pixels.emit_softmax(logits, gradient), pixels.load_labels(masks)
            pixel_weight = get_pixel_weight(pixels, labels)
            for index in loop(class_count):
                is_class, probability = labels.equals(broadcast(index)), pixels.load(gradient, index)
                surprise = log_total - pixels.load(logits, index)
                cross_entropy.set(fma(get_target(is_class) * pixel_weight, surprise, cross_entropy.get()))
                terms = where(is_class, probability, 0), where(is_labelled, probability, 0), where(is_class, 1, 0)
                for array, term in zip(sums, terms, strict=True):
                    array.store(index * LANES, array.load(index * LANES) + term)

        # The sum of the coefficients has the derivative `inside` or `outside` by a class's probability at a pixel.
        inside, outside = StackArray(class_count * LANES), StackArray(class_count * LANES)
        labelled_count, present_count, dice_loss = (VectorVariable(constant(0)) for _ in range(3))
        for index in loop(class_count):
            overlap, predicted, area = (
                sum_and_broadcast(array.load(index * LANES)) for array in (overlaps, probability_sums, areas)
            )
            is_present, smoothing = where(area > 0, float(self.function == "dice"), 0), DICE_SMOOTHING * pixel_count
            inverse_sum = is_present / (predicted + area + smoothing)
            coefficient = fma(overlap, 2, smoothing) * inverse_sum
            inside.store(index * LANES, (2 - coefficient) * inverse_sum)
            outside.store(index * LANES, -coefficient * inverse_sum)
            for total, term in (
                (labelled_count, area),
                (present_count, is_present),
                (dice_loss, is_present - coefficient),
            ):
                total.set(total.get() + term)
        pixel_factor, dice_factor = (loss_weight / maximum(count.get(), 1) for count in (labelled_count, present_count))

        for indices in iterate_tiles(pixel_count, LANES):
            pixels = _Pixels(shape, sample, indices)
            labels, is_labelled = pixels.load_labels(masks)
            pixel_weight = get_pixel_weight(pixels, labels) * pixel_factor

            def get_slope(index: Int, labels: Vector = labels) -> Vector:
                return where(labels.equals(broadcast(index)), inside.load(index * LANES), outside.load(index * LANES))

            mean_slope = VectorVariable(constant(0))
            for index in loop(class_count):
                mean_slope.set(fma(pixels.load(gradient, index), get_slope(index), mean_slope.get()))
            for index in loop(class_count):
                probability, target = pixels.load(gradient, index), get_target(labels.equals(broadcast(index)))
                dice_gradient = where(is_labelled, probability * (mean_slope.get() - get_slope(index)), 0)
                pixels.store(gradient, index, fma(dice_gradient, dice_factor, (probability - target) * pixel_weight))
        return fma(sum_and_broadcast(cross_entropy.get()), pixel_factor, dice_loss.get() * dice_factor)
