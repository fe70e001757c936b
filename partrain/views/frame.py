"""Lays out a run's status as one frame of the monitor. Widths and heights are terminal cells."""

import itertools
import math
import time

from rich.segment import Segment

from partrain.store.status import RunState, RunStatus, Stage
from partrain.views.braille_chart import (
    ACCURACY_SCALE,
    LOSS_SCALE,
    SPLIT_COLORS,
    SPLIT_MARKERS,
    Point,
    render_chart,
    resample_series,
)
from partrain.views.formatting import format_count, format_duration, format_metric, truncate_middle
from partrain.views.network_panel import render_network_panel
from partrain.views.styled_lines import (
    Line,
    create_span,
    fit_line,
    justify_line,
    render_bar,
    render_box,
    stack_horizontally,
)
from partrain.views.summaries import format_epoch_name, get_metric_by_split

STATE_COLORS = {"running": "cyan", "finished": "green", "stopped": "yellow", "failed": "red", "dead": "red"}

_CHART_HEIGHT = 22
"""The height of the charts if the terminal allows it. They grow further only beside a longer list of layers."""
_SMOOTHING_SAMPLE_COUNT = 256
_MIN_HEIGHT_FOR_STAGES = 15
_THREE_COLUMN_MIN_WIDTH = 150
_STALE_STATUS_SECONDS = 10


def render_frame(status: RunStatus, width: int, height: int) -> list[Line]:
    """Render `status` in at most `height` lines of `width` cells. A small frame omits the network and the charts."""
    stages = [render_stages(status.stages, status.state, width)] if status.stages else []
    top = [
        _render_header(status, width),
        *(stages if height >= _MIN_HEIGHT_FOR_STAGES else []),
        *_render_training_progress(status, width),
    ]
    bottom = [*_render_worker_panels(status, width), *_render_footer(status, width)]
    max_body_height = height - len(top) - len(bottom)
    body = _render_body(status, width, max_body_height) if max_body_height >= 6 and width >= 56 else []
    return [fit_line(line, width) for line in top + body + bottom][:height]


def render_stages(stages: tuple[Stage, ...], state: RunState, width: int) -> Line:
    """Render the completed, current and pending `stages` of a run in `state`. Durations are shown if `width` allows."""
    current = next((stage for stage in stages if stage.seconds is None), None)
    for shows_seconds in (True, False):
        line: Line = []
        for stage in stages:
            if stage.seconds is not None:
                duration = f" {format_duration(stage.seconds)}" if shows_seconds else ""
                line += [create_span(" ✓ ", "green"), create_span(stage.name), create_span(f"{duration} ", "dim")]
            elif stage is current:
                line.append(create_span(f" ● {stage.name} ", f"bold {STATE_COLORS[state]}"))
            else:
                line.append(create_span(f" ○ {stage.name} ", "dim"))
        if Segment.get_line_length(line) <= width:
            break
    return fit_line(line, width)


def render_progress_line(description: str, completed: int, total: int, seconds_left: float | None, width: int) -> Line:
    """Render `description`, a bar for `completed` of `total` units unless that is 0, and `seconds_left` in `width`."""
    if not total:
        return fit_line([create_span(f" {description}")], width)
    label = create_span(f" {truncate_middle(description, max(width // 2, 10))}  ")
    bar = render_bar(completed / total, min(width // 3, width - label.cell_length - 21), "cyan")
    remaining = "" if seconds_left is None else f", {format_duration(seconds_left)} left"
    return fit_line([label, *bar, create_span(f" {completed / total:4.0%}", "bold"), create_span(remaining)], width)


def _render_header(status: RunStatus, width: int) -> Line:
    age_seconds = time.time() - status.written_at
    is_stale = status.state == "running" and age_seconds > _STALE_STATUS_SECONDS
    warning = f", no update for {format_duration(age_seconds)}" if is_stale else ""
    state = [create_span(f"● {status.state}{warning} ", f"bold {STATE_COLORS[status.state]}")]
    run_name = truncate_middle(status.run, max(width // 2, 10))
    title = [create_span(" partrain ", "bold cyan"), create_span(f" {run_name}", "bold")]
    sample_count = format_count(status.train_records, "sample")
    details = [create_span(f"  {status.data} · {sample_count} · batch {status.batch_size:,}", "dim")]
    if Segment.get_line_length(title + details + state) < width:
        title += details
    return justify_line(title, state, width)


def _render_training_progress(status: RunStatus, width: int) -> list[Line]:
    steps_per_epoch = max(status.steps_per_epoch, 1)
    epoch = min(max(math.ceil(status.step / steps_per_epoch), 1), status.epochs)
    epoch_fraction = (status.step - max(epoch - 1, 0) * steps_per_epoch) / steps_per_epoch
    run_fraction = status.step / status.steps if status.steps else 1
    remaining = ""
    if status.state == "running" and status.seconds_left:
        remaining = f", {format_duration(status.seconds_left)} left"
    is_evaluating = status.state == "running" and status.step >= (len(status.history) + 1) * steps_per_epoch
    activity = ("evaluating", "") if is_evaluating else (f"{status.records_per_second:,.0f}", " samples/s")
    rows = [
        ("epoch", f"{epoch}/{status.epochs}", epoch_fraction, *activity),
        ("run", f"{math.floor(run_fraction * 100)}%", run_fraction, format_duration(status.seconds), remaining),
    ]
    counter_width = max(2 * len(str(status.epochs)) + 1, 4)
    lines = []
    for label, counter, fraction, value, suffix in rows:
        left = [create_span(f" {label:6}", "dim"), create_span(f"{counter:>{counter_width}}  ", "bold")]
        bar = render_bar(fraction, width - counter_width - 33, STATE_COLORS[status.state])
        lines.append(justify_line(left + bar, [create_span(value, "bold"), create_span(f"{suffix} ")], width))
    return lines


def _render_body(status: RunStatus, width: int, max_height: int) -> list[Line]:
    max_network_width = min(width * 12 // 25, width - 36, 56)
    network = render_network_panel(
        status.model, status.nodes, status.shape, max_network_width, min(_CHART_HEIGHT, max_height), max_height
    )
    chart_width, height = width - Segment.get_line_length(network[0]), len(network)
    if status.losses and not status.accuracies and status.score_name == "accuracy":
        return stack_horizontally(network, _render_chart_panel(status, "loss", chart_width, height))
    if width >= _THREE_COLUMN_MIN_WIDTH:
        loss = _render_chart_panel(status, "loss", chart_width // 2, height)
        accuracy = _render_chart_panel(status, "accuracy", chart_width - chart_width // 2, height)
        return stack_horizontally(network, loss, accuracy)
    loss = _render_chart_panel(status, "loss", chart_width, height - height // 2)
    accuracy = _render_chart_panel(status, "accuracy", chart_width, height // 2)
    return stack_horizontally(network, loss + accuracy)


def _render_chart_panel(status: RunStatus, metric: str, width: int, height: int) -> list[Line]:
    step_values, scale = (status.losses, LOSS_SCALE) if metric == "loss" else (status.accuracies, ACCURACY_SCALE)
    series = _smooth_series(step_values, status.step * status.batch_size)
    steps_per_epoch = max(status.steps_per_epoch, 1)
    # The x axis grows with the run: a fixed one would compress a long run's curve into the first columns for hours.
    axis_epochs = max(math.ceil(status.step / steps_per_epoch), min(status.epochs, 20), 1)
    markers: dict[str, list[Point]] = {}
    epochs = status.probe, *status.history
    # With a free column between epochs, two splits' markers can stand side by side.
    for epoch_number in range(len(status.history), -1, -math.ceil(2 * axis_epochs / max(width - 11, 2))):
        if epoch := epochs[epoch_number]:
            for split, value in get_metric_by_split(epoch, metric).items():
                markers.setdefault(split, []).append((epoch_number / axis_epochs, value))
    latest_values = {split: points[0][1] for split, points in markers.items()}
    if series and status.step > len(status.history) * steps_per_epoch:
        recent_values = series[-(len(series) // 40 + 1) :]
        latest_values["train"] = sum(recent_values) / len(recent_values)
    markers.pop("train", None)

    name = metric if metric == "loss" else status.score_name
    legend_values = {split: format_metric(name, value) for split, value in latest_values.items()}
    title, overflow = _render_legend(name, legend_values, width - 6)
    chart = render_chart(series, status.step / steps_per_epoch / axis_epochs, markers, scale, width - 4, height - 2)
    return render_box(title, chart, width, height, overflow or f"epoch {axis_epochs:,}")


def _smooth_series(values: tuple[float, ...], sample_count: int) -> list[float]:
    """Return trailing means of `values`, which cover `sample_count` samples in all. A small batch's value is noise."""
    window = min(_SMOOTHING_SAMPLE_COUNT * len(values) // max(sample_count, 1), len(values) // 4) or 1
    return [sum(values[max(end - window, 0) : end]) / min(end, window) for end in range(1, len(values) + 1)]


def _render_legend(metric: str, values: dict[str, str], width: int) -> tuple[Line, str]:
    """Return a chart title with the `values` (by split) that fit in `width`, and footer text with the others."""
    splits, title = list(values), [create_span(metric, "bold")]
    templates = ("  {marker} {split} ", "  {marker} {split:.5} ", "  {split:.5} ")
    for first_index, template in itertools.product(range(len(splits)), templates):
        del title[1:]
        for split in splits[first_index:]:
            label = template.format(marker=SPLIT_MARKERS[split], split=split)
            title += [create_span(label, SPLIT_COLORS[split]), create_span(values[split], "bold")]
        if Segment.get_line_length(title) <= width:
            return title, "  ".join(f"{split:.5} {values[split]}" for split in splits[:first_index])
    return title, ""


def _render_worker_panels(status: RunStatus, width: int) -> list[Line]:
    worker_title = [create_span(format_count(len(status.worker_records), "worker"), "bold")]
    panels = [(worker_title, status.worker_records, width)]
    if status.rank_records:
        rank_title = [
            create_span(format_count(len(status.rank_records), "rank"), "bold"),
            create_span(f"  {format_duration(status.exchange_seconds)} exchanging"),
        ]
        panels = [
            (rank_title, status.rank_records, width // 2),
            ([*worker_title, create_span(" on rank 0", "dim")], status.worker_records, width - width // 2),
        ]
    contents = [
        (title, panel_width, *_render_load_distribution(sample_counts or (0,), panel_width - 4))
        for title, sample_counts, panel_width in panels
    ]
    height = 2 + max(len(lines) for _, _, lines, _ in contents)
    return stack_horizontally(
        *(render_box(title, lines, panel_width, height, footer) for title, panel_width, lines, footer in contents)
    )


def _render_load_distribution(sample_counts: tuple[int, ...], width: int) -> tuple[list[Line], str]:
    """Return lines and a footer: a bar per process if two lines suffice, otherwise a sparkline and its range."""
    total, max_count = sum(sample_counts) or 1, max(sample_counts) or 1
    if (row_count := math.ceil(len(sample_counts) / max(width // 17, 1))) <= 2:
        column_count = math.ceil(len(sample_counts) / row_count)
        bar_width = (width + 2) // column_count - 10
        cells = [
            [
                create_span(f"{index:>2} ", "dim"),
                *render_bar(count / max_count, bar_width, "green"),
                create_span(f" {count / total:4.0%}"),
                create_span("  "),
            ]
            for index, count in enumerate(sample_counts)
        ]
        return [list(itertools.chain(*row))[:-1] for row in itertools.batched(cells, column_count, strict=False)], ""
    columns = resample_series(sample_counts, max(min(len(sample_counts), width), 1))
    column_width = width // len(columns)
    sparkline = "".join(
        (" ▁▂▃▄▅▆▇█"[math.ceil(8 * count / max_count)] * max(column_width - 1, 1)).ljust(column_width)
        for count in columns
    )
    footer = f"{min(sample_counts) / total:.1%} to {max(sample_counts) / total:.1%} each"
    return [[create_span(sparkline, "green")]], footer


def _render_footer(status: RunStatus, width: int) -> list[Line]:
    checkpoint = "none yet" if status.saved_step is None else f"step {status.saved_step:,}"
    if status.saved_at is not None and status.state == "running":
        checkpoint += f", {format_duration(max(time.time() - status.saved_at, 0))} ago"
    right = []
    if status.best_epoch is not None:
        right = [create_span("best ", "dim"), create_span(f"{format_epoch_name(status.best_epoch)}  ")]
    right += [create_span("lr ", "dim"), create_span(f"{status.rate:.2g} ")]
    lines = [justify_line([create_span(" checkpoint ", "dim"), create_span(checkpoint)], right, width)]
    if status.notes and status.state == "running":
        lines.append([create_span(f" {status.notes[-1]}", "yellow")])
    return lines
