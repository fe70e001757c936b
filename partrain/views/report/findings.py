"""The report's conclusions about a model, in plain sentences."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from partrain.data.samples import format_names
from partrain.tasks.base import Scores
from partrain.tasks.classification import ClassificationScores
from partrain.tasks.multilabel import MultiLabelScores
from partrain.tasks.regression import RegressionScores
from partrain.tasks.segmentation import SegmentationScores
from partrain.views.formatting import format_count, truncate_middle
from partrain.views.inspection import Inspection
from partrain.views.report.analysis import ModelAnalysis
from partrain.views.summaries import get_metric_by_split

MAX_TRAIN_GAP = 0.1
"""A model overfits if its training score exceeds its held-out score by more than this."""
MIN_BASELINE_GAIN, MIN_ERROR_REDUCTION = 0.05, 0.25
"""A model barely beats the baseline if it gains less than the first and removes less than the second of its errors."""
_MAX_LOSS_RISE = 1.2
_MAX_CONFIDENCE_GAP = 0.1
_MAX_INTERVAL_WIDTH = 0.06


class Finding(NamedTuple):
    """A conclusion's `title` and its evidence or remedy, `text`. Both can contain unescaped user input."""

    is_warning: bool
    title: str
    text: str


class Headline(NamedTuple):
    """The main metric `name`, with its `value` and that of the best constant prediction, which is `baseline_name`."""

    name: str
    value: float
    interval: tuple[float, float] | None
    baseline_name: str
    baseline: float


def get_headline(scores: Scores) -> Headline | None:
    """Return the main metric in `scores`, or None if it is undefined."""
    match scores:
        case ClassificationScores():
            interval, baseline = scores.accuracy_interval, scores.largest_class_share
            return Headline("accuracy", scores.accuracy, interval, "the largest class", baseline)
        case MultiLabelScores():
            prevalence = statistics.fmean(row.records for row in scores.per_class) / scores.records
            return Headline("mean average precision", scores.score, None, "the same labels", prevalence)
        case SegmentationScores():
            # That prediction has an IoU of the class's share of the pixels, and of 0 for every other class that occurs.
            pixel_counts = [row.pixels for row in scores.per_class if row.pixels]
            baseline = max(pixel_counts) / sum(pixel_counts) / len(pixel_counts)
            return Headline("mean IoU", scores.score, None, "the largest class", baseline)
        case RegressionScores() if scores.r2 is not None:
            return Headline("R squared", scores.r2, None, "the mean", 0)
    return None


def list_findings(run: Inspection, analysis: ModelAnalysis) -> list[Finding]:
    """Return the conclusions from `analysis` of `run`, warnings first."""
    findings = [*_assess_scores(run, analysis), *_assess_probabilities(analysis)]
    findings += [*_assess_regions(analysis.predictions.scores), *_assess_data(analysis)]
    return sorted(findings, key=lambda finding: not finding.is_warning)


def _assess_scores(run: Inspection, analysis: ModelAnalysis) -> Iterator[Finding]:
    scores, part = analysis.predictions.scores, analysis.split_name
    if part == "train":
        text = "These scores are measured on its training samples, so they overestimate its performance."
        yield Finding(True, "The run has no held-out samples", text)
    if not (headline := get_headline(scores)):
        return
    name, value, interval, baseline_name, baseline = headline
    gain, (low, high) = value - baseline, interval or (value, value)
    text = f"Its {name} is {value:.1%}, and always predicting {baseline_name} gives {baseline:.1%}."
    if gain <= 0:
        yield Finding(True, f"It does not beat always predicting {baseline_name}", text)
    elif low <= baseline or gain < min(MIN_BASELINE_GAIN, MIN_ERROR_REDUCTION * (1 - baseline)):
        yield Finding(True, f"It barely beats always predicting {baseline_name}", text)
    else:
        yield Finding(False, f"It clearly beats always predicting {baseline_name}", text)

    if train := analysis.train_score:
        text = f"Its {name} is {train.value:.1%} on training samples and {value:.1%} on {part} samples."
        if train.value > max(value + MAX_TRAIN_GAP, high):
            yield Finding(True, "It overfits", f"{text} More samples, or --augment, usually narrow that gap.")
    epochs = run.checkpoint.history.epochs[: run.epoch_number]
    losses = [get_metric_by_split(epoch, "loss").get(part, math.inf) for epoch in epochs]
    if part != "train" and losses and math.inf > losses[-1] > _MAX_LOSS_RISE * min(losses):
        best_index = losses.index(min(losses))
        best, last = (get_metric_by_split(epochs[index], name).get(part) for index in (best_index, -1))
        # A rising loss with a steady score is only growing confidence.
        if best is None or last is None or best > last + 0.01:
            text = (
                f"The {part} loss rose from {min(losses):.3g} at epoch {best_index + 1:,} to {losses[-1]:.3g} at epoch "
                f"{len(losses):,}. With --validation 0.1, a run keeps its best epoch."
            )
            yield Finding(True, "It was better at an earlier epoch", text)
    if part != "train" and high - low > _MAX_INTERVAL_WIDTH:
        text = (
            f"With {format_count(scores.records, f'{part} sample')}, the true {name} could be anywhere from {low:.0%} "
            f"to {high:.0%}. The cross-validate command scores every sample."
        )
        yield Finding(True, "The score is uncertain", text)


def _assess_probabilities(analysis: ModelAnalysis) -> Iterator[Finding]:
    scores, bins = analysis.predictions.scores, analysis.predictions.reliability
    if not isinstance(scores, ClassificationScores):
        return
    if bins:
        confidence = statistics.fmean((row.confidence for row in bins), [row.prediction_count for row in bins])
        low, high = scores.accuracy_interval
        if abs(confidence - scores.accuracy) > _MAX_CONFIDENCE_GAP and not low <= confidence <= high:
            title = f"It is {'over' if confidence > scores.accuracy else 'under'}confident"
            yield Finding(True, title, f"Its mean confidence is {confidence:.0%}, at {scores.accuracy:.0%} accuracy.")
    weakest = min((row for row in scores.per_class if row.records), key=lambda row: row.recall or 0)
    if (recall := weakest.recall or 0) < 2 / 3 * scores.accuracy:
        cell = next(cell for cell in scores.mistakes if scores.per_class[cell.actual] is weakest)
        name, confused_name = (truncate_middle(row.name, 40) for row in (weakest, scores.per_class[cell.predicted]))
        text = (
            f"It recognizes {recall:.0%} of the {format_count(weakest.records, 'sample')} of that class, and most "
            f"often predicts “{confused_name}” instead."
        )
        yield Finding(True, f"It is weak on “{name}”", text)


def _assess_regions(scores: Scores) -> Iterator[Finding]:
    if isinstance(scores, SegmentationScores):
        weak = [row for row in scores.per_class if row.pixels and (row.iou or 0) < scores.mean_iou / 2]
        if weak:
            names = format_names([f"“{truncate_middle(row.name, 40)}” ({row.iou:.0%})" for row in weak], 6)
            title = f"It is weak on {format_count(len(weak), 'class')}"
            yield Finding(True, title, f"The IoU is under half of the mean for {names}.")


def _assess_data(analysis: ModelAnalysis) -> Iterator[Finding]:
    duplicates, part = analysis.duplicates, analysis.split_name
    if duplicates.leaked_count:
        title = f"Near-duplicates span splits: {format_count(duplicates.leaked_count, 'held-out sample')}"
        yield Finding(True, title, "They resemble samples of another split, which makes the scores too good.")
    elif part != "train":
        yield Finding(False, "No near-duplicates span splits", "The search found no picture in two splits.")
    if duplicates.conflict_count:
        title = f"The same picture has different labels: {format_count(duplicates.conflict_count, 'case')}"
        yield Finding(True, title, "At least one label in each case is probably wrong.")
