"""Format 1, which partrain 0.1.0 wrote: its frozen schema, and the conversion to the live classes.

The schema's field names are stored JSON keys. Never change them, and never use a live class in the schema.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from partrain.data.preprocessing import Preprocessing
from partrain.data.summary import DatasetSummary
from partrain.models.notation import parse_model
from partrain.shapes import Shape
from partrain.store.checkpoint import Checkpoint, Timing, TrainingProgress
from partrain.store.decoding import ArrayReader, validate_input_shape
from partrain.store.history import EpochMetrics, History, StepTotals
from partrain.store.serialization import decode_json
from partrain.store.status import RunStatus
from partrain.tasks import infer_task

type _Count = Annotated[int, Meta(ge=0, le=2**50)]
type _Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
type _Shape = tuple[int, int, int]
type _Side = Literal["first", "last"]

_PROFILE_LABELS = {"errors": "input gradient", "deltas": "weight gradient"}


class _Loss(Struct, frozen=True):
    name: Literal["cross-entropy", "mse"]
    regression: bool
    smoothing: float
    class_weights: tuple[float, ...] | None


class _Preparation(Struct, frozen=True):
    shape: _Shape
    depth: int = 8
    resize: bool = False
    maps_axis: _Side | None = None
    flat_maps_axis: _Side | None = None
    label_side: _Side | None = None
    label_name: str | None = None
    pixel_columns: tuple[str, ...] = ()
    label_type: Literal["int", "float", "bool", "str"] = "str"
    target_shape: _Shape | None = None


class _Summary(Struct, frozen=True):
    source: str
    shape: _Shape
    dtype: str
    classes: tuple[str, ...]
    counts: tuple[int, ...]
    train_records: int
    validation_records: int
    test_records: int
    split: str
    guesses: tuple[str, ...]


class _Timing(Struct, frozen=True):
    word: int | None
    name: str
    seconds: _Seconds


class _Progress(Struct, frozen=True):
    step: _Count
    steps_per_epoch: Annotated[int, Meta(ge=1, le=2**53)]
    state: Literal["unfinished", "finished", "stopped early"]
    best_epoch: int | None
    seconds: _Seconds
    train_seconds: _Seconds
    timings: tuple[_Timing, ...]
    worker_seconds: tuple[_Seconds, ...]


class _Epoch(Struct, frozen=True):
    train_loss: float
    train_accuracy: float | None
    seconds: _Seconds
    test_loss: float | None
    test_accuracy: float | None
    validation_loss: float | None
    validation_accuracy: float | None


class _StepTotals(Struct, frozen=True):
    steps: _Count
    records: _Count
    loss_sum: float
    correct: _Count
    rate_sum: float


class _History(Struct, frozen=True):
    epochs: tuple[_Epoch, ...]
    open: _StepTotals
    points: tuple[_StepTotals, ...]
    stride: int


class _Index(Struct, frozen=True):
    model: str
    moments: Annotated[tuple[str, ...], Meta(max_length=8)] | None
    offsets: dict[str, int]
    loss: _Loss
    classes: tuple[str, ...]
    settings: dict[str, Any]
    preparation: _Preparation
    summary: _Summary
    fingerprint: str
    progress: _Progress
    history: _History
    witnesses: tuple[int, ...] = ()


class _Status(Struct, frozen=True):
    run: str
    state: Literal["running", "finished", "stopped", "failed", "dead"]
    model: str
    shape: _Shape
    data: str
    train_records: int
    batch_size: int
    step: int
    steps_per_epoch: int
    epochs: int
    seconds: float
    seconds_left: float | None
    records_per_second: float
    history: tuple[_Epoch, ...]
    losses: tuple[float, ...]
    accuracies: tuple[float, ...]
    rate: float
    best_epoch: int | None
    worker_records: tuple[int, ...]
    rank_records: tuple[int, ...]
    exchange_seconds: float
    saved_step: int | None
    saved_at: float | None
    notes: tuple[str, ...]
    pid: int
    host: str
    written_at: float


def decode_checkpoint(index_json: bytes, body: memoryview) -> Checkpoint:
    """Convert a format 1 file, given as its JSON index and its body. Raise ValueError if it is invalid."""
    index = decode_json(index_json, _Index)
    loss, preparation, summary, progress = index.loss, index.preparation, index.summary, index.progress
    input_shape = Shape(*preparation.shape)
    graph = parse_model(index.model, validate_input_shape(input_shape))
    reader = ArrayReader(body, index.offsets)
    moments = {name: reader.read_tensors(f"optimizer/{name}", graph.trainable_shapes) for name in index.moments or ()}
    has_best_weights = index.moments is not None and progress.best_epoch is not None
    preprocessing = Preprocessing(
        shape=input_shape,
        depth=preparation.depth,
        resize=preparation.resize,
        maps_axis=preparation.maps_axis,
        flat_maps_axis=preparation.flat_maps_axis,
        label_side=preparation.label_side,
        label_name=preparation.label_name,
        pixel_columns=preparation.pixel_columns,
        label_type=preparation.label_type,
        target_shape=Shape(*preparation.target_shape) if preparation.target_shape else None,
    )
    return Checkpoint(
        graph=graph,
        loss=infer_task(index.classes, preprocessing).build_loss(loss.name, loss.smoothing, loss.class_weights),
        mean=reader.read_array("input/mean", (input_shape.channels,)),
        std=reader.read_array("input/std", (input_shape.channels,)),
        classes=index.classes,
        weights=reader.read_tensors("layers", graph.tensor_shapes),
        moments=None if index.moments is None else moments,
        best_weights=reader.read_tensors("best", graph.tensor_shapes) if has_best_weights else None,
        settings=index.settings,
        preparation=preprocessing,
        summary=DatasetSummary(
            source=summary.source,
            shape=Shape(*summary.shape),
            dtype=summary.dtype,
            classes=summary.classes,
            counts=summary.counts,
            train_records=summary.train_records,
            validation_records=summary.validation_records,
            test_records=summary.test_records,
            split=summary.split,
            guesses=summary.guesses,
        ),
        fingerprint=index.fingerprint,
        witnesses=index.witnesses,
        progress=TrainingProgress(
            step=progress.step,
            steps_per_epoch=progress.steps_per_epoch,
            state=progress.state,
            best_epoch=progress.best_epoch,
            seconds=progress.seconds,
            train_seconds=progress.train_seconds,
            timings=tuple(
                Timing(word=timing.word, name=_PROFILE_LABELS.get(timing.name, timing.name), seconds=timing.seconds)
                for timing in progress.timings
            ),
            worker_seconds=progress.worker_seconds,
        ),
        history=History(
            epochs=[_convert_epoch(epoch) for epoch in index.history.epochs],
            open=_convert_step_totals(index.history.open),
            points=[_convert_step_totals(point) for point in index.history.points],
            stride=index.history.stride,
        ),
    )


def decode_status(text: bytes) -> RunStatus:
    """Convert the content of a format 1 status.json. Raise ValueError if it is invalid."""
    status = decode_json(text, _Status)
    return RunStatus(
        run=status.run,
        state=status.state,
        model=status.model,
        shape=Shape(*status.shape),
        data=status.data,
        train_records=status.train_records,
        batch_size=status.batch_size,
        step=status.step,
        steps_per_epoch=status.steps_per_epoch,
        epochs=status.epochs,
        seconds=status.seconds,
        seconds_left=status.seconds_left,
        records_per_second=status.records_per_second,
        history=tuple(map(_convert_epoch, status.history)),
        losses=status.losses,
        accuracies=status.accuracies,
        rate=status.rate,
        best_epoch=status.best_epoch,
        worker_records=status.worker_records,
        rank_records=status.rank_records,
        exchange_seconds=status.exchange_seconds,
        saved_step=status.saved_step,
        saved_at=status.saved_at,
        notes=status.notes,
        pid=status.pid,
        host=status.host,
        written_at=status.written_at,
    )


def _convert_epoch(epoch: _Epoch) -> EpochMetrics:
    return EpochMetrics(
        train_loss=epoch.train_loss,
        train_accuracy=epoch.train_accuracy,
        seconds=epoch.seconds,
        test_loss=epoch.test_loss,
        test_accuracy=epoch.test_accuracy,
        validation_loss=epoch.validation_loss,
        validation_accuracy=epoch.validation_accuracy,
    )


def _convert_step_totals(totals: _StepTotals) -> StepTotals:
    return StepTotals(
        steps=totals.steps,
        records=totals.records,
        loss_sum=totals.loss_sum,
        correct=totals.correct,
        rate_sum=totals.rate_sum,
    )
