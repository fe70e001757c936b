"""Labeled text about data sets and runs, shared by the log, the monitor, `inspect` and the report."""

from typing import TYPE_CHECKING

from partrain.store.history import EpochMetrics, History
from partrain.store.status import RunStatus
from partrain.training.observer import TrainingPlan
from partrain.views.formatting import (
    format_count,
    format_decimal,
    format_duration,
    format_percent,
    format_si,
    truncate_middle,
)

if TYPE_CHECKING:
    from partrain.data.summary import DatasetSummary

MAX_LISTED_CLASSES = 30

type LabeledText = tuple[str, str]
"""A label and its text. The text can contain unescaped user input."""


def describe_dataset(summary: DatasetSummary) -> list[LabeledText]:
    """Describe the source, splits and classes in `summary`, and what the reader inferred about the data."""
    sizes = {"train": summary.train_records, "validation": summary.validation_records, "test": summary.test_records}
    return [
        ("data", f"{summary.source}: {format_count(summary.records, 'sample')} of {summary.shape}, {summary.dtype}"),
        ("samples", ", ".join(f"{size:,} {split}" for split, size in sizes.items() if size)),
        ("split", summary.split),
        ("classes", _describe_classes(summary)) if summary.classes else ("targets", "values, for regression"),
        *(("inferred", guess) for guess in summary.guesses),
    ]


def _describe_classes(summary: DatasetSummary) -> str:
    """List classes with their sizes in the training split; above MAX_LISTED_CLASSES, the 5 largest and 5 smallest."""
    counts = list(zip(summary.classes, summary.counts, strict=False))
    if is_truncated := len(counts) > MAX_LISTED_CLASSES:
        counts.sort(key=lambda item: -item[1])
    # Only the pixels of masks can outnumber the samples.
    if (pixel_count := sum(summary.counts)) and max(summary.counts) > summary.train_records:
        sizes, suffixes = "shares of the training pixels", [f" ({count / pixel_count:.1%})" for _, count in counts]
    elif len(set(summary.counts)) == 1:
        sizes, suffixes = f"{format_count(summary.counts[0], 'training sample')} each", [""] * len(counts)
    else:
        sizes, suffixes = "training sample counts", [f" ({count:,})" for _, count in counts]
    names = [truncate_middle(name, 40) + suffix for (name, _), suffix in zip(counts, suffixes, strict=True)]
    if is_truncated:
        names[5:-5] = [f"... {len(names) - 10:,} more ..."]
    return f"{len(counts):,}, with {sizes}: {', '.join(names)}"


def describe_plan(plan: TrainingPlan) -> list[LabeledText]:
    """Describe the starting model, the stages and the expected duration of `plan`."""
    details = f"{format_si(plan.parameter_count)} parameters" + (f", license {plan.license}" if plan.license else "")
    stages = ["fit the head as a linear probe"] * plan.fits_probe
    if plan.epoch_count:
        stages.append(
            f"train {format_si(plan.trainable_count)} parameters for {format_count(plan.epoch_count, 'epoch')}"
        )
        if plan.has_fallback:
            samples = f"{plan.holdout_count:,} held-out training" if plan.holdout_count else "the validation"
            stages.append(f"keep the probe if it does better on {samples} samples")
    else:
        stages.append("score it")
    items = [("start", f"{plan.source}, {details}"), ("plan", ", then ".join(stages))]
    if plan.cache_bytes:
        items.append(("cache", f"{plan.cache_bytes / 1e6:,.1f} MB of outputs of the frozen layers, computed once"))
    duration = format_duration(max(1, plan.flop_count / plan.flops_per_second))
    work = f"{plan.flop_count / 1e9:,.0f} GFLOP at an assumed {plan.flops_per_second / 1e9:,.0f} GFLOP/s"
    return [*items, ("expected", f"about {duration}: {work}")]


def format_epoch_name(epoch_number: int) -> str:
    """Return "epoch N", or for epoch 0 "the linear probe"."""
    return f"epoch {epoch_number:,}" if epoch_number else "the linear probe"


def get_metric_by_split(epoch: EpochMetrics, metric: str) -> dict[str, float]:
    """Return `metric` of `epoch` by split name, for the splits that have it: "loss", or else the task's score."""
    fields = ("loss",) if metric == "loss" else ("accuracy", "score")
    return {
        split: value
        for split in ("train", "validation", "test")
        for field in fields
        if (value := getattr(epoch, f"{split}_{field}", None)) is not None
    }


def describe_metrics(epoch: EpochMetrics, score_name: str) -> list[LabeledText]:
    """Describe the loss and the score `score_name` of each split in `epoch`, labeled with the split's name."""
    scores = get_metric_by_split(epoch, score_name)
    items = []
    for split, loss in get_metric_by_split(epoch, "loss").items():
        score = f", {score_name} {format_percent(scores[split])}" if split in scores else ""
        items.append((split, f"loss {format_decimal(loss)}{score}"))
    return items


def is_probe_result(history: History, epoch_number: int) -> bool:
    """Return whether epoch `epoch_number` of `history` has the linear probe's weights, as after steps at --lr 0."""
    probe, epoch = history.probe, history.get_metrics(epoch_number)
    if not (probe and epoch):
        return False
    losses = epoch.validation_loss, epoch.test_loss
    return epoch is probe or (any(losses) and losses == (probe.validation_loss, probe.test_loss))


def describe_result(history: History, epoch_number: int | None, score_name: str) -> list[LabeledText]:
    """Describe the metrics of the saved weights: those of epoch `epoch_number` in `history`, by default of the last.

    Only the linear probe is scored on the training samples, so an epoch's training figures are marked as a mean.
    """
    epoch_number = len(history.epochs) if epoch_number is None else epoch_number
    epoch_number = 0 if is_probe_result(history, epoch_number) else epoch_number
    if not (metrics := history.get_metrics(epoch_number)):
        return []
    remark = f" (mean over the steps of epoch {epoch_number:,}, not a score of the saved weights)"
    return [
        (split, text + remark if split == "train" and epoch_number else text)
        for split, text in describe_metrics(metrics, score_name)
    ]


def describe_run_start(status: RunStatus) -> list[LabeledText]:
    """Describe the model, schedule and workers in `status`, the first status of a new or resumed run."""
    schedule = f"{format_count(status.epochs, 'epoch')} of {format_count(status.steps_per_epoch, 'step')}"
    workers = format_count(len(status.worker_records), "worker")
    if status.rank_records:
        workers = f"{format_count(len(status.rank_records), 'rank')} of {workers}"
    start = f", from step {status.step:,}" if status.step else ""
    probe_metrics = describe_metrics(status.probe, status.score_name) if status.probe else []
    return [
        ("model", status.model),
        *([("probe", " | ".join(map(" ".join, probe_metrics)))] if probe_metrics else []),
        *([("recipe", status.recipe)] if status.recipe else []),
        ("run", f"{status.run}, {schedule}, batch {status.batch_size:,}, {workers}{start}"),
    ]


def format_epoch_line(status: RunStatus) -> str:
    """Format the metrics, throughput and duration of the last epoch in `status.history` as one line."""
    epoch = status.history[-1]
    remaining = f", {format_duration(status.seconds_left)} left" if status.seconds_left else ""
    fields = [
        f"epoch {len(status.history):{len(str(status.epochs))}}/{status.epochs}",
        *(f"{split} {text}" for split, text in describe_metrics(epoch, status.score_name)),
        f"{status.records_per_second:,.0f} samples/s",
        format_duration(epoch.seconds) + remaining,
    ]
    return " | ".join(fields)


def describe_run_end(status: RunStatus) -> list[LabeledText]:
    """Describe the final `status` of a run. A finished run includes the metrics of its best, or else last, epoch."""
    epoch_count, duration = len(status.history), format_duration(status.seconds)
    if status.state != "finished":
        text = f"{status.run} at step {status.step:,} of {status.steps:,}, after {duration}"
        if status.state == "dead":
            text += f"; process {status.pid} on {status.host} is no longer running"
        items: list[LabeledText] = [(status.state, text)]
        if status.saved_step != status.step:
            items.append(("checkpoint", "none" if status.saved_step is None else f"step {status.saved_step:,}"))
        return items
    early_stop = f" of {status.epochs:,} (stopped early)" if epoch_count < status.epochs else ""
    throughput = f", {status.records_per_second:,.0f} samples/s" if status.records_per_second else ""
    items = [("finished", f"{status.run}, {format_count(epoch_count, 'epoch')}{early_stop} in {duration}{throughput}")]
    if total := sum(status.rank_records):
        fractions = truncate_middle(", ".join(f"{count / total:.0%}" for count in status.rank_records), 200)
        items.append(("ranks", f"{fractions} of the samples; {format_duration(status.exchange_seconds)} exchanging"))
    if status.best_epoch is not None:
        items.append(("best", f"{format_epoch_name(status.best_epoch)}, saved in best.h5"))
    history = History(list(status.history), probe=status.probe)
    return items + describe_result(history, status.best_epoch, status.score_name)
