"""The interface that a learning task implements."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.ir.graph import Graph
from partrain.models.presets import Preset
from partrain.ops.loss import Loss, LossName
from partrain.shapes import Shape
from partrain.tasks.target_scaling import TargetScaling

type FloatArray = NDArray[np.float32]
type IndexArray = NDArray[np.intp]


class Metric(NamedTuple):
    """One aggregate metric, for display. `value` is None if it is undefined for the samples."""

    label: str
    value: float | None
    is_fraction: bool = False
    """Whether it is shown as a percentage."""
    interval: tuple[float, float] | None = None
    """Its 95% confidence interval."""


@dataclasses.dataclass(frozen=True)
class Scores(ABC):
    """The metrics of a model on some samples. Field names are the keys of `partrain evaluate --json`."""

    records: int
    """The number of samples."""
    loss: float
    """The mean loss per sample, without label smoothing or class weights."""
    copy_count: int = dataclasses.field(default=0, kw_only=True)
    """The number of samples that were left out as copies of training samples."""

    @property
    def score(self) -> float | None:
        """The metric that `Task.score_name` names, or None if the task has only its loss."""
        return None

    @abstractmethod
    def get_summary(self) -> list[Metric]:
        """Return the aggregate metrics other than the loss, in display order."""

    def to_json(self) -> dict[str, Any]:
        """Return the metrics as JSON-serializable values."""
        return dataclasses.asdict(self)


class MetricsAccumulator(ABC):
    """Accumulates metrics over chunks of samples, in memory that does not grow with samples × outputs."""

    def __init__(self) -> None:
        # One value per sample, so that the mean has the same bits for every chunk size.
        self._losses: list[FloatArray] = []

    def update(self, outputs: NDArray[Any], losses: FloatArray, targets: NDArray[Any]) -> None:
        """Add a chunk: `outputs` (samples, ...), `losses` (samples,), and `targets` from `Task.encode_targets`."""
        self._losses.append(losses)
        self._accumulate(outputs.reshape(len(outputs), -1), targets)

    def compute_loss(self) -> float:
        """Return the mean loss per sample."""
        return float(np.concatenate(self._losses).mean(dtype=np.float64))

    def compute_score(self) -> float | None:
        """Return the metric that `Task.score_name` names, or None if the task has only its loss."""
        return None

    @abstractmethod
    def compute(self) -> Scores:
        """Return all metrics of the samples added so far. Requires at least one sample."""

    @abstractmethod
    def _accumulate(self, outputs: FloatArray, targets: NDArray[Any]) -> None:
        """Add a chunk whose `outputs` are flattened to (samples, values)."""


class Column(NamedTuple):
    """A column of the prediction table, or `width` adjacent columns with numbered titles."""

    format_cells: Callable[[FloatArray], NDArray[Any]]
    """Maps outputs (samples, values) to strings, (samples,) or (samples, width)."""
    width: int = 1


def select_diverse_samples(has_class: NDArray[np.bool], count: int) -> IndexArray:
    """Return up to `count` row indices of `has_class` (samples, classes): each class's first, its second, etc."""
    index_in_class = np.where(has_class, has_class.cumsum(axis=0, dtype=np.int32), len(has_class) + 1)
    return np.argsort(index_in_class.min(axis=1), kind="stable")[:count]


class Task(ABC):
    """Everything that depends on what a model predicts. `output_shape` is the network's output for one sample."""

    has_accuracy: ClassVar[bool]
    """Whether accuracy is defined, and therefore recorded and plotted."""
    score_name: ClassVar[str] = "accuracy"
    """The main metric, a fraction, as views show it."""
    score_key: ClassVar[str] = "accuracy"
    """The same in JSON keys."""
    is_dense: ClassVar[bool] = False
    """Whether it predicts a class for each pixel, of images that keep their own sizes."""
    caption_description: ClassVar[str]
    """What `format_target` and `format_prediction` show, to complete "Under each sample: its …" in reports."""
    worst_samples_title: ClassVar[str]
    """The heading under which reports show the result of `select_worst_samples`."""

    @property
    def history_key(self) -> Literal["accuracy", "score"]:
        """The suffix of the fields of `EpochMetrics` that hold the main metric."""
        return "accuracy" if self.has_accuracy else "score"

    @property
    def class_count(self) -> int | None:
        """The value of `classes` in the layer notation, or None if it is undefined."""
        return None

    def fit_target_scaling(self, split: DatasetSplit, graph: Graph) -> TargetScaling | None:
        """Return the standardization of the targets of `split` for the network `graph`, or None if there is none."""
        return None

    @abstractmethod
    def select_preset(self, input_shape: Shape, sample_count: int) -> Preset:
        """Return the options of `--model auto` for `sample_count` training samples of `input_shape`."""

    @abstractmethod
    def validate_output_shape(self, output_shape: Shape) -> None:
        """Raise InputError unless a network with `output_shape` can predict the targets."""

    @abstractmethod
    def build_loss(self, name: LossName, label_smoothing: float, class_weights: tuple[float, ...] | None) -> Loss:
        """Return the training loss. Raise InputError if an argument does not apply to this task."""

    @abstractmethod
    def encode_targets(self, targets: NDArray[Any], output_shape: Shape) -> NDArray[Any]:
        """Return a dataset's `targets` (samples, ...) in the shape that the engine takes, without copying."""

    @abstractmethod
    def get_public_shape(self, output_shape: Shape) -> tuple[int, ...]:
        """Return the shape of one sample's outputs in `Model.outputs` and in ONNX."""

    @abstractmethod
    def decode_outputs(self, outputs: FloatArray) -> NDArray[Any]:
        """Return one prediction per sample from `outputs` (samples, *public shape)."""

    @abstractmethod
    def create_metrics(self) -> MetricsAccumulator:
        """Return an empty accumulator."""

    def get_selection_key(self, loss: float, score: float | None) -> tuple[float, ...]:
        """Return a sort key for an epoch's validation `loss` and main `score`. The best epoch has the largest key."""
        return score or 0.0, -loss

    @abstractmethod
    def build_columns(self, escape: Callable[[str], str]) -> dict[str, Column]:
        """Return the prediction table's default columns by name. `escape` is applied to text from the user's data."""

    @abstractmethod
    def get_probability_titles(self) -> Sequence[str]:
        """Return the column title of each output under `--probabilities`. Raise InputError if there are none."""

    @abstractmethod
    def select_examples(self, targets: NDArray[Any], count: int) -> IndexArray:
        """Return the indices of up to `count` samples that represent `targets` (samples, ...)."""

    @abstractmethod
    def select_worst_samples(self, outputs: FloatArray, losses: FloatArray, targets: NDArray[Any]) -> IndexArray:
        """Return the indices of the wrongly predicted samples, worst first."""

    @abstractmethod
    def format_target(self, target: NDArray[Any]) -> str:
        """Return one sample's target as a caption, which is empty if it would be too long."""

    @abstractmethod
    def format_prediction(self, output: FloatArray, loss: float, loss_name: str) -> tuple[str, str]:
        """Return two captions for one sample: the prediction, and its confidence or error."""
