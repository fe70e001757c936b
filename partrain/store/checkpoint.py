"""The saved state of a run: enough to predict, to report, and to resume with bit-identical results."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from partrain.data.preprocessing import Preprocessing
from partrain.data.summary import DatasetSummary
from partrain.ir.graph import Graph
from partrain.ir.parameters import Weights
from partrain.models.weights import compute_digest
from partrain.ops.loss import Loss
from partrain.store.history import Count, History, Seconds
from partrain.tasks import infer_task
from partrain.tasks.base import Task
from partrain.tasks.target_scaling import TargetScaling

type Temperature = Annotated[float, Meta(ge=1e-3, le=1e3)]
type Thresholds = tuple[Annotated[float, Meta(ge=0, le=1)], ...]


@dataclass(frozen=True)
class Timing:
    """The time that all workers together spent in the phase `name` of one layer."""

    word: int | None
    """The layer index, or None for work that belongs to no layer."""
    name: str
    seconds: Seconds


@dataclass(frozen=True)
class ModelOrigin:
    """The trained model that a run started from. `source` is its Hugging Face id or absolute path."""

    source: str
    is_pretrained: bool = True
    """Whether the layers were imported, by this run or by one that it descends from."""
    license: str | None = None
    timm_config: dict[str, Any] | None = None
    """What an export to timm's format requires."""


@dataclass(frozen=True, kw_only=True)
class TrainingProgress:
    """The position of a run and its timings, accumulated over all resumes."""

    step: Count = 0
    """The number of completed steps."""
    steps_per_epoch: Annotated[int, Meta(ge=1, le=2**53)]
    state: Literal["unfinished", "finished", "stopped early"] = "unfinished"
    best_epoch: int | None = None
    """Counted from 1, or 0 for the linear probe. None if no samples select one. Its metrics are in the history."""
    seconds: Seconds = 0.0
    train_seconds: Seconds = 0.0
    """The part of `seconds` spent in training steps."""
    timings: tuple[Timing, ...] = ()
    worker_seconds: tuple[Seconds, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    """A model with its training state. `mean` and `std` are (channels,), and normalize the raw inputs."""

    graph: Graph
    loss: Loss
    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    classes: tuple[str, ...]
    weights: Weights
    moments: dict[str, Weights] | None
    """The optimizer state. None if `weights` are those of the best epoch, which cannot be resumed."""
    best_weights: Weights | None = None
    """The weights of `progress.best_epoch`."""
    temperature: Temperature | None = None
    """The divisor of the logits of `weights`. None if they are not calibrated."""
    best_temperature: Temperature | None = None
    thresholds: Thresholds | None = None
    """For multi-label `weights`, the lowest probability at which each label is predicted. None stands for 0.5."""
    best_thresholds: Thresholds | None = None
    best_holdout_losses: NDArray[np.float32] | None = None
    """The loss of `best_weights` on each sample that `--probe fallback` holds out."""
    origin: ModelOrigin | None = None
    """None for a run from random weights."""
    target_mean: NDArray[np.float32] | None = None
    target_std: NDArray[np.float32] | None = None
    """The fields of `target_scaling`."""
    calibrates: bool = False
    """Whether training fits a temperature."""
    estimates_statistics: bool = False
    """Whether training replaces batch norm's running statistics by estimates for the weights that it delivers."""

    settings: dict[str, Any]
    """The stored options by name, as JSON values."""
    preparation: Preprocessing
    summary: DatasetSummary
    fingerprint: str
    witnesses: tuple[int, ...] = ()
    """The sorted hashes of up to 64 training samples."""
    sample_hashes: NDArray[np.uint64] | None = None
    """The sorted hashes of all training samples. None in format 1."""
    source_hashes: NDArray[np.uint64] | None = None
    """The same for the runs whose weights, head included, this run continues. None if there are none."""
    progress: TrainingProgress
    history: History = field(default_factory=History)

    @cached_property
    def task(self) -> Task:
        """The learning task that the model was trained for."""
        return infer_task(self.classes, self.preparation, self.thresholds)

    @property
    def is_run(self) -> bool:
        """Whether partrain trained these weights. An imported model has no settings, data or history."""
        return bool(self.settings)

    @property
    def target_scaling(self) -> TargetScaling | None:
        """The standardization of regression targets, if there is one."""
        if self.target_mean is None or self.target_std is None:
            return None
        return TargetScaling(self.target_mean, self.target_std)

    def best(self) -> Self:
        """Return this checkpoint with the best epoch's weights, or unchanged if there is no best epoch."""
        if self.best_weights is None:
            return self
        return replace(
            self,
            weights=self.best_weights,
            moments=None,
            best_weights=None,
            temperature=self.best_temperature,
            thresholds=self.best_thresholds,
        )

    @property
    def weights_sha256(self) -> str:
        """The SHA-256 digest of the weights and of the normalization of inputs and targets."""
        tensors = self.weights | {"input/mean": self.mean, "input/std": self.std}
        if scaling := self.target_scaling:
            tensors |= {"target/mean": scaling.mean, "target/std": scaling.std}
        return compute_digest(tensors)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one sample's outputs in `Model.outputs` and in ONNX."""
        return self.task.get_public_shape(self.graph.output_shape)
