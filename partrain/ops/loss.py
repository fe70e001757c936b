"""The losses: each sample's loss, whether its prediction is correct, and the gradient of the model's output."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from partrain.ir.fusion import Access
from partrain.ir.node import AddNode, Gradients, Node, Op
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder, Section
from partrain.kernels.reductions import emit_batch_reduction, emit_lane_reduction
from partrain.kernels.tensors import Tensor
from partrain.ops.storage import Sink
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.control import VectorVariable, loop
from partrain_workers.staging.indices import Int
from partrain_workers.staging.math import exp, log, log1p
from partrain_workers.staging.vectors import Vector, broadcast, constant, fma, maximum, where
from partrain_workers.target import LANES

_LABEL = Label(None, "loss")

type LossName = Literal["cross-entropy", "dice", "mse"]
type LossTerm = Callable[[Vector, Vector], tuple[Vector, Vector]]
"""From one value of the model and its target to the reported output and that value's term of the loss."""


@dataclass(frozen=True)
class Loss(Sink):
    """One sample's loss; a batch's is the mean over its samples.

    `cross-entropy` is -Σ target * log softmax(x), and `mse` is Σ (x - target)² / 2. The output is what users get:
    probabilities under cross-entropy. `scores` has two channels: the loss, and 1 for a correct prediction.
    """

    extra_outputs, input_access = ("scores", "gradient"), (Access.PACKED, Access.PACKED)
    reads_target_values: ClassVar[bool]
    """Whether the kernel reads the targets, which are arrays of `target_dtype`, and not one class index each."""
    target_dtype: ClassVar[DType] = DType.FLOAT32
    is_dense: ClassVar[bool] = False
    """Whether the targets are masks. Such a loss is computed only in training, on crops."""
    function: LossName = "cross-entropy"
    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] | None = None
    """The factor of a sample's loss, by its class."""

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([f"{node.name}:gradient"])

    def load_target(self, program: ProgramBuilder, node: Node, index: Int, targets: LazyTensor | None) -> Vector:
        """Emit the target of the output with the flat `index`."""
        raise NotImplementedError

    @property
    def activation(self) -> Literal["softmax", "sigmoid", "identity"]:
        """What turns the model's output into the output that users get."""
        return "identity" if self.function == "mse" else "softmax"

    def emit_kernel(
        self, program: ProgramBuilder, node: Node, inputs: LazyTensor, targets: LazyTensor | None = None
    ) -> tuple[LazyTensor, Tensor, LazyTensor]:
        values, count = inputs.stored, inputs.shape.size
        outputs = program.create_tensor(inputs.shape, packed=True, persistent=not node.has_gradient)
        scores = program.create_tensor((2, 1, 1), persistent=not node.has_gradient)
        gradient = program.create_tensor(inputs.shape, packed=True)
        with program.emit_call(_LABEL):
            labels, loss_weight = map(program.inputs.load_lanes, (program.inputs.labels, program.inputs.loss_weights))
            largest, prediction = VectorVariable(constant(-math.inf)), VectorVariable(constant(0, DType.INT32))
            for index in loop(count):
                prediction.set(where(values[0, 0, index] > largest.get(), broadcast(index), prediction.get()))
                largest.set(maximum(values[0, 0, index], largest.get()))
            if self.activation == "softmax":
                evaluate = _create_softmax_term(values, count, largest.get())
            elif self.activation == "sigmoid":
                evaluate, loss_weight = _evaluate_binary_cross_entropy, loss_weight * (1 / count)
            else:
                evaluate = _evaluate_squared_error
            total = VectorVariable(constant(0, DType.FLOAT64))
            for index in loop(count):
                target = self.load_target(program, node, index, targets)
                output, term = evaluate(values[0, 0, index], target)
                total.set(total.get() + term.to(DType.FLOAT64))
                outputs[0, 0, index], gradient[0, 0, index] = output, (output - target) * loss_weight
            scores[0, 0, 0] = total.get().to(DType.FLOAT32) * loss_weight
            is_correct = prediction.get().equals(labels) & program.inputs.load_sample_mask()
            scores[1, 0, 0] = where(is_correct, float(not self.reads_target_values), 0)
        return LazyTensor.from_tensor(outputs, _LABEL), scores, LazyTensor.from_tensor(gradient, _LABEL)


@dataclass(frozen=True)
class ClassificationLoss(Loss):
    """A label stands for the target (1 - `label_smoothing`) * one_hot + `label_smoothing` / class_count."""

    reads_target_values = False

    def __post_init__(self) -> None:
        # The kernels identify a lane without a sample by its weight of 0.
        if not all(weight > 0 for weight in self.class_weights or ()):
            raise ValueError(f"class_weights must be above 0, not {self.class_weights}.")

    def load_target(self, program: ProgramBuilder, node: Node, index: Int, targets: LazyTensor | None) -> Vector:
        floor = self.label_smoothing / node.input_shape.size
        is_label = program.inputs.load_lanes(program.inputs.labels).equals(broadcast(index))
        return where(is_label, 1 - self.label_smoothing + floor, floor)


@dataclass(frozen=True)
class RegressionLoss(Loss):
    """The squared error against the values of the second input."""

    reads_target_values = True
    function: LossName = "mse"

    def load_target(self, program: ProgramBuilder, node: Node, index: Int, targets: LazyTensor | None) -> Vector:
        assert targets is not None
        return targets.read(0, 0, index)


@dataclass(frozen=True)
class MultiLabelLoss(Loss):
    """The mean binary cross-entropy of the labels, as PyTorch's BCEWithLogitsLoss.

    The second input holds 0 or 1 for each label, which stands for (1 - `label_smoothing`) * it + `label_smoothing` / 2.
    """

    reads_target_values, target_dtype = True, DType.UINT8

    @property
    def activation(self) -> Literal["sigmoid"]:
        return "sigmoid"

    def load_target(self, program: ProgramBuilder, node: Node, index: Int, targets: LazyTensor | None) -> Vector:
        assert targets is not None
        return fma(targets.read(0, 0, index), 1 - self.label_smoothing, self.label_smoothing / 2)


def _evaluate_binary_cross_entropy(value: Vector, target: Vector) -> tuple[Vector, Vector]:
    power = exp(-abs(value))
    return where(value > 0, 1, power) / (1 + power), fma(value, where(value > 0, 1, 0) - target, log1p(power))


def _evaluate_squared_error(value: Vector, target: Vector) -> tuple[Vector, Vector]:
    difference = value - target
    return value, difference * difference * 0.5


def _create_softmax_term(values: Tensor, count: int, largest: Vector) -> LossTerm:
    total = VectorVariable(constant(0))
    for index in loop(count):
        total.set(total.get() + exp(values[0, 0, index] - largest))
    # `log` works on the bits and would turn NaN into a number; adding total * 0 keeps the NaN.
    inverse_total, log_total = 1 / total.get(), fma(total.get(), 0, log(total.get()))
    return lambda value, target: (exp(value - largest) * inverse_total, target * (log_total - (value - largest)))


class ApplyTemperature(Op):
    """Multiplies the logits by the state's `logit_scale`."""

    def emit_kernel(self, program: ProgramBuilder, node: Node, logits: LazyTensor) -> LazyTensor:
        return logits.map(lambda x, *_: x * program.state.logit_scale.load_invariant(0), _LABEL)


class SumScores(Sink):
    """Each step's sum of losses and count of correct predictions, in the first two lanes of a buffer."""

    def emit_kernel(self, program: ProgramBuilder, node: Node, scores: Tensor) -> Buffer:
        group_sums = emit_lane_reduction(program, _LABEL, 2, 1, lambda index, _: scores[index, 0, 0])
        sums, step_scores = Buffer(LANES), Buffer(LANES, step_count=program.inputs.step_count)
        section = Section.UPDATE if program.subtrees is None else Section.REDUCTION
        emit_batch_reduction(program, _LABEL, group_sums, sums, section)
        with program.emit_call(_LABEL, section=Section.UPDATE):
            step_scores.store(0, sums.load(0))
            program.emit_finite_check(sums.load(0) * 0)
        return step_scores
