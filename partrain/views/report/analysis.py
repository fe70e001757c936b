"""Evaluates a model for the report: all content that needs the data set."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from partrain.data.dataset import Dataset
from partrain.data.samples import DatasetSplit, ProgressCallback
from partrain.errors import InputError
from partrain.ir.node import Node
from partrain.store.checkpoint import Checkpoint
from partrain.tasks.base import Scores
from partrain.tasks.regression import RegressionScores
from partrain.tasks.segmentation import SegmentationScores
from partrain.training.evaluation import Selection, select_run_splits
from partrain.training.grad_cam import overlay_heatmap
from partrain.training.inference import Chunk
from partrain.training.model import Model
from partrain.views.inspection import Inspection
from partrain.views.report.charts import COLOR_COUNT
from partrain.views.report.images import MAX_OVERLAY_SIDE_PIXELS, encode_photo, subsample_image
from partrain.views.report.overlays import draw_overlays
from partrain.views.report.probabilities import (
    DoubtfulLabel,
    PrecisionRecallCurve,
    ProbabilityCollector,
    ReliabilityBin,
)
from partrain.views.report.samples import (
    MAX_SAMPLES,
    Duplicates,
    SampleCard,
    create_card,
    fill_caption,
    find_duplicates,
    get_pixels,
    preview_training_samples,
)
from partrain.views.report.tensors import TensorPreview, preview_layers

MAX_DOUBTFUL_LABELS = 12
MAX_WORST_OVERLAYS, MAX_BEST_OVERLAYS = 4, 2
_MIN_TRAIN_SAMPLES, _MAX_TRAIN_SAMPLES, _TRAIN_FLOP_BUDGET = 32, 2000, 2 * 10**11
"""The training score only has to reveal overfitting, so it is measured on as many samples as the budget allows."""


class TrainScore(NamedTuple):
    """The `value` of the task's main metric, or of R squared, on `sample_count` training samples."""

    value: float
    sample_count: int


@dataclass(frozen=True)
class Predictions:
    """A model's results on one split. The fields that do not apply to its task are empty."""

    scores: Scores
    worst_samples: list[SampleCard]
    best_samples: list[SampleCard] = field(default_factory=list)
    traced_index: int | None = None
    """The most confident mistake or, if there is none, the sample with the largest loss."""
    doubtful_labels: list[SampleCard] = field(default_factory=list)
    """The first MAX_DOUBTFUL_LABELS of `doubtful_count`."""
    doubtful_count: int = 0
    reliability: list[ReliabilityBin] = field(default_factory=list)
    curves: list[PrecisionRecallCurve] = field(default_factory=list)
    curve_stride: int = 1
    """`reliability` and `curves` use one sample in this many."""


@dataclass(frozen=True)
class ModelAnalysis:
    """The report's content that needs the data set. `predictions` are those for the split `split_name`."""

    split_name: str
    predictions: Predictions
    train_score: TrainScore | None
    """None if it is undefined, or if `predictions` are for the training samples."""
    duplicates: Duplicates
    training_samples: list[SampleCard]
    traced_sample: SampleCard | None
    layer_previews: list[tuple[Node, TensorPreview, TensorPreview]]


def analyze_model(run: Inspection, dataset: Dataset, progress: ProgressCallback) -> ModelAnalysis:
    """Evaluate `run` on the test split of `dataset`, or else validation, or else train, calling `progress`."""
    checkpoint, part = run.checkpoint, "test" if dataset.test else "validation" if dataset.validation else "train"
    [split], _, copy_count = select_run_splits(dataset, part)
    with Model(checkpoint) as model:
        # The flop count of a segmentation model is that of one tile, so it does not bound the work for an image.
        max_count = min(len(split), _MIN_TRAIN_SAMPLES) if model.task.is_dense else _MAX_TRAIN_SAMPLES
        train_score = None if part == "train" else _score_train_split(run, model, dataset.train, max_count, progress)
        predictions = (_predict_masks if model.task.is_dense else _predict_samples)(model, split, progress)
    progress("Drawing samples and activations", 0, 0)
    traced_index = predictions.traced_index
    return ModelAnalysis(
        split_name=part,
        predictions=replace(predictions, scores=replace(predictions.scores, copy_count=copy_count)),
        train_score=train_score,
        duplicates=find_duplicates(checkpoint, dataset),
        training_samples=preview_training_samples(checkpoint, dataset.train),
        traced_sample=None if traced_index is None else create_card(checkpoint, split, traced_index),
        layer_previews=[] if traced_index is None else preview_layers(checkpoint, split, traced_index),
    )


def _score_train_split(
    run: Inspection, model: Model, train: DatasetSplit, max_count: int, progress: ProgressCallback
) -> TrainScore | None:
    """Return the score that a linear probe has recorded, or else measure up to `max_count` samples of `train`."""
    if (probe := run.checkpoint.history.probe) and run.is_probe and probe.train_accuracy is not None:
        return TrainScore(probe.train_accuracy, len(train))
    count = min(max(_TRAIN_FLOP_BUDGET // model.graph.flop_count, _MIN_TRAIN_SAMPLES), max_count)
    subset = replace(train, index=np.sort(np.random.default_rng(0).permutation(train.index)[:count]))
    scores = model.evaluate_selection(Selection([subset], True), progress)
    value = scores.r2 if isinstance(scores, RegressionScores) else scores.score
    return None if value is None else TrainScore(value, len(subset))


def _predict_masks(model: Model, split: DatasetSplit, progress: ProgressCallback) -> Predictions:
    scores = model.evaluate_selection(Selection([split], True), progress)
    assert isinstance(scores, SegmentationScores)
    assert split.full_images and split.masks
    ranked = sorted((iou, index) for iou, index in zip(scores.image_ious, split.index, strict=True) if iou is not None)
    worst_count = min(MAX_WORST_OVERLAYS, len(ranked) - len(ranked) // 2)
    selected = ranked[:worst_count] + ranked[worst_count:][::-1][:MAX_BEST_OVERLAYS]
    masks = model.iterate_masks(replace(split, index=np.array([index for _, index in selected])), progress)
    cards = []
    for (iou, index), prediction in zip(selected, masks, strict=True):
        pixels = get_pixels(model.checkpoint, split.full_images[index])
        overlays = draw_overlays(pixels, subsample_image(split.masks[index][0]), subsample_image(prediction))
        image_uri, *overlay_uris = (encode_photo(each, MAX_OVERLAY_SIDE_PIXELS) for each in (pixels, *overlays))
        card = create_card(model.checkpoint, split, index)
        cards.append(replace(card, image_uri=image_uri, overlay_uris=overlay_uris, label=f"mean IoU {iou:.1%}"))
    return Predictions(scores, cards[:worst_count], cards[worst_count:])


def _predict_samples(model: Model, split: DatasetSplit, progress: ProgressCallback) -> Predictions:
    checkpoint, task, metrics = model.checkpoint, model.task, model.task.create_metrics()
    has_probabilities = checkpoint.loss.function == "cross-entropy"
    collector = ProbabilityCollector(len(split), len(checkpoint.classes)) if has_probabilities else None
    # Only the candidates for cards are kept, so that memory does not grow with samples × outputs.
    candidates: Chunk | None = None
    for chunk in model.iterate_results(split, progress):
        metrics.update(chunk.outputs, chunk.losses, chunk.targets)
        if collector:
            collector.update(chunk)
        merged = Chunk._make(map(np.concatenate, zip(candidates, chunk, strict=True))) if candidates else chunk
        worst = task.select_worst_samples(merged.outputs, merged.losses, merged.targets)[:MAX_SAMPLES]
        kept = worst if len(worst) else merged.losses.argmax(keepdims=True)
        candidates, mistake_count = Chunk._make(values[kept] for values in merged), len(worst)
    assert candidates is not None

    mistakes = Chunk._make(values[:mistake_count] for values in candidates)
    # The heat maps have an engine of their own, and each engine holds a copy of the weights.
    model.close()
    heatmap_uris = _draw_heatmaps(model, replace(split, index=mistakes.indices), progress)
    cards = []
    for number, (index, output, loss, _) in enumerate(zip(*mistakes, strict=True)):
        prediction, score = task.format_prediction(output, loss, checkpoint.loss.function)
        card = replace(create_card(checkpoint, split, index), overlay_uris=heatmap_uris[number : number + 1])
        cards.append(replace(card, prediction=fill_caption(checkpoint, prediction), prediction_score=score))
    predictions = Predictions(metrics.compute(), cards, traced_index=int(candidates.indices[0]))
    if collector is None:
        return predictions
    doubtful_labels = sorted(collector.doubtful_labels)[:MAX_DOUBTFUL_LABELS]
    return replace(
        predictions,
        doubtful_labels=[_create_doubtful_card(checkpoint, split, label) for label in doubtful_labels],
        doubtful_count=len(collector.doubtful_labels),
        reliability=collector.compute_reliability(),
        curves=collector.compute_curves(COLOR_COUNT),
        curve_stride=collector.stride,
    )


def _draw_heatmaps(model: Model, split: DatasetSplit, progress: ProgressCallback) -> list[str]:
    """Return each sample of `split` under its Grad-CAM, or nothing if no one map explains the model's prediction."""
    if split and (model.classes or model.graph.output_shape.size == 1):
        with contextlib.suppress(InputError):
            heatmaps = np.concatenate(list(model.iterate_heatmaps(split, None, progress)))
            return list(map(encode_photo, map(overlay_heatmap, split.images[split.index], heatmaps, strict=True)))
    return []


def _create_doubtful_card(checkpoint: Checkpoint, split: DatasetSplit, label: DoubtfulLabel) -> SampleCard:
    assert split.targets is not None
    suggestion, target = checkpoint.classes[label.class_index], split.targets[label.sample_index]
    if target.ndim:
        suggestion = f"{'without' if target[label.class_index] else 'with'} {suggestion}"
    probability = f"{label.probability:.1%}" if label.probability >= 0.001 else "< 0.1%"
    card = create_card(checkpoint, split, label.sample_index)
    return replace(card, prediction=suggestion, prediction_score=probability)
